"""Targets that are known by their counts in cells."""

from itertools import product

import boost_histogram as bh
import hist
import numpy as np
import pandas as pd
import pytest
import uproot
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import steelyard as sy
from steelyard.data.sample import read_sample
from steelyard.learners.exact.problem import detect_grouped_problem

KEYS = ["sex", "band", "region"]


def make_survey(n=4000, seed=0):
    rng = np.random.default_rng(seed)
    columns = rng.choice(["f", "m"], n, p=[0.3, 0.7]), rng.integers(6, size=n), rng.choice(list("NESW"), n)
    return pd.DataFrame(dict(zip(KEYS, columns, strict=True)))


def make_population_counts():
    cells = pd.DataFrame(product("fm", range(6), "NESW"), columns=KEYS)
    return cells.assign(n=np.random.default_rng(1).integers(1_000, 90_000, len(cells)))


def sum_by_cell(rows, weights, keys=KEYS):
    return rows.assign(w=weights).groupby(keys).w.sum()


@pytest.mark.parametrize("as_totals", [True, False])
def test_counts_are_matched_by_the_deployed_model(as_totals, tmp_path):
    source, cells = make_survey(), make_population_counts()
    target = {"target": sy.Totals(cells, "n")} if as_totals else {"target": cells, "target_weight": "n"}
    fitted = sy.Reweighter().fit(source, **target)
    fitted.save(tmp_path / "model")
    for weights in fitted.source_weights(normalize="target"), sy.load(tmp_path / "model").weights(source, 1, "target"):
        assert_allclose(sum_by_cell(source, weights), sum_by_cell(cells, cells.n))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([0, 0.1]))
def test_uneven_signed_and_zero_priors_are_post_stratified(seed, negative):
    rng, source, cells = np.random.default_rng(seed), make_survey(2000, seed), make_population_counts()
    prior = rng.uniform(0.5, 2, 2000) * rng.choice([-1, 0, 1], 2000, p=[negative, 0.1, 0.9 - negative])
    fitted = sy.Reweighter(KEYS[:2]).fit(source, sy.Totals(cells, "n"), source_weight=prior)
    actual = sum_by_cell(source, fitted.source_weights(normalize="target"), KEYS[:2])
    assert_allclose(actual, sum_by_cell(cells, cells.n, KEYS[:2]))


def make_pile_up():
    rng = np.random.default_rng(0)
    centers = np.arange(80) + 0.5
    return np.r_[rng.normal(35, 14, 20_000) % 80, centers], centers, 1e6 * np.exp(-(((centers - 45) / 14) ** 2))


def make_root_histogram(counts, path):
    with uproot.recreate(path) as file:
        file["pileup"] = counts, np.arange(81.0)
    return uproot.open(path)["pileup"]


def make_boost_histogram(counts, _):
    histogram = bh.Histogram(bh.axis.Regular(80, 0, 80, underflow=False))
    histogram[:] = counts
    return histogram


@pytest.mark.parametrize("is_integer", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        make_root_histogram,
        make_boost_histogram,
        lambda counts, _: sy.Totals({"mu_low": np.arange(80), "mu_high": np.arange(1, 81)}, counts),
        lambda counts, _: sy.Totals({"mu": np.arange(80) + 0.5}, counts, bin_position="center"),
        lambda counts, _: sy.Totals({"mu": np.arange(80)}, counts, bin_position="lower"),
    ],
)
def test_pile_up_profile_is_matched_with_no_cap(make, is_integer, tmp_path):
    mu, _, counts = make_pile_up()
    counts[78] = 3e6
    source = {"mu": mu.astype(int) if is_integer else mu}
    fitted = sy.Reweighter().fit(source, make(counts, tmp_path / "pileup.root"))
    assert_allclose(np.histogram(mu, 80, (0, 80), weights=fitted.weights(source, 1, "target"))[0], counts)


def test_named_axes_and_flow_bins():
    rng = np.random.default_rng(0)
    source, target = (
        make_survey().assign(x=rng.normal(size=4000)),
        make_survey(seed=1).assign(x=rng.normal(0.5, size=4000)),
    )
    axes = (
        hist.axis.Variable([-1, 0, 0.3, 1], name="x"),
        hist.axis.StrCategory(["m", "f"], name="sex"),
        hist.axis.Integer(1, 4, name="band"),
    )

    def fill_histogram(rows, weight=None):
        return hist.Hist(*axes).fill(x=rows.x, sex=rows.sex.tolist(), band=rows.band, weight=weight)

    for features, axis_names in ((None, ["x", "sex", "band"]), (["band", "x"], ["x", "band"])):
        weights = sy.Reweighter(features).fit(source, fill_histogram(target)).weights(source, 1, "target")
        actual, expected = (
            fill_histogram(source, weights).project(*axis_names),
            fill_histogram(target).project(*axis_names),
        )
        assert_allclose(actual.values(flow=True), expected.values(flow=True))


