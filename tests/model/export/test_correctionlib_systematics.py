"""The correction NAME_systematics, and the tables that approximate a model, against the model on real rows."""

from functools import cache

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

pytest.importorskip("correctionlib")

import correctionlib

import steelyard as sy
from steelyard.model.export.correctionlib import approximation
from steelyard.model.export.correctionlib.table_sum import UNCHANGED
from steelyard.model.metadata import CardNotes

CLASSIFIERS = {
    "bins": sy.HistogramClassifier(bins=3),
    "line": LogisticRegression(),
    "fast": sy.RatioClassifier(effort="fast"),
}


def sample_rows(seed, shift, row_count=3_000):
    """Return rows with two correlated features, a point mass and a rare category."""
    rng = np.random.default_rng(seed)
    pt = rng.gamma(3, 10 + shift, row_count)
    return {
        "pt": pt,
        "mass": pt * rng.lognormal(0.03 * shift, 0.2, row_count),
        "iso": rng.exponential(size=row_count) * (rng.random(row_count) < 0.3 + 0.05 * shift),
        "channel": rng.choice(["ee", "em", "mm"], row_count, p=[0.05, 0.5 - 0.05 * shift, 0.45 + 0.05 * shift]),
    }


@cache
def fit_reweighter(classifier, features):
    """Fit with a variation of about 2% in shape and 10% in yield, which only the variation's constant holds."""
    source, target = sample_rows(0, 0), sample_rows(1, 2)
    variation = sy.Variation(target_weight=1.1 + 0.03 * np.tanh(target["pt"] / 20 - 2))
    reweighter = sy.Reweighter(list(features), classifier=CLASSIFIERS[classifier], n_replicas=8)
    return reweighter.fit(source, target, variations={"top_up": variation}).with_card(CardNotes(normalize="target"))


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize(
    ("classifier", "features", "reader_version", "form", "max_shift_error"),
    [
        ("bins", ("pt", "mass"), "2.2.2", "exact table", 1e-4),
        ("line", ("pt", "iso"), "2.2.2", "exact formula", 0.1),
        ("fast", ("pt", "channel"), "2.6.4", "finely binned table", 0.02),
        ("fast", ("channel", "pt", "mass", "iso"), "2.6.4", "tables", 0.1),
        ("fast", ("channel", "pt", "mass", "iso"), None, "network", 0.1),
    ],
)
def test_systematics_match_the_model(tmp_path, classifier, features, reader_version, form, max_shift_error):
    reweighter, rows = fit_reweighter(classifier, features), sample_rows(2, 0, 300)
    result = reweighter.to_correctionlib(tmp_path / "a.json", name="dy", reader_version=reader_version, max_error=0.4)
    corrections = correctionlib.CorrectionSet.from_file(str(result.path))
    arguments = list(zip(*(rows[name].tolist() for name in features), strict=True))
    assert form in corrections["dy"].description
    assert set(corrections) == {"dy", "dy_systematics", *(("dy_up", "dy_down") if classifier == "bins" else ())}
    assert corrections["dy_systematics"].inputs[0].name == "systematic"

    def compute_log_weights(systematic):
        return np.log([result.scale * corrections["dy_systematics"].evaluate(systematic, *row) for row in arguments])

    nominal, expected = compute_log_weights("nominal"), np.log(reweighter.weights(rows))
    np.testing.assert_allclose(np.exp(nominal) / result.scale, [corrections["dy"].evaluate(*row) for row in arguments])
    assert compute_rms(nominal - expected) / expected.std() <= min(0.08, 1.5 * result.error + 1e-4)

    replica_shifts = np.log(reweighter.replica_weights(rows)) - expected[:, None]
    statistical = np.sqrt(np.sum(replica_shifts**2, axis=1) / 7)
    varied = np.log(reweighter.weights(rows, variation="top_up")) - expected
    for systematic, shift in {"up": statistical, "down": -statistical, "top_up": varied}.items():
        error = compute_log_weights(systematic) - nominal - shift
        size = shift.std() if systematic == "top_up" else 2 * compute_rms(shift)
        assert compute_rms(error) < max_shift_error * size
    with pytest.raises(IndexError, match="top_down"):
        compute_log_weights("top_down")


def test_feature_may_be_named_systematic(tmp_path, rng):
    source, target = ({"systematic": rng.normal(shift, 1, 500)} for shift in (0, 0.3))
    reweighter = sy.Reweighter(classifier=CLASSIFIERS["bins"], n_replicas=0).fit(source, target)
    corrections = correctionlib.CorrectionSet.from_file(str(reweighter.to_correctionlib(tmp_path / "a.json").path))
    actual = corrections["ratio_systematics"].evaluate("nominal", source["systematic"])
    np.testing.assert_allclose(actual, reweighter.ratio(source))


@pytest.mark.parametrize("form", ["table", "formula"])
def test_variations_of_an_exact_form_are_exact(tmp_path, rng, form):
    source, target, other = ({name: rng.normal(shift, 1, 1_000) for name in "xyzt"} for shift in (0, 0.2, 0.4))
    classifier = sy.HistogramClassifier(bins=2) if form == "table" else sy.HistogramClassifier(20, combine="product")
    variations = {"rows": sy.Variation(target=other), "prior": sy.Variation(source_weight=np.exp(0.1 * source["x"]))}
    reweighter = sy.Reweighter(classifier=classifier, n_replicas=0).fit(source, target, variations=variations)
    result = reweighter.to_correctionlib(tmp_path / "a.json", reader_version="2.2.2")
    correction = correctionlib.CorrectionSet.from_file(str(result.path))["ratio_systematics"]
    assert f"exact {form}" in str(result)
    for name in variations:
        actual = result.scale * correction.evaluate(name, *other.values())
        np.testing.assert_allclose(actual, reweighter.weights(other, prior=1, variation=name), rtol=1e-6)
    with pytest.raises(IndexError, match="up"):
        correction.evaluate("up", *other.values())


def test_variation_that_tables_cannot_follow_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(approximation, "fit_tables", lambda *_: UNCHANGED)
    with pytest.raises(ValueError, match=r"variation 'top_up' would be 100\.00% of its shift, and the limit is 25%"):
        fit_reweighter("line", ("pt", "iso")).to_correctionlib(tmp_path / "a.json")
    assert not list(tmp_path.iterdir())
