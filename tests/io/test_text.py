import csv
import gzip
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard.io.dataset import Dataset
from tests.io.helpers import write_tables

EXPECTED = {"pt": [1.5, None, -3e2], "n": [1, 2, 3], "zone": ["EB", "a, #b", None]}
CLEAN = 'pt,n,zone\n1.5,1,EB\n,2,"a, #b"\n-3e2,3,\n'


@pytest.fixture
def read(tmp_path):
    def read_content(content, columns=None, name="rows.csv", batch_size=None, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = Dataset(path, csv=options, batch_size=batch_size)
        return dataset.read_columns(columns or dataset.names).to_pydict()

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2),
        "sep=,\r\n" + CLEAN,
        '\ufeff"sep=:"\npt:n:zone\n1.5:1:EB\n:2:a, #b\n-300:3:\n',
        "pt;n;zone\n1.5;1;EB\nn/a;2;a, #b\n-300;3;N/A\n",
        "pt\tn\tzone\n1.5\t1\tEB\nNaN\t2\ta, #b\n-300\t3\t\n",
        ' PT , N ,Zone\n +1.5 , 1 , EB\nNA,2,"a, #b"\n-3E+2,3,\n',
        'zone,,n,pt,\nEB,0,1,1.5,\n"a, #b",1,2,,\n,2,3,-300,\n',
        '\n,,\npt,n,zone\n\n1.5,1,EB\n  \n,,\n,2,"a, #b"\n-3e2,3,\n , , \n\n',
        '\ufeff# by; me\n#\npt,n,zone\n# a, b, c\n1.5,1,EB\n#a,b,c,d,e\n#N/A,2,"a, #b"\n-3e2,3,\n  # end',
    ],
)
def test_common_csv_dialects_are_read_identically(read, content):
    assert read(content, list(EXPECTED)) == EXPECTED


def test_delimiter_detection_ignores_quoted_names(read):
    assert read('"mass (a, b, c)";n\n1;2\n') == {"mass (a, b, c)": [1], "n": [2]}


@pytest.mark.parametrize("marker", ["nan", "", " n/a ", "-999"])
def test_marker_in_later_block_is_null_and_integers_stay_exact(read, marker):
    content = "a,b\n" + f"1.5,{2**53 + 1}\n" * 20 + f"{marker},{marker}\n2,3\n".replace(",\n", ",NA\n")
    rows = read(content, batch_size=64, na=["-999"])
    assert rows == {"a": [1.5] * 20 + [None, 2], "b": [2**53 + 1] * 20 + [None, 3]}


