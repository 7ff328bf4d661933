import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steelyard.exceptions import Option, OptionError
from steelyard.io.dataset import Dataset
from tests.io.helpers import read_batches

SEMICOLON_COUNTS = "region;n\nnorth;12.400\nsouth;3.150\neast;950\n"
COMMA_COUNTS = 'region,n\nnorth,"12,400"\nsouth,"3,150"\neast,950\n'


def read_numbers(path, batch_size=None, **options):
    return Dataset(path, csv=options, batch_size=batch_size).read_columns(["n"])["n"].to_pylist()


@pytest.mark.parametrize("content", [SEMICOLON_COUNTS, COMMA_COUNTS, "region\tn\na\t12,400\nb\t3,150\nc\t950\n"])
def test_suggested_options_give_the_stated_values(write, content):
    path = write("counts.csv", content)
    with pytest.raises(OptionError, match=r"column 'n'.*'12[.,]400' in data row 1\n.*thousands") as raised:
        read_numbers(path)
    suggestions = re.findall(r"csv={'(\w+)': '(.)'} reads it as ([\d.]+)", str(raised.value))
    actual = {stated: read_numbers(path, **{key: mark}) for key, mark, stated in suggestions}
    assert actual == {"12400": [12400, 3150, 950], "12.4": [12.4, 3.15, 950]}


@pytest.mark.parametrize(("content", "mark"), [(SEMICOLON_COUNTS, "."), (COMMA_COUNTS, ",")])
def test_decimal_comma_does_not_parse_grouped_counts_as_fractions(write, content, mark):
    with pytest.raises(OptionError) as raised:
        read_numbers(write("counts.csv", content), decimal=",")
    assert Option("csv.thousands", mark) in raised.value.args


@pytest.mark.parametrize("proof", ["0.125", "-0.125", "1.5", "2.25", "1.2345", "1234.567", "1.250e3"])
@pytest.mark.parametrize("proof_index", [0, 30, 60])
def test_one_cell_in_any_block_proves_decimal_point(write, proof, proof_index):
    cells = ["12.400"] * 60
    cells.insert(proof_index, proof)
    path = write("a.csv", "x;n\n" + "".join(f"1;{cell}\n" for cell in cells))
    assert read_numbers(path, batch_size=64) == list(map(float, cells))


def test_other_column_proves_decimal_point_only_with_three_decimals(write):
    assert read_numbers(write("a.csv", "x;n\n-0.125;12.400\n")) == [12.4]
    for code in ("1.1", "2024.001", "10.125", "A0.125"):
        with pytest.raises(OptionError, match="reads it as 12400"):
            read_numbers(write("a.csv", f"x;n\n{code};12.400\n"))


def test_ambiguous_number_in_later_block_is_rejected(write):
    path = write("a.csv", "x;n\n1;n.a.\n" + "1;950\n" * 60 + "1;1.200\n")
    with pytest.raises(OptionError, match=r"'1\.200' in data row 62"):
        read_numbers(path, batch_size=64, na="n.a.")


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("x,n\n1,12.400\n", {}),
        ("x\tn\n1\t12.400\n", {}),
        ("x;n\n1;12,400\n", {"decimal": ","}),
        ('x,n\n1,"12,40"\n', {"decimal": ","}),
    ],
)
def test_conventional_decimal_mark_is_accepted(write, content, options):
    assert read_numbers(write("a.csv", content), **options) == [12.4]


@pytest.mark.parametrize(
    ("thousands", "separator", "decimal"),
    [(".", ".", ","), (",", ",", "."), (" ", " ", ","), (" ", "\u202f", ","), (" ", "\xa0", "."), ("'", "'", ".")],
)
@settings(max_examples=25)
@given(cents=st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=8))
def test_grouped_numbers_are_read_exactly(tmp_path_factory, thousands, separator, decimal, cents):
    marks = str.maketrans({",": separator, ".": decimal})
    path = tmp_path_factory.getbasetemp() / "grouped.csv"
    path.write_text("x;n\n" + "".join(f"1;{cent / 100:,.2f}\n".translate(marks) for cent in cents), "utf-8")
    actual = read_numbers(path, batch_size=64, thousands=thousands, decimal=decimal)
    assert actual == [cent / 100 for cent in cents]


@pytest.mark.parametrize("cell", ["1.5", "0.125", "1234.567", "1.2345", "1,234.5"])
def test_misplaced_thousands_separator_is_rejected(write, cell):
    with pytest.raises(OptionError, match=f"{cell!r} in data row 2"):
        read_numbers(write("a.csv", f"x;n\n1;12.400\n1;{cell}\n"), thousands=".")


def test_thousands_commas_work_with_markers_and_indian_grouping(write):
    path = write("a.csv", "n\n12,400\n9,999\n1,23,456.5\n")
    assert read_numbers(path, thousands=",", na="9,999") == [12400, None, 123456.5]
    with pytest.raises(OptionError, match="must differ from the decimal mark"):
        read_numbers(path, thousands=",", decimal=",")


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ["12.400", "3.150", "950"]), ({"thousands": "."}, [12400, 3150, 950])]
)
def test_ambiguous_keep_column_stays_text(write, options, expected):
    dataset = Dataset(write("a.csv", SEMICOLON_COUNTS), csv=options)
    (batch,) = read_batches(dataset, keep=["n"])
    assert batch.keep_columns["n"].to_pylist() == expected
