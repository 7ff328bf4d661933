"""The fit pipeline: from options and two samples to a normalized, balanced model."""
