"""The paired closure test of variations: its sizes, its noise and its p-values, against closed forms."""

import numpy as np
import pytest
from scipy import stats

import steelyard as sy
from steelyard.reweighting import variation_closure
from tests.reweighting.wrong_shifts import scale_shifts

ROW_COUNT = 6_000
BIN_DOF = 7  # of eight quantile bins


def generate_rows(rng, mean, row_count=ROW_COUNT):
    return {"x": rng.normal(mean, size=row_count), "y": rng.normal(size=row_count)}


def select_rows(rows, index):
    return {name: column[index] for name, column in rows.items()}


def fit_closures(source, target, variations, *, event_id=None, **weights):
    reweighter = sy.Reweighter(["x", "y"], classifier=sy.HistogramClassifier([16, 1]), n_replicas=0, event_id=event_id)
    summaries = reweighter.fit(source, target, variations=variations, **weights).fit_summary_.variations
    return {name: summary.closure for name, summary in summaries.items()}


@pytest.mark.parametrize("max_rows", [ROW_COUNT, ROW_COUNT // 4])
def test_noise_matches_closed_forms(rng, monkeypatch, max_rows):
    monkeypatch.setattr(variation_closure, "_MAX_ROWS", max_rows)
    scale_shifts(monkeypatch, 0.0)
    source, target = generate_rows(rng, 0), generate_rows(rng, 0)
    shuffled = rng.permutation(ROW_COUNT)
    variations = {
        "noisy_target": sy.Variation(target_weight=rng.normal(1, 0.05, ROW_COUNT)),
        "noisy_source": sy.Variation(source_weight=rng.normal(1, 0.05, ROW_COUNT)),
        "signed": sy.Variation(target_weight=rng.normal(1, 1.0, ROW_COUNT)),
        "independent": sy.Variation(target=generate_rows(rng, 0)),
        "subset": sy.Variation(target=select_rows(target, shuffled[: ROW_COUNT * 9 // 10])),
        "source_subset": sy.Variation(source=select_rows(source, shuffled[: ROW_COUNT * 9 // 10])),
    }
    row_variances = [0.05**2, 0.05**2, 1, 2, 1 / 0.9 - 1, 1 / 0.9 - 1]
    closures = fit_closures(source, target, variations)
    for (name, closure), row_variance in zip(closures.items(), row_variances, strict=True):
        assert np.mean(closure.noise) == pytest.approx(np.sqrt(BIN_DOF * row_variance / max_rows), rel=0.15), name


@pytest.mark.parametrize("event_id", [None, "event"])
def test_noise_counts_events(rng, monkeypatch, event_id):
    scale_shifts(monkeypatch, 0.0)
    event_count = ROW_COUNT // 4
    events = np.repeat(np.arange(event_count), 4)
    source, target, other = (
        select_rows(generate_rows(rng, 0, event_count), events) | {"event": events + index * event_count}
        for index in range(3)
    )
    variations = {
        "noisy": sy.Variation(target_weight=rng.normal(1, 0.05, event_count)[events]),
        "independent": sy.Variation(target=other),
    }
    closures = fit_closures(source, target, variations, event_id=event_id)
    for closure, event_variance in zip(closures.values(), [0.05**2, 2], strict=True):
        assert np.mean(closure.noise) == pytest.approx(np.sqrt(BIN_DOF * event_variance / event_count), rel=0.15)


def test_p_values_of_pure_noise_are_uniform(rng, monkeypatch):
    scale_shifts(monkeypatch, 0.0)
    prior = rng.normal(1, 1, ROW_COUNT)
    variations = {
        f"v{index}": sy.Variation(target_weight=prior * rng.lognormal(0, 0.1, ROW_COUNT)) for index in range(100)
    }
    closures = fit_closures(generate_rows(rng, 0), generate_rows(rng, 0.3), variations, target_weight=prior)
    p_values = np.ravel([closure.p_value for closure in closures.values()])
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("role", ["source", "target"])
@pytest.mark.parametrize("scale", [0.0, 1.0, 3.0])
def test_residual_is_the_error_of_the_shift(rng, monkeypatch, role, scale):
    scale_shifts(monkeypatch, scale)
    variations = {"tilt": sy.Variation(**{f"{role}_weight": "exp(0.02 * x)"})}
    [closure] = fit_closures(generate_rows(rng, 0), generate_rows(rng, 0.3), variations).values()
    bin_means = -8 * np.diff(stats.norm.pdf(stats.norm.ppf(np.linspace(0, 1, 9))))
    expected = 0.02 * bin_means.std()
    assert closure.required_change == pytest.approx((expected, 0), abs=0.1 * expected)
    assert closure.residual[0] == pytest.approx(abs(scale - 1) * expected, abs=0.15 * expected)


def test_summary_has_effect_and_yields(rng):
    source, target = generate_rows(rng, 0), generate_rows(rng, 0.3)
    target_weight = 1.1 * np.exp(0.02 * target["x"])
    variations = {"tilt": sy.Variation(source_weight=0.8, target_weight=target_weight)}
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier([16, 1])).fit(source, target, variations=variations)
    summary = reweighter.fit_summary_.variations["tilt"]
    assert summary.rms_change == pytest.approx(0.02, rel=0.1)
    assert summary.source_yield_change == pytest.approx(-0.2)
    assert summary.target_yield_change == pytest.approx(target_weight.mean() - 1)
    [line] = [line for line in repr(reweighter.fit_summary_).splitlines() if "tilt" in line]
    assert "source yield -20.00%" in line
