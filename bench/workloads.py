"""Time each public call on a large input, and write the seconds to `seconds.json` in a directory.

It uses only calls that release 0.1.0 documents, so that either version can run it.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

import steelyard as sy
from bench.machine import measure_best_time
from bench.reference.problems import PROBLEMS
from steelyard.cli.main import main

DEFAULT_MODEL = "`log_ratio`: the default model of `detector`"


def list_workloads(directory: Path, n: int):
    """Yield each workload's name, rounds and call. Vectors have `n` rows, and tables a tenth as many."""
    rng, problem = np.random.default_rng(0), PROBLEMS["detector"]
    a, b, prior = rng.lognormal(size=(3, n))
    yield "`compose`", 20, partial(sy.compose, [a, b], prior=prior, stage_max=20.0, max_ratio=50.0)
    yield "`summarize`", 20, partial(sy.summarize, prior)
    yield "`clip`", 20, partial(sy.clip, prior, quantile=0.99)
    yield "`ks`", 3, partial(sy.ks, a, b, source_weight=prior)

    source, target = (problem.sample(label, n // 10, rng) for label in (0, 1))
    ratio, y = np.exp(problem.log_ratio(source)), a[: len(source)]
    yield "`histograms`", 20, partial(sy.histograms, source, ratio, range=(-4, 4))
    yield "`wls`", 20, partial(sy.wls, source, y, ratio)
    yield "`CovariateShiftRegressor`", 2, partial(sy.CovariateShiftRegressor().fit, source, y, importance=ratio)
    yield "`closure`", 2, partial(sy.closure, source, target, ratio=ratio)
    yield (
        "A fit with bins",
        2,
        partial(sy.Reweighter(classifier=sy.HistogramClassifier(23)).fit, source[:, :2], target[:, :2]),
    )

    small_samples = source[: n // 100], target[: n // 100]
    logistic = sy.Reweighter(classifier=LogisticRegression(), verbose=False)
    yield "A fit with logistic regression", 2, partial(logistic.fit, *(rows[:, 3:8] for rows in small_samples))
    tables = [pa.table({f"c{index}": column for index, column in enumerate(rows.T)}) for rows in (source, target)]
    trees = sy.Reweighter(classifier=XGBClassifier(), n_folds=2, verbose=False).fit(*(t[: n // 1000] for t in tables))
    yield "`weights` with XGBoost", 10, partial(trees.weights, tables[0], ratio)
    trees.save(directory / "model.steelyard")
    pq.write_table(tables[0], directory / "rows.parquet", use_dictionary=False)
    files = [str(directory / name) for name in ("model.steelyard", "rows.parquet", "out.parquet")]
    yield "`steelyard apply` with XGBoost", 5, partial(main, ["apply", *files[:2], "--overwrite", "--output", files[2]])

    default = sy.Reweighter(verbose=False).fit(*small_samples)
    assert np.corrcoef(default.log_ratio(source), np.log(ratio))[0, 1] > 0.7
    yield DEFAULT_MODEL, 5, partial(default.log_ratio, source)


if __name__ == "__main__":
    directory, n = Path(sys.argv[1]), int(sys.argv[2])
    seconds = {work: measure_best_time(call, rounds)[1] for work, rounds, call in list_workloads(directory, n)}
    (directory / "seconds.json").write_text(json.dumps(seconds))
