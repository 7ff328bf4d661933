"""A dataset's scale and definitions, and a list of datasets as one sample."""

import pickle

import numpy as np
import pytest
import uproot

import steelyard as sy
from steelyard.data.names import MAX_DEFINITION_DEPTH
from steelyard.data.sample import read_sample, read_weight
from steelyard.data.table import Table, open_table
from steelyard.io.dataset import ConcatDataset, Dataset
from tests.io.helpers import read_batches


def read_weights(rows, weight=None):
    return read_sample(rows, weight, "source").weight.tolist()


@pytest.fixture
def simulation(write):
    """Two files whose `Runs` sum to 40, and whose `w` sum to 8."""
    for name, w, sums in (("mc_1.root", [1.0, 3.0], [10.0, 5.0]), ("mc_2.root", [-2.0, 6.0], [25.0])):
        with uproot.recreate(name) as file:
            file.mktree("Events", {"x": float, "w": float}).extend({"x": np.array([0.0, 1.0]), "w": np.array(w)})
            file.mktree("Runs", {"sumw": float}).extend({"sumw": np.array(sums)})
    return "mc_*.root"


@pytest.mark.parametrize(
    ("total", "value"), [(4, 4), ("4e0", 4), ("Runs/sumw", 40), ("w", 8), ("w/2", 4), ("1.0*1", 4)]
)
def test_weight_is_scaled_by_sum_of_weights_before_the_cut(simulation, total, value):
    dataset = Dataset(simulation, weight="w", cut="x > 0", scale=80, sum_of_weights=total)
    assert read_weights(dataset) == [3 * 80 / value, 6 * 80 / value]


def test_each_dataset_applies_its_cut_weight_and_sign(write, simulation):
    data = Dataset(write("data.csv", "x\n5\n6\n7\n"), cut="x < 7")
    background = Dataset(simulation, name="top", weight="w", cut="x > 0", scale=0.125, subtract=True)
    sample = read_sample([data, background], None, "target", ["x"])
    assert (sample.table.get_numbers("x").tolist(), sample.weight.tolist()) == ([5, 6, 1, 1], [1, 1, -3 / 8, -6 / 8])
    assert (sample.table.dataset_names.values, sample.table.dataset_names.codes.tolist()) == (
        ("data", "top"),
        [0, 0, 1, 1],
    )
    assert read_weights([data, background], "2 * x") == [10, 12, -1 / 4, -1 / 4]
    assert sy.histograms([data, background], bins=[0, 2, 9], features=["x"])["x"].values().tolist() == [-9 / 8, 2]


def test_pickled_selection_yields_scaled_weights(write, simulation):
    chain = ConcatDataset(
        [Dataset(write("a.csv", "x\n5\n"), scale=3), Dataset(simulation, weight="w", sum_of_weights="w")]
    )
    selection, files = pickle.loads(pickle.dumps((chain.select_columns(["x"]), chain.files)))
    batches = [make_batch() for file in files for make_batch in selection.decode_batches([file])]
    actual = [read_weight(Table(batch.rows, "rows"), chain.weight, "prior").tolist() for batch in batches]
    assert actual == [[3], [1 / 8, 3 / 8], [-2 / 8, 6 / 8]]
    assert [batch.file.options.dataset_name for batch in batches] == ["a", "mc_1", "mc_1"]


def test_fit_subtracts_background(write):
    source = Dataset(write("mc.parquet", {"x": [0.0, 1.0] * 2000}))
    data = Dataset(write("data.parquet", {"x": [0.0] * 3000 + [1.0] * 7000}))
    background = Dataset(write("top.parquet", {"x": [1.0] * 1000}), scale=6, subtract=True)
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier([[-0.5, 0.5, 1.5]])).fit(source, [data, background])
    np.testing.assert_allclose(reweighter.weights({"x": [0.0, 1.0]}, normalize="target"), [1.5, 0.5], rtol=0.03)


def test_definitions_unify_column_names(write):
    old = Dataset(write("old.csv", "PT_MEV\n2000\n"), define={"pt": "PT_MEV / 1000", "era": "'2012B'", "year": 2012})
    define = {"raw": "pt", "pt": "2 * pt", "era": "'2016'", "year": "2000 + pt", "unused": "absent"}
    new = Dataset(write("new.parquet", {"pt": [8.0, 1.0]}), define=define, cut="raw > 1")
    rows = ConcatDataset([old, new]).read_columns(["pt", "era", "year + 1"]).select(range(3))
    assert rows.to_pydict() == {"pt": [2, 16], "era": ["2012B", "2016"], "year + 1": [2013, 2017]}
    (batch,) = read_batches(new, keep=["era", "raw"])
    assert batch.keep_columns.to_pydict() == {"era": ["2016"] * 2, "raw": [8, 1]}


def test_alias_inherits_text_type_from_model(write):
    dataset = Dataset(write("a.csv", "run\n007\n"), define={"era": "run"})
    assert dataset.read_columns(["era"], is_text={"era": True}).to_pydict() == {"era": ["007"]}


