"""The commands, from files to files, against scripts around XGBoost."""

import json
import os
import shutil
import subprocess
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import uproot
import xgboost

import steelyard as sy
from bench.machine import COMMAND, THREADS, measure_best_time, run_command
from bench.reference.peers import fit_xgboost
from bench.reference.problems import PROBLEMS
from bench.results import SMALL
from bench.test_closure import render_baseline_page
from steelyard.cli.main import main

NAMES = ["pt", "eta", "npv", *(f"x{i}" for i in range(9))]
ROWS_PER_FILE = 10_000_000
FOLDS = 4  # as in steelyard


def sample_table(label, n_rows, seed):
    rng = np.random.default_rng(seed)
    rows = PROBLEMS["detector"].sample(label, n_rows, rng).astype(np.float32)
    return pa.table(dict(zip(NAMES, rows.T, strict=True)) | {"prior": rng.uniform(0.5, 1.5, n_rows).astype(np.float32)})


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("command_line")
    yield path
    shutil.rmtree(path)


def extract_booster(log_ratio):
    """Return the booster inside a result of `fit_xgboost`, truncated to its best round."""
    (model,) = (cell.cell_contents for cell in log_ratio.__closure__)
    return model.get_booster()[: model.best_iteration + 1]


@pytest.fixture(scope="module")
def models(directory, scale_rows):
    """The files of steelyard's default model and of the XGBoost baseline."""
    n = max(30_000, scale_rows(100_000))  # with fewer, the models are too inaccurate for their results to be checked
    tables = [sample_table(label, n, label).select(NAMES) for label in (0, 1)]
    sy.Reweighter().fit(*tables).save(directory / "model.steelyard")
    extract_booster(fit_xgboost(*map(stack_features, tables))).save_model(directory / "booster.ubj")
    return directory / "model.steelyard", directory / "booster.ubj"