def test_gzip_file_with_brackets_and_uppercase_suffix_is_read(read):
    assert read(gzip.compress(CLEAN.encode()), name="run[1].CSV.GZ") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ("Run 7\n\npt,n\n1.5,1\n", r"no column 'pt'.*Run 7\n.*header_line", {"header_line": 3}),
        ("# pt,n\n1.5,1\n", r"no column 'pt'.*\n.*header_line", {"header_line": 1}),
        ("pt;n\n1,5;1\n", r"column 'pt'.*'1,5'.*\n.*{'decimal': ','}", {"decimal": ","}),
        ("pt,n\nGeV,\n1.5,1\n", r"column 'pt'.*'GeV'.*\n.*{'units_row': True}", {"units_row": True}),
        ("pt n\n1.5 1\n", r"no column 'pt'.*\n.*delimiter", {"delimiter": " "}),
        ("pt,n\n1.5,1\n".encode("utf-16"), "{'encoding': 'utf-16'}", {"encoding": "utf-16"}),
        ("pt,n,who\n1.5,1,José\n".encode("cp1252"), "{'encoding': 'cp1252'}", {"encoding": "cp1252"}),
    ],
)
def test_ambiguous_file_error_names_the_option(read, content, message, options):
    with pytest.raises(ValueError, match=f"rows.csv.*{message}"):
        read(content, ["pt", "n"])
    assert read(content, ["pt", "n"], **options) == {"pt": [1.5], "n": [1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,oops\n", r"column 'b'.*'oops' in data row 2\n.*{'na': 'oops'}.*{'text': 'b'}"),
        ("a,b\n1,12 GeV\n3,14 GeV\n", r"column 'b' looks numeric, but has '12 GeV'.*\n.*write it as"),
        ("a,b\n1,2\n3,4\nTotal,6\n", "'Total' in data row 3\nIf its row holds the sums of the others, remove it"),
        ("a,b\n1,$5\n3,$6\n", "column 'b' looks numeric"),
        ("a,b\n1,2\n3\n4,5\n", "the row '3' has 1 cells"),
        ("a,b\n1,2\n3,4,5\n", "the row '3,4,5' has 3 cells"),
        ("a,b\n1,2\n#3,4\n", "'#3' could be data or a comment"),
        ("a,b\nx,2\n# jets,4\n", "'# jets' could be data or a comment"),
        ('a,b\n1,2\n"# jets",4\n', "looks numeric, but has '# jets'"),
        ("a,b\n1,2024-01-31\n2,31/01/2024\n", "holds times, but has '31/01/2024' in data row 2"),
        ("a,b\n1,01/02/2024\n", "write it as 2024-01-31"),
        ("a,b\n1,2024-02-30\n", "2024-02-30"),
        ('a,b\n1,"x\n2,y\n', "quote before"),
        ('a,b\n1,x\n# one,two,"three\n2,y\n', "has 3 cells"),
        ("a,b,a\n1,2,3\n", "column 'a' 2 times"),
        ("", "ends before its header"),
    ],
)
def test_malformed_file_is_rejected(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_text_and_na_options_determine_types(read):
    assert read("a,b,c\n007,?,NA\n#3,2,EU\n", text=["A"], na=["?"]) == {
        "a": ["007", "#3"],
        "b": [None, 2],
        "c": ["NA", "EU"],
    }
    with pytest.raises(ValueError, match=r"'1\.234'"):
        read("a;b\n1.234;2,5\n", decimal=",")


def test_types_are_consistent_across_batches(read):
    rows = read("a,b,c\n" + "1,,\n" * 50 + "1.5,x,true\n", batch_size=64)
    assert (rows["a"][-2:], rows["b"][-2:], rows["c"][-2:]) == ([1.0, 1.5], [None, "x"], [None, True])
    with pytest.raises(ValueError, match="holds text, but has '5' in data row 51"):
        read("a,b\n" + "1,x\n" * 50 + "1,5\n", batch_size=64)
    with pytest.raises(ValueError, match="'x' in data row 51"):
        read("a,b\n" + "1,5\n" * 50 + "1,x\n" * 50, batch_size=64)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("batch_size", range(16, 40))
def test_block_never_ends_inside_a_row(read, ending, batch_size):
    lines = ['disk 5",1', '"a ""b""\n\nc",2', "# note", "", '"""",3', "é,4"]
    rows = read(ending.join(["t,n", *lines * 5]), batch_size=batch_size)
    assert rows == {"t": ['disk 5"', 'a "b"\n\nc', '"', "é"] * 5, "n": [1, 2, 3, 4] * 5}


@given(st.lists(st.text('a ",\n', min_size=1, max_size=6).map(lambda cell: f"x{cell}x"), min_size=1, max_size=20))
def test_quoted_cells_are_preserved_at_any_block_boundary(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("t", "n"), *((cell, 1) for cell in cells)])
    assert Dataset(path, batch_size=24).read_columns(["t"])["t"].to_pylist() == cells


def test_last_row_needs_no_line_ending(read):
    assert read('n,t\n1,"a\nb"') == {"n": [1], "t": ["a\nb"]}


def test_header_only_file_has_no_rows(read):
    assert read("a,b") == read("a,b\n") == {"a": [], "b": []}


def test_output_escapes_spreadsheet_formulas(tmp_path):
    table = pa.table({"=1+1": ["=A1", "@x", "+cmd", "-5", "<b>x</b>"], "$x_{$": [-1.5] * 5})
    write_tables(tmp_path / "out.csv", table)
    cells = ['"\'=A1"', '"\'@x"', '"\'+cmd"', '"-5"', '"<b>x</b>"']
    assert (tmp_path / "out.csv").read_text().splitlines() == ['"\'=1+1","$x_{$"', *(f"{cell},-1.5" for cell in cells)]


@pytest.mark.parametrize("dtype", [pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3)])
def test_binary_output_is_escaped_like_text(tmp_path, dtype):
    table = pa.table({"x": pa.array([b"=A1"], dtype)})
    write_tables(tmp_path / "out.csv", table)
    assert (tmp_path / "out.csv").read_text().splitlines() == ['"x"', '"\'=A1"']


