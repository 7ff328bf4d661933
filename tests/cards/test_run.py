from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import steelyard as sy
from steelyard.data.schema import Schema
from steelyard.io.dataset import Dataset

CARD = "source: {files: mc.parquet, weight: w}\ntarget: data.parquet\nx: x\nclassifier: histogram\n"


def read_frame(path):
    return pq.read_table(path).to_pandas()


def test_run_card_matches_fit_command(steelyard, files, samples):
    result = steelyard(
        "fit", files, "--classifier histogram --z z --kind joint --set stage2.max_factor=2 --seed 3 -o out"
    )
    command = read_frame("out/weights.parquet"), Path("out/card.yml").read_text()
    run = sy.run_card(
        None,
        Path("out"),
        source=Dataset("mc.parquet", weight="w"),
        target=(Path("data.parquet"),),
        z="z",
        x=["x"],
        kind="joint",
        classifier="histogram",
        stage2={"max_factor": 2},
        set={"seed": 3},
        overwrite=True,
    )
    assert read_frame("out/weights.parquet").equals(command[0])
    assert (Path("out/card.yml").read_text(), str(run)) == (command[1], result.out.strip())
    np.testing.assert_array_equal(run.reweighter.source_ratio(kind="joint"), command[0].ratio)
    assert run.report.basis == "out-of-fold"
    again = sy.run_report("out/model.steelyard", "check", source="mc.parquet", target="data.parquet")
    assert (again.basis, Path("check/report.html").exists()) == ("in-sample", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clasifier": "fast"}, "unknown key clasifier; did you mean 'classifier'"),
        ({"z": "z"}, "with z, kind is required"),
        ({}, "give overwrite=True"),
    ],
)
def test_errors_name_python_arguments_instead_of_flags(steelyard, files, options, message):
    Path("run.yml").write_text(CARD)
    Path("card.yml").touch()
    with pytest.raises(ValueError, match=message):
        sy.run_card("run.yml", ".", **options)


@pytest.mark.parametrize("normalize", ["source", "target", "none"])
def test_all_interfaces_give_same_weights_for_one_model(steelyard, files, samples, normalize):
    Path("run.yml").write_text(f"{CARD}z: z\nkind: conditional\nnormalize: {normalize}\nout_of_fold: false")
    run = sy.run_card("run.yml", "out")
    expected = read_frame("out/weights.parquet").weight
    assert expected.sum() == pytest.approx(1200 if normalize == "target" else sum(samples[0]["w"].to_numpy()), rel=0.15)
    assert steelyard("apply out/model.steelyard mc.parquet -o command.parquet").status == 0
    np.testing.assert_array_equal(read_frame("command.parquet").weight, expected)
    loaded = sy.load("out/model.steelyard")
    np.testing.assert_array_equal(loaded.weights(samples[0], "w"), expected)
    np.testing.assert_array_equal(loaded.weights(Dataset("mc.parquet", weight="w")), expected)
    for reweighter in (run.reweighter, loaded):
        reweighter.apply("mc.parquet", "python.parquet", overwrite=True)
        np.testing.assert_array_equal(read_frame("python.parquet").weight, expected)


def test_missing_value_marker_applies_to_in_memory_rows(steelyard, files, samples):
    for name, rows, stride in zip(("mc", "data"), samples, (5, 2), strict=True):
        frame = rows.to_pandas()
        frame.loc[::stride, "x"] = -999
        frame.to_parquet(f"{name}.parquet")
    Path("run.yml").write_text(CARD)
    sy.run_card("run.yml", "out", na=-999, out_of_fold=False)
    loaded = sy.load("out/model.steelyard")
    np.testing.assert_array_equal(
        loaded.weights(read_frame("mc.parquet"), "w"), read_frame("out/weights.parquet").weight
    )


def test_sample_cut_applies_in_addition_to_cut_flag(steelyard, files, samples):
    Path("run.yml").write_text(CARD.replace("weight: w", "weight: w, cut: z > 0") + "cut: w > 2")
    source = samples[0].to_pandas()
    for card, directory in (("run.yml", "first"), ("first/card.yml", "second")):
        limit = len(directory) / 10
        assert steelyard("fit", card, f"--cut x<{limit} -o", directory).status == 0
        assert read_frame(f"{directory}/weights.parquet").selected.equals((source.z > 0) & (source.x < limit))


def test_run_reads_and_encodes_each_sample_once(steelyard, files, monkeypatch):
    calls = []

    def count_calls(owner, name, is_new):
        method = getattr(owner, name)

        def record_call(self, first, *arguments, **options):
            result = method(self, first, *arguments, **options)
            calls.extend([name] * is_new(first, result))
            return result

        monkeypatch.setattr(owner, name, record_call)

    count_calls(Dataset, "read_columns", lambda *_: True)
    count_calls(Schema, "encode_sample", lambda sample, encoded: encoded is not sample)
    Path("run.yml").write_text(f"{CARD}z: z\nkind: joint\nstage2: {{temperatures: 2}}")
    sy.run_card("run.yml", "out")
    assert calls == ["read_columns"] * 2 + ["encode_sample"] * 2


def test_saved_stage1_accepts_same_sentinel_in_another_precision(steelyard, files, samples):
    missing = [-999.9, float(np.float32(-999.9))]
    saved = sy.Reweighter("z", classifier=sy.HistogramClassifier(), missing=missing).fit(*samples, source_weight="w")
    saved.save("saved.steelyard")
    Path("run.yml").write_text(f"{CARD}z: z\nkind: marginal\npreserve_z: false")
    run = sy.run_card("run.yml", "out", stage1="saved.steelyard", missing=-999.9)
    np.testing.assert_array_equal(run.reweighter.ratio(samples[0]), saved.ratio(samples[0]))
    with pytest.raises(ValueError, match="was fitted with missing"):
        sy.run_card("run.yml", "other", stage1="saved.steelyard", missing=-99)


def test_written_card_keeps_partition_directories(samples, tmp_path):
    for year, rows in zip((2018, 2019), samples, strict=True):
        (tmp_path / f"t/year={year}").mkdir(parents=True)
        pq.write_table(rows, tmp_path / f"t/year={year}/part.parquet")
    datasets = {"source": sy.Dataset(tmp_path / "t/year=2018"), "target": sy.Dataset(tmp_path / "t/year=2019")}
    first = sy.run_card(None, tmp_path / "first", x=["x"], classifier="histogram", **datasets)
    second = sy.run_card(tmp_path / "first/card.yml", tmp_path / "second")
    assert first.reweighter.fit_summary_.n_rows == second.reweighter.fit_summary_.n_rows == tuple(map(len, samples))
