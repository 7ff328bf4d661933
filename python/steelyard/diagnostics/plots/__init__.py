"""A report's plots. Each function draws on the matplotlib axes `ax`, or on a new figure, and returns the axes."""

from steelyard.diagnostics.plots.contingency import pair_map, slices
from steelyard.diagnostics.plots.summaries import balance, tradeoff, weight_distribution
from steelyard.diagnostics.plots.variables import overlay, plot_variation, ratio_against

__all__ = [
    "balance",
    "overlay",
    "pair_map",
    "plot_variation",
    "ratio_against",
    "slices",
    "tradeoff",
    "weight_distribution",
]
