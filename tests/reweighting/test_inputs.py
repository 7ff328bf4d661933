"""Validation and conversion of the input weights and tables."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import steelyard as sy


def make_fast_reweighter(**options):
    return sy.Reweighter(classifier=sy.RatioClassifier("fast"), **options)


def make_binned_reweighter(**options):
    return sy.Reweighter(classifier=sy.HistogramClassifier(4), **options)


@pytest.fixture
def samples(rng):
    return rng.normal(0, 1, (1500, 2)), rng.normal(0.5, 1, (1500, 2))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ([1, 1, -1, -1], "positive sum, got 0.*row 2"),
        ([0.1, 0.2, -0.3, 0], "positive sum"),
        ([1, -5, 1, 1], "positive sum, got -2.*row 1"),
        ([1, 1, np.nan, np.nan], "finite, got nan in row 2"),
        ([1, np.inf, 1, 1], "finite, got inf in row 1"),
        ([1, 1], "4 entries"),
    ],
)
@pytest.mark.parametrize("role", ["source", "target"])
def test_invalid_weight_error_names_sample_and_row(role, weight, message):
    with pytest.raises(ValueError, match=f"{role}_weight.*{message}"):
        sy.Reweighter().fit(np.arange(4.0), np.arange(4.0), **{f"{role}_weight": weight})


def test_empty_and_tiny_samples_raise():
    with pytest.raises(ValueError, match="target has no rows"):
        sy.Reweighter().fit(np.arange(9.0), np.empty(0))
    with pytest.raises(ValueError, match="source must have at least 4 rows"):
        sy.Reweighter().fit(np.arange(3.0), np.arange(9.0))


def test_fit_is_invariant_to_weight_scale(samples, rng):
    u, v = rng.lognormal(0, 0.5, (2, 1500))
    baseline = sy.Reweighter().fit(*samples, source_weight=u, target_weight=v)
    scaled = sy.Reweighter().fit(*samples, source_weight=u * 2.0**-30, target_weight=v * 2.0**20)
    np.testing.assert_array_equal(scaled.ratio(samples[0]), baseline.ratio(samples[0]))


def test_dominant_weight_warns(samples):
    weight = np.r_[1e6, np.ones(999)]
    with pytest.warns(sy.EffectiveSizeWarning, match="effective size of source is about 1 of"):
        fitted = sy.Reweighter().fit(samples[0][:1000], samples[1], source_weight=weight)
    assert np.isfinite(fitted.source_ratio()).all()


def test_zero_weight_rows_have_no_effect(samples, rng):
    source, target = samples
    weight = rng.uniform(0.5, 1, 1500) * (rng.random(1500) > 0.2)
    moved = np.where(weight[:, None] > 0, source, 1e9)
    fits = [
        sy.Reweighter().fit(rows, target, source_weight=w)
        for rows, w in [(source, weight), (moved, weight), (source[weight > 0], weight[weight > 0])]
    ]
    for other in fits[1:]:
        np.testing.assert_array_equal(other.weights(target, 1), fits[0].weights(target, 1))
    np.testing.assert_array_equal(fits[1].source_ratio()[weight > 0], fits[2].source_ratio())


def test_columns_are_matched_by_name(samples):
    (a, b), (c, d) = samples[0].T, samples[1].T
    fitted = make_fast_reweighter().fit({"pt": a, "eta": b}, {"eta": d, "pt": c, "extra": c})
    expected = make_fast_reweighter().fit(*samples).ratio(samples[0])
    np.testing.assert_array_equal(fitted.ratio({"extra": b, "eta": b, "pt": a}), expected)
    with pytest.raises(ValueError, match="rows has no column 'eta'"):
        fitted.ratio({"pt": a})
    with pytest.raises(ValueError, match="rows has no column 'pt'"):
        fitted.ratio(samples[0])
    with pytest.raises(ValueError, match="features has column 'pt' 2 times"):
        sy.Reweighter(["pt", "pt"]).fit({"pt": a}, {"pt": c})


def test_unnamed_array_requires_fitted_column_count(samples):
    with pytest.raises(ValueError, match="target must have 2 columns"):
        make_binned_reweighter().fit(samples[0], np.ones((9, 3)))
    with pytest.raises(ValueError, match="rows must have 2 columns"):
        make_binned_reweighter().fit(*samples).ratio(np.ones((9, 3)))


@pytest.mark.parametrize(
    "kind", [pd.DataFrame, pl.DataFrame, pa.table, lambda d: np.rec.fromarrays(d.values(), names=list(d))]
)
def test_all_table_types_give_equal_weights(kind, samples, rng):
    source, target = ({"a": s[:, 0], "b": s[:, 1], "w": rng.uniform(1, 2, len(s))} for s in samples)
    expected = make_binned_reweighter().fit(source, target, source_weight="w").weights(source, "w")
    fitted = make_binned_reweighter().fit(kind(source), kind(target), source_weight="w")
    assert fitted.model_.schema.names == ("a", "b")
    np.testing.assert_array_equal(fitted.weights(kind(source), "w"), expected)


def test_unusual_dtypes_match_float64(samples):
    def make_table(rows):
        frozen = rows[:, 1].copy()
        frozen.flags.writeable = False
        return {
            "constant": np.full(len(rows), 3, np.int8),
            "boolean": rows[:, 0] > 0,
            "integer": np.round(3 * rows[:, 1]).astype(">i4"),
            "big-endian": rows[:, 0].astype(">f8"),
            "read-only": frozen**2,
            "strided": np.repeat(frozen, 3)[::-3],
        }

    odd = [make_table(rows) for rows in samples]
    baseline = [{name: np.array(values, float) for name, values in rows.items()} for rows in odd]
    np.testing.assert_array_equal(
        sy.Reweighter().fit(*odd).ratio(odd[0]), sy.Reweighter().fit(*baseline).ratio(baseline[0])
    )


def test_refit_discards_previous_state(samples):
    twice = make_fast_reweighter().fit({"q": samples[1][:, 0]}, {"q": samples[0][:, 0]}, source_weight=2).fit(*samples)
    np.testing.assert_array_equal(twice.weights(samples[0]), make_fast_reweighter().fit(*samples).weights(samples[0]))


@pytest.mark.parametrize(
    "estimator", [make_fast_reweighter(missing=-1), sy.ConditionalReweighter([0], strategy="non-amortized")]
)
def test_estimators_clone_and_pickle(estimator, samples):
    fitted = clone(estimator).fit(*samples)
    with pytest.raises(NotFittedError):
        clone(fitted).ratio(samples[0], kind="joint")
    copied = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(copied.ratio(samples[0], kind="joint"), fitted.ratio(samples[0], kind="joint"))
    np.testing.assert_array_equal(copied.source_ratio(kind="joint"), fitted.source_ratio(kind="joint"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_ratio": -1}, "max_ratio must be"),
        ({"n_folds": 1}, "n_folds must be"),
        ({"n_replicas": 1.5}, "n_replicas must be"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"missing": {"pt": 0}}, "missing: .* no column 'pt'"),
        ({"classifier": sy.RatioClassifier("slow")}, "effort must be"),
        ({"classifier": "xgboost"}, "must have predict_proba"),
    ],
)
def test_invalid_options_raise(options, message, samples):
    with pytest.raises((TypeError, ValueError), match=message):
        sy.Reweighter(**options).fit(*samples)


@settings(max_examples=25)
@given(
    st.lists(st.one_of(st.floats(), st.sampled_from([0.0, 1.0, -999.0])), min_size=1, max_size=12),
    st.integers(4, 300),
    st.integers(4, 300),
    st.integers(0, 99),
)
def test_arbitrary_values_give_finite_weights_and_preserve_yield(pool, n_source, n_target, seed):
    rng = np.random.default_rng(seed)
    source, target = rng.choice(pool, (n_source, 2)), rng.choice(pool[:6], (n_target, 2))
    weights = sy.Reweighter(max_ratio=None).fit(source, target).weights(source)
    assert np.isfinite(weights).all()
    assert weights.mean() == pytest.approx(1, rel=0.5)


@pytest.mark.parametrize("role", ["source", "target"])
@pytest.mark.parametrize("weight_range", [0, 0.5])
def test_weight_column_passed_as_array_is_not_feature(role, weight_range, samples, rng):
    tables = {r: pd.DataFrame({"a": s[:, 0], "w": 1.0}) for r, s in zip(("source", "target"), samples, strict=True)}
    tables[role]["w"] = 2 + weight_range * rng.random(1500)
    assert make_binned_reweighter().fit(**tables, **{f"{role}_weight": tables[role]["w"]}).model_.schema.names == ("a",)
    assert make_binned_reweighter().fit(**tables, source_weight=1, target_weight=1).model_.schema.names == ("a", "w")
