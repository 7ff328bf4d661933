"""Columns of Python objects, and other tables that NumPy alone would convert incorrectly."""

from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from steelyard.data.table import Table


@pytest.mark.parametrize(
    "values",
    [
        np.array(["a", pd.NA, "b"], object),
        np.array([b"a", None, b"b"], object),
        np.array(["a", None, "b"], np.dtypes.StringDType(na_object=None)),
    ],
)
def test_strings_with_nulls_are_encoded(values):
    text = Table({"c": values}, "rows").get_column("c")
    assert (text.values, text.codes.tolist()) == (("a", "b"), [0, -1, 1])


@pytest.mark.parametrize(
    ("rows", "name", "expected"),
    [
        ({"c": np.array([1.5, pd.NA], object)}, "c", [1.5, np.nan]),
        (pa.table({"c": [1, 2**60]}), "c", [1, 2.0**60]),
        (pd.DataFrame({"collect": [1, 2]}), "collect", [1, 2]),
        ([[1.5, "a"], [2, "b"]], 0, [1.5, 2]),
    ],
)
def test_numbers_stay_numbers(rows, name, expected):
    np.testing.assert_array_equal(Table(rows, "rows").get_numbers(name), expected)


@pytest.mark.parametrize("ids", [[2**70, 2**70 + 1], [UUID(int=1), UUID(int=2)], pd.Categorical([2**60, 2**60 + 1])])
def test_identifiers_keep_their_input_type(ids):
    assert Table(pd.DataFrame({"event": ids}), "rows").get_raw_values("event").tolist() == list(ids)
