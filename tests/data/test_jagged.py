"""Expressions over columns that hold a list in each row, compared with pure Python."""

import awkward as ak
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steelyard as sy
from steelyard.data.table import Table, open_table

NAN = np.nan
EVENTS = {
    "pt": [[30.0, 10.0], [], [50.0], [5.0, 25.0, 45.0]],
    "charge": [[1, -1], [], [-1], [1, 1, -1]],
    "tight": [[True, False], [], [True], [False, False, True]],
    "jet": [[1, -1], [], [0], [2, 0, 7]],
    "jet_pt": [[1.0, 2.0], [3.0], [], [4.0, 5.0, 6.0]],
    "jet_ok": [[False, False], [True], [], [False, False, False]],
    "hits": [[[1, 2], []], [], [[3]], [[], [4, 5], [6]]],
    "met": [10.0, 20.0, 25.0, 5.0],
    "best": [1, 0, -1, 2],
}


def evaluate_expression(text, rows=None):
    return Table(pa.table(EVENTS) if rows is None else rows, "rows").get_numbers(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pt[0]", [30, NAN, 50, 5]),
        ("pt[:, 1]", [10, NAN, NAN, 25]),
        ("pt[-2]", [30, NAN, NAN, 25]),
        ("charge[0] * charge[1]", [-1, NAN, NAN, 1]),
        ("tight[0]", [1, NAN, 1, 0]),
        ("pt[0] < 40", [1, NAN, 0, 1]),
        ("tight[0] | jet_ok[0]", [1, 1, 1, 0]),
        ("pt[best]", [10, NAN, NAN, 45]),
        ("pt[tight][0]", [30, NAN, 50, 45]),
        ("jet_pt[jet][0]", [2, NAN, NAN, 6]),
        ("sum(isnan(jet_pt[jet]))", [1, 0, 1, 1]),
        ("sum(pt)", [40, 0, 50, 75]),
        ("Sum(pt > met && charge > 0)", [1, 0, 0, 1]),
        ("sum(pt[8 < pt <= 30])", [40, 0, 0, 25]),
        ("max(abs(pt - met))", [20, NAN, 25, 40]),
        ("min(charge)", [-1, NAN, -1, -1]),
        ("max(max(pt, met))", [30, NAN, 50, 45]),
        ("any(tight & (pt > 40))", [0, 0, 1, 1]),
        ("all(pt > 8)", [1, 1, 1, 0]),
        ("len(pt[~tight])", [1, 0, 0, 2]),
        ("where(len(pt) > 0, pt[0], 0)", [30, 0, 50, 5]),
        ("hits[1][0]", [NAN, NAN, NAN, 4]),
        ("prod(pt / 10)", [3, 1, 5, 5.625]),
        ("prod(charge) * ak.num(pt)", [-2, 0, -1, -3]),
        ("sum(hits)", [3, 0, 3, 15]),
    ],
)
def test_list_is_indexed_or_reduced_in_each_row(text, expected):
    np.testing.assert_array_equal(evaluate_expression(text), expected)


@pytest.mark.parametrize(
    "rows",
    [
        ak.Array(EVENTS),
        {"pt": ak.Array(EVENTS["pt"])},
        {"pt": EVENTS["pt"]},
        pl.DataFrame(EVENTS),
        pd.DataFrame(EVENTS),
        pa.table({"pt": [[9.0], [30.0, 10.0], None, [50.0], [5.0, 25.0, 45.0]]})[1:],
    ],
    ids=["awkward", "dict of awkward", "lists", "polars", "pandas", "sliced arrow with a null"],
)
def test_every_table_type_supports_list_columns(rows):
    np.testing.assert_array_equal(evaluate_expression("max(pt) + pt[0]", rows), [60, NAN, 100, 50])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(-9, 9) | st.none(), max_size=3), min_size=1, max_size=5), st.integers(-3, 2))
