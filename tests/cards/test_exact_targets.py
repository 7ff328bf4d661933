from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import uproot

import steelyard as sy


@pytest.fixture
def survey(steelyard, rng):
    rows = pd.DataFrame({"sex": rng.choice(["f", "m"], 600, p=[0.7, 0.3]), "age": rng.uniform(20, 80, 600)})
    rows.to_csv("survey.csv", index=False)
    Path("census.csv").write_text("sex,age_low,age_high,n\nf,20,50,30\nf,50,80,20\nm,20,50,40\nm,50,80,10\n")
    Path("margins.csv").write_text("feature,category,value\nsex,f,0.5\nsex,m,0.5\nage,,45\n")
    with uproot.recreate("ages.root") as file:
        file["ages"] = np.array([70.0, 30.0]), np.array([20.0, 50, 80])
    return rows


def read_weights(directory="out"):
    return pd.read_parquet(f"{directory}/weights.parquet").weight


def test_count_table_is_matched_per_cell(steelyard, survey):
    flags = "--source survey.csv --target census.csv --target-count n"
    assert steelyard("fit", flags, "--normalize target -o out").status == 0
    np.testing.assert_allclose(read_weights().groupby([survey.sex, survey.age >= 50]).sum(), [30, 20, 40, 10])
    assert steelyard("report out/model.steelyard", flags, "--strict -o check").status == 0


def test_root_histogram_is_matched_under_card_cut(steelyard, survey):
    Path("run.yml").write_text(
        "source: survey.csv\ntarget: {files: ages.root, histogram: ages}\nx: age\ncut: sex == 'f'\nnormalize: target"
    )
    assert steelyard("fit run.yml -o out").status == 0
    np.testing.assert_allclose(read_weights().groupby([survey.sex, survey.age >= 50]).sum(), [70, 30, 0, 0])
    assert (
        "no histogram 'age'; it has: ages" in steelyard("fit run.yml --target-histogram age -o b").get_error_message()
    )
    assert (
        "--target-histogram ages"
        in steelyard("fit --source survey.csv --target ages.root --x age -o b").get_error_message()
    )


@pytest.mark.parametrize("margins", ["../margins.csv", "{sex: {f: 0.5, m: 0.5}, age: 45}"])
def test_written_and_deployed_weights_match_margins(steelyard, survey, margins):
    Path("cards").mkdir()
    Path("cards/run.yml").write_text(f"source: ../survey.csv\ntarget: {{margins: {margins}}}")
    assert steelyard("fit cards/run.yml -o out").status == 0
    assert steelyard("fit out/card.yml -o again").status == 0
    for weight in (read_weights(), read_weights("again"), sy.load("out/model.steelyard").weights(survey)):
        assert np.average([survey.sex == "f", survey.age], 1, weight) == pytest.approx([0.5, 45])


def test_count_and_weight_are_mutually_exclusive(steelyard, survey):
    result = steelyard("fit --source survey.csv --target census.csv --target-count n --target-weight n -o out")
    assert "target: count cannot be combined with weight" in result.get_error_message()


def test_margins_file_uses_csv_options(steelyard, survey):
    Path("margins.csv").write_text("feature;category;value\nsex;f;0,4\nsex;m;0,6\n")
    flags = "fit --source survey.csv --target-margins margins.csv -o out"
    assert "--decimal ," in steelyard(flags).get_error_message()
    assert steelyard(flags, ["--set", "target.csv.decimal=','"]).status == 0
    assert np.average(survey.sex == "f", weights=read_weights()) == pytest.approx(0.4)


def test_lower_edges_require_bin_position_and_written_card_keeps_it(steelyard, survey):
    Path("edges.csv").write_text("age,n\n20,70\n50,30\n")
    flags = "fit --source survey.csv --target edges.csv --target-count n --normalize target -o out"
    assert "--bin-position center or --bin-position lower" in steelyard(flags).get_error_message()
    assert steelyard(flags, "--bin-position lower").status == 0
    assert steelyard("fit out/card.yml -o again").status == 0
    np.testing.assert_allclose(read_weights("again").groupby(survey.age >= 50).sum(), [70, 30])
    result = steelyard("fit --source survey.csv --target edges.csv --bin-position lower -o other")
    assert "bin_position needs count" in result.get_error_message()


@pytest.mark.parametrize(
    "target",
    [
        "{files: bands.csv, count: n}",
        "{files: percentages.csv, count: n}",
        "{files: indexed.parquet, count: n}",
        "{margins: {age: {20-49: 70.0%, 50+: 30%}}}",
        "{margins: {age >= 50: 30%}}",
        "{margins: margins.parquet}",
    ],
)
def test_bands_and_percentages_are_read_from_files_and_cards(steelyard, survey, target):
    Path("bands.csv").write_text('age,n\n"[20,50)",700\n"[50,Inf)",300\n')
    Path("percentages.csv").write_text("age,n\n20-49,70.0%\n50+,30.0%\n")
    pd.DataFrame({"n": [7, 3]}, pd.Index(["under 50", "50+"], name="age")).to_parquet("indexed.parquet")
    pd.DataFrame({"feature": "age", "category": ["<50", "50+"], "value": [0.7, 0.3]}).to_parquet("margins.parquet")
    Path("run.yml").write_text(f"source: survey.csv\ntarget: {target}")
    assert steelyard("fit run.yml -o out").status == 0
    assert steelyard("fit out/card.yml -o again").status == 0
    assert np.average(survey.age >= 50, weights=read_weights("again")) == pytest.approx(0.3)


def test_open_band_among_numeric_categories(steelyard):
    pd.DataFrame({"children": np.arange(300) % 30}).to_csv("survey.csv", index=False)
    Path("census.csv").write_text("children,n\n" + "".join(f"{n},10\n" for n in range(25)) + "25+,100\n")
    flags = "fit --source survey.csv --target census.csv --target-count n --normalize target -o out"
    assert steelyard(flags).status == 0
    np.testing.assert_allclose(read_weights()[:30], [1] * 25 + [2] * 5)


@pytest.mark.parametrize("label", ["", "Total"])
@pytest.mark.parametrize("column", ["sex,n\nf,51\nm,49", "age,n\n<50,51\n50+,49", "age,n\n20,51\n50,49"])
def test_total_row_in_count_file_is_rejected(steelyard, survey, column, label):
    Path("census.csv").write_text(f"{column}\n{label},100\n")
    result = steelyard("fit --source survey.csv --target census.csv --target-count n -o out")
    assert "seems to be a total" in result.get_error_message()


def test_margins_accept_fraction_for_missing_values(steelyard, survey):
    survey.assign(sex=survey.sex.mask(survey.index < 200)).to_csv("survey.csv", index=False)
    Path("run.yml").write_text("source: survey.csv\ntarget: {margins: {sex: {f: 0.5, m: 0.4, null: 0.1}}}")
    assert steelyard("fit run.yml -o out").status == 0
    assert steelyard("fit out/card.yml -o again").status == 0
    assert read_weights("again")[:200].sum() == pytest.approx(60)
