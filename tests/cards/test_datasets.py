"""Cards with lists of datasets and with objects, and their output files."""

import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import uproot

import steelyard as sy
from steelyard.cards.inputs import read_source

CARD = """
source:
  weight: w
  datasets:
    - {name: light, files: light/*.parquet, scale: 600, sum_of_weights: w, define: {era: 1}}
    - {name: heavy, files: heavy/*.parquet, scale: 3, sum_of_weights: 2, define: {era: 2}, cut: z < 1}
target:
  - {name: data, files: data.parquet}
  - {name: fakes, files: data.parquet, cut: x > 0, scale: 0.25, subtract: true}
x: x
keep: [event, era]
classifier: histogram
normalize: target
friends: root
"""


@pytest.fixture
def card(files, samples):
    for name, rows in {"light/a": slice(400), "light/b": slice(400, 900), "heavy/a": slice(900, None)}.items():
        Path(name).parent.mkdir(exist_ok=True)
        pq.write_table(samples[0][rows], f"{name}.parquet")
    Path("run.yml").write_text(CARD)
    return "run.yml"


def read_friend(path):
    with uproot.open(path) as file:
        return file["weights"].arrays()


def test_rows_get_dataset_name_and_scale_and_written_card_reproduces_run(steelyard, card, samples, monkeypatch):
    assert steelyard("fit", card, "-o out").status == 0
    written, (source, target) = pd.read_parquet("out/weights.parquet"), (rows.to_pandas() for rows in samples)
    is_light = source.index < 900
    assert written.dataset.tolist() == np.where(is_light, "light", "heavy").tolist()
    assert (written.era.tolist(), written.event.tolist()) == ((2 - is_light).tolist(), source.event.tolist())
    prior = source.w * np.where(is_light, 600 / source.w[is_light].sum(), 1.5 * (source.z < 1))
    shape = (prior * written.ratio).fillna(0)
    np.testing.assert_allclose(written.weight, shape / shape.sum() * (len(target) - (target.x > 0).sum() / 4))

    index = pd.read_csv("out/friends/index.csv")
    assert index.friend.tolist() == ["friends/light/a.root", "friends/light/b.root", "friends/heavy/a.root"]
    np.testing.assert_array_equal(
        ak.concatenate([read_friend(f"out/{name}") for name in index.friend]).weight, written.weight
    )
    monkeypatch.chdir("out")
    assert steelyard("fit card.yml -o again").status == 0
    assert pd.read_parquet("again/weights.parquet").equals(written)


def test_dataset_override_by_name_matches_python_list(steelyard, card):
    flags = "--set source.heavy.scale=6 --set target=data.parquet --source-weight 1 --balance none -o out"
    assert steelyard("fit", card, flags).status == 0
    source = [
        sy.Dataset("light/*.parquet", name="light", scale=600, sum_of_weights="w", define={"era": 1}),
        sy.Dataset("heavy/*.parquet", name="heavy", scale=6, sum_of_weights=2, define={"era": 2}, cut="z < 1"),
    ]
    run = sy.run_card(card, "python", source=source, set={"target": "data.parquet"}, balance=None)
    written = pd.read_parquet("out/weights.parquet")
    assert pd.read_parquet("python/weights.parquet").equals(written)
    direct = sy.Reweighter("x", classifier=sy.HistogramClassifier(), balance=None).fit(
        source, sy.Dataset("data.parquet")
    )
    np.testing.assert_array_equal(written.weight[written.selected], direct.source_weights(normalize="target"))
    assert run.settings.balance is None


def test_overwrite_removes_only_friend_files_of_previous_run(steelyard, card):
    assert steelyard("fit", card, "-o out").status == 0
    Path("out/friends/light/mine.root").touch()
    assert steelyard("fit", card, "--set friends=null --overwrite -o out").status == 0
    assert [path.name for path in Path("out/friends").rglob("*.*")] == ["mine.root"]


