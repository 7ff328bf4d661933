"""The measurements of a closure report, and the type of its findings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from steelyard.data.names import Name
from steelyard.diagnostics.checks.conditional import SliceClosure, Spectrum
from steelyard.diagnostics.checks.contingency import ContingencyTable
from steelyard.diagnostics.checks.differences import Difference
from steelyard.diagnostics.checks.drivers import Driver
from steelyard.diagnostics.checks.event_weights import EventWeightSummary
from steelyard.diagnostics.checks.joint import Auc, Correlation
from steelyard.diagnostics.checks.overlap import UncoveredRegion
from steelyard.diagnostics.checks.variables import FeatureClosure
from steelyard.diagnostics.checks.variations import VariationEffect
from steelyard.diagnostics.checks.weights import WeightSummary
from steelyard.diagnostics.checks.yields import Yields
from steelyard.diagnostics.formatting import format_name
from steelyard.model.metadata import Balance, NoiseEstimate

type RatioPanel = Literal["source/target", "target/source"]
type Level = Literal["fail", "warn", "note"]
PROBLEM_LEVELS: tuple[Level, ...] = ("fail", "warn")  # those that change the verdict


@dataclass(frozen=True)
class Finding:
    """One conclusion of a report.

    Attributes
    ----------
    level
        The severity: "fail", "warn" or "note".
    text
        The conclusion, and what to do about it.
    """

    level: Level
    text: str


def get_severity_rank(level: Level | None) -> int:
    """Return a sort key that puts the most severe level first."""
    return (*PROBLEM_LEVELS, "note").index(level or "note")


@dataclass(frozen=True)
class FitDiagnostics:
    """The diagnostics of the evaluated ratio that only a fitted model can provide.

    Attributes
    ----------
    kind
        The kind of the ratio.
    tested_kind
        How `kind` is tested: as the "joint", "conditional" or "marginal" ratio.
    normalize
        The sample whose yield the weights should have, or None.
    outside
        The fraction of the source's rows outside the training range, for each variable that has any.
    far_outside
        The training range of each variable in which that fraction is far higher than sampling explains.
    noise
        The noise estimate of the noisiest stage.
    balance
        The result of balancing, if these are the samples on which the weights were balanced.
    """

    kind: str
    tested_kind: str
    normalize: str | None
    outside: Mapping[Name, float]
    far_outside: Mapping[Name, str]
    noise: NoiseEstimate | None
    balance: Balance | None


@dataclass(frozen=True, eq=False, repr=False)
class Measurements:
    """The results of all checks, from which the findings and the verdict are derived.

    Attributes
    ----------
    features
        The closure of each variable, by name.
    drivers
        The features by their fraction of the shift before reweighting, the strongest first.
    differences_before, differences
        The regions where the samples differ most, before and after reweighting.
    leading_pair
        The contingency table of the two strongest drivers.
    auc_before, auc
        The classifier two-sample test, before and after reweighting.
    correlation_before, correlation
        The pair of variables whose correlation differs most, before and after reweighting.
    slices
        The closure of each x variable in each slice of each z variable.
    sliced
        The contingency tables of z variables, each against the x variable that closes worst in its slices.
    spectra
        The effect of the conditional ratio on each z variable.
    weights
        The distribution of the weights.
    yields
        The sums of the weights.
    event_weights
        The closure of the event weights if the rows are objects, or else None.
    variations
        The effect and the closure of each systematic variation, by name.
    uncovered
        The fraction of the target outside the source's support.
    regions
        The uncovered regions of single variables, the largest first.
    joint_region
        The main uncovered region, if a combination of variables shows more than single variables do.
    reweighted
        Whether there is a ratio. Without one, "after" repeats "before".
    basis
        The origin of the ratios: "out-of-fold", "in-sample", "new rows", or "given" to `closure`.
    exact_target
        Whether the target has no sampling error.
    fit
        The diagnostics of the fitted model, or None for `closure`.
    n_replicas
        The number of replicas in the uncertainty bands.
    max_ks, max_auc, labels, units, ratio_panel
        The options, as in `closure`.
    record
        The samples, the settings and the version, by heading.
    """

    features: Mapping[Name, FeatureClosure]
    drivers: tuple[Driver, ...]
    differences_before: tuple[Difference, ...]
    differences: tuple[Difference, ...]
    leading_pair: ContingencyTable | None
    auc_before: Auc
    auc: Auc
    correlation_before: Correlation | None
    correlation: Correlation | None
    slices: tuple[SliceClosure, ...]
    sliced: tuple[ContingencyTable, ...]
    spectra: tuple[Spectrum, ...]
    weights: WeightSummary
    yields: Yields
    event_weights: EventWeightSummary | None
    variations: Mapping[str, VariationEffect]
    uncovered: float
    regions: tuple[UncoveredRegion, ...]
    joint_region: UncoveredRegion | None
    reweighted: bool
    basis: str
    exact_target: bool
    fit: FitDiagnostics | None
    n_replicas: int
    max_ks: float
    max_auc: float
    labels: Mapping[Name, str]
    units: Mapping[Name, str]
    ratio_panel: RatioPanel
    record: Mapping[str, str]

    @property
    def ess(self) -> float:
        """Kish's effective size of the reweighted source, in events."""
        return self.weights.ess

    @property
    def design_effect(self) -> float:
        """The largest design effect of any variable: the number of rows that count as one because of their events."""
        return max(feature.after.design_effect for feature in self.features.values())

    @property
    def stage_labels(self) -> dict[str, str]:
        """The display name of each weighting that tables and plots show."""
        if not self.reweighted:
            return {"after": "as given"}
        has_stage1 = next(iter(self.features.values())).stage1 is not None
        return {"before": "before"} | ({"stage1": "stage 1"} if has_stage1 else {}) | {"after": "after"}

    def format_axis_label(self, name: Name) -> str:
        """Return a variable's label, or else its name, followed by its unit."""
        return self.labels.get(name, format_name(name)) + (f" [{self.units[name]}]" if name in self.units else "")
