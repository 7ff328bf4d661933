"""The regression example of Sugiyama, Krauledat and Mueller, JMLR 8 (2007) 985-1005.

A straight line is fitted to y = sin(pi x) / (pi x) + noise, on a source near x = 1, for a target near x = 2.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from steelyard.cards.output_directory import lock_directory, stage_outputs
from steelyard.kernels.arrays import Float64Array
from steelyard.learners.newton import fit_logistic
from steelyard.shift.estimators import CovariateShiftRegressor
from steelyard.stats.least_squares import LeastSquaresFit, wls

NOISE = 0.25
_SOURCE, _TARGET = (1, 0.5, 150), (2, 0.25, 100)  # mean, standard deviation, rows
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(30)
_QUADRATURE_X = _TARGET[0] + _TARGET[1] * _QUADRATURE_NODES
_SOURCE_COLOR, _TARGET_COLOR, _WEIGHTED_COLOR = "#0072B2", "#D55E00", "#009E73"
_GRID = np.linspace(-0.5, 3, 200)
_FIT_LABELS = {
    "unweighted": "Unweighted",
    "logistic": "Weighted by logistic regression",
    "default": "CovariateShiftRegressor()",
    "on_target": "Given the target's labels",
}


@dataclass(frozen=True, eq=False)
class ShiftedSamples:
    """The source and the target sample of one run."""

    x: Float64Array
    y: Float64Array
    x_target: Float64Array
    y_target: Float64Array
    """Used only by the reference fit `on_target`."""


@dataclass(frozen=True, eq=False)
class Reproduction:
    """The samples of one run, and the fits that are compared on them."""

    samples: ShiftedSamples
    logistic_ratio: Float64Array
    unweighted: LeastSquaresFit
    logistic: LeastSquaresFit
    default: CovariateShiftRegressor
    on_target: LeastSquaresFit


def generate_samples(seed: int) -> ShiftedSamples:
    rng = np.random.default_rng(seed)
    x, x_target = rng.normal(*_SOURCE), rng.normal(*_TARGET)
    return ShiftedSamples(x, rng.normal(np.sinc(x), NOISE), x_target, rng.normal(np.sinc(x_target), NOISE))


def compute_exact_ratio(x: Float64Array) -> Float64Array:
    """Compute the ratio of the normal densities of the target and the source."""
    ratio: Float64Array = 2 * np.exp(-6 * x**2 + 28 * x - 30)
    return ratio


def _fit_logistic_ratio(samples: ShiftedSamples) -> Float64Array:
    """Return the uncapped odds of an almost unpenalized logistic regression, at each source row."""
    x = np.concatenate([samples.x, samples.x_target])
    sizes = [len(samples.x), len(samples.x_target)]
    design = np.column_stack([np.ones(len(x)), x])
    weight = np.repeat(np.divide(len(x) / 2, sizes), sizes)  # with equal class weights, the odds are the ratio
    fit = fit_logistic(design, np.repeat([0.0, 1.0], sizes), weight, np.full(2, 1e-4))
    ratio: Float64Array = np.exp(design[: sizes[0]] @ fit.coefficients)
    return ratio


def compute_target_error(model: Any) -> Any:
    """Compute the expected squared error on a new target row, including noise, by Gauss-Hermite quadrature."""
    residuals = model.predict(_QUADRATURE_X) - np.sinc(_QUADRATURE_X)
    return residuals**2 @ _QUADRATURE_WEIGHTS / _QUADRATURE_WEIGHTS.sum() + NOISE**2


def fit_optimal_line() -> LeastSquaresFit:
    """Fit the line that minimizes the target error."""
    return wls(_QUADRATURE_X, np.sinc(_QUADRATURE_X), _QUADRATURE_WEIGHTS)


def run_experiment(seed: int) -> Reproduction:
    """Generate the samples for `seed`, and fit a line with each method."""
    samples = generate_samples(seed)
    ratio = _fit_logistic_ratio(samples)
    return Reproduction(
        samples,
        ratio,
        unweighted=wls(samples.x, samples.y),
        logistic=wls(samples.x, samples.y, ratio),
        default=CovariateShiftRegressor().fit(samples.x, samples.y, X_target=samples.x_target),
        on_target=wls(samples.x_target, samples.y_target),
    )


def run_demo(directory: Path, print_message: Callable[[str], None] = print, *, run_count: int = 50) -> None:
    """Print the target errors, and write the figures of the first run to `directory`.

    The error from 150 rows is noisy, so the table also gives the mean over `run_count` seeds.
    """
    results = [run_experiment(seed) for seed in range(run_count)]
    errors = {
        label: [compute_target_error(getattr(result, name)) for result in results]
        for name, label in _FIT_LABELS.items()
    }
    errors["Best possible"] = [compute_target_error(fit_optimal_line())]
    print_message(
        f"{'Squared error of a straight line on the target':48}{'In the figures':>14}  Mean of {run_count} runs"
    )
    for label, values in errors.items():
        print_message(f"  {label:46}{values[0]:14.3f}{np.mean(values):17.3f}")
    print_message(f"Noise alone accounts for {NOISE**2}.\n")

    figures = {f"sugiyama-{name}.png": figure for name, figure in _plot_figures(results[0]).items()}
    with lock_directory(directory), stage_outputs(directory, list(figures), [], overwrite=True) as staging_directory:
        for name, figure in figures.items():
            figure.savefig(staging_directory / name, dpi=100)
    for name in figures:
        print_message(f"Wrote {directory / name}")


def _plot_figures(result: Reproduction) -> dict[str, Figure]:
    samples = result.samples
    return {
        "samples": _plot_fits(samples, "One function, two samples", [], is_labeled=True),
        "unweighted": _plot_fits(
            samples, "The unweighted fit misses the target", [(result.unweighted, "Unweighted", _SOURCE_COLOR)]
        ),
        "weighted": _plot_fits(
            samples,
            "Weighted by logistic regression (marker area shows weight)",
            [(result.logistic, "Weighted", _WEIGHTED_COLOR)],
            sizes=4 + 200 * result.logistic_ratio / result.logistic_ratio.max(),
        ),
        "labelled": _plot_fits(
            samples,
            "Beside a fit to labelled target rows",
            [
                (result.logistic, "Weighted source", _WEIGHTED_COLOR),
                (result.on_target, "Labelled target", _TARGET_COLOR),
            ],
            is_labeled=True,
        ),
        "iwcv": _plot_cross_validation(samples, result.default),
    }


def _make_figure() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    return figure, figure.add_subplot()


def _plot_fits(
    samples: ShiftedSamples,
    title: str,
    lines: list[tuple[LeastSquaresFit, str, str]],
    *,
    sizes: Float64Array | float = 10,
    is_labeled: bool = False,
) -> Figure:
    """Plot both samples, and a line for each (fit, label, color) in `lines`."""
    figure, ax = _make_figure()
    ax.plot(_GRID, np.sinc(_GRID), color="0.3", linewidth=1, linestyle=":", label="sin(πx) / (πx)")
    scatter_source = partial(ax.scatter, color=_SOURCE_COLOR, alpha=0.5, linewidths=0)
    scatter_source(samples.x, samples.y, s=sizes)
    scatter_source([], [], s=10, label="Source")  # a legend marker of fixed size
    ax.scatter(
        samples.x_target,
        samples.y_target,
        s=12,
        color=_TARGET_COLOR,
        alpha=0.6,
        marker="x",
        linewidths=0.8,
        label="Target" if is_labeled else "Target (y hidden from the fit)",
    )
    for fit, label, color in lines:
        ax.plot(_GRID, fit.predict(_GRID), color=color, label=f"{label}: target error {compute_target_error(fit):.3f}")
    ax.set(title=title, xlabel="x", ylabel="y", xlim=_GRID[[0, -1]], ylim=(-1.1, 1.9))
    ax.legend(loc="upper right", fontsize="small")
    return figure


def _plot_cross_validation(samples: ShiftedSamples, model: CovariateShiftRegressor) -> Figure:
    """Plot the importance-weighted cross-validation (IWCV) curve, and the true target error that it estimates."""
    figure, ax = _make_figure()
    assert model.curve_ is not None
    exponents, risk, stderr = model.curve_.exponents, model.curve_.risk, model.curve_.stderr
    ax.plot(exponents, risk, "o-", color=_WEIGHTED_COLOR, markersize=4, label="10-fold IWCV (no target labels)")
    ax.fill_between(
        exponents,
        risk - stderr,
        risk + stderr,
        color=_WEIGHTED_COLOR,
        alpha=0.2,
        linewidth=0,
        label="± standard error of the excess",
    )
    fits = wls(samples.x, samples.y, model.importance_[:, None] ** exponents)
    ax.plot(exponents, compute_target_error(fits), color=_TARGET_COLOR, label="True target error")
    ax.axvline(model.flattening_, color="0.3", linestyle="--", linewidth=1, label=f"Chosen: {model.flattening_:g}")
    ax.set(title="Choosing the flattening exponent", xlabel="Exponent λ", ylabel="Squared error", ylim=(0, None))
    ax.legend(loc="upper center", fontsize="small")
    return figure