@given(
    rows=st.lists(st.tuples(st.floats(allow_nan=False), st.integers(-(2**63), 2**63 - 1)), min_size=1),
    suffix=st.sampled_from([".csv", ".tsv", ".csv.gz"]),
)
def test_numbers_round_trip(tmp_path_factory, rows, suffix):
    path = tmp_path_factory.getbasetemp() / f"numbers{suffix}"
    table = pa.table(list(map(list, zip(*rows, strict=True))), names=["x", "event"])
    write_tables(path, table)
    back = Dataset(path).read_columns(["x", "event"]).to_pydict()
    assert [(float(x), event) for x, event in zip(back["x"], back["event"], strict=True)] == rows


def test_quotes_after_a_space_are_removed(read):
    rows = read('''"n", "pt", "zone"\n1, "1.5", "EB" \n2, "", "a ""b"""\n3,2,"""EE"""\n''')
    assert rows == {"n": [1, 2, 3], "pt": [1.5, None, 2], "zone": ["EB", 'a "b"', '"EE"']}


def test_quoted_cell_with_comment_prefix_is_data(read):
    rows = read('name,n\n"# jets",1\n# made by me, today\n"#2",2\nmass,3\n', ["n"])
    assert rows == {"n": [1, 2, 3]}
    assert read("name,n\n# jets,1\n# made by me, today\nmass,3\n", text="name")["name"] == ["# jets", "mass"]


def test_iso_times_without_offset_have_no_zone(read):
    cells = ["2024-01-31", "2024-01-31 13:45", "2024-01-31T13:45:10.123456789", "NA"]
    expected = [datetime(2024, 1, 31), datetime(2024, 1, 31, 13, 45), datetime(2024, 1, 31, 13, 45, 10, 123456), None]
    assert read("\n".join(["t", *cells]))["t"] == expected


@pytest.mark.parametrize("batch_size", [32, 1000])
def test_iso_times_with_offsets_are_instants(read, batch_size):
    cells = ["2024-01-31T14:45:00+01:00", "2024-01-31 13:45Z", "2024-01-31T08:45-0500"]
    actual = read("\n".join(["t", *cells]), batch_size=batch_size)["t"]
    assert actual == [datetime(2024, 1, 31, 13, 45, tzinfo=UTC)] * 3
    with pytest.raises(ValueError, match=r"column 't'.*(UTC offset|tz=)"):
        read("\n".join(["t", *cells, "2024-01-31 13:45"]), batch_size=batch_size)


def test_labels_with_leading_digit_are_text_but_numbers_among_words_are_rejected(tmp_path):
    path = tmp_path / "a.csv"
    ranges = ["18-24", "65+"], ["<=50K", ">50K"], ["1-9km/h", "10-24 km/h", "55+ km/h"]
    for cells in (["Bachelors", "11th", "HS-grad", "7th-8th", "Masters"], *ranges):
        path.write_text("\n".join(["x", *cells]))
        assert Dataset(path).read_columns(["x"])["x"].to_pylist() == cells
    for cells in (
        ["refused", "1e-5", "<0.5"],
        ["refused", "unknown", "absent", "1.5"],
        ["refused", "unknown", "12 kg", "15 kg"],
    ):
        path.write_text("\n".join(["x", *cells]))
        with pytest.raises(ValueError, match="looks numeric, but has 'refused'"):
            Dataset(path).read_columns(["x"])


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "labels",
    [
        ["(19,39]", "(39,Inf]", "(-Inf,19]"],
        ["[18, 35)", "[35, inf)"],
        ["(1e+03,2e+03]", "[0,1e+03]"],
        ["18-34", "35+", "unknown"],
        pd.cut(np.array([-1.5, 20, 70]), [-np.inf, 19.5, 39, np.inf]).astype(str).tolist(),
    ],
)
def test_band_labels_are_text(read, labels, delimiter):
    content = pd.DataFrame({"band": labels, "n": 1}).to_csv(sep=delimiter, index=False)
    assert read(content)["band"] == labels


def test_label_with_leading_digit_may_first_appear_in_later_block(read):
    assert read("drive\n" + "FWD\n" * 50 + "4WD\n", batch_size=64)["drive"][-1] == "4WD"


def test_unclosed_quote_is_rejected_at_row_length_limit(read):
    with pytest.raises(ValueError, match="a quote in it is not closed"):
        read('a,b\n"x,1\n' + "y,2\n" * 2_000_000, batch_size=1 << 20)
