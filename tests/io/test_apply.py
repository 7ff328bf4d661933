from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from distributed import Client

import steelyard as sy
from steelyard.apply.run import apply_model
from steelyard.io.dataset import Dataset

# Each ratio is a target fraction, 0.25 or 0.75, over the source fraction of 0.5.
SOURCE = pd.DataFrame({"tag": ["none", "7"] * 400, "w": 2.0})
TARGET = pd.DataFrame({"tag": ["none", "7", "7", "7"] * 200})
RATIO = {"none": pytest.approx(0.5, rel=0.02), "7": pytest.approx(1.5, rel=0.02)}


@pytest.fixture(scope="module")
def model():
    return sy.Reweighter(["tag"], classifier=sy.HistogramClassifier()).fit(SOURCE, TARGET, source_weight="w").model_


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_output(path="out.parquet"):
    return pq.read_table(path).to_pydict()


def test_model_determines_text_columns(model):
    for tag in RATIO:
        Path(f"{tag}.csv").write_text(f"tag,w\n{tag},3\n")
        applied = apply_model(model, f"{tag}.csv", "{stem}.parquet")
        rows = read_output(*applied.outputs)
        assert (list(rows), rows["ratio"], rows["weight"][0] / 3) == (["ratio", "weight"], [RATIO[tag]], RATIO[tag])


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("empty", [",", ' ,""'])
def test_empty_row_keeps_its_index(model, empty, n_jobs):
    Path("a.csv").write_text("tag,w\n7,1\n")
    Path("b.csv").write_text("tag,w\n" + "7,1\n" * 40 + f"{empty}\n\nnone,1\n")
    applied = apply_model(model, Dataset("?.csv", batch_size=64), "out.parquet", n_jobs=n_jobs)
    assert (applied.rows, applied.selected, "1 rows are empty" in str(applied)) == (43, 42, True)
    assert read_output()["weight"] == [RATIO["7"]] * 41 + [0, RATIO["none"]]
    assert read_output()["selected"] == [True] * 41 + [False, True]


def test_empty_line_is_a_row_in_single_column_file(model):
    Path("a.csv").write_text('tag\n7\n\n""\nnone\n')
    apply_model(model, "a.csv", "out.parquet", prior=1)
    assert read_output()["weight"] == [RATIO["7"], 0, 0, RATIO["none"]]


def test_unknown_value_reports_file_row_or_increments_count(model):
    Path("a.csv").write_text("tag,w\nnew,0\n7,1\nnew,4\n")
    with pytest.raises(ValueError, match=r"a\.csv: .*'new' in row 2.*unknown='one'"):
        apply_model(model, "a.csv", "out.parquet", cut="w > 0")
    applied = apply_model(model, "a.csv", "out.parquet", cut="w > 0", unknown="one", normalize=None)
    assert (applied.unknown, read_output()["weight"]) == (1, [0, RATIO["7"], 4])


def test_file_with_no_selected_row_gets_zero_weights(model):
    Path("a.csv").write_text("tag,w\n7,1\n")
    assert apply_model(model, "a.csv", "out.parquet", cut="w > 5").selected == 0
    assert read_output()["weight"] == [0]


def test_dataset_weight_and_cut_are_applied(model):
    Path("a.csv").write_text("tag,v\n7,1\n7,2\n7,3\n")
    applied = apply_model(model, Dataset("a.csv", weight="v / 2", cut="v > 1"), "out.parquet", cut="v < 3")
    assert (applied.prior, read_output()["weight"]) == ("v / 2", [0, RATIO["7"], 0])


def test_markers_and_normalization_default_to_the_fit(model):
    card = replace(model.metadata.card, normalize="target", na={"source": ("-999",)})
    model_with_card = replace(model, metadata=replace(model.metadata, card=card))
    pd.DataFrame({"tag": "7", "w": 2.0, "x": [-999.0, 1]}).to_parquet("a.parquet")
    apply_model(model_with_card, "a.parquet", "out.parquet", cut="x < 5")
    assert read_output()["weight"] == [0, RATIO["7"]]  # the target has half of the source's yield


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Run 7, 2024\ntag,w\n7,1\n", r"no column 'tag'.*\n.*Under a title.*header_line"),
        ("tag\n7\n", r"no column 'w'.*\n.*prior=1"),
    ],
)
def test_missing_column_error_names_the_cause(model, content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        apply_model(model, "a.csv", "out.parquet")
    assert not Path("out.parquet").exists()


def test_identifiers_are_copied_unchanged(model):
    identifiers = ["123456789012345678901", "0x1F", "007"]
    pd.DataFrame({"tag": "7", "w": np.arange(3.0), "id": identifiers}).to_csv("a.csv", index=False)
    apply_model(model, "a.csv", "out.csv", keep="id")
    assert pd.read_csv("out.csv", dtype=str)["id"].tolist() == identifiers


def test_cluster_output_matches_local_output_and_client_stays_open(model):
    Path("a.csv").write_text("tag,w,id\n7,1,1\n")
    Path("b.csv").write_text("tag,w,id\n,,\nnone,2,0x2\n")
    local = apply_model(model, "?.csv", "out.csv", keep="id", overwrite=True)
    expected = Path("out.csv").read_text()
    with Client(n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as client:
        remote = apply_model(model, "?.csv", "out.csv", keep="id", overwrite=True, scheduler=client)
        assert client.status == "running"
    assert (remote, Path("out.csv").read_text()) == (local, expected)
