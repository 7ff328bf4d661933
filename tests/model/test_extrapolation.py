"""`weights` warns of rows outside the training range, unless their number is expected under the null hypothesis."""

import numpy as np
import pandas as pd
import pytest

import steelyard as sy
from steelyard.exceptions import ExtrapolationWarning

pytestmark = pytest.mark.filterwarnings("error::steelyard.exceptions.ExtrapolationWarning")


def fit_reweighter(source, target, **weights):
    return sy.Reweighter(classifier=sy.HistogramClassifier(2, combine="product"), n_replicas=0).fit(
        source, target, **weights
    )


def make_electrons(rng, n, eta=(0, 1.4)):
    return pd.DataFrame({"energy": 20 + rng.exponential(30, n), "eta": rng.uniform(*eta, n)})


@pytest.fixture
def reweighter(rng):
    return fit_reweighter(make_electrons(rng, 20_000), make_electrons(rng, 20_000))


def test_warning_names_feature_with_shifted_range_or_unit(reweighter, rng):
    with pytest.warns(ExtrapolationWarning, match=r"100.0% of the rows in 'eta'") as caught:
        reweighter.weights(make_electrons(rng, 50, eta=(1.6, 2.5)))
    assert caught[0].filename == __file__
    rows = make_electrons(rng, 100_000)
    rows.loc[rng.random(len(rows)) < 0.015, "energy"] *= 1000
    with pytest.warns(ExtrapolationWarning, match=r"\d% of the rows in 'energy' lie"):
        reweighter.weights(rows)


def test_rows_of_prior_zero_do_not_count(reweighter, rng):
    rows = make_electrons(rng, 500, eta=(0, 2.5))
    reweighter.weights(rows, rows.eta < 1.4)
    reweighter.weights(rows, 0.0)


@pytest.mark.parametrize(("n_events", "event_rows"), [(30, 1), (300, 1), (3000, 1), (150, 10)])
def test_rows_from_training_distribution_never_warn(n_events, event_rows, rng):
    def make_rows(n):
        event_columns = np.repeat(rng.standard_t(2, (n, 10)), event_rows, axis=0)
        return np.c_[event_columns, rng.lognormal(size=(len(event_columns), 10))]

    for _ in range(5):
        reweighter = fit_reweighter(make_rows(n_events), make_rows(n_events))
        for n in (10, n_events // 2, n_events, 5000):
            reweighter.weights(make_rows(n))
