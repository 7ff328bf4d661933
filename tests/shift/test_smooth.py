import numpy as np
import pytest
from numpy.testing import assert_allclose

from bench.reference.problems import PROBLEMS, compute_excess_loss
from steelyard import Reweighter
from steelyard.shift.smooth import SmoothClassifier


def fit_reweighter(source, target):
    return Reweighter(classifier=SmoothClassifier(), calibrate=False, n_jobs=1).fit(source, target)


@pytest.mark.parametrize(("name", "max_error"), [("gaussian", 0.02), ("identical", 0.005)])
def test_small_sample_approximates_true_ratio(rng, name, max_error):
    problem = PROBLEMS[name]
    reweighter = fit_reweighter(problem.sample(0, 600, rng), problem.sample(1, 300, rng))
    fresh = np.vstack([problem.sample(label, 2000, rng) for label in (0, 1)])
    assert compute_excess_loss(problem.log_ratio(fresh), reweighter.log_ratio(fresh)) < max_error


def test_ratio_is_invariant_to_monotonic_transforms(rng):
    source, target = rng.normal(size=(80, 2)), rng.normal(1, 1, (50, 2))
    mapped = fit_reweighter(np.exp(9 * source), np.exp(9 * target))
    assert_allclose(mapped.ratio(np.exp(9 * source)), fit_reweighter(source, target).ratio(source))


def test_missing_values_categories_and_constant_columns(rng):
    def make_sample(absent, common):
        x = np.where(np.arange(1000) < absent * 1000, np.nan, rng.normal(size=1000))
        return {"x": x, "kind": np.where(rng.random(1000) < common, "a", "b"), "one": np.ones(1000)}

    new_rows = {"x": [np.nan, 0, 0], "kind": ["a", "a", "b"], "one": [1, 1, 1]}
    assert_allclose(
        fit_reweighter(make_sample(0.2, 0.5), make_sample(0.4, 0.75)).ratio(new_rows), [3, 1.125, 0.375], rtol=0.2
    )
