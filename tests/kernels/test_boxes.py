"""The search for boxes, against an exhaustive search in NumPy."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard.kernels.boxes import BinRange, WeightStatistics, find_best_boxes, score_box

EXHAUSTIVE_RESOLUTION = 1_000  # a resolution at which no range is skipped


def compute_weight_statistics(source, target):
    return WeightStatistics(source @ source, target @ target, np.abs(source).max(), np.abs(target).max())


def compute_reference_score(source, target, totals, penalty):
    """Evaluate the formulas of cpp/core/boxes.hpp."""
    s, t, inside = source.sum(), target.sum(), source @ source + target @ target
    typical = [
        w @ w / w.sum() if w.sum() > 1e-9 and w.sum() ** 2 > 5 * (w @ w) else max_weight
        for w, max_weight in zip((source, target), totals[2:], strict=True)
    ]
    p = np.clip((s + t) / 2, 0, 1)
    variance = (1 - p) ** 2 * (inside + max(0, (t - s) * (typical[0] - typical[1]))) + p**2 * (sum(totals[:2]) - inside)
    if p > 0.5 + 1e-9 or not inside:
        return 0.0
    low, high = np.maximum(sorted([s, t]), 0) + 10 * max(totals[:2])
    return ((t - s) ** 2 / variance - penalty) * np.sqrt(high / low)


def list_spans(column, n_bins, n_ordered):
    ranges = [*combinations(range(n_ordered + 1), 2), *((b, b + 1) for b in range(n_ordered, n_bins))]
    return [BinRange(column, *bounds) for bounds in ranges]


@given(st.integers(0, 1000), st.sampled_from([[0], [1], [0, 1], [1, 0], [0, 2]]), st.sampled_from([0, 0.2]))
def test_best_box_matches_exhaustive_search(seed, group, negative):
    rng, sizes, n_source = np.random.default_rng(seed), np.array([[7, 6], [4, 0], [5, 4]]), 300
    codes = rng.integers(sizes[:, :1], size=(3, 500)).astype(np.uint16)
    weight = rng.lognormal(0, 0.5, 500) * np.where(rng.random(500) < negative, -1, 1)
    weight[n_source:] *= np.where((codes[0] > 3) & (codes[1] == 2), 5, 1)[n_source:]
    sample_weights = [values / values.sum() for values in np.split(weight, [n_source])]
    weight, totals, is_selected = (
        np.concatenate(sample_weights),
        compute_weight_statistics(*sample_weights),
        rng.random(500) < 0.8,
    )

    def score_spans(spans):
        inside = is_selected & np.all([span.contains_rows(codes) for span in spans], axis=0)
        return compute_reference_score(*np.split(weight * inside, [n_source]), totals, 1.0)

    best = max(map(score_spans, product(*(list_spans(column, *sizes[column]) for column in group))))
    rows = np.flatnonzero(is_selected)
    actual = find_best_boxes(
        codes, sizes, [group], rows, n_source, weight, totals, penalty=1, resolution=EXHAUSTIVE_RESOLUTION, n_jobs=1
    )
    assert len(actual) == (best > 0)
    for value, spans in actual:
        assert [value, score_spans(spans)] == pytest.approx([best, best])


def test_equal_weights_give_two_proportion_z_score():
    weight = np.full(1000, 1e-3)
    z_score, _ = score_box(weight[:100], weight[:160], compute_weight_statistics(weight, weight))
    assert z_score == pytest.approx(0.06 / np.sqrt(0.13 * 0.87 * 2 / 1000))


def test_search_is_thread_independent_and_rejects_invalid_codes(rng):
    codes, sizes = rng.integers(30, size=(6, 40_000)).astype(np.uint16), np.tile([30, 29], (6, 1))
    weight, pairs = np.full(40_000, 1 / 20_000), list(combinations(range(6), 2))
    arguments = pairs, np.arange(40_000), 20_000, weight, compute_weight_statistics(*np.split(weight, 2))
    one, two = (find_best_boxes(codes, sizes, *arguments, penalty=4, resolution=3, n_jobs=n) for n in (1, 2))
    assert one == two != []
    with pytest.raises(ValueError, match="variable's bin"):
        find_best_boxes(codes, sizes - 1, *arguments, penalty=4, resolution=3, n_jobs=2)
