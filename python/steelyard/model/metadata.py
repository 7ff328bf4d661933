"""What a model records about its fit, its card and its training samples. None of it changes a ratio.

These dataclasses are stored in model files, so the order of their fields must match `codec.LAYOUTS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Float64Array

QUANTILE_SCORES = np.linspace(-3.0, 3.0, 41)
"""The standard normal scores at which a `RowDistribution` has its quantiles."""


@dataclass(frozen=True)
class ClippingStats:
    """The effect of `max_ratio` on the out-of-fold ratios of the training source.

    Attributes
    ----------
    max_ratio
        The cap on the ratio, or None.
    n_clipped
        The number of rows whose ratio exceeds the cap.
    removed
        The sum of prior * (ratio - max_ratio) over those rows.
    removed_share
        `removed` divided by the sum of prior * ratio without the cap.
    """

    max_ratio: float | None
    n_clipped: int
    removed: float
    removed_share: float


@dataclass(frozen=True)
class Balance:
    """The effect of balancing on the out-of-fold weights of the training source.

    Attributes
    ----------
    terms
        The matched terms, such as "age" for a mean and "sex = f" for a category's fraction.
    columns
        The columns and expressions that the terms belong to.
    left
        The unmatched terms, largest first, each with (mean - target mean) / pooled standard deviation.
    size_before, size_after
        The effective sample size of the weights before and after balancing.
    is_exact
        False for `balance="auto"`, which matches `terms` only to within their statistical error.
    """

    terms: tuple[str, ...]
    columns: tuple[str | int, ...]
    left: Mapping[str, float]
    size_before: float
    size_after: float
    is_exact: bool = True


@dataclass(frozen=True)
class CardNotes:
    """The settings of a card that serve as defaults when the model is applied.

    Parameters
    ----------
    kind
        The default kind of ratio.
    normalize
        The default yield of the weights: "source", "target" or None.
    weights, cuts
        The weight expression and the cut of each role, "source" and "target".
    na
        The missing-value markers of each role. Without them, a marker such as -999 would be read as a number.
    objects, define
        The object collection and the column definitions that all of the source's datasets have in common.
    stage1
        In a saved Stage 1, its card settings as JSON values.
    object_combination
        The default rule that combines the factors of an event's objects into the event's weight.
    target_define
        The definitions that all of the target's datasets have in common, or None if they equal `define`.
    object_cut
        The source's cut on objects. Objects that fail it get no factor.

    Examples
    --------
    >>> import steelyard as sy
    >>> sy.CardNotes(kind="conditional", normalize="target").normalize
    'target'
    """

    kind: str | None = None
    normalize: str | None = "source"
    weights: Mapping[str, str | None] = field(default_factory=dict)
    cuts: Mapping[str, str | None] = field(default_factory=dict)
    na: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    objects: str | None = None
    define: Mapping[str, str] = field(default_factory=dict)
    stage1: Mapping[str, Any] = field(default_factory=dict)
    object_combination: str | None = None
    target_define: Mapping[str, str] | None = None
    object_cut: str | None = None

    def __post_init__(self) -> None:
        if self.normalize not in ("source", "target", None):
            raise ValueError(f"normalize must be 'source', 'target' or None, got {self.normalize!r}")

    def get_definitions(self, role: str) -> Mapping[str, str]:
        """Return the column definitions of `role`, "source" or "target"."""
        return self.target_define if role == "target" and self.target_define is not None else self.define


@dataclass(frozen=True)
class Sketch:
    """A count sketch of a sample's rows. It does not depend on their order, and no row can be recovered from it."""

    n_rows: int
    effective_rows: float
    repeated: float
    """The fraction of rows that have a duplicate, which estimates the probability that a new row equals one of them."""
    signs: str
    """The sign of each counter, in hexadecimal. Each row adds 1 or -1 to the counter that its hash selects."""


@dataclass(frozen=True)
class NoiseEstimate:
    """The variance of a stage's log ratio that is sampling noise of the training rows, measured on held-out rows."""

    variance: float
    error: float


