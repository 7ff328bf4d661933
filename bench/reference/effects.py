"""Systematic effects with a known size and shape, for any simulated problem.

An effect multiplies a sample's density by exp(size * shape(row)). Each shape is bounded, and has mean 0 and variance 1
in the target. It reads the normal scores of two columns, so it suits a problem of any scale.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

REFERENCE_ROWS = 100_000
SHAPES = {
    "slope": lambda first, _: first,
    "turn-on": lambda first, _: np.tanh(2 * first - 1),
    "peak": lambda first, _: np.exp(-2 * (first - 0.3) ** 2),
    "product": lambda first, second: np.tanh(first) * np.tanh(second),
    "diagonal": lambda first, second: np.tanh(first - second),
}


@dataclass(frozen=True)
class Effect:
    """A change of the sample `label`, 0 for the source and 1 for the target. `reference` has rows of both."""

    label: int
    size: float
    shape: str
    columns: tuple[int, int]
    reference: tuple[np.ndarray, np.ndarray]

    def compute_factors(self, rows):
        """Return the varied density over the nominal one."""
        in_source, in_target, values = map(self._evaluate_shape, (*self.reference, rows))
        slope = self.size / in_target.std()
        return np.exp(slope * values) / np.exp(slope * (in_source, in_target)[self.label]).mean()

    def compute_log_change(self, rows):
        """Return the true change of the log ratio."""
        return (2 * self.label - 1) * np.log(self.compute_factors(rows))

    def sample_rows(self, problem, row_count, rng):
        """Draw new rows from the varied density, by rejection."""
        candidates = problem.sample(self.label, 12 * row_count, rng)
        factors = self.compute_factors(candidates)
        accepted = candidates[rng.random(len(factors)) < factors / factors.max()]
        assert len(accepted) >= row_count
        return accepted[:row_count]

    def _evaluate_shape(self, rows):
        scores = []
        for column in self.columns:
            reference = np.sort(self.reference[1][:, column])
            ranks = sum(np.searchsorted(reference, rows[:, column], side) for side in ("left", "right")) / 2
            scores.append(ndtri((ranks / len(reference)).clip(0.001, 0.999)))
        return SHAPES[self.shape](*scores)


def draw_effects(problem, sizes, rng):
    """Return an effect of each size, on random columns. Ten effects have every shape in both samples."""
    reference = tuple(problem.sample(label, REFERENCE_ROWS, rng) for label in (0, 1))
    shapes = list(rng.permutation(list(SHAPES)))
    return [
        Effect(index % 2, size, shapes[index % 5], tuple(rng.permutation(reference[0].shape[1])[:2]), reference)
        for index, size in enumerate(sizes)
    ]
