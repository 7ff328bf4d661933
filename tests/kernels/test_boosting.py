"""The core's booster against a NumPy implementation of the same trees."""

import numpy as np
import pytest
from scipy.special import expit

from steelyard.kernels.training import Booster

STEP = {"ridge": 3.0, "max_step": 0.8, "rate": 0.4}


def make_problem(rng, n_training, n_rows, depth=3, n_trees=3):
    """Return rows with soft labels, uneven weights and an offset, and the search space of each tree."""
    codes = np.asfortranarray(rng.integers([256, 256, 9, 30], size=(n_rows, 4), dtype=np.uint8))
    signal = np.sin(codes[:, 0] / 30) * (codes[:, 2] > 3) + codes[:, 1] / 100 - 1
    y = np.float32(expit(signal + rng.normal(0, 3, n_rows)).round(1)[:n_training])
    weight = np.float32(rng.lognormal(size=n_training) * (rng.random(n_training) < 0.9))
    n_split_rows = 1 + 2 * n_training // 3
    search = {
        "columns": rng.integers(4, size=(n_trees, depth, 3)),
        "first_rows": rng.integers(n_training - n_split_rows + 1, size=n_trees),
        "n_split_rows": n_split_rows,
    }
    return (codes, y, weight, np.float32(rng.normal(0, 0.3, n_rows))), search


def score_leaves(leaves, gradient, hessian):
    return np.sum(np.bincount(leaves, gradient) ** 2 / (np.bincount(leaves, hessian) + STEP["ridge"]))


@pytest.mark.parametrize(("n_training", "depth"), [(15, 1), (16, 2), (17, 3), (513, 6), (2_000, 5)])
def test_splits_maximize_the_score_and_leaves_are_newton_steps(isa, rng, n_training, depth):
    (codes, y, weight, logit), search = make_problem(rng, n_training, n_training + 21, depth)
    expected_logit = logit.astype(float)
    trees = Booster(codes, y, weight, logit).add_trees(**search, **STEP, n_threads=1)
    for tree, (columns, thresholds, values) in enumerate(zip(*trees, strict=True)):
        p = expit(expected_logit[:n_training])
        gradient, hessian = weight * (p - y), weight * p * (1 - p)
        rows = search["first_rows"][tree] + np.arange(search["n_split_rows"])
        leaves = np.zeros(len(codes), int)
        for level, chosen in enumerate(zip(columns, thresholds, strict=True)):
            scores = {
                (column, threshold): score_leaves(
                    2 * leaves[rows] + (codes[rows, column] > threshold), gradient[rows], hessian[rows]
                )
                for column in search["columns"][tree, level]
                for threshold in range(codes[:, column].max())
            }
            assert scores[chosen] == pytest.approx(max(scores.values()), rel=1e-4)
            leaves += (codes[:, chosen[0]] > chosen[1]) << level
        sums = [np.bincount(leaves[:n_training], derivative, 2**depth) for derivative in (gradient, hessian)]
        steps = np.clip(-sums[0] / (sums[1] + STEP["ridge"]), -STEP["max_step"], STEP["max_step"])
        np.testing.assert_allclose(values, STEP["rate"] * steps, atol=1e-5)
        expected_logit += STEP["rate"] * steps[leaves]
    np.testing.assert_allclose(logit, expected_logit, atol=1e-4)


def test_any_thread_count_gives_the_same_bits(isa, rng):
    (*arrays, start), search = make_problem(rng, 100_000, 110_001, depth=6)
    logits = np.tile(start, (3, 1))
    for logit, n_threads in zip(logits, (1, 2, 7), strict=True):
        Booster(*arrays, logit).add_trees(**search, **STEP, n_threads=n_threads)
    assert (logits[0] != start).any()
    np.testing.assert_array_equal(logits[1:], logits[:-1])


@pytest.mark.parametrize("label", [0, 1])
def test_the_largest_gradients_do_not_overflow(isa, label):
    n_rows = 70_000
    logit = np.full(n_rows, 50 - 100 * label, np.float32)
    booster = Booster(np.zeros((n_rows, 1), np.uint8), np.full(n_rows, label), np.full(n_rows, 1e5), logit)
    zeros = np.zeros((1, 1, 1), int)
    *_, values = booster.add_trees(zeros, [0], n_split_rows=n_rows, **STEP, n_threads=1)
    assert values[0, 0] == pytest.approx((2 * label - 1) * STEP["rate"] * STEP["max_step"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": np.full((3, 3, 3), 4)}, "column is out of range"),
        ({"columns": np.zeros((3, 7, 3))}, "depth from 1 to 6"),
        ({"first_rows": [0]}, "an entry per tree"),
        ({"n_split_rows": 51}, "must be training rows"),
        ({"ridge": 0}, "must be positive"),
    ],
)
def test_an_invalid_search_space_is_rejected(rng, change, message):
    arrays, search = make_problem(rng, 50, 60)
    with pytest.raises(ValueError, match=message):
        Booster(*arrays).add_trees(**search | STEP | change, n_threads=1)


@pytest.mark.parametrize(("index", "value", "message"), [(1, 2, "y must"), (2, np.nan, "weight")])
def test_invalid_rows_are_rejected(rng, index, value, message):
    arrays, _ = make_problem(rng, 50, 60)
    arrays[index][7] = value
    with pytest.raises(ValueError, match=message):
        Booster(*arrays)
