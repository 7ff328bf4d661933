import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import steelyard as sy

BINNED = "--classifier histogram"


def read_weights(directory="out"):
    return pq.read_table(f"{directory}/weights.parquet").to_pandas()


def test_fit_matches_python_and_written_card_reproduces_run(steelyard, files, samples, monkeypatch):
    result = steelyard(
        "fit", files, BINNED, "--z z --kind conditional --strategy non-amortized --keep event --seed 2 -o out"
    )
    assert result.status == 0
    assert {"model.steelyard", "report.html", "report.json", "weights.parquet", "card.yml"} < {
        p.name for p in Path("out").iterdir()
    }
    binned = sy.HistogramClassifier()
    reweighter = sy.ConditionalReweighter(
        "z", "x", strategy="non-amortized", stage1=binned, stage2=binned, random_state=2
    )
    reweighter.fit(*samples, source_weight="w")
    np.testing.assert_array_equal(read_weights().ratio, reweighter.source_ratio(kind="conditional"))
    np.testing.assert_allclose(read_weights().weight.sum(), np.sum(samples[0]["w"].to_numpy()), rtol=0.05)
    assert read_weights().event.tolist() == samples[0]["event"].to_pylist()
    assert pq.read_schema("out/weights.parquet").metadata[b"steelyard.kind"] == b"conditional"
    assert "--kind is required" in steelyard("apply out/model.steelyard mc.parquet -o w.csv").get_error_message()

    assert "--overwrite" in steelyard("fit", files, "-o out").get_error_message()
    monkeypatch.chdir("out")
    assert steelyard("fit card.yml -o again").status == 0
    assert read_weights("again").equals(read_weights("."))
    assert Path("again/card.yml").read_text() == Path("card.yml").read_text()


def test_card_cut_and_expressions_apply_to_apply_and_report(steelyard, files, samples):
    Path("run.yml").write_text(
        "source: {files: mc.parquet, weight: w * 2}\ntarget: {files: d*.parquet, weight: w}\ncut: z > -1\n"
        "classifier: logistic\nevent_id: event\nnormalize: target\nout_of_fold: false"
    )
    result = steelyard("fit run.yml -o out")
    assert "x is every other column: z, x\n" in result.err
    source, target = (rows.to_pandas() for rows in samples)
    assert read_weights().selected.equals(source.z > -1)
    assert read_weights().weight.sum() == pytest.approx(target.w[target.z > -1].sum(), rel=0.01)
    assert steelyard("apply out/model.steelyard mc.parquet --cut z>-1 -o applied.parquet").status == 0
    assert pq.read_table("applied.parquet").to_pandas().equals(read_weights())
    result = steelyard("report out/model.steelyard --source mc.parquet --target data.parquet --strict -o check")
    assert (result.status, "z > -1, weighted by w\n" in result.err) == (0, True)
    assert json.loads(Path("check/report.json").read_text())["verdict"] != "fail"


def test_overwritten_directory_contains_one_run(steelyard, files, monkeypatch):
    def list_outputs():
        return {path.name for path in Path("out").iterdir()}

    fit = f"fit {files} {BINNED} --overwrite -o out"
    assert steelyard(fit, "--z z --kind joint").status == 0
    assert steelyard(fit, "--z z --kind joint --stage1 out/stage1.steelyard").status == 0
    all_outputs = list_outputs()
    assert "stage1.steelyard" in all_outputs
    assert (steelyard(fit, "--cut z>99").status, list_outputs()) == (2, all_outputs)
    assert (steelyard(fit).status, list_outputs()) == (0, all_outputs - {"stage1.steelyard"})
    monkeypatch.setattr(sy.Reweighter, "report", lambda *_, **__: 1 / 0)
    assert (steelyard(fit).status, list_outputs()) == (1, all_outputs - {"stage1.steelyard"})


def test_strict_sets_exit_status_for_failed_verdict(steelyard, model):
    command = f"report {model} --source data.parquet --target mc.parquet --cut True -o out --overwrite"
    assert (steelyard(command).status, steelyard(command, "--strict").status) == (0, 3)


def test_csv_with_bom_comments_and_crlf_gives_same_weights(steelyard, files, samples):
    rows = samples[0].to_pandas().rename(columns={"x": " X ", "w": "W"})
    Path("mc.csv").write_text(
        "\ufeff# exported\r\n" + rows.to_csv(sep=";", lineterminator="\r\n") + ";;;;\r\n", "utf-8", newline=""
    )
    assert steelyard("fit", files, BINNED, "-o clean").status == 0
    assert steelyard("fit", files.replace("mc.parquet", "mc.csv"), BINNED, "-o out").status == 0
    assert read_weights()[:-1].drop(columns="selected").equals(read_weights("clean"))
    assert read_weights()[["weight", "selected"]].iloc[-1].tolist() == [0, False]  # the line of separators is a row


def test_excess_columns_are_rejected_from_header(steelyard):
    Path("wide.csv").write_text(",".join(f"c{i}" for i in range(30_000)) + "\nragged\n")
    assert "at most 2,000 columns" in steelyard("fit --source wide.csv --target wide.csv -o out").get_error_message()


def test_multiline_error_keeps_its_cause(steelyard, files):
    result = steelyard("fit", files, "--x sqrt(z) --classifier logistic -o out")
    assert "missing or infinite values in columns ['sqrt(z)']" in result.get_error_message()