def test_datasets_may_partition_a_file_but_not_duplicate_it(simulation):
    halves = [Dataset(simulation, cut="x == 0"), Dataset(simulation, cut="x == 1", scale=2)]
    assert (read_weights(halves), ConcatDataset(halves).labels) == ([1, 1, 2, 2], ["mc_1 (1)", "mc_1 (2)"])
    with pytest.raises(ValueError, match=r"mc_1\.root is in two datasets"):
        ConcatDataset([Dataset(simulation), Dataset("mc_1.root")])
    with pytest.raises(TypeError, match="must contain only Dataset objects, got str"):
        read_weights([Dataset(simulation), "data.root"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": -1}, "scale must be positive and finite, got -1; .* subtract"),
        ({"scale": "xsec"}, "scale must be a number"),
        ({"batch_size": 0}, "batch_size must be a positive integer, got 0"),
        ({"subtract": "no"}, "subtract must be True or False"),
        ({"sum_of_weights": 0}, "sum_of_weights must be positive"),
        ({"sum_of_weights": "-w"}, r"sum_of_weights \(-w of .* got -8"),
        ({"sum_of_weights": "Runs/sumW"}, "sum_of_weights is 'Runs/sumW', but .*did you mean 'sumw'"),
        ({"sum_of_weights": "Run/sumw"}, "no tree 'Run'; it has: Events, Runs"),
        ({"sum_of_weights": "sumw"}, "no column 'sumw'.*\nWrite a branch of another tree as Runs/"),
        ({"define": {"x": [1]}}, "define must map names to expressions or numbers"),
        ({"define": {"x": "B"}}, "no column 'B'.*\n.*definition of 'x'; a string constant needs inner quotes"),
        ({"define": {"x": "y", "y": "x"}}, "no column 'y'"),
    ],
)
def test_invalid_option_is_rejected(simulation, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset(simulation, **options).read_columns(["x"])


@pytest.mark.parametrize("names", [["a.root", "b.root"], ["b.root", "a.root"]])
def test_defaults_fill_missing_columns(write, names):
    write("a.root", {"x": [1.0, 2.0], "HLT_A": [True, False]})
    write("b.root", {"x": [3.0, 4.0], "HLT_A": [False, False], "HLT_B": [True, False]})
    with pytest.raises(ValueError, match=r"(?s)a.root has no column 'HLT_B', which b.root has.*defaults=\{'HLT_B'"):
        Dataset(names, cut="HLT_A || HLT_B").read_columns(["x"])
    rows = Dataset(names, cut="HLT_A || HLT_B", defaults={"HLT_B": False}).read_columns(["x", "HLT_B"])
    assert sorted(zip(*rows.to_pydict().values(), strict=True)) == [(1, False), (3, True)]


def test_repeated_total_is_rejected_as_sum_of_weights(write):
    files = [write(f"{name}.parquet", {"w": [1.0, 2.0, 2.0], "total": [5.0] * 3}) for name in "ab"]
    with pytest.raises(ValueError, match=r"(?s)repeats one value, such as 5,.*sum_of_weights=10;.*'1 \* total'"):
        read_weights(Dataset(files, weight="w", sum_of_weights="total"))
    assert sum(read_weights(Dataset(files, weight="w", sum_of_weights="1 * total"))) == pytest.approx(1 / 3)
    assert sum(read_weights(Dataset(files, weight="total", sum_of_weights="total"))) == pytest.approx(1)
    with pytest.raises(ValueError, match="repeats one value"):
        read_weights(Dataset(files, weight="w / total", sum_of_weights="total"))
    merged = write("merged.parquet", {"w": [0.01] * 100, "total": [0.6] * 60 + [0.4] * 40})
    with pytest.raises(ValueError, match="sum_of_weights=1;"):
        read_weights(Dataset(merged, weight="w", sum_of_weights="total"))


def test_sum_of_weights_is_read_from_histogram(simulation):
    for name in ("mc_1.root", "mc_2.root"):
        with uproot.update(name) as file:
            file["total"] = np.array([20.0]), np.array([0.0, 1.0])
            file["meta/spectrum"] = np.array([5.0, 15.0]), np.array([0.0, 50.0, 100.0])
            file["cutflow"] = np.array([20.0, 12.0]), np.array([0.0, 1.0, 2.0])
    for text, total in {"total": 40, "meta/spectrum": 40, "cutflow[0]": 40, "sum(cutflow)": 64}.items():
        assert sum(read_weights(Dataset(simulation, weight="w", sum_of_weights=text))) == pytest.approx(8 / total)
    with pytest.raises(ValueError, match=r"(?s)distribution or separate counters.*'sum\(cutflow\)'.*'cutflow\[0\]'"):
        read_weights(Dataset(simulation, weight="w", sum_of_weights="cutflow"))


def test_definition_depth_is_limited(simulation):
    define = {"d0": "x"} | {f"d{index}": f"d{index - 1} + 1" for index in range(1, MAX_DEFINITION_DEPTH)}
    last = f"d{MAX_DEFINITION_DEPTH - 1}"
    assert Dataset(simulation, define=define).read_columns([last])[last][0].as_py() == MAX_DEFINITION_DEPTH - 1
    assert open_table({"x": [0.0]}, "rows", definitions=define).get_numbers(last)[0] == MAX_DEFINITION_DEPTH - 1
    with pytest.raises(ValueError, match=f"at most {MAX_DEFINITION_DEPTH} definitions"):
        Dataset(simulation, define=define | {"more": f"2 * {last}"})
