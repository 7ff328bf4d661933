"""The readable summary of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from steelyard.model.metadata import Balance, ClippingStats, VariationSummary

_MAX_LISTED_TERMS = 3


@dataclass(frozen=True)
class StageSummary:
    """The summary of one stage.

    Attributes
    ----------
    learner : str
        The classifier, or the method of an exact fit.
    gain : float or None
        The reduction of the out-of-fold log loss against a constant, in nats per row. None for a reused stage.
    members : mapping of str to float
        The learners that the default classifier blends, with their coefficients.
    converged : bool
        Whether steelyard's solvers converged. A user's classifier gives its own warnings.
    """

    learner: str
    gain: float | None
    members: Mapping[str, float]
    converged: bool

    def __str__(self) -> str:
        parts = [self.learner]
        if self.members:
            parts[0] += f" ({', '.join(f'{name} {coefficient:.2f}' for name, coefficient in self.members.items())})"
        if self.gain is not None:
            parts.append(f"held-out gain {1e3 * self.gain:.1f} millinats")
        return ", ".join(parts + ([] if self.converged else ["NOT converged"]))


@dataclass(frozen=True, repr=False)
class FitSummary:
    """The summary of a fit, which is a reweighter's `fit_summary_`. Rows of weight zero are not counted.

    Attributes
    ----------
    n_rows, effective_rows : tuple
        The row count and the effective size, of the source and of the target. An exact target's rows are its cells.
    n_events : int
        The training events of both samples together. A row that is in both counts once.
    n_folds : int
        The number of folds, or 0 for an exact target.
    n_replicas : int
        The number of replicas.
    stages : mapping of str to StageSummary
        By stage.
    capped, balance : mapping
        By kind, the effect of the cap and of balancing.
    findings : tuple of str
        The fit's warnings and notes.
    seconds : float
        The duration, without reading the samples.
    deployed_differences : mapping of str to float
        By kind, sum |`source_weights` - `weights`| / sum |`source_weights`| over the training source.
    variations : mapping
        By name, the effect and the closure of each systematic variation.
    """

    n_rows: tuple[int, int]
    effective_rows: tuple[float, float]
    n_events: int
    n_folds: int
    n_replicas: int
    stages: Mapping[str, StageSummary]
    capped: Mapping[str, ClippingStats]
    balance: Mapping[str, Balance]
    findings: tuple[str, ...]
    seconds: float
    deployed_differences: Mapping[str, float] = field(default_factory=dict)
    variations: Mapping[str, VariationSummary] = field(default_factory=dict)

    @property
    def converged(self) -> bool:
        """Whether every stage converged."""
        return all(stage.converged for stage in self.stages.values())

    def __repr__(self) -> str:
        replicas = f", {self.n_replicas:,} replicas" if self.n_replicas else ""
        lines = {
            role: f"{n_rows:,} rows, effective size {size:,.0f}"
            for role, n_rows, size in zip(("source", "target"), self.n_rows, self.effective_rows, strict=True)
        }
        if not self.n_folds:
            size = self.effective_rows[1]
            precision = "known exactly" if size == float("inf") else f"effective size {size:,.0f}"
            lines["target"] = f"{self.n_rows[1]:,} cells, {precision}" if self.n_rows[1] else precision
        lines |= {f"{name} fit": str(stage) for name, stage in self.stages.items()}
        for kind, cap in self.capped.items():
            if cap.max_ratio is not None:
                removed = f"{cap.n_clipped:,} rows and {cap.removed_share:.1%} of the weight"
                lines[f"{kind} cap"] = f"{cap.max_ratio:.4g}, which clips {removed if cap.n_clipped else 'no row'}"
        for kind, balance in self.balance.items():
            unmatched = f"; not matched: {', '.join(list(balance.left)[:_MAX_LISTED_TERMS])}" if balance.left else ""
            unmatched += (
                f" and {len(balance.left) - _MAX_LISTED_TERMS} more" if len(balance.left) > _MAX_LISTED_TERMS else ""
            )
            lines[f"{kind} balance"] = (
                f"{len(balance.terms)} of {len(balance.terms) + len(balance.left)} terms, effective size "
                f"{balance.size_before:,.0f} to {balance.size_after:,.0f}{unmatched}"
            )
        for kind, difference in self.deployed_differences.items():
            lines[f"{kind} weights"] = f"source_weights and the deployed model differ by {difference:.1%} on average"
        lines |= {f"variation {name}": str(variation) for name, variation in self.variations.items()}
        title = f"Fit of {self.n_events:,} events in {self.n_folds} folds" if self.n_folds else "Exact fit"
        width = max(map(len, lines))
        return "\n  ".join(
            [
                f"{title}{replicas}, {self.seconds:.3g} s",
                *(f"{label:{width}}  {text}" for label, text in lines.items()),
                *self.findings,
            ]
        )