def test_reductions_match_pure_python(lists, index):
    references = {
        f"x[{index}]": lambda row: row[index] if -len(row) <= index < len(row) else None,
        "sum(x)": lambda row: None if None in row else sum(row),
        "max(x)": lambda row: None if None in row else max(row, default=None),
    }
    for dtype in (pa.int8(), pa.float32()):
        rows = pa.table({"x": pa.array(lists, pa.list_(dtype))})
        for text, reference in references.items():
            np.testing.assert_array_equal(
                evaluate_expression(text, rows), np.array(list(map(reference, lists)), float), text
            )


def test_comparison_uses_list_element_precision():
    rows = {"wp": np.full((1, 2), 0.1, np.float32)}
    assert [evaluate_expression(text, rows)[0] for text in ("any(wp > 0.1)", "wp[0] > 0.1", "max(wp) == 0.1")] == [
        0,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pt", r"one number or one string per row.* as in x\[0\]"),
        ("pt * 2", r"one value per row.* as in x\[0\]"),
        ("sum(pt + jet_pt)", "lists of different lengths, such as 0 and 1"),
        ("met[0]", "needs a list in each row"),
        ("max(met)", "max of one argument needs a list in each row"),
        ("pt[0.5]", "integers or a condition"),
        ("sum(abs(charge) * 2**62)", "overflows"),
    ],
)
def test_invalid_list_expressions_are_rejected(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate_expression(text)


@pytest.mark.parametrize("dtype", [pa.int32(), pa.uint8(), pa.float32()])
def test_list_of_zeros_and_ones_must_be_declared_a_mask_or_indices(dtype):
    rows = pa.table({"pt": [[50.0, 30.0, 20.0], []], "good": pa.array([[1, 0, 1], []], pa.list_(dtype))})
    with pytest.raises(ValueError, match=r"write pt\[good != 0\] for a mask, or take\(pt, good\) for indices"):
        evaluate_expression("sum(pt[good])", rows)
    with pytest.raises(ValueError, match=r"write pt\[\(good \* good\) != 0\]"):
        evaluate_expression("sum(pt[good * good])", rows)
    assert evaluate_expression("sum(pt[good != 0])", rows).tolist() == [70, 0]


@pytest.mark.parametrize("text", ["sum(pt[Muon_jetIdx])", "sum(take(pt, nearest))", "sum(pt[Muon_jetIdx[pt > 0]])"])
def test_declared_indices_are_read_in_a_batch_that_looks_like_a_mask(text):
    rows = pa.table({"pt": [[50.0, 30.0]], "Muon_jetIdx": [[1, 1]], "nearest": [[1, 1]]})
    assert evaluate_expression(text, rows).tolist() == [60]


def test_null_among_unsigned_indices_gives_a_null():
    rows = pa.table({"pt": [[50.0, 30.0]] * 2, "best": pa.array([1, None], pa.uint8())})
    np.testing.assert_array_equal(evaluate_expression("pt[best]", rows), [30, NAN])


def test_jagged_column_makes_each_object_a_row():
    table = open_table(ak.Array(EVENTS), "rows", ["met", "pt"])
    assert (table.n_rows, table.event_ids.tolist()) == (6, [0, 0, 2, 3, 3, 3])
    assert table.get_numbers("met").tolist() == [10, 10, 25, 5, 5, 5]
    assert table.unflatten_rows(table.get_numbers("pt - pt[0]")).tolist() == [[0, -20], [], [0], [0, 20, 40]]
    for weight in ("met", np.array(EVENTS["met"]), ak.Array([[10, 10], [], [25], [5, 5, 5]]), [10, 10, 25, 5, 5, 5]):
        assert table.get_weights(weight, "prior").tolist() == [10, 10, 25, 5, 5, 5]
    with pytest.raises(ValueError, match="'jet_pt' holds lists of other objects"):
        table.get_numbers("jet_pt")
    assert open_table(ak.Array(EVENTS), "rows", ["met", "pt[0]"]).event_ids is None


def test_weights_are_ambiguous_if_event_and_object_counts_are_equal():
    table = open_table(ak.Array([[1.0, 2.0], []]), "rows")
    assert table.get_weights(ak.Array([3, 4]), "prior").tolist() == [3, 3]
    with pytest.raises(ValueError, match="per event or per object"):
        table.get_weights(np.array([3, 4]), "prior")


def test_records_within_an_awkward_array_have_dotted_names():
    events = ak.Array([{"Muon": [{"pt": 1.0}, {"pt": 2.0}], "MET": {"pt": 4.0}}, {"Muon": [], "MET": {"pt": 5.0}}])
    assert evaluate_expression("MET.pt + sum(Muon.pt)", events).tolist() == [7, 5]
    assert open_table(events.Muon, "rows").get_numbers("pt").tolist() == [1, 2]


def test_bare_lists_are_one_jagged_column_unless_they_form_a_matrix():
    assert open_table(ak.Array([[1, 2], [3]]), "rows").get_numbers(0).tolist() == [1, 2, 3]
    assert open_table(ak.Array([[1, 2], [3, 4]]), "rows").get_numbers(0).tolist() == [1, 3]
    assert open_table(ak.Array([[1, 2], [3, 4]]), "rows", [0]).get_numbers(0).tolist() == [1, 2, 3, 4]


@pytest.fixture
def nano_events(rng):
    """Return the same events as flat NanoAOD branches and as nested records."""
    counts = rng.poisson(2, 300)
    pt, eta = (ak.unflatten(rng.gamma(2, scale, counts.sum()), counts) for scale in (20, 1))
    met, weight = rng.uniform(1, 2, (2, 300))
    jets = ak.zip({"pt": pt, "eta": eta}, parameters={"collection_name": "Jet"})
    records = ak.zip({"Jet": jets, "MET": ak.zip({"pt": met}), "genWeight": weight}, depth_limit=1)
    return {"Jet_pt": pt, "Jet_eta": eta, "nJet": counts, "MET_pt": met, "genWeight": weight}, records


def fit_on_events(events, features):
    reweighter = sy.Reweighter(features, classifier=sy.HistogramClassifier(2), n_replicas=0)
    return reweighter.fit(events, events, target_weight="genWeight * MET_pt")


def test_nested_records_have_nanoaod_names_and_load_only_used_columns(nano_events):
    branches, records = nano_events
    form, length, buffers = ak.to_buffers(records)
    loaded = set()
    generators = {key: lambda key=key: loaded.add(key) or buffers[key] for key in buffers}
    virtual = ak.from_buffers(form, length, generators)
    features = ["Jet_pt", "nJet", "Jet_pt / MET_pt"]
    expected = fit_on_events(branches, features).weights(branches, "genWeight")
    assert fit_on_events(virtual, features).weights(virtual, "genWeight").tolist() == expected.tolist()
    assert buffers.keys() - loaded == {f"{form.content('Jet').content.content('eta').form_key}-data"}


def test_collection_has_only_its_own_name(nano_events):
    branches, records = nano_events
    fitted = fit_on_events(branches, ["Jet_pt", "abs(Jet_eta)"])
    assert fitted.ratio(records.Jet).tolist() == fitted.ratio(branches).tolist()
    for parameters in ({"collection_name": "Muon"}, None):
        with pytest.raises(ValueError, match="no column 'Jet_pt'"):
            fitted.ratio(ak.zip({"pt": branches["Jet_pt"]}, parameters=parameters))


def test_nanoaod_name_is_never_ambiguous():
    record = {"a": {"b": 1, "b_c": 2}, "a_b": {"c": 3}, "x": {"y": 4}, "x_y": 5}
    table = open_table(ak.Array([record]), "rows")
    assert table.get_numbers("x_y").tolist() == [5]
    assert not table.has_column("a_b_c")
