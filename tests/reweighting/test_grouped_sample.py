"""A sample that is given as one weighted row for each cell keeps its sampling error."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from steelyard.exceptions import CoarseningWarning

FRACTIONS = np.array([0.1, 0.2, 0.3, 0.4])


def make_samples(seed, source_size=3000, target_size=150):
    rng = np.random.default_rng(seed)
    cell = rng.integers(4, size=source_size)
    source = pd.DataFrame({"cell": cell, "y": rng.normal(cell), "household": np.arange(source_size)})
    return source, pd.DataFrame({"cell": range(4), "n": rng.multinomial(target_size, FRACTIONS)})


@pytest.mark.parametrize("event_id", [None, "household"])
def test_error_of_the_mean_includes_the_targets(event_id):
    source, target = make_samples(0)
    cells, fractions = source.groupby("cell").y, target.n / 150
    mean = fractions @ cells.mean()
    variance = fractions**2 @ (cells.var() / cells.size()) + fractions @ (cells.mean() - mean) ** 2 / 150
    reweighter = sy.Reweighter(["cell"], event_id=event_id)
    estimate = sy.estimate_mean(source, target, "y", target_weight="n", reweighter=reweighter)
    assert estimate.value == pytest.approx(mean)
    assert estimate.stderr == pytest.approx(variance**0.5, rel=0.01)
    assert estimate.dof > 100


def test_interval_covers_the_populations_mean():
    estimates = (sy.estimate_mean(*make_samples(seed), "y", features="cell", target_weight="n") for seed in range(200))
    low, high = np.transpose([estimate.interval() for estimate in estimates])
    mean = FRACTIONS @ np.arange(4)
    assert np.mean((low < mean) & (mean < high)) == pytest.approx(0.95, abs=0.035)


@pytest.mark.parametrize("event_id", [None, "household"])
def test_replicas_vary_by_both_samples_counts(event_id):
    source, target = make_samples(0)
    fitted = sy.Reweighter(["cell"], n_replicas=2000, event_id=event_id).fit(source, target, target_weight="n")
    assert_allclose(np.bincount(source.cell, fitted.source_weights(normalize="target")), target.n)
    replicas = fitted.replica_weights(target[["cell"]], normalize="target")
    expected = np.sqrt(1 / target.n + 1 / np.bincount(source.cell))
    assert_allclose(replicas.std(axis=1) / replicas.mean(axis=1), expected, rtol=0.08)
    assert "4 cells, effective size 150" in str(fitted.fit_summary_)


def test_weights_that_are_not_integers_count_as_one_observation_each():
    source, target = make_samples(0)
    fitted = sy.Reweighter(["cell"]).fit(source, target, target_weight=FRACTIONS)
    assert fitted.fit_summary_.effective_rows[1] == pytest.approx(1 / np.sum(FRACTIONS**2))
    assert any("each row is one observation" in finding for finding in fitted.fit_summary_.findings)


def test_report_allows_for_the_targets_sampling_error():
    source, target = make_samples(0)
    fitted = sy.Reweighter(["cell"]).fit(source, target, target_weight="n")
    report = fitted.report(source, target, target_weight="n")
    assert report.verdict == "pass"
    assert not report.exact_target
    assert report.weights.ess_target == pytest.approx(150)
    assert report.yields.target.before_error == pytest.approx(150**0.5)
    other = target.assign(n=target.n + np.array([5, 4, -3, -6]))
    assert fitted.report(source, other, target_weight="n").verdict == "pass"
    assert fitted.report(source, sy.Totals(other, "n")).verdict == "fail"
    assert fitted.report(source, target.assign(n=target.n.to_numpy()[::-1]), target_weight="n").verdict == "fail"


def generate_ages():
    rng = np.random.default_rng(1)
    source_ages, target_ages = rng.normal([[52], [56]], 12, (2, 3000)).clip(20, 89).round()
    return pd.DataFrame({"age": source_ages, "y": rng.normal(source_ages / 10, 0.3)}), pd.Series(
        target_ages, name="age"
    )


def test_floored_cells_are_rejected_and_matched_by_the_named_expression():
    source, ages = generate_ages()
    target = (ages // 5 * 5).value_counts().reset_index()
    with pytest.raises(ValueError, match=r"one row a cell.*'age' between the target's.*bin_position='lower' to Totals"):
        sy.estimate_mean(source, target, "y", target_weight="count")
    reweighter = sy.Reweighter(classifier=LogisticRegression())
    with pytest.warns(CoarseningWarning):
        estimate = sy.estimate_mean(source, target, "y", target_weight="count", reweighter=reweighter)
    assert abs(estimate.value - ages.mean() / 10) < estimate.stderr
    assert "5 * floor(age / 5)" in estimate.findings[0]
    corrected = sy.estimate_mean(source, target, "y", features="5 * floor(age / 5)", target_weight="count")
    assert corrected.value == pytest.approx(ages.mean() / 10, abs=0.02)


def test_top_coded_cells_are_rejected_and_truncated_ones_are_matched():
    source, ages = generate_ages()
    cells = ages.clip(upper=70).value_counts().reset_index()
    for target, weight in (cells, "count"), (sy.Totals(cells, "count"), None):
        with pytest.raises(ValueError, match=r"top-coded at 70 .* minimum\(age, 70\)"):
            sy.estimate_mean(source, target, "y", target_weight=weight)
        corrected = sy.estimate_mean(source, target, "y", features="minimum(age, 70)", target_weight=weight)
        assert corrected.value == pytest.approx(ages.mean() / 10, abs=0.02)
    truncated = ages[ages <= 70]
    with pytest.warns(sy.SteelyardWarning, match="in no cell"):
        fitted = sy.Reweighter().fit(source, sy.Totals(truncated.value_counts(), "count"))
    assert np.average(source.age, weights=fitted.source_weights()) == pytest.approx(truncated.mean())
