"""This version against earlier releases, each in a new process."""

import json
import re
import subprocess
import sys
from statistics import geometric_mean

import numpy as np
import pyarrow.parquet as pq
import pytest

from bench.machine import run_command
from bench.test_command_line import read_max_ks_distance, sample_table
from bench.workloads import DEFAULT_MODEL

SAME_SPEED = 0.9  # two runs of the same code differ by about a tenth


def run_scoring(task, env):
    return json.loads(subprocess.check_output([sys.executable, "-m", "bench.scoring", task], env=env))


def test_applying_the_default_model(record_metric, make_release_env, shared_directory):
    current, previous = run_scoring("apply", None), run_scoring("apply", make_release_env("0.2.0"))
    speedups = {name: previous[name] / current[name] for name in current}
    breakdown = ", ".join(f"{name} {speedup:.2f}" for name, speedup in speedups.items())
    record_metric(
        f"Applying the default model, each with its own fit: times as fast as 0.2.0 ({breakdown})",
        geometric_mean(speedups.values()),
        min_value=2,
    )


def test_large_inputs(record_metric, scale_rows, make_release_env, tmp_path):
    release_env = make_release_env("0.1.0")

    def time_workloads(env):
        n = 100 * scale_rows(100_000)
        subprocess.run([sys.executable, "-m", "bench.workloads", tmp_path, str(n)], env=env, check=True)
        return json.loads((tmp_path / "seconds.json").read_text())

    runs = [
        time_workloads(env) for env in (None, release_env, release_env, None)
    ]  # ABBA order cancels drift in the machine's speed
    speedups = {work: min(run[work] for run in runs[1:3]) / min(run[work] for run in runs[::3]) for work in runs[0]}
    record_metric(f"{DEFAULT_MODEL}, each with its own fit: times as fast", speedups.pop(DEFAULT_MODEL), min_value=2)
    for work, speedup in speedups.items():
        record_metric(f"{work}: times as fast", speedup, detail=True)
    worst = min(speedups, key=speedups.get)
    record_metric(
        f"{len(speedups)} calls on large inputs: times as fast, at worst ({worst})",
        speedups[worst],
        min_value=SAME_SPEED,
    )


@pytest.mark.parametrize("size", ["5000", *(pytest.param(s, marks=pytest.mark.long) for s in ("100000", "tables"))])
def test_accuracy(record_metric, make_release_env, shared_directory, size):
    current, previous = run_scoring(size, None), run_scoring(size, make_release_env("0.1.0"))
    gains, speedups = np.transpose([np.divide(previous[name], current[name]) for name in current])
    breakdown = ", ".join(f"{name} {gain:.2f}" for name, gain in zip(current, gains, strict=True))
    description = "Real tables" if size == "tables" else f"Simulations, {int(size):,} a side"
    record_metric(
        f"{description}: times lower error over three seeds ({breakdown})", geometric_mean(gains), min_value=1
    )
    record_metric("The same: times as fast to fit", geometric_mean(speedups))


def test_fit_command(record_metric, scale_rows, make_release_env, tmp_path):
    def run_fit(n, env=None):
        paths = [tmp_path / f"{role}-{n}.parquet" for role in ("source", "target")]
        output = tmp_path / ("released" if env else "current")
        for label, path in enumerate(paths):
            if not path.exists():
                pq.write_table(sample_table(label, n, label), path, use_dictionary=False)
        flags = ["--z=pt,eta,npv", "--kind=joint", "--source-weight=prior", "--overwrite", f"--output={output}"]
        result = run_command("fit", "--source", paths[0], "--target", paths[1], *flags, env=env)
        assert read_max_ks_distance(output) < 0.01 + 6 / n**0.5
        return result

    n = scale_rows(2_000_000)
    (_, *tenth), (log, seconds, peak), (_, release_seconds, release_peak) = (
        run_fit(n // 10),
        run_fit(n),
        run_fit(n, make_release_env("0.1.0")),
    )
    description = f"`steelyard fit` on {n:,} rows a side x 12"
    record_metric(
        f"{description}: times as fast ({seconds:.0f} s; {release_seconds:.0f} s)",
        release_seconds / seconds,
        min_value=3,
    )
    record_metric(f"The same: peak memory in GB (the release takes {release_peak / 1e9:.2g})", peak / 1e9)
    growth = max(seconds / tenth[0], peak / tenth[1])
    record_metric(
        "The same: time or memory, whichever grows more, over that on a tenth of the rows", growth, max_value=10
    )
    training = float(re.search(r"^Training: ([\d.]+) s$", log, re.MULTILINE)[1])
    record_metric("The same: share of the time spent training", training / seconds, min_value=0.8)
