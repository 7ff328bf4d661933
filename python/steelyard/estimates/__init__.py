"""Estimates that are computed from weights, with their standard errors."""
