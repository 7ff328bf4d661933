"""Worked examples on generated samples."""
