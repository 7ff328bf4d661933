"""A fitted reweighter's ratios of source rows, and the parts of the target outside the source's support."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from steelyard.data.names import Name
from steelyard.data.sample import Sample
from steelyard.estimators.base import BaseReweighter
from steelyard.kernels.arrays import Float64Array, hash_rows
from steelyard.model.graph import combine_logits

# Under the null hypothesis, the target's fraction beyond the source's range is about this many of the largest weights.
_NULL_TAIL_ROWS = 3
_MAX_NULL_TAIL_FRACTION = 0.02  # a larger fraction is significant, however large those weights are


@dataclass(frozen=True)
class ExtrapolationRegion:
    """A region that has a significant fraction of the target and no source rows."""

    fraction: float
    distance: float = 0.0
    """The median distance from the source's range, in standard deviations of the source."""
    column: Name | None = None


def compute_ratios(reweighter: BaseReweighter, source: Sample) -> tuple[Float64Array, Float64Array]:
    """Return each row's joint ratio, and that ratio before the cap and the balance.

    The ratios of the training source are out of fold, and the first is balanced.
    """
    model, record = reweighter.model_, reweighter.training_
    spec = model.get_ratio_spec("joint")
    uncapped_spec = replace(spec, max_ratio=None)
    encoded = model.schema.encode_sample(source)
    if record is not None and np.array_equal(record.get_row_hashes(), hash_rows(encoded.columns)):
        return reweighter.source_ratio(kind="joint"), combine_logits(uncapped_spec, record.logits)
    encoded.require_known_values()  # so unknown="one" applies only to rows of weight zero
    uncapped = replace(model, ratio_specs={"joint": uncapped_spec}).predict(
        source.table, source.get_weights(), output="ratio", kind="joint", unknown="one", n_jobs=reweighter.n_jobs
    )
    return np.minimum(uncapped, spec.max_ratio or np.inf), uncapped


def find_uncovered_tails(source: Sample, target: Sample, weight: Float64Array) -> Iterator[ExtrapolationRegion]:
    """Yield, for each feature, the target's values outside the source's range or set of categories.

    `weight` has the final weight of each source row of nonzero prior.
    """
    target_weight = target.get_weights()
    max_weight_fraction = np.abs(weight).max() / (np.abs(weight).sum() or 1)
    null_fraction = min(_NULL_TAIL_ROWS * max_weight_fraction, _MAX_NULL_TAIL_FRACTION + _NULL_TAIL_ROWS / len(weight))
    for feature, source_column, target_column in zip(
        source.schema.features, source.columns, target.columns, strict=True
    ):
        source_values = source_column[source.nonzero_rows]
        source_values = source_values[np.isfinite(source_values)].astype(np.float64)
        is_finite = np.isfinite(target_column)
        distance = unseen_fraction = 0.0
        if feature.n_codes or not len(source_values):
            categories, counts = np.unique(source_values, return_counts=True)
            is_outside = ~np.isin(target_column, categories)
            # The population's fraction of unseen values is about the sample's fraction of singletons (Good 1953).
            unseen_fraction = np.count_nonzero(counts == 1) / len(weight)
        else:
            excess = np.maximum(source_values.min() - target_column, target_column - source_values.max())
            is_outside = excess > 0
            is_measurable = is_outside & is_finite & (target_weight != 0)
            if is_measurable.any() and np.ptp(source_values):
                distance = float(np.median(excess[is_measurable]) / source_values.std())
        is_outside = np.where(is_finite, is_outside, len(source_values) == len(weight))
        fraction = target_weight[is_outside].sum() / target_weight.sum() - null_fraction - unseen_fraction
        yield ExtrapolationRegion(max(0.0, float(fraction)), distance, feature.name)
