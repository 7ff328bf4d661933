"""Sum the weights before and after reweighting, in total and by dataset."""

import math
from dataclasses import dataclass, replace

import numpy as np

from steelyard.data.sample import Sample
from steelyard.diagnostics.checks.pair import RowIndex, select_events
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray
from steelyard.stats.events import sum_by_event


@dataclass(frozen=True)
class Yield:
    """The sum of the weights of one sample or dataset.

    Attributes
    ----------
    name
        "source", "target" or a dataset's name.
    n_rows
        The number of rows whose weight is not zero.
    before, after
        The yield before and after reweighting. `after` is NaN for the target, and without a ratio.
    before_error, after_error
        Their Poisson errors, summed by event.
    datasets
        The yield of each dataset, if the sample has several.
    """

    name: str
    n_rows: int
    before: float
    before_error: float
    after: float
    after_error: float
    datasets: tuple[Yield, ...] = ()


@dataclass(frozen=True)
class Yields:
    """The yields of both samples.

    Attributes
    ----------
    source, target
        The yield of each sample.
    fit_error
        The standard deviation of `source.after` over the replicas, or NaN if it was not estimated.
    """

    source: Yield
    target: Yield
    fit_error: float

    @property
    def predicted_error(self) -> float:
        """The total error of `source.after`, from counting and from the fit."""
        return math.hypot(self.source.after_error, 0.0 if math.isnan(self.fit_error) else self.fit_error)

    @property
    def sigmas(self) -> float:
        """The reweighted source's yield minus the target's, in standard errors."""
        return (self.source.after - self.target.before) / math.hypot(self.predicted_error, self.target.before_error)


def sum_weights(sample: Sample) -> float:
    return float(sample.table.n_rows if sample.weight is None else sample.weight.sum())


def measure_yield(
    role: str, sample: Sample, normalized_weight: Float64Array, factor: FloatArray | None, events: IntegerArray | None
) -> Yield:
    """Return the yield of `sample` and of its datasets, with the weights multiplied by `factor` after reweighting.

    The three arrays have an entry for each row whose weight is not zero.
    """
    total = sum_weights(sample)

    def sum_with_error(weight: Float64Array, rows: RowIndex) -> tuple[float, float]:
        event_weight = sum_by_event(weight, select_events(events, rows))
        return float(event_weight.sum()) * total, math.sqrt(np.einsum("i,i", event_weight, event_weight)) * total

    def measure_rows(name: str, rows: RowIndex) -> Yield:
        weight = normalized_weight[rows]
        after = (math.nan, math.nan) if factor is None else sum_with_error(weight * factor[rows], rows)
        return Yield(name, len(weight), *sum_with_error(weight, rows), *after)

    result = measure_rows(role, slice(None))
    if (datasets := sample.table.dataset_names) is None:
        return result
    codes = datasets.codes[sample.nonzero_rows]
    by_dataset = tuple(measure_rows(name, codes == code) for code, name in enumerate(datasets.values))
    return replace(result, datasets=by_dataset)
