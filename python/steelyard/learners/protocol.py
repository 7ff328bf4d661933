"""The `Learner` protocol: its input, a two-class problem with folds, and its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from steelyard.data.sampling import RowSelection
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import ModelNode, Sum


@dataclass(frozen=True, eq=False)
class ClassificationData:
    """Encoded rows with their labels, weights and folds. Class 0 is the source, and class 1 the target."""

    X: FloatArray
    """The features, of shape (rows, features), with NaN for a missing value."""
    y: NDArray[np.float32]
    """The fraction of each row's weight that is in class 1: 0 or 1, or a soft label for a row in both classes."""
    weight: FloatArray | None
    """Weights with mean 1, or None if all are equal."""
    fold: NDArray[np.uint8]
    n_folds: int
    features: tuple[Feature, ...]
    events: NDArray[np.intp] | None = None
    """Each row's event index, or None if all rows are independent. The rows of an event have the same fold."""
    held_out: Float64Array | float = 0.0
    """Each row's out-of-fold log ratio. Before a fit it is 0, the constant model."""
    signed_weight: FloatArray | None = None
    """After a fit, `weight` with the original signs, if negative weights were removed for the learner."""
    inclusion_probability: FloatArray | None = None
    """Each row's inclusion probability, if these rows are a subsample and the ratio was recounted over all rows."""
    logit_cache: dict[ModelNode, Float64Array] = field(default_factory=dict, repr=False)
    """The results of `compute_logits`, with NaN for the rows that were not requested."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: RowSelection) -> ClassificationData:
        """Return the selected rows."""
        arrays: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays, logit_cache={})

    def compute_logits(self, part: ModelNode, rows: RowSelection, n_jobs: int | None) -> Float64Array:
        """Evaluate `part` at `rows`. Several steps of a fit need overlapping rows, and each is evaluated only once."""
        if part not in self.logit_cache:
            logits = self.logit_cache[part] = np.full(len(self), np.nan)
            logits[rows] = evaluate_logits(part, [column[rows] for column in self.X.T], n_jobs=n_jobs)
        elif (is_missing := np.isnan((logits := self.logit_cache[part])[rows])).any():
            missing = np.arange(len(self))[rows][is_missing]
            logits[missing] = evaluate_logits(part, [column[missing] for column in self.X.T], n_jobs=n_jobs)
        return np.array(logits[rows])

    def get_weights(self) -> FloatArray:
        return np.broadcast_to(np.float32(1), len(self)) if self.weight is None else self.weight

    @cached_property
    def base_logit(self) -> float:
        """The log odds of the classes. A classifier's logit is the log density ratio plus this."""
        if self.weight is None:
            target_sum = np.sum(self.y, dtype=float)
            return float(np.log(target_sum / (len(self) - target_sum)))
        source_sum = np.sum(self.weight * (1 - self.y), dtype=float)
        return float(np.log(np.sum(self.weight * self.y, dtype=float) / source_sum))


@dataclass(frozen=True, eq=False)
class CrossFit:
    """A fitted log density ratio: the model to deploy, and its out-of-fold value at each training row."""

    part: ModelNode
    held_out: Float64Array
    warnings: tuple[str, ...] = ()
    """Warnings for the report, about problems that only the fit can detect."""
    member_weights: Mapping[str, float] = field(default_factory=dict)
    """The coefficient of each member of a blend."""
    converged: bool = True
    learner: str = "given"
    """The learner's name. `TrainingSet` sets this and the next two fields."""
    gain: float | None = None
    """The reduction in log loss per row that `held_out` achieves over a constant."""
    training_data: ClassificationData | None = None
    """The source's and then the target's training rows. None unless the stage was learned from two samples."""
    out_of_fold_part: ModelNode | None = None
    """If unsampled rows were counted too: the out-of-fold model, which reads the fold as an extra column."""
    new_row_factor: float | None = None
    """The mean ratio of `part` on new source rows over that of `held_out`, if the learner can compute it."""

    def select_rows(self, rows: RowSelection, offset: float = 0.0) -> CrossFit:
        """Return the fit with `held_out` indexed by `rows`, and with `offset` added to the log ratio."""
        part = Sum((self.part,), (1.0,), offset) if offset else self.part
        return replace(self, part=part, held_out=self.held_out[rows] + offset)


@dataclass(frozen=True)
class LearnerTags:
    """The input that a learner accepts, and the kind of model that it deploys."""

    signed_weights: bool = False
    """Whether it accepts negative weights."""
    soft_labels: bool = False
    """Whether it accepts labels between 0 and 1."""
    averages_folds: bool = False
    """Whether it deploys the average of the fold models, as opposed to a refit on all rows."""
    effort: Literal["default", "fast"] = "fast"
    """The `effort` of a `RatioClassifier` that is accurate enough to correct this learner's drift."""


class Learner(Protocol):
    """Fits one stage. `RatioClassifier` and `HistogramClassifier` are learners; `ExternalLearner` wraps any other."""

    @property
    def name(self) -> str: ...

    @property
    def learner_tags(self) -> LearnerTags: ...

    def cross_fit(self, data: ClassificationData, seed: int, n_jobs: int | None) -> CrossFit:
        """Learn the log ratio of class 1 to class 0 on the folds of `data`. It excludes `data.base_logit`."""
