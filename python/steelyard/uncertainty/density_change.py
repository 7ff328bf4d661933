"""A sample together with its systematic variations, as the input from which shifts are learned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from steelyard.data.sampling import RowSelection, sample_poisson, subsample_rows
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.model.graph import evaluate_changes
from steelyard.model.variations import Alternative, Shift

_MAX_OUTLIERS = 4  # rows whose factor is clipped, if it deviates by more than `_OUTLIER_RATIO` times any other's
_OUTLIER_RATIO = 3.0
_MEDIAN_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class DensityChange:
    """Rows with their nominal weights, and with those of one or more variations. Each set sums to about 1."""

    columns: Sequence[FloatArray]
    nominal: Float64Array
    varied: Float64Array
    """Of shape (outputs, rows)."""
    events: NDArray[np.intp]
    outputs: list[int]
    """The index of each variation among the outputs of the result."""
    has_same_rows: bool = False
    """Whether the variations change the weights alone. Otherwise each row has weight 0 in one of the samples."""

    def drop_unweighted_rows(self) -> DensityChange:
        """Drop the rows whose weights are all zero. Their values may be anything, and must not position a basis."""
        is_weighted = (self.nominal != 0) | self.varied.any(axis=0)
        return self if is_weighted.all() else self.select_rows(np.flatnonzero(is_weighted))

    def subsample_events(self, max_rows: int, rng: np.random.Generator) -> DensityChange:
        """Return a Poisson sample with Horvitz-Thompson weights. It favors the events that change most."""
        if len(self.nominal) <= max_rows:
            return self
        magnitude = np.abs(self.nominal) + np.abs(self.varied).mean(axis=0)
        importance = magnitude / magnitude.sum()
        for varied in self.varied:
            net_change = np.abs(np.bincount(self.events, varied - self.nominal))[self.events]
            importance += net_change / (net_change.sum() or 1) / len(self.varied)
        return self.select_rows(
            *sample_poisson(max_rows / importance.sum() * importance, rng, self.events, max_rows // 100)
        )

    def select_rows(self, rows: RowSelection, probabilities: FloatArray | float = 1.0) -> DensityChange:
        """Return `rows`, with their weights divided by their inclusion probabilities."""
        return replace(
            self,
            columns=[column[rows] for column in self.columns],
            nominal=self.nominal[rows] / probabilities,
            varied=self.varied[:, rows] / probabilities,
            events=self.events[rows],
        )

    def clip_outliers(self) -> DensityChange:
        """Clip a few extreme factors of weights, as scale weights have. Each would hide a small effect."""
        rows = np.flatnonzero(self.nominal)
        if not self.has_same_rows or len(rows) <= 2 * _MAX_OUTLIERS:
            return self
        varied = self.varied.copy()
        for weights in varied:
            factors, total = weights[rows] / self.nominal[rows], weights.sum()
            center = np.median(factors[subsample_rows(len(rows), _MEDIAN_ROWS)])
            limit = _OUTLIER_RATIO * np.partition(np.abs(factors - center), -1 - _MAX_OUTLIERS)[-1 - _MAX_OUTLIERS]
            weights[rows] = self.nominal[rows] * factors.clip(center - limit, center + limit)
            weights *= total / weights.sum()
        return replace(self, varied=varied)

    def remove_factors(
        self, stage: str, outputs: Sequence[Alternative], shifts: Sequence[Shift], n_jobs: int | None
    ) -> DensityChange:
        """Return the change that remains once `outputs`, which are those of all changes, have varied `stage`."""
        alternatives = [outputs[index] for index in self.outputs]
        log_factors = evaluate_changes(stage, alternatives, shifts, list(self.columns), n_jobs)
        return replace(self, varied=self.varied * np.exp(-log_factors))

    def compute_dispersions(self) -> Float64Array:
        """Return each output's variance of the score per unit of H, if its changes of whole events were all noise."""
        squares = [np.sum(np.bincount(self.events, varied - self.nominal) ** 2) for varied in self.varied]
        return np.asarray(squares / np.abs(self.nominal.sum() + self.varied.sum(axis=1)))

    def assign_halves(self, rng: np.random.Generator) -> NDArray[np.intp]:
        """Return 0 or 1 for each row, at random by event."""
        return rng.permutation(np.arange(self.events.max() + 1) % 2)[self.events]
