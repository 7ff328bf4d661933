"""Fine quantile bins of both samples, which the search for regions and the ranking of drivers have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from steelyard.data.sampling import RowMask
from steelyard.diagnostics.checks.condition import Condition
from steelyard.diagnostics.checks.pair import SamplePair, normalize_weights
from steelyard.kernels.arrays import Float64Array
from steelyard.kernels.boxes import BinCodeArray, BinRange
from steelyard.kernels.histograms import assign_bins, compute_quantile_cuts

_MIN_BINS = 8
_MAX_BINS = 1024  # a range of 0.5% of the rows then spans five bins
_ROWS_PER_BIN = 40  # of both samples; no narrower range could be significant
_QUANTILE_ROWS = 20_000  # of each sample, from which the bin edges are estimated
# The number of boxes in two variables grows with the square of the bin count. So the coarse bin count is proportional
# to sqrt(rows), within these limits, and the scan of pairs stays linear in the rows.
_COARSE_BINS_PER_SQRT_ROWS, _MIN_COARSE_BINS, _MAX_COARSE_BINS = 1 / 6, 16, 72


@dataclass(frozen=True, eq=False)
class PairBinning:
    """The bin of each row of `pair` in each variable. The source's rows come first."""

    pair: SamplePair
    codes: BinCodeArray
    """Each category has a bin, and so has each frequent value. A variable's last bin holds its missing values."""
    bin_counts: NDArray[np.intp]
    """For each variable, the total number of bins and the number of ordered bins."""

    @property
    def source_count(self) -> int:
        return len(self.pair.before)

    @cached_property
    def row_fractions(self) -> list[Float64Array]:
        """For each variable, the fraction of all rows in each bin."""
        return [
            np.bincount(codes, minlength=bin_count) / len(codes)
            for codes, bin_count in zip(self.codes, self.bin_counts[:, 0], strict=True)
        ]

    @cached_property
    def coarse(self) -> PairBinning:
        """The binning with adjacent bins merged, and with the rarer categories in one bin."""
        row_count = self.codes.shape[1]
        max_bins = int(np.clip(_COARSE_BINS_PER_SQRT_ROWS * row_count**0.5, _MIN_COARSE_BINS, _MAX_COARSE_BINS))
        codes, bin_counts = np.empty_like(self.codes), np.empty_like(self.bin_counts)
        for column, fractions in enumerate(self.row_fractions):
            is_ordered = self.bin_counts[column, 1] > 0
            if is_ordered:
                midpoint_quantiles = np.cumsum(fractions[:-1]) - fractions[:-1] / 2
                coarse_bins = np.unique((midpoint_quantiles * max_bins).astype(int), return_inverse=True)[1]
                coarse_bins = np.append(coarse_bins, coarse_bins[-1] + 1)
            else:
                frequency_ranks = np.argsort(np.argsort(-fractions, kind="stable"))
                coarse_bins = np.minimum(frequency_ranks, max_bins)
            codes[column] = coarse_bins.astype(np.uint16).take(self.codes[column])
            bin_counts[column] = coarse_bins.max() + 1, coarse_bins.max() * is_ordered
        return PairBinning(self.pair, codes, bin_counts)

    def get_row_fractions(self, span: BinRange) -> Float64Array:
        return self.row_fractions[span.column][span.first : span.stop]

    def pool_weights(self, stage: str) -> Float64Array:
        """Return the source's weights at `stage`, followed by the target's. Each sample sums to 1."""
        weights = self.pair.weightings[stage], self.pair.target_weight
        return np.concatenate(list(map(normalize_weights, weights)))

    def to_condition(self, span: BinRange) -> Condition:
        """Describe the values of the rows in the bins of `span`."""
        feature = self.pair.features[span.column]
        if span.stop == self.bin_counts[span.column, 0]:
            return Condition(feature.name)
        if feature.labels:
            return Condition(feature.name, categories=feature.labels[span.first : span.stop])
        values = self.pair.pool_column(span.column)[span.contains_rows(self.codes)]
        return Condition(feature.name, float(values.min()), float(values.max()), is_date=feature.dtype == "datetime")


def bin_pair(pair: SamplePair, n_jobs: int | None) -> PairBinning:
    row_count = sum(pair.row_counts)
    quantile_count = int(np.clip(row_count // _ROWS_PER_BIN, _MIN_BINS, _MAX_BINS))
    subsample = pair.limit_rows(_QUANTILE_ROWS)
    codes = np.empty((len(pair.features), row_count), np.uint16)
    bin_counts = []
    for column, feature in enumerate(pair.features):
        if feature.labels:
            cuts: Float64Array = np.arange(0.5, len(feature.labels) - 1, dtype=float)
        else:
            cuts = compute_quantile_cuts(subsample.pool_column(column), quantile_count, isolate=0.5 / quantile_count)
        codes[column] = assign_bins(pair.pool_column(column), cuts, n_jobs=n_jobs)
        bin_counts.append((len(cuts) + 2, 0 if feature.labels else len(cuts) + 1))
    return PairBinning(pair, codes, np.array(bin_counts, np.intp))


def match_box(spans: Sequence[BinRange], codes: BinCodeArray) -> RowMask:
    """Return a mask of the rows that lie in all of `spans`."""
    mask: RowMask = np.all([span.contains_rows(codes) for span in spans], axis=0)
    return mask
