"""A toy calorimeter, whose simulation slightly mismodels both the spectrum z and the shower shapes x given z."""

from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from steelyard.cards.card import write_card
from steelyard.cards.inputs import log_duration
from steelyard.cards.output_directory import MODEL_FILE, lock_directory, stage_outputs
from steelyard.cards.run import CARD, RUN_FILES, run_card
from steelyard.diagnostics.closure import closure
from steelyard.estimators.base import BaseReweighter
from steelyard.exceptions import Option, OptionError

_DEMO_CARD = "demo.yml"
_SAMPLES = ("simulation", "data", "signal_simulation", "signal_data")
_SIGNAL, _SIGNAL_WEIGHTS, _SIGNAL_REPORT = "signal_simulation.parquet", "signal_weights.parquet", "signal_report.html"
_PLOTS, _SIGNAL_PLOTS = "plots", "signal_plots"
_FILES = (_DEMO_CARD, *RUN_FILES, *(f"{name}.parquet" for name in _SAMPLES), _SIGNAL_WEIGHTS, _SIGNAL_REPORT)


def generate_sample(row_count: int, rng: np.random.Generator, *, real: bool, signal: bool) -> pa.Table:
    """Generate simulated or observed rows of the control sample or of the signal.

    The detector response is the same for both samples. The signal has higher pt and is more central, and its spectrum
    is simulated correctly, so only the conditional ratio applies to it.
    """
    if signal:
        pt, eta, pileup = 20 + rng.gamma(4.0, 10.0, row_count), rng.beta(4.0, 4.0, row_count), 22
    elif real:
        pt, eta, pileup = 20 + rng.gamma(2.2, 15.0, row_count), rng.beta(2.3, 2.3, row_count), 24
    else:
        pt, eta, pileup = 20 + rng.gamma(2.0, 15.0, row_count), rng.beta(2.0, 2.0, row_count), 22
    eta = 5 * eta - 2.5
    npv = rng.negative_binomial(20, 20 / (20 + pileup), row_count)
    is_endcap = np.abs(eta) > 1.48
    log_pt = np.log(pt / 50)
    excess_pileup = (npv - 22) / 7
    common_noise, *noise = rng.normal(size=(4, row_count))
    r9_logit = (
        2.2 + 0.5 * log_pt - 0.4 * is_endcap - 0.5 * common_noise + 0.5 * noise[0] - real * (0.12 + 0.2 * is_endcap)
    )
    log_width = 0.25 * is_endcap + 0.08 * common_noise + 0.08 * noise[1] + real * (0.02 + 0.015 * excess_pileup)
    log_isolation = 0.3 * excess_pileup + 0.2 * log_pt + (0.6 - 0.03 * real) * noise[2] + real * (0.15 - 0.1 * log_pt)
    columns = {
        "pt": pt,
        "eta": eta,
        "npv": npv,
        "r9": 1 / (1 + np.exp(-r9_logit)),
        "width": 0.01 * np.exp(log_width),
        "iso": np.exp(log_isolation),
    }
    return pa.table(columns if real else columns | {"weight": rng.lognormal(-0.02, 0.2, row_count)})


def run_demo(
    directory: Path, print_message: Callable[[str], None] = print, *, overwrite: bool = False, row_count: int = 30_000
) -> None:
    """Fit the control sample, apply the ratio to the signal, and write the results to `directory`.

    Each control sample has `row_count` rows, and each signal sample half as many. Existing files are replaced only if
    `overwrite` is true, or if they are the output of an earlier demo.
    """
    card = files("steelyard.demos").joinpath(_DEMO_CARD).read_bytes()
    with lock_directory(directory):
        has_demo_output = (directory / _DEMO_CARD).is_file() and (directory / _DEMO_CARD).read_bytes() == card
        for path in (directory / name for name in (*_FILES, _PLOTS, _SIGNAL_PLOTS)):
            if path.exists() and not (overwrite or has_demo_output):
                problem = f"{path} exists, and was not written by an unmodified demo; choose another output, or give "
                raise OptionError(problem, Option("overwrite", True))
        with stage_outputs(directory, _FILES, [], overwrite=True) as staging_directory:
            (staging_directory / _DEMO_CARD).write_bytes(card)
            _run_steps(staging_directory, directory, print_message, row_count)
    print_message(
        f"\nOpen {directory / 'report.html'}, or see the plots in {directory / _PLOTS} and {directory / _SIGNAL_PLOTS}."
    )
    print_message(f"To reweight your own files, start from a copy of {directory / _DEMO_CARD}.")


def _run_steps(staging_directory: Path, directory: Path, print_message: Callable[[str], None], row_count: int) -> None:
    """Write the outputs to `staging_directory`. Messages name their final paths in `directory`."""
    rng = np.random.default_rng(0)
    samples = {}
    for name in _SAMPLES:
        is_signal = name.startswith("signal")
        size = row_count // 2 if is_signal else row_count
        samples[name] = generate_sample(size, rng, real=name.endswith("data"), signal=is_signal)
        pq.write_table(samples[name], staging_directory / f"{name}.parquet")

    print_message(
        f"1. Match a simulation to data in a control sample\n\n$ steelyard fit {directory / _DEMO_CARD} -o {directory}"
    )
    control = run_card(staging_directory / _DEMO_CARD, staging_directory)
    for sample in (control.settings.source, control.settings.target):
        sample.files = [str(directory.absolute() / Path(path).name) for path in sample.files]
    write_card(control.settings, staging_directory / CARD)
    print_message(f"\n{replace(control, folder=directory)}")

    model_path, signal_path, weights_path = (directory / name for name in (MODEL_FILE, _SIGNAL, _SIGNAL_WEIGHTS))
    print_message(
        "\n2. Reuse the conditional ratio on a signal, which has a different spectrum in pt and eta\n\n"
        f"$ steelyard apply {model_path} {signal_path} --kind conditional -o {weights_path}"
    )
    applied = control.reweighter.apply(
        staging_directory / _SIGNAL, staging_directory / _SIGNAL_WEIGHTS, kind="conditional"
    )
    print_message(str(replace(applied, outputs=(weights_path,))))
    simulated, observed = samples["signal_simulation"], samples["signal_data"]
    with log_duration("Evaluating closure and plotting"):
        signal_report = closure(
            simulated,
            observed,
            ratio=pq.read_table(staging_directory / _SIGNAL_WEIGHTS)["ratio"],
            source_weight="weight",
        )
        signal_report.to_html(staging_directory / _SIGNAL_REPORT)
        control.report.save_plots(staging_directory / _PLOTS)
        signal_report.save_plots(staging_directory / _SIGNAL_PLOTS)
    print_message(f"\n{signal_report}\n\n{_format_mean_comparison(control.reweighter, simulated, observed)}")


def _format_mean_comparison(reweighter: BaseReweighter, simulated: pa.Table, observed: pa.Table) -> str:
    names = ("npv", "pt", "r9", "iso")
    weights = {
        "simulation": simulated["weight"],
        "  with the conditional ratio": reweighter.weights(simulated, "weight", kind="conditional"),
        "  with the joint ratio": reweighter.weights(simulated, "weight", kind="joint"),
    }
    means = {
        label: [np.average(simulated[name], weights=weight) for name in names] for label, weight in weights.items()
    }
    means["data"] = [np.average(observed[name]) for name in names]
    lines = [f"{'Means in the signal':30}" + "".join(f"{name:>9}" for name in names)]
    lines += [f"{label:30}" + "".join(f"{value:#9.4g}" for value in values) for label, values in means.items()]
    return "\n".join([*lines, "The joint ratio would also apply the control sample's correction of the z spectrum."])