def test_float32_values_find_their_float64_cells():
    values, counts = np.arange(1, 11) / 10, np.array([1, 3, 1, 2, 1, 4, 1, 2, 3, 2])
    fitted = sy.Reweighter().fit(np.tile(values.astype(np.float32), 50), sy.Totals(values, counts))
    assert_allclose(fitted.ratio(values), counts / 2)


def test_rare_categories_that_the_target_lists_are_not_pooled():
    source = {"c": ["a"] * 2000 + ["b", "c"]}
    fitted = sy.Reweighter().fit(source, sy.Totals({"c": ["a", "b", "c"]}, [1000, 2, 5]))
    assert_allclose(fitted.source_weights(normalize="target")[-2:], [2, 5])


def test_uncovered_cells_are_named_and_the_others_keep_their_proportions():
    source, cells = make_survey().query("not (sex == 'f' and band == 2 and region == 'N')"), make_population_counts()
    extra = pd.concat([cells, pd.DataFrame([["m", 0, "Isles", 50_000]], columns=cells.columns)])
    with pytest.warns(sy.SteelyardWarning, match="sex=f, band=2, region=N") as caught:
        fitted = sy.Reweighter().fit(source, sy.Totals(extra, "n"))
    assert "region=Isles" in str(caught[0].message)
    assert str(caught[0].message) in fitted.fit_summary_.findings
    quotient = (sum_by_cell(source, fitted.source_weights()) / sum_by_cell(cells, cells.n)).dropna()
    assert_allclose(quotient, quotient.iloc[0])


def test_source_rows_in_no_cell_get_no_weight():
    source = make_survey()
    with pytest.warns(sy.SteelyardWarning, match="in no cell of the target.*band=3"):
        fitted = sy.Reweighter().fit(source, sy.Totals(make_population_counts().query("band != 3"), "n"))
    assert_array_equal(fitted.source_weights() == 0, source.band == 3)


@pytest.mark.parametrize("strategy", ["amortized", "non-amortized"])
def test_conditional_ratio_preserves_z_and_matches_the_conditional_of_x(strategy):
    source, cells = make_survey(), make_population_counts()
    fitted = sy.ConditionalReweighter(["region"], strategy=strategy).fit(source, sy.Totals(cells, "n"))
    assert_allclose(sum_by_cell(source, fitted.weights(source, 1, "target", kind="joint")), sum_by_cell(cells, cells.n))
    within = cells.n / cells.groupby("region").n.transform("sum") * cells.region.map(source.region.value_counts())
    assert_allclose(sum_by_cell(source, fitted.weights(source, kind="conditional")), sum_by_cell(cells, within))


def generate_weighted_samples():
    rng = np.random.default_rng(0)
    x, wide = rng.normal(size=3000), rng.integers(30, size=(3000, 3))
    yield "continuous", x, rng.normal(size=80)
    yield "sorted", x, np.sort(rng.normal(size=20))
    yield "the same rows", x, x
    yield "the rows of a source that holds copies", np.repeat(x[:200], 5), x[:200]
    yield "distinct by coincidence", wide, np.unique(rng.integers(30, size=(150, 3)), axis=0)
    yield "repeated rows", wide[:, 0], rng.integers(30, size=25)


@pytest.mark.parametrize(
    ("source", "target"), [pytest.param(*rows, id=name) for name, *rows in generate_weighted_samples()]
)
def test_a_weighted_sample_is_not_detected_as_counts(source, target):
    samples = read_sample(source, None, "source"), read_sample(target, np.linspace(1, 2, len(target)), "target")
    assert detect_grouped_problem(*samples, samples[0].table.names) is None


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (lambda: sy.Totals({"band": [0, 1]}, [1, -0.5]), {}, "count must not be negative, got -0.5 in row 1"),
        (lambda: sy.Totals({"sex": ["F", "M"]}, [1, 2]), {}, "no weight in any of the target's cells, such as sex=M"),
        (lambda: sy.Totals({"band_low": [0, 1], "band_high": [2, 3]}, 1), {}, "not overlap, got 0 to 2 in row 0"),
        (lambda: sy.Totals({"sex": ["f", "m", "Total"]}, [1, 2, 3]), {}, r"row 2 \(sex=Total\) seems to be a total"),
        (lambda: sy.Totals({"band": [0, 1, None]}, [1, 2, 3]), {}, r"row 2 \(band missing\) seems to be a total"),
        (lambda: sy.Totals({"band": [0, 1]}, [1, np.nan]), {}, "count must be finite, got nan in row 1"),
        (lambda: sy.Totals({"bend": [0, 1]}, 1), {}, "did you mean 'band'"),
        (lambda: sy.Totals({"band": [0, 1]}, 1), {"target_weight": 2.0}, "hold their own counts"),
        (lambda: make_boost_histogram(np.ones(80), None), {}, "features must list a column for each"),
    ],
)
def test_bad_totals_are_rejected(target, options, message):
    with pytest.raises(ValueError, match=message):
        sy.Reweighter().fit(make_survey(100), target(), **options)


