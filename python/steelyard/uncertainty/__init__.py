"""Estimate the statistical uncertainty of a fit without refitting, and propagate it to histograms."""
