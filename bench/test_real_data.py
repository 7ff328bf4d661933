"""The default classifier on public samples, fitted on a random half and scored on the other."""

from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot
from sklearn.model_selection import train_test_split

import steelyard as sy
from bench.machine import measure_best_time
from bench.scoring import SEEDS

DATA = Path(__file__).parents[2] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data in ../shared")

Z, X = ["npv", "njets", "eta_1"], ["pt_1", "pt_2", "m_vis", "pt_met", "mt_1", "iso_1"]


def read_cms_mutau():
    """Yield the rows and the weights of the simulation, and then of the data."""
    for pattern in "[!R]*.root", "Run*.root":
        files = sorted((DATA / "cms-mutau").glob(pattern))
        columns = uproot.concatenate(dict.fromkeys(files, "Events"), [*Z, *X, "weight"], library="np")
        yield np.column_stack([columns[name] for name in Z + X]), columns["weight"].astype(float)


def split_in_half(rows, weight, seed):
    first, second, first_weight, second_weight = train_test_split(rows, weight, test_size=0.5, random_state=seed)
    return (first, first_weight), (second, second_weight)


def fit_steelyard(source, target):
    return sy.Reweighter().fit(source[0], target[0], source_weight=source[1], target_weight=target[1]).log_ratio


def fit_weighted_lightgbm(source, target):
    """Fit the baseline of `reference/peers.py`, with weights that balance the classes."""
    weight = np.concatenate([w / w.sum() for _, w in (source, target)])
    labels = np.repeat([0, 1], [len(source[0]), len(target[0])])
    split = train_test_split(
        np.vstack([source[0], target[0]]), labels, weight / weight.mean(), test_size=0.1, random_state=0
    )
    train, held = (lightgbm.Dataset(X, y, weight=w) for X, y, w in (split[::2], split[1::2]))
    settings = {"objective": "binary", "learning_rate": 0.1, "min_data_in_leaf": 100, "verbose": -1}
    model = lightgbm.train(settings, train, 2000, [held], callbacks=[lightgbm.early_stopping(20, verbose=False)])
    return lambda rows: model.predict(rows, raw_score=True)


def test_cms_mutau(record_metric):
    samples = list(read_cms_mutau())
    results = {fit_steelyard: [], fit_weighted_lightgbm: []}
    for seed in range(5):
        (source, (rows, prior)), (target, (data, _)) = (split_in_half(*sample, seed) for sample in samples)
        for fit_method, scores in results.items():
            log_ratio = fit_method(source, target)
            loss = (
                np.average(np.logaddexp(0, log_ratio(rows)), weights=prior) + np.logaddexp(0, -log_ratio(data)).mean()
            )
            scores.append((1e3 * (np.log(2) - loss / 2), sy.summarize(prior * np.exp(log_ratio(rows))).ess / len(rows)))
    steelyard_scores, lightgbm_scores = (np.mean(scores, axis=0) for scores in results.values())
    record_metric(
        "cms-mutau, mean of 5 splits: held-out gain in millinats (the goal is LightGBM's)",
        steelyard_scores[0],
        min_value=lightgbm_scores[0],
    )
    record_metric(
        f"cms-mutau: effective size in % of the rows (LightGBM {100 * lightgbm_scores[1]:.0f})",
        100 * steelyard_scores[1],
        min_value=20,
    )


def test_time_of_two_stages(record_metric):
    (source, source_weight), (target, _) = read_cms_mutau()

    def measure_fit_seconds(reweighter):
        return measure_best_time(partial(reweighter.fit, source, target, source_weight=source_weight), 1)[1]

    fit_steelyard((source[::10], None), (target[::10], None))  # so that no timing includes an import
    seconds = []
    for seed in SEEDS:
        reweighters = sy.Reweighter(random_state=seed), sy.ConditionalReweighter(range(len(Z)), random_state=seed)
        seconds.append([measure_fit_seconds(reweighter) for reweighter in reweighters])
    one_stage, two_stages = np.exp(np.log(seconds).mean(axis=0))
    record_metric(
        f"cms-mutau: time of a two-stage fit over a one-stage fit ({two_stages:.1f} s; {one_stage:.1f} s)",
        two_stages / one_stage,
        max_value=1.5,
    )


@pytest.mark.parametrize("order", [("lo", "nlo"), ("nlo", "lo")])
@pytest.mark.parametrize("extra", [[], ["n_partons"]], ids=["kinematics", "partons"])
def test_madgraph_z(record_metric, order, extra):
    """LO has 16% of its weight at two partons, where NLO's signs cancel: that region is outside NLO's support."""
    names = ["z_rapidity", "z_pt", "z_mass", "lep_pt", "lep_eta", *extra]
    tables = [pq.read_table(DATA / "madgraph-z" / f"{name}.parquet") for name in order]
    scores = []
    for seed in range(3):
        (source, (rows, prior)), (target, (target_rows, target_weight)) = (
            split_in_half(np.column_stack([t[name] for name in names]), t["weight"].to_numpy(), seed) for t in tables
        )
        ratio = np.exp(fit_steelyard(source, target)(rows))
        report = sy.closure(rows, target_rows, ratio=ratio, source_weight=prior, target_weight=target_weight)
        scores += [[(when.ks, when.chi2 / when.ndf) for when in (f.before, f.after)] for f in report.features.values()]
    description = f"madgraph-z, {order[0]} to {order[1]}, {'with' if extra else 'without'} `n_partons`"
    for measure, before, after in zip(["KS distance", "chi2/ndf"], *np.mean(scores, axis=0), strict=True):
        record_metric(f"{description}: mean {measure} (the goal is the one before)", after, max_value=before)
