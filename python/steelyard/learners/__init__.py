"""Learners of log density ratios, and their cross-fitting."""
