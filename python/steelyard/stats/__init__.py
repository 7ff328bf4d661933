"""Statistics of any table: histograms, the KS test and least squares."""
