"""The report's accuracy on exact ratios, injected faults and independent samples, and its run time."""

import subprocess
import sys
from collections import Counter
from itertools import product

import numpy as np
import pytest

import steelyard as sy
from bench.reference.matched import REAL, SIMULATED
from bench.reference.mismodelled import MISMODELLINGS, REGION_SHAPES, make_faulty_samples, make_wrong_region
from bench.reference.problems import PROBLEMS, Gaussian

SEVERITY = {"pass": 0, "warn": 1, "fail": 2}


def make_generators(family, n_trials):
    return (np.random.default_rng([*str(family).encode(), trial]) for trial in range(n_trials))


@pytest.mark.long
@pytest.mark.usefixtures("shared_directory")
@pytest.mark.parametrize("samples", ["simulated", "real"])
def test_exact_ratios(record_metric, scale_trials, samples):
    kinds, n_trials = (SIMULATED, scale_trials(100)) if samples == "simulated" else (REAL, scale_trials(50))
    counts = {
        kind: Counter(sy.closure(**make_sample(rng)).verdict for rng in make_generators(kind, n_trials))
        for kind, make_sample in kinds.items()
    }
    for kind, verdict in product(kinds, ("fail", "pass")):
        record_metric(f"Exact ratios, {kind}: share that {verdict}", counts[kind][verdict] / n_trials, detail=True)
    description = f"Exact ratios, {len(kinds)} kinds of {samples} sample, {n_trials} trials each"
    for verdict, worst, bounds in (("fail", max, {"max_value": 0.02}), ("pass", min, {"min_value": 0.85})):
        fractions = [count[verdict] / n_trials for count in counts.values()]
        record_metric(
            f"{description}: share that {verdict} in the worst kind ({np.mean(fractions):.3f} in all)",
            worst(fractions),
            **bounds,
        )


def is_region_reported(rng, shape, factor):
    """Return whether a warning or failure reports a region with exactly the faulty variables and the correct sign."""
    source, target, ratio, columns = make_wrong_region(rng, shape, factor)
    report = sy.closure(source, target, ratio=ratio)
    messages = " ".join(finding.text for finding in report.graded_findings if finding.level != "note")
    return any(
        {condition.name for condition in region.conditions} == columns
        and (region.target > region.source) == (factor > 1)
        and str(region) in messages
        for region in report.differences
    )


@pytest.mark.long
def test_small_wrong_regions(record_metric, scale_trials):
    n_trials, fractions = scale_trials(12), []
    for shape, factor in product(REGION_SHAPES, (2, 0.5)):
        fractions.append(
            np.mean([is_region_reported(rng, shape, factor) for rng in make_generators((shape, factor), n_trials)])
        )
        record_metric(
            f"Region ({shape}) times {factor}: share of {n_trials} trials that name it", fractions[-1], detail=True
        )
    description = (
        "0.5% of 100,000 rows, doubled or halved, in 1 or 2 of 12 variables: "
        f"named in {len(fractions) * n_trials} trials"
    )
    record_metric(description, np.mean(fractions), min_value=0.9)


@pytest.mark.long
def test_faulty_variables_rank_first(record_metric, scale_trials):
    n_trials, fractions = scale_trials(20), []
    for fault in MISMODELLINGS:
        cases = (make_faulty_samples(rng, fault) for rng in make_generators(fault, n_trials))
        is_ranked_first = [
            {d.name for d in sy.closure(*rows).drivers[: len(faulty_columns)]} == faulty_columns
            for *rows, faulty_columns in cases
        ]
        fractions.append(np.mean(is_ranked_first))
        record_metric(
            f"Variables that are {fault}: share of {n_trials} trials in which they lead", fractions[-1], detail=True
        )
    description = f"1 to 3 culprits among 20 correlated variables: lead `drivers` in {len(fractions) * n_trials} trials"
    record_metric(description, np.mean(fractions), min_value=0.9)


def default_fits(n_trials):
    for name in ("gaussian", "detector", "resonance", "cells"):
        yield from ((None, PROBLEMS[name], 3_000, rng) for rng in make_generators(name, n_trials))


def binned_fits(n_trials):
    """Yield cases from bins that are too coarse to follow the ratio, to bins that are too fine for the rows."""
    for bins, n_rows in product((4, 10, 20, 30), (3_000, 10_000)):
        case = sy.HistogramClassifier(bins), Gaussian(1, 1, 1, strength=1.0, seed=11), n_rows
        yield from ((*case, rng) for rng in make_generators((bins, n_rows), 2 * n_trials))


@pytest.mark.long
@pytest.mark.parametrize("fits", [default_fits, binned_fits])
def test_training_verdict_predicts_the_holdout_verdict(record_metric, scale_trials, fits):
    verdicts = []
    for classifier, problem, n_rows, rng in fits(scale_trials(6)):
        trained, fresh = ([problem.sample(label, n_rows, rng) for label in (0, 1)] for _ in range(2))
        reweighter = sy.Reweighter(classifier=classifier, n_replicas=0).fit(*trained)
        verdicts.append([SEVERITY[reweighter.report(*rows).verdict] for rows in (trained, fresh)])
    steps = np.diff(verdicts).ravel()
    milder, harsher, name = int(np.sum(steps > 0)), int(np.sum(steps < 0)), fits.__name__.replace("_", " ")
    for rows, column in zip(("training", "fresh"), np.transpose(verdicts), strict=True):
        record_metric(f"{name.capitalize()}: share that pass on {rows} rows", np.mean(column == 0), detail=True)
    description = (
        f"{len(steps)} {name}: the training verdict is milder than a fresh one in {milder}, harsher in {harsher}"
    )
    record_metric(
        f"{description}; the excess in sigmas", (milder - harsher) / max(milder + harsher, 1) ** 0.5, max_value=2
    )


@pytest.mark.parametrize("n", [5_000, 100_000, 1_000_000])
def test_time_of_a_full_report(record_metric, scale_rows, make_release_env, tmp_path, n):
    command = [sys.executable, "-m", "bench.full_report", tmp_path, str(scale_rows(n))]
    release_env = make_release_env("0.1.0")
    seconds, release_seconds = (float(subprocess.check_output(command, env=env)) for env in (None, release_env))
    description = (
        f"A full report on {scale_rows(n):,} rows a side x 12, over 0.1.0's ({seconds:.1f} s; {release_seconds:.1f} s)"
    )
    record_metric(description, seconds / release_seconds, max_value=2)