def test_a_table_of_counts_may_have_more_columns_than_the_features():
    source, cells, keys = make_survey(), make_population_counts(), KEYS[:2]
    weights = sy.Reweighter(keys).fit(source, cells, target_weight="n").weights(source[::-1], normalize="target")
    assert_allclose(sum_by_cell(source[::-1], weights, keys), sum_by_cell(cells, cells.n, keys))


@pytest.mark.parametrize("others", [{"id": np.arange(48)}, {"region": make_survey(48, 1).region}])
def test_other_columns_do_not_make_a_table_of_a_weighted_sample(others):
    target = make_survey(48, 2)[KEYS[:2]].assign(**others)
    samples = read_sample(make_survey(), None, "source"), read_sample(target, np.linspace(1, 2, 48), "target")
    assert detect_grouped_problem(*samples, KEYS[:2]) is None


def test_a_feature_may_be_an_expression_of_the_cells():
    source, cells = make_survey(), make_population_counts()
    weights = sy.Reweighter(["band >= 4"]).fit(source, sy.Totals(cells, "n")).source_weights(normalize="target")
    assert weights[source.band >= 4].sum() == pytest.approx(cells.n[cells.band >= 4].sum())


@pytest.mark.parametrize("right", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_intervals_bin_the_sources_numbers(right, dtype):
    x = np.random.default_rng(0).integers(1, 40, 600) / 10  # many lie on an edge
    bins = pd.cut(x, [0, 0.3, 1.1, 2.7, np.inf], right=right)
    source, counts = {"x": x.astype(dtype)}, pd.Series([10, 20, 30, 40], bins.categories)
    table = counts.rename_axis("x").reset_index(name="n")
    for target, weight in (sy.Totals(table, "n"), None), (table, "n"), (sy.Margins({"x": counts}), None):
        weights = sy.Reweighter().fit(source, target, target_weight=weight).source_weights(normalize="target")
        assert_allclose(np.bincount(bins.codes, weights), counts, rtol=1e-5)


def test_balance_of_a_column_that_the_totals_lack_is_rejected():
    with pytest.raises(ValueError, match=r"balance cannot match \['band'\]"):
        sy.Reweighter(balance=["band"]).fit(make_survey(), sy.Totals({"sex": ["f", "m"]}, [1, 1]))


def append_sums(cells, groupings, label):
    sums = [
        cells.groupby(keys, as_index=False).n.sum() if keys else cells[["n"]].sum().to_frame().T for keys in groupings
    ]
    return pd.concat([cells, *sums]).astype(dict.fromkeys(KEYS, object)).fillna(label or np.nan)


@pytest.mark.parametrize("label", [None, "Total", "ALL"])
@pytest.mark.parametrize(
    "groupings",
    [[[]], [["sex", "band"]], [["sex", "band"], ["sex"], []], [["sex"], ["region"], ["band"], []]],
    ids=["grand total", "subtotals", "rollup", "margins"],
)
@pytest.mark.parametrize("source_columns", [KEYS, ["sex"]])
def test_sum_rows_are_rejected_whatever_the_features(groupings, label, source_columns):
    cells = append_sums(make_population_counts().astype({"band": str}), groupings, label)
    with pytest.raises(ValueError, match="seems to be a total"):
        sy.Reweighter().fit(make_survey(100)[source_columns], sy.Totals(cells, "n", columns=["sex"]))


@pytest.mark.parametrize(
    "cells",
    [
        {"sex": ["f", "m", None], "n": [5100, 4800, 10_000]},
        {"band_low": [0, 3, None], "band_high": [3, 6, None], "n": [0.4, 0.6, 1]},
        {"sex": ["f", "m", "Total"], "n": [510, 300, 1000]},
        {"sex": ["f", "m", "Insgesamt"], "n": [510, 490, 1000]},
        {"band": [0, 1, 2, 3, 4, 5, 99], "n": [1, 1, 1, 1, 1, 1, 6]},
    ],
    ids=["rounded", "edges", "suppressed cells", "other label", "code"],
)
def test_variants_of_a_sum_row_are_rejected(cells):
    with pytest.raises(ValueError, match="seems to be a total"):
        sy.Reweighter().fit(make_survey(100), sy.Totals(cells, "n"))


@pytest.mark.parametrize("label", [None, "Total"])
def test_a_category_that_only_looks_like_a_sum_row_is_matched(label):
    cells = pd.DataFrame({"kind": ["Partial", "Revision", label], "n": [30, 10, 50]})
    fitted = sy.Reweighter().fit(cells[["kind"]], sy.Totals(cells, "n"))
    assert_allclose(fitted.source_weights(normalize="target"), cells.n)


@pytest.mark.parametrize("counts", [[405, 300, 300, 1000], [40_012, 30_021, 30_007, 100_100]])
def test_a_rounded_sum_row_is_rejected_beside_a_few_missing_values(counts):
    source, cells = {"region": [*"abc" * 300, None, None]}, {"region": [*"abc", None], "n": counts}
    for target, weight in (sy.Totals(cells, "n"), None), (cells, "n"):
        with pytest.raises(ValueError, match=r"row 3 \(region missing\) seems to be a total"):
            sy.Reweighter().fit(source, target, target_weight=weight)


@pytest.mark.parametrize("source_columns", [["region"], ["region", "sex"]])
def test_sum_row_is_distinguished_from_a_large_category_in_a_non_feature_column(source_columns):
    source = pd.DataFrame({"region": [*"ab"] * 50, "sex": [*"ffmm"] * 25})[source_columns]
    cells = {"region": [*"aaabbb"], "sex": [*"fmT"] * 2}
    with pytest.raises(ValueError, match=r"row 2 .*sex=T.* seems to be a total"):
        sy.Reweighter(["region"]).fit(source, sy.Totals(cells, [10, 20, 30, 5, 25, 30]))
    fitted = sy.Reweighter(["region"]).fit(source[["region"]], sy.Totals(cells, [10, 10, 40, 15, 25, 20]))
    assert fitted.source_weights(normalize="target").sum() == pytest.approx(120)


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ([None, "f", "m"],) * 2,
        (["total", "partial", "none"],) * 2,
        (["all", "some", "none"],) * 2,
        ([6, 12, 36], ["06", "12", "36"]),
    ],
)
def test_a_value_that_the_source_has_may_hold_half_of_the_target(labels, values, scale):
    counts = scale * np.array([0.5, 0.3, 0.2])
    for target in sy.Totals({"key": labels}, counts), sy.Margins({"key": dict(zip(labels, counts, strict=True))}):
        weights = sy.Reweighter().fit({"key": values * 10}, target).source_weights()
        assert_allclose(weights[:3], [1.5, 0.9, 0.6], rtol=1e-6)


