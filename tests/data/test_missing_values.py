"""Three-valued logic in expressions, against SQLite and Arrow's Kleene kernels."""

import sqlite3
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steelyard as sy
from steelyard.data.table import Table

NANO_AOD = Path(__file__).parents[3] / "shared/data/root-files/nano_dy.root"
ROWS = list(product([0.5, 2.0, None], [0, 2, None], [True, False, None], ["a", "b", None]))
TABLE = pa.table(list(map(list, zip(*ROWS, strict=True))), names=["x", "n", "flag", "tag"])


def combine_strategies(template, sql_template, *operands):
    """A strategy for an expression and its SQL, from strategies for such pairs."""

    def fill_templates(pairs):
        texts, sql_texts = zip(*pairs, strict=True)
        return f"({template.format(*texts)})", f"({sql_template.format(*sql_texts)})"

    return st.tuples(*operands).map(fill_templates)


def extend_conditions(conditions):
    choice = "CASE WHEN {0} THEN {1} WHEN NOT {0} THEN {2} END"
    return st.one_of(
        combine_strategies("!{}", "NOT {}", conditions),
        *(combine_strategies(f"{{}} {operator} {{}}", "{} AND {}", conditions, conditions) for operator in ("&&", "&")),
        *(combine_strategies(f"{{}} {operator} {{}}", "{} OR {}", conditions, conditions) for operator in ("||", "|")),
        combine_strategies("{} != {}", "{} != {}", conditions, conditions),
        combine_strategies("{} + {} > 0", "{} + {} > 0", conditions, conditions),
        combine_strategies("isnan({})", "{} IS NULL", conditions),
        combine_strategies("where({}, {}, {}) > 1", choice + " > 1", conditions, NUMBERS, NUMBERS),
        combine_strategies("where({}, {}, {})", choice, conditions, conditions, conditions),
        combine_strategies("where({0}, tag, 'b') == 'b'", choice.format("{0}", "tag", "'b'") + " == 'b'", conditions),
    )


NUMBERS = st.sampled_from([(text, text) for text in ("x", "n", "1", "(x * n)", "(n - 1)")])
COMPARISONS = st.one_of(
    *(combine_strategies(f"{{}} {op} {{}}", f"{{}} {op} {{}}", NUMBERS, NUMBERS) for op in ("==", "!=", "<", ">=")),
    combine_strategies("{} <= {} <= {}", "{1} BETWEEN {0} AND {2}", NUMBERS, NUMBERS, NUMBERS),
    combine_strategies("!{}", "NOT {}", NUMBERS),
    st.sampled_from([("flag", "flag"), ("(tag != 'a')", "(tag != 'a')"), ("isnan(tag)", "(tag IS NULL)")]),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.recursive(COMPARISONS, extend_conditions, max_leaves=5))
def test_conditions_match_sqlite(condition):
    text, sql = condition
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE rows (x, n, flag, tag)")
        database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", ROWS)
        expected = np.array(database.execute(f"SELECT {sql} FROM rows").fetchall(), float).ravel()
    for rows in (TABLE, TABLE.to_pandas(), pl.from_arrow(TABLE)):
        np.testing.assert_array_equal(Table(rows, "rows").get_numbers(text), expected, text)


@pytest.mark.parametrize("dtype", [pa.int8(), pa.float32()])
def test_reductions_and_masks_match_arrow(dtype):
    lists = pa.array([row for size in range(4) for row in product([1, 5, None], repeat=size)], pa.list_(dtype))
    options = {"skip_nulls": False, "min_count": 0}
    references = {
        "any(x > 2)": lambda x: pc.any(pc.greater(x, 2), **options),
        "all(x > 2)": lambda x: pc.all(pc.greater(x, 2), **options),
        "!any(x != 1)": lambda x: pc.invert(pc.any(pc.not_equal(x, 1), **options)),
        "sum(x > 2)": lambda x: pc.sum(pc.greater(x, 2), **options),
        "len(2 * x[x > 2])": lambda x: pc.sum(pc.greater(x, 2), **options),
        "sum(x[x > 2])": lambda x: pc.sum(pc.filter(x, pc.greater(x, 2), "emit_null"), **options),
        "sum(x[!isnan(x) && x > 2])": lambda x: pc.sum(pc.filter(x, pc.greater(x, 2), "drop"), **options),
    }
    table = Table(pa.table({"x": lists}), "rows")
    for text, reference in references.items():
        expected = np.array([reference(row.values).as_py() for row in lists], float)
        np.testing.assert_array_equal(table.get_numbers(text), expected, text)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("cut", ["x != 2", "!(x > 1)", "tag != 'b' && n != 2", "!(x > 1 && n > 1)"])
def test_missing_condition_fails_a_cut(tmp_path, suffix, cut):
    frame = TABLE.to_pandas().assign(row=range(len(ROWS)))
    path = tmp_path / f"rows.{suffix}"
    frame.to_csv(path, index=False) if suffix == "csv" else pq.write_table(pa.table(frame), path)
    sql = cut.replace("!(", "NOT (").replace("&&", "AND")
    expected = pl.from_pandas(frame).sql(f"SELECT row FROM self WHERE {sql}")["row"].to_list()
    assert sy.Dataset(path, cut=cut).read_columns(["row"])["row"].to_pylist() == expected


@pytest.mark.skipif(not NANO_AOD.exists(), reason="needs the public data")
def test_opposite_charges_need_two_muons():
    import uproot

    charges = uproot.open(NANO_AOD)["Events/Muon_charge"].array().tolist()
    expected = [len(event) > 1 and event[0] != event[1] for event in charges]
    assert sy.Dataset(NANO_AOD, cut="Muon_charge[0] != Muon_charge[1]").compute_cut_mask().tolist() == expected


def test_missing_condition_is_an_error_as_a_weight_or_an_outcome(rng):
    rows = pd.DataFrame({"x": rng.normal(size=200), "income": [np.nan, *rng.uniform(0, 100, 199)]})
    with pytest.raises(ValueError, match=r"income > 50.* row 0"):
        sy.Reweighter(["x"]).fit(rows, rows, source_weight="income > 50")
    with pytest.raises(ValueError, match=r"row 0"):
        sy.estimate_mean(rows, rows[["x"]], "income > 50", features=["x"])


def test_condition_as_a_feature_learns_a_ratio_for_missing_rows():
    source, target = ({"x": np.repeat([-1, 1, np.nan], counts)} for counts in ([200, 200, 200], [100, 200, 300]))
    reweighter = sy.Reweighter(["x > 0"], classifier=sy.HistogramClassifier()).fit(source, target)
    np.testing.assert_allclose(reweighter.ratio({"x": [-1, 1, np.nan]}), [0.5, 1, 1.5], rtol=0.02)


def test_definition_preserves_an_unknown_list_length(tmp_path):
    rows, definitions = pa.table({"x": [[1, 5], [5, None]]}), {"selected": "x[x > 2]"}
    pq.write_table(rows, tmp_path / "rows.parquet")
    dataset = sy.Dataset(tmp_path / "rows.parquet", define=definitions)
    for table in (Table(rows, "rows", definitions=definitions), Table(dataset, "rows")):
        np.testing.assert_array_equal(table.get_numbers("len(selected)"), [1, np.nan])