def test_apply_reads_card_source_and_preserves_training_yield(steelyard, card, samples):
    flags = "--cut event%2==0 --set stage2.parameters.bins=150 --set friends=null -o out"
    assert steelyard("fit", card, flags).status == 0
    fitted, model = pd.read_parquet("out/weights.parquet"), sy.load("out/model.steelyard")
    shutil.move("light/b.parquet", "light/renamed.parquet")
    assert (
        "put {dataset} in its name" in steelyard("apply out/model.steelyard run.yml -o {stem}.csv").get_error_message()
    )
    assert steelyard("apply out/model.steelyard run.yml -o new/{dataset}.parquet").status == 0
    applied = pd.concat(map(pd.read_parquet, ["new/light.parquet", "new/heavy.parquet"]), ignore_index=True)
    assert applied.weight[fitted.selected].sum() == pytest.approx(fitted.weight.sum(), rel=1e-9)
    held_out = [
        dataset.replace_options(cut=f"({dataset.cut or True}) & (event%2==1)") for dataset in read_source("run.yml")
    ]
    np.testing.assert_allclose(applied.weight[applied.selected & ~fitted.selected], model.weights(held_out))
    assert model.model_.ratio_specs["joint"].seen_scale > 1.02


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--source mc.parquet", "source: files and name cannot be combined with datasets"),
        ("--set source.heavy.scal=2", "unknown key source.datasets[1].scal; did you mean 'scale'?"),
        ("--set source.Heavy.scale=2", "the source has no dataset 'Heavy'; did you mean 'heavy'?"),
        ("--set source.heavy.scale=-2", "set subtract"),
        ("--set source.heavy.files=null", "dataset heavy has no files"),
        ("--set source.light.sum_of_weights=v", "no column 'v'"),
        ("--set source.heavy.name=light", "would both be written to"),
        ("--set validation.a/b=z>0", "validation"),
        ("--set validation.side=y>0", "no column 'y'"),
        ("--label y=Y", "report.labels.y is not a feature or a spectator"),
        ("--bins 0", "report.bins: should be greater than or equal to 1"),
        ("--set report.bins.x=[2,1]", "report.bins: edges must increase"),
        ("--unit GeV", "--unit takes COLUMN=TEXT"),
        ("--balance means,y", "no column 'y'"),
    ],
)
def test_invalid_dataset_is_rejected_before_training(steelyard, card, flags, message):
    result = steelyard("fit", card, flags, "-o out")
    assert (message in result.get_error_message(), "Training" in result.err, Path("out").exists()) == (
        True,
        False,
        False,
    ), result.err


def test_validation_region_gets_separate_report_and_empty_region_keeps_fit(steelyard, files):
    fit = f"fit {files} --classifier histogram --cut z<0 --strict --overwrite -o out"
    result = steelyard(
        fit, ["--set", "validation={swapped: {source: {files: data.parquet, weight: w}, target: mc.parquet}}"]
    )
    assert (result.status, result.out.count("Verdict: fail")) == (3, 1)
    assert Path("out/validation.swapped.report.html").exists()
    assert "validation.far: none of the" in steelyard(fit, "--set validation.far=z>99").get_error_message()
    assert "z>99" in Path("out/card.yml").read_text()
    assert not list(Path("out").glob("validation.*"))