def test_default_features_exclude_columns_used_in_expressions(steelyard, files):
    flags = "--spectators abs(z) --event-id event%1000 -o out"
    assert steelyard("fit", files.removesuffix("--x x"), BINNED, flags).status == 0
    assert sy.load("out/model.steelyard").model_.schema.names == ("x",)


def test_tempered_conditional_ratio_is_evaluated_as_conditional(steelyard, files):
    steelyard("fit", files, "--classifier logistic --z z --kind conditional --set stage2.temperatures=1.01 -o out")
    command = "report out/model.steelyard --source mc.parquet --target data.parquet --strict -o check"
    result = steelyard(command, "--kind conditional@1.01")
    assert (result.status, "in x given z" in result.out) == (0, True)


def test_missing_value_marker_persists_in_later_runs(steelyard, samples):
    for name, rows, stride in zip(("mc", "data"), samples, (5, 2), strict=True):
        frame = rows.to_pandas()
        frame.loc[::stride, "x"] = np.nan
        frame.to_csv(f"{name}.csv", na_rep="1e30")
    both = "--source mc.csv --target data.csv"
    assert steelyard("fit", both, BINNED, "--x x --na 1e30 --in-sample --write-replicas -o out").status == 0
    assert steelyard("apply out/model.steelyard mc.csv --replicas -o applied.parquet").status == 0
    assert pq.read_table("applied.parquet").to_pandas().equals(read_weights())
    assert steelyard("report out/model.steelyard", both, "--strict -o check").status == 0
    assert steelyard("fit out/card.yml -o again").status == 0
    assert read_weights("again").equals(read_weights())


def test_sentinel_matches_in_float32_and_float64_files(steelyard, files, samples):
    rows = samples[0].to_pandas()
    rows.loc[::5, "x"] = -999.9
    rows.to_parquet("mc.parquet")
    rows.astype({"x": "float32"}).to_parquet("narrow.parquet")
    assert steelyard("fit", files, BINNED, "--source narrow.parquet --missing -999.9 -o out").status == 0
    assert sy.load("out/model.steelyard").model_.schema.features[0].low > -10


def test_subsampled_stage1_supports_rare_category(steelyard, files, samples):
    for name, rows in zip(("mc", "data"), samples, strict=True):
        rows.to_pandas().assign(era=[f"rare {name}", *["usual"] * (len(rows) - 1)]).to_parquet(f"{name}.parquet")
    flags = "--z era --kind joint --no-preserve-z --set stage1.max_rows=100 -o out"
    assert steelyard("fit", files, BINNED, flags).status == 0
    ratio = sy.load("out/stage1.steelyard").ratio({"era": ["usual", "rare mc", "rare data"]})
    assert (ratio[0], np.all(ratio > 0)) == (pytest.approx(1, abs=0.1), True)


def test_saved_stage1_accepts_fewer_categories_and_rejects_new_ones(steelyard, files, samples):
    for name, rows, eras in zip(("mc", "data"), samples, ("ABC", "ABBCCC"), strict=True):
        rows.to_pandas().assign(era=np.resize(list(eras), len(rows))).to_parquet(f"{name}.parquet")
    fit = f"fit {files} {BINNED} --z era --kind marginal"
    assert steelyard(fit, "-o all").status == 0
    assert steelyard(fit, "--stage1 all/stage1.steelyard --cut era!='A' -o fewer").status == 0
    all_categories, fewer = (
        sy.load(f"{run}/model.steelyard").ratio({"era": ["B", "C"]}, kind="marginal") for run in ("all", "fewer")
    )
    assert fewer.tolist() == all_categories.tolist() == pytest.approx([1, 1.5], rel=0.1)
    assert steelyard(fit, "--cut era!='A' -o narrow").status == 0
    assert "no 'A' in column 'era'" in steelyard(fit, "--stage1 narrow/stage1.steelyard -o more").get_error_message()


def test_invalid_spectator_is_rejected_before_training(steelyard, files, samples):
    for name, rows, era in zip(("mc", "data"), samples, ("B", 2), strict=True):
        rows.to_pandas().assign(era=era).to_parquet(f"{name}.parquet")
    result = steelyard("fit", files, BINNED, "--spectators era -o out")
    assert ("'era'" in result.get_error_message(), "Training" in result.err) == (True, False)
    assert not Path("out").exists()


def test_stage1_without_missing_value_marker_is_reused(steelyard, files, samples):
    """Stage 1 was trained with those values as NaN, like one that the first release saved."""
    incomplete = [rows.to_pandas().assign(z=lambda frame: frame.z.where(frame.index % 5 > 0)) for rows in samples]
    for name, rows in zip(("mc", "data"), incomplete, strict=True):
        rows.to_csv(f"{name}.csv", index=False, na_rep="-999")
    stage1 = sy.Reweighter("z", classifier=sy.HistogramClassifier()).fit(*incomplete, source_weight="w")
    stage1.save("stage1.steelyard")
    fit = f"fit {files.replace('parquet', 'csv')} {BINNED} --z z --kind marginal --stage1 stage1.steelyard"
    assert steelyard(fit, "--na=-999 -o out").status == 0
    reused = sy.load("out/model.steelyard").ratio({"z": [-999, np.nan, 0.5]}, kind="marginal")
    np.testing.assert_array_equal(reused, stage1.ratio({"z": [np.nan, np.nan, 0.5]}))
    assert "was fitted with missing=[]" in steelyard(fit, "--missing=-999 -o other").get_error_message()