@pytest.mark.parametrize("index", [["r1", "r2"], pd.Index([7, 9], name="id")])
def test_an_index_that_the_source_lacks_is_no_key(index):
    totals = sy.Totals(pd.DataFrame({"sex": ["f", "m"], "n": [3, 5]}, index), "n")
    assert_allclose(sy.Reweighter().fit({"sex": ["f", "m"]}, totals).source_weights(normalize="target"), [3, 5])


def test_a_suppressed_count_is_named(tmp_path):
    (tmp_path / "counts.csv").write_text("region,n\na,40\nb,<5\nc,30\n")
    for rows in sy.Dataset(tmp_path / "counts.csv"), {"region": [*"abc"], "n": [40, "<5", 30]}:
        with pytest.raises((ValueError, TypeError), match="'<5'"):
            sy.Totals(rows, "n")


@pytest.mark.parametrize("index", [["sex"], ["band", "sex"], KEYS])
def test_keys_in_a_pandas_index_are_columns(index):
    source, cells = make_survey(), make_population_counts()
    counts = cells.set_index(KEYS).n
    for totals in (
        sy.Totals(cells.set_index(index), "n"),
        sy.Totals(counts, "n"),
        sy.Totals(counts.rename(None), counts),
    ):
        weights = sy.Reweighter().fit(source, totals).source_weights(normalize="target")
        assert_allclose(sum_by_cell(source, weights), sum_by_cell(cells, cells.n))


def test_percentages_are_fractions_that_must_sum_to_one():
    source = make_survey()
    fitted = sy.Reweighter().fit(source, sy.Totals({"sex": ["f", "m"], "n": ["40.0%", "60 %"]}, "n"))
    assert np.average(source.sex == "f", weights=fitted.source_weights()) == pytest.approx(0.4)
    with pytest.raises(ValueError, match="must sum to 100%, got 73%"):
        sy.Totals({"sex": ["f", "m"]}, ["40%", "33%"])


def test_too_many_listed_categories_are_rejected():
    table = {"code": [f"c{index}" for index in range(4001)]}
    with pytest.raises(ValueError, match="at most 4,000 of the source's categories of 'code', got 4,001"):
        sy.Reweighter().fit(table, sy.Totals(table, 1.0))