def test_written_replicas_match_python(steelyard, files, samples):
    options = {"x": "x", "classifier": "histogram", "replicas": 3, "write_replicas": True}
    run = sy.run_card(None, "out", source="mc.parquet", target="data.parquet", **options)
    names = [f"weight_replica_{number}" for number in range(3)]
    factors = run.reweighter.replica_weights(samples[0]) / run.reweighter.weights(samples[0])[:, None]
    expected = factors * run.reweighter.source_weights()[:, None]
    expected *= len(expected) / expected.sum(axis=0)
    np.testing.assert_allclose(pd.read_parquet("out/weights.parquet")[names], expected)
    for name, rows in zip(("mc", "data"), samples, strict=True):
        assert steelyard(f"apply out/model.steelyard {name}.parquet --replicas --overwrite -o w.csv").status == 0
        np.testing.assert_allclose(pd.read_csv("w.csv")[names], sy.load("out/model.steelyard").replica_weights(rows))
    assert steelyard("fit out/card.yml --set write_replicas=auto -o plain").status == 0
    assert pq.read_schema("plain/weights.parquet").names == ["ratio", "weight"]
    assert steelyard("fit out/card.yml --replicas 0 -o none").status == 0
    assert "no replicas" in steelyard("apply none/model.steelyard mc.parquet --replicas -o v.csv").get_error_message()


@pytest.fixture
def jets(steelyard, rng):
    """Fit on jets, where data have twice the events and three times the odds of a tag. Return the source."""
    for name, n_events, tagged_fraction in (("mc", 600, 0.25), ("data", 1200, 0.5)):
        counts = rng.integers(0, 4, n_events)
        flat = {
            "Jet_tag": 1.0 * (rng.random(counts.sum()) < tagged_fraction),
            "Jet_pt": rng.uniform(0, 100, counts.sum()),
        }
        columns = {key: ak.unflatten(values, counts) for key, values in flat.items()}
        ak.to_parquet(ak.Array(columns | {"w": rng.uniform(0, 2, n_events).round()}), f"{name}.parquet")
    flags = "--source-weight w --objects Jet --x Jet_tag --cut Jet_pt>20 --classifier histogram --replicas 2"
    assert steelyard("fit --source mc.parquet --target data.parquet", flags, "--friends root -o out").status == 0
    return ak.from_parquet("mc.parquet")


def test_event_weight_is_product_of_object_factors(steelyard, jets):
    ratio_spec, passes = sy.load("out/model.steelyard").model_.ratio_specs["joint"], jets.Jet_pt > 20
    for written in (ak.from_parquet("out/weights.parquet"), read_friend("out/friends/mc.root")):
        assert ak.all(np.isnan(written.Jet_ratio) == ~passes)
        np.testing.assert_allclose(written.ratio, ak.prod(written.Jet_ratio[passes], axis=1))
        assert ak.sum(written.Jet_weight) == pytest.approx(ak.sum(jets.w * passes))
        np.testing.assert_allclose(written.weight[~ak.any(passes, axis=1)], jets.w[~ak.any(passes, axis=1)])

    ak.to_parquet(jets[::-1], "more.parquet")
    apply = "apply out/model.steelyard more.parquet --cut Jet_pt>20 --normalize target -o w.root"
    assert "--object-combination fake_factor" in steelyard(apply).get_error_message()
    assert steelyard(apply, "--object-combination product").status == 0
    written = read_friend("w.root")[::-1]
    assert ak.mean(written.Jet_ratio[passes & (jets.Jet_tag > 0)]) == pytest.approx(2, rel=0.15)
    product = ak.prod(written.Jet_ratio[passes] * ratio_spec.target_scale, axis=1)
    np.testing.assert_allclose(written.weight, jets.w * product)


def test_apply_with_event_cut_and_object_prior(steelyard, jets):
    apply = "apply out/model.steelyard mc.parquet --overwrite"
    assert steelyard(apply, "--cut w>1 -o w.parquet").status == 0
    written = ak.from_parquet("w.parquet")
    assert ak.all((written.selected == (jets.w > 1)) & (written.selected == (written.weight > 0)))
    assert steelyard(apply, "--prior Jet_pt --all-objects --normalize none -o w.parquet").status == 0
    written = ak.from_parquet("w.parquet")
    assert "weight" not in written.fields
    assert ak.all(written.Jet_weight == written.Jet_ratio * jets.Jet_pt)
    assert "cannot hold a list" in steelyard(apply, "-o w.csv").get_error_message()