@cache
def write_inputs(directory, suffix, n_rows, label=0):
    """Write files of up to ten million rows. Larger inputs are hard links to one file, which is read repeatedly."""
    path, rows = directory / f"{label}-{n_rows}{suffix}", sample_table(label, min(n_rows, 1_000_000), 2 + label)
    if n_rows > ROWS_PER_FILE:
        links = [directory / f"{n_rows}-{i}{suffix}" for i in range(n_rows // ROWS_PER_FILE)]
        for link in links:
            link.hardlink_to(write_inputs(directory, suffix, ROWS_PER_FILE)[0])
        return links
    rows = pa.concat_tables([rows] * (n_rows // len(rows)))
    if suffix == ".parquet":
        pq.write_table(rows, path, use_dictionary=False)
    elif suffix == ".csv":
        pyarrow.csv.write_csv(rows, path)
    else:
        with uproot.recreate(path, compression=uproot.ZSTD(1)) as file:
            tree = file.mktree("Events", dict.fromkeys(rows.column_names, np.float32))
            for batch in rows.to_batches(100_000):
                tree.extend({name: batch[name].to_numpy() for name in batch.column_names})
    return [path]


def read_batches(path):
    """Iterate over batches with each format's standard reader."""
    if path.suffix == ".root":
        return uproot.iterate({path: "Events"}, step_size=1 << 18, library="np")
    if path.suffix == ".csv":
        return pyarrow.csv.open_csv(path, pyarrow.csv.ReadOptions(block_size=1 << 22))
    return pq.ParquetFile(path).iter_batches(1 << 18)


def stack_features(batch):
    return np.stack([np.asarray(batch[name]) for name in NAMES], axis=1, dtype=np.float32)


def apply_with_xgboost(model, paths, output):
    """Run the baseline: in batches, and with the writer's slow options off."""
    booster = xgboost.Booster({"nthread": THREADS}, model_file=model)
    schema = pa.schema({"ratio": pa.float64(), "weight": pa.float64()})
    with pq.ParquetWriter(output, schema, compression="none", use_dictionary=False, write_statistics=False) as writer:
        for path in paths:
            for batch in read_batches(path):
                ratio = np.exp(booster.inplace_predict(stack_features(batch), predict_type="margin"), dtype=float)
                writer.write_table(pa.table([ratio, ratio * np.asarray(batch["prior"])], schema=schema))


def make_apply_arguments(model, paths, output):
    return ["apply", str(model), *map(str, paths), "--prior=prior", "--overwrite", f"--output={output}"]


@pytest.mark.parametrize(
    ("suffix", "n", "min_speedup"),
    [
        (".parquet", SMALL, None),
        (".parquet", 10_000_000, 1),
        pytest.param(".root", 10_000_000, 1, marks=pytest.mark.long),
        pytest.param(".csv", 10_000_000, 1, marks=pytest.mark.long),
        pytest.param(".parquet", 100_000_000, 2, marks=pytest.mark.long),
    ],
)
def test_apply(compare_timings, scale_rows, directory, models, suffix, n, min_speedup):
    """Each contender applies the model that it fitted to the same rows."""
    paths, outputs = (
        write_inputs(directory, suffix, n := scale_rows(n)),
        (directory / "steelyard.parquet", directory / "baseline.parquet"),
    )
    calls = {
        "steelyard": partial(main, make_apply_arguments(models[0], paths, outputs[0])),
        "XGBoost script": partial(apply_with_xgboost, models[1], paths, outputs[1]),
    }
    compare_timings(f"`steelyard apply`: {suffix}", n, calls, min_speedup=min_speedup, rounds=1, small_rounds=20)
    first = sample_table(0, min(n, 1_000_000), 2)[:SMALL]
    exact = PROBLEMS["detector"].log_ratio(stack_features(first).astype(float))
    for written in map(pq.ParquetFile, outputs):
        assert written.metadata.num_rows == n
        weight = next(written.iter_batches(SMALL))["weight"].to_numpy()
        assert np.corrcoef(np.log(weight / first["prior"].to_numpy()), exact)[0, 1] > 0.8


def test_apply_against_the_first_release(record_metric, scale_rows, directory, make_release_env):
    """Each version runs in a new process, on one linear model that the release fitted, so that I/O dominates."""
    training = make_sample_flags(
        [write_inputs(directory, ".parquet", SMALL, label) for label in (0, 1)], directory / "linear"
    )
    release_env = make_release_env("0.1.0")
    run_command("fit", *training, f"--x={','.join(NAMES)}", "--classifier=logistic", env=release_env)
    compiled = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(directory / "bytecode")}  # as once installed
    n, speedups = scale_rows(5_000_000), {}
    for suffix in (".parquet", ".root", ".csv"):
        paths, seconds, weights = write_inputs(directory, suffix, n), [], []
        for env in (os.environ | compiled, release_env | compiled):
            arguments = make_apply_arguments(
                directory / "linear" / "model.steelyard", paths, directory / "steelyard.parquet"
            )
            seconds.append(min(run_command(*arguments, env=env)[1] for _ in range(3)))
            weights.append(pq.read_table(directory / "steelyard.parquet")["weight"].to_numpy())
        np.testing.assert_allclose(*weights, rtol=1e-5)
        speedups[suffix] = seconds[1] / seconds[0]
    breakdown = ", ".join(f"{suffix} {speedup:.2f}" for suffix, speedup in speedups.items())
    description = f"`steelyard apply` on {n:,} rows: times as fast as 0.1.0, at worst ({breakdown})"
    record_metric(description, min(speedups.values()), min_value=1)


def test_overhead_of_a_command(record_metric, directory, models):
    arguments = make_apply_arguments(
        models[0], write_inputs(directory, ".parquet", SMALL), directory / "steelyard.parquet"
    )
    status, seconds = measure_best_time(partial(main, arguments), 50)
    assert status == 0
    record_metric(
        f"Overhead of a command: milliseconds for `apply` on {SMALL:,} rows, in a running process",
        1e3 * seconds,
        max_value=10,
    )


@pytest.mark.parametrize("n", [10_000_000, pytest.param(100_000_000, marks=pytest.mark.long)])
def test_apply_memory(record_metric, scale_rows, directory, models, n):
    peak = run_command(
        *make_apply_arguments(
            models[0], write_inputs(directory, ".parquet", n := scale_rows(n)), directory / "steelyard.parquet"
        )
    )[2]
    record_metric(f"`steelyard apply` on {n:,} rows: peak memory in GB", peak / 1e9, max_value=1)


def read_all_rows(paths):
    return np.vstack([stack_features(batch) for path in paths for batch in read_batches(path)])


def write_page(directory, source, target, ratio):
    (distances, *_), page = render_baseline_page(source, target, ratio)
    directory.mkdir(exist_ok=True)
    (directory / "report.html").write_text(page, encoding="utf-8")
    (directory / "report.json").write_text(
        json.dumps({"features": {n: {"after": {"ks": d}} for n, d in zip(NAMES, distances, strict=True)}})
    )


def make_sample_flags(paths, output):
    return ["--source", *map(str, paths[0]), "--target", *map(str, paths[1]), "--overwrite", f"--output={output}"]


def read_max_ks_distance(output):
    return max(
        feature["after"]["ks"] for feature in json.loads((output / "report.json").read_text())["features"].values()
    )


@pytest.mark.parametrize("n", [SMALL, 1_000_000])
def test_report(compare_timings, scale_rows, directory, models, tmp_path, n):
    """The script makes the statistics and plots of the closure benchmarks."""
    paths, outputs = (
        [write_inputs(directory, ".parquet", scale_rows(n), label) for label in (0, 1)],
        (tmp_path / "a", tmp_path / "b"),
    )

    def run_baseline():
        source, target = map(read_all_rows, paths)
        logit = xgboost.Booster({"nthread": THREADS}, model_file=models[1]).inplace_predict(
            source, predict_type="margin"
        )
        write_page(outputs[1], source, target, np.exp(logit, dtype=float))

    run_steelyard = partial(main, ["report", str(models[0]), *make_sample_flags(paths, outputs[0])])
    compare_timings(
        "`steelyard report`",
        scale_rows(n),
        {"steelyard": run_steelyard, "XGBoost script": run_baseline},
        rounds=1,
        small_rounds=1,
    )
    assert max(map(read_max_ks_distance, outputs)) < 0.03 + 4 / scale_rows(n) ** 0.5


@pytest.mark.parametrize("n", [SMALL, 100_000])
def test_fit(compare_timings, scale_rows, directory, tmp_path, n):
    """Each contender writes its folds' models, out-of-fold weights and a page. The script runs the XGBoost baseline."""
    n, outputs = scale_rows(n), (tmp_path / "a", tmp_path)
    paths = [write_inputs(directory, ".parquet", n, label) for label in (0, 1)]

    def run_baseline():
        source, target = map(read_all_rows, paths)
        ratio, fold = np.empty(n), np.arange(n) % FOLDS
        for k in range(FOLDS):
            log_ratio = fit_xgboost(source[fold != k], target[fold != k])
            ratio[fold == k] = np.exp(log_ratio(source[fold == k]))
            extract_booster(log_ratio).save_model(tmp_path / f"{k}.ubj")
        pq.write_table(pa.table({"ratio": ratio, "weight": ratio / ratio.mean()}), tmp_path / "weights.parquet")
        write_page(tmp_path, source, target, ratio)

    run_steelyard = partial(main, ["fit", f"--x={','.join(NAMES)}", *make_sample_flags(paths, outputs[0])])
    compare_timings(
        "`steelyard fit`", n, {"steelyard": run_steelyard, "XGBoost script": run_baseline}, rounds=1, small_rounds=1
    )
    exact = PROBLEMS["detector"].log_ratio(read_all_rows(paths[0]).astype(float))
    for output in outputs:
        assert np.corrcoef(np.log(pq.read_table(output / "weights.parquet")["ratio"]), exact)[0, 1] > 0.5
        assert read_max_ks_distance(output) < 0.03 + 6 / n**0.5


def test_help(record_metric):
    seconds = measure_best_time(
        partial(subprocess.run, [*COMMAND, "fit", "--help"], check=True, capture_output=True), 5
    )[1]
    record_metric("`steelyard fit --help`: seconds", seconds, max_value=0.3)


@pytest.mark.long
def test_demo(record_metric, directory):
    record_metric("`steelyard demo`: seconds", run_command("demo", "-o", directory / "demo")[1], max_value=60)
