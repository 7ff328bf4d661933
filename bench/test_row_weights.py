"""Whether a row has one weight in every interface, and whether training rows and new rows keep their yield."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from xgboost import XGBClassifier

import steelyard as sy

SEED_COUNT = 10
CLASSIFIERS = {
    "the default": {},
    "`HistGradientBoostingClassifier`": {"classifier": HistGradientBoostingClassifier()},
    "LightGBM": {"classifier": LGBMClassifier(verbose=-1)},
    "XGBoost": {"classifier": XGBClassifier()},
    "a random forest": {"classifier": RandomForestClassifier(30)},
    "343 bins": {"classifier": sy.HistogramClassifier(7)},
    "3,375 bins": {"classifier": sy.HistogramClassifier(15)},
}
UNCALIBRATED = {
    name: options | {"calibrate": False} for name, options in CLASSIFIERS.items() if options and "bins" not in name
}


def make_rows(rng, shift, row_count):
    return pd.DataFrame(rng.normal(shift, 1, (row_count, 3)), columns=["a", "b", "c"])


def measure_yield_errors(options):
    """Return the bias of the yield, in %, of half of the training source and of new rows, minus two standard errors."""
    yields = []
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng([seed, 5])
        source, new_rows, target = (make_rows(rng, *arguments) for arguments in [(0, 5_000), (0, 50_000), (0.3, 5_000)])
        fitted = sy.Reweighter(**options, n_replicas=0, verbose=False).fit(source, target)
        yields.append([fitted.weights(rows).mean() for rows in (source[::2], new_rows)])
    standard_errors = np.std(yields, axis=0, ddof=1) / SEED_COUNT**0.5
    return 100 * np.maximum(np.abs(np.mean(yields, axis=0) - 1) - 2 * standard_errors, 0)


def test_yields(record_metric):
    for setting, classifiers in {"": CLASSIFIERS, " with `calibrate=False`": UNCALIBRATED}.items():
        errors = {name: measure_yield_errors(options) for name, options in classifiers.items()}
        for index, rows in enumerate(["half of the training source", "new rows"]):
            description = f"% error in the yield of {rows}{setting}, beyond two standard errors"
            for name, pair in errors.items():
                record_metric(f"{name}: {description}", pair[index], detail=True)
            worst = max(errors, key=lambda name: errors[name][index])
            record_metric(
                f"{description}, worst of {len(errors)} classifiers ({worst})", errors[worst][index], max_value=1
            )


def test_interfaces(record_metric, tmp_path):
    differences = []
    for seed in range(3):
        for name in ("the default", "XGBoost", "343 bins"):
            rng = np.random.default_rng(seed)
            source, target = make_rows(rng, 0, 5_000), make_rows(rng, 0.3, 5_000)
            fitted = sy.Reweighter(**CLASSIFIERS[name], verbose=False).fit(source, target)
            indices = rng.permutation(len(source))[:2_500]
            rows = source.iloc[indices].reset_index(drop=True)
            rows.to_parquet(tmp_path / "rows.parquet")
            fitted.save(tmp_path / "model.steelyard")
            fitted.apply(tmp_path / "rows.parquet", tmp_path / "weights.parquet", overwrite=True)
            results = [
                fitted.weights(rows),
                fitted.weights(dd.from_pandas(rows, npartitions=4)).compute(),
                sy.load(tmp_path / "model.steelyard").weights(rows),
                pd.read_parquet(tmp_path / "weights.parquet").weight,
            ]
            differences.append(np.abs(np.array(results) / fitted.weights(source)[indices] - 1).max())
    description = "Largest relative difference of a row's weight in another order, subset or interface"
    record_metric(description, max(differences), max_value=0)