@dataclass(frozen=True, eq=False)
class RowDistribution:
    """A Gaussian copula of a sample's encoded features, from which an export samples realistic rows."""

    quantiles: Float64Array
    """Of each feature's finite values, with shape (features, `QUANTILE_SCORES`)."""
    missing_fractions: Float64Array
    loadings: NDArray[np.float32]
    """Of shape (features, factors). Off its diagonal, loadings @ loadings.T is the correlation of the normal scores."""

    def __post_init__(self) -> None:
        shapes = self.quantiles.shape, self.missing_fractions.shape, self.loadings.shape[:-1]
        width = self.missing_fractions.size
        if shapes != ((width, len(QUANTILE_SCORES)), (width,), (width,)):
            raise ValueError(f"a row distribution cannot have arrays of shapes {shapes}")


@dataclass(frozen=True)
class Provenance:
    """Summaries of the training samples, from which a report detects whether its rows were trained on."""

    source: Sketch
    target: Sketch | None
    """None if the target was not a sample."""
    noise: Mapping[str, NoiseEstimate]
    """By stage."""
    distribution: RowDistribution | None = field(default=None, compare=False)
    """That of the source. None in a file of format 2."""


@dataclass(frozen=True)
class PairedClosure:
    """The test of whether a variation changes the reweighted source as the target changes. Each entry is by feature.

    A size is the rms relative change of a feature's bins, without its sampling noise.
    """

    required_change: tuple[float, ...]
    """The size of the change that the variation's ratio must make."""
    residual: tuple[float, ...]
    """The size of the error of that change."""
    noise: tuple[float, ...]
    """The rms sampling noise of `residual`."""
    p_value: tuple[float, ...]
    """That of a `residual` of zero."""


@dataclass(frozen=True)
class VariationSummary:
    """The effect and the closure of a systematic variation, on the samples of its fit.

    Attributes
    ----------
    rms_change
        The rms relative change of the joint weights of the nominal source, at equal priors and equal yield.
    source_yield_change, target_yield_change
        The relative change of each sample's yield.
    target_weight
        The weight expression of the variation's target: "1" if it is unweighted, and None if it has no expression.
    closure
        The paired test of the joint ratio, or None for an exact target.
    """

    rms_change: float
    source_yield_change: float
    target_yield_change: float
    target_weight: str | None
    closure: PairedClosure | None

    def __str__(self) -> str:
        closure = f"residual {max(self.closure.residual):.2%}" if self.closure else "solved exactly"
        yields = f"source yield {self.source_yield_change:+z.2%}, target yield {self.target_yield_change:+z.2%}"
        return f"{self.rms_change:.2%} rms, {yields}, {closure}"


@dataclass(frozen=True)
class FitMetadata:
    """The parameters and results of a fit that reports and later calls use."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The estimator's parameters as JSON values, except for the classifiers."""
    classifiers: Mapping[str, str] = field(default_factory=dict)
    """The `repr` of each user-supplied classifier, by parameter name."""
    target_weighted: bool = False
    source_events: int | None = None
    """The number of independent source events in training, if known."""
    capped: Mapping[str, ClippingStats] = field(default_factory=dict)
    """By kind."""
    balance: Mapping[str, Balance] = field(default_factory=dict)
    """By kind, for the balanced kinds."""
    variants: Mapping[str, str] = field(default_factory=dict)
    """The base kind of each named variant."""
    warnings: tuple[str, ...] = ()
    """Problems that the fit detected. Each prevents the verdict "pass" in a report."""
    info_messages: tuple[str, ...] = ()
    """Conditions that the fit detected and handled."""
    card: CardNotes = field(default_factory=CardNotes)
    provenance: Provenance | None = None
    """None in a file of format 1."""
    variations: Mapping[str, VariationSummary] = field(default_factory=dict)
    """By the name of the systematic variation."""

    def get_base_kind(self, kind: str) -> str:
        """Resolve a variant's name to "joint", "marginal", "conditional" or "custom"."""
        return self.variants.get(kind, kind)
