import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import steelyard as sy
from steelyard.data.lazy import is_lazy, map_rows, reduce_rows
from steelyard.data.sample import read_weight
from steelyard.data.table import Table


def compute_product(rows, prior):
    table = Table(rows, "rows")
    first, second = (table.get_numbers(name) for name in table.names[:2])
    return first * second * (1 if prior is None else read_weight(table, prior, "prior"))


@pytest.fixture
def values(rng):
    return rng.normal(size=(100, 3))


def make_lazy_inputs(values):
    frame = dd.from_pandas(pd.DataFrame(values, columns=["a", "b", "w"]), npartitions=11)
    array = da.from_array(values, chunks=(9, 1))
    return {
        "array, prior in other chunks": (array, da.from_array(values[:, 2], chunks=40)),
        "array, prior in memory": (array, values[:, 2]),
        "array of unknown length": (frame.to_dask_array(), frame["w"].to_dask_array()),
        "dict": ({"a": array[:, 0], "b": da.from_array(values[:, 1], chunks=30), "w": values[:, 2]}, "w"),
        "frame, prior by name": (frame, "w"),
        "frame, prior as a series": (frame, frame["w"]),
    }


@pytest.mark.parametrize("input_name", make_lazy_inputs(np.zeros((100, 3))))
def test_partitioned_result_matches_in_memory_result(values, input_name):
    rows, prior = make_lazy_inputs(values)[input_name]
    result = map_rows(compute_product, rows, prior)
    assert is_lazy(rows)
    assert is_lazy(result)
    np.testing.assert_array_equal(result.compute(), values.prod(axis=1))
    assert reduce_rows(lambda r, p: compute_product(r, p).sum(), rows, prior) == pytest.approx(
        values.prod(axis=1).sum()
    )


def test_result_is_assignable_to_its_frame(values):
    frame = dd.from_pandas(pd.DataFrame(values, columns=["unused", "a", "b"]), npartitions=3)
    frame = frame[frame.a > 0]
    result = frame.assign(ab=map_rows(compute_product, frame, columns=["a", "b"])).compute()
    np.testing.assert_array_equal(result.ab, result.a * result.b)


def test_invalid_arguments_are_rejected_before_computation(values):
    frame = dd.from_pandas(pd.DataFrame(values, columns=["a", "b", "w"]), npartitions=3)
    with pytest.raises(ValueError, match="100 entries, one per row, got 5"):
        map_rows(compute_product, da.from_array(values), np.ones(5))
    with pytest.raises(TypeError, match="column name, a number or a Dask series"):
        map_rows(compute_product, frame, np.ones(100))
    with pytest.raises(ValueError, match="no column 'A'"):
        map_rows(compute_product, frame, columns=["A"])


def test_type_check_does_not_import_dask():
    code = "import sys, steelyard.data.lazy as lazy; sys.exit(lazy.is_lazy({'a': [1]}) or 'dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "options", [{}, {"range": (-1, 1)}, {"bins": [-1.0, 0.0, 2.0]}, {"features": ["a"], "bins": 3}]
)
@pytest.mark.parametrize("with_text", [False, True])
def test_histograms_reduce_across_partitions(values, options, with_text):
    frame = pd.DataFrame(values, columns=["a", "b", "w"]).sort_values("a", ignore_index=True)
    frame.loc[:30, "b"] = np.nan
    if with_text:
        frame["region"] = np.repeat(["west", "east", "north", "south"], 25)
    actual, expected = (
        sy.histograms(dd.from_pandas(frame, npartitions=10), "w", **options),
        sy.histograms(frame, "w", **options),
    )
    assert actual.names == expected.names
    for name in actual.names:
        assert actual[name].categories == expected[name].categories
        np.testing.assert_array_equal(actual[name].edges, expected[name].edges)
        np.testing.assert_allclose(actual[name].sums, expected[name].sums, atol=1e-12)
        np.testing.assert_allclose(actual[name].squares, expected[name].squares, atol=1e-12)


def test_histograms_of_a_dask_array_match_numpy(values):
    actual = sy.histograms(da.from_array(values[:, :2], chunks=(7, 1)), da.from_array(values[:, 2], chunks=33), bins=5)
    np.testing.assert_allclose(actual.values[1], np.histogram(values[:, 1], 5, weights=values[:, 2])[0])
