"""Variations in cards, and their columns in the files of `fit` and `apply`."""

import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import steelyard as sy
from steelyard.io.selection import ColumnSelection

CARD = """
source:
  weight: w
  datasets:
    - {name: DY, files: dy.parquet, scale: 900, sum_of_weights: w}
    - {name: W+jets, files: wjets.parquet, scale: 0.3}
target:
  - {name: data, files: data.parquet}
  - {name: top, files: top_1.parquet, scale: 0.25, subtract: true}
cut: x > -2
x: x
classifier: histogram
stage2: {parameters: {bins: [[-2, -0.5, 0.5, 9]]}}
normalize: target
balance: none
replicas: 0
"""
VARIATIONS = """
variations:
  top_up: {target.top.scale: 0.3}
  top_cut: {target.top.cut: x < 1}
  top_files: {target.top.files: top_*.parquet}
  wjets_up: {source.W+jets.scale: 0.36}
  other_weight: {source.weight: v}
  defined: {define.w: w * (1 + 0.1 * (x > 0))}
  generator: {source.DY.files: other.parquet, source.DY.scale: 950}
"""
EDGES = [-2, -0.5, 0.5, 9]


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    """The report's plots take most of the time of a small run."""
    monkeypatch.setattr(sy.ClosureReport, "to_html", lambda _, path: path.touch())


@pytest.fixture
def frames(steelyard, rng):
    """The samples by file stem, in the directory `inputs`. `w` is 0 in some rows where `v` is not."""
    Path("inputs").mkdir()
    shapes = {"dy": (1500, 0), "wjets": (800, -0.5), "other": (1500, 0.2), "data": (3000, 0.3)}
    frames = {}
    for name, (row_count, mean) in (shapes | {"top_1": (1000, 1), "top_2": (300, 1)}).items():
        w = rng.uniform(0.5, 1.5, row_count).astype(np.float32)
        frame = pd.DataFrame({"x": rng.normal(mean, 1, row_count), "w": w * (rng.random(row_count) > 0.01)})
        frames[name] = frame.assign(v=w * (1 + 0.1 * np.tanh(frame.x)), weight_top_up=7)
        frames[name].to_parquet(f"inputs/{name}.parquet")
    Path("inputs/run.yml").write_text(CARD + VARIATIONS)
    return frames


def read_output(path):
    if path.endswith(".root"):
        with uproot.open(path) as file:
            return file["weights"].arrays()
    return pd.read_csv(path) if path.endswith(".csv") else ak.from_parquet(path)


def test_each_variation_matches_its_own_target(steelyard, frames):
    result = steelyard("fit inputs/run.yml --in-sample -o out")
    assert "for each variation: top_up, top_cut, top_files, wjets_up, other_weight, defined, generator\n" in result.out
    data, top, more_top = (np.histogram(frames[name].x, EDGES)[0] for name in ("data", "top_1", "top_2"))
    expected_counts = dict.fromkeys(["", "_wjets_up", "_other_weight", "_defined"], data - 0.25 * top) | {
        "_top_up": data - 0.3 * top,
        "_top_cut": data - 0.25 * np.histogram(frames["top_1"].query("x < 1").x, EDGES)[0],
        "_top_files": data - 0.25 * (top + more_top),
    }
    written, x = pd.read_parquet("out/weights.parquet"), pd.concat([frames["dy"].x, frames["wjets"].x])
    for suffix, expected in expected_counts.items():
        assert_allclose(np.histogram(x, EDGES, weights=written[f"weight{suffix}"])[0], expected, rtol=0.005)
    assert steelyard("apply out/model.steelyard inputs/run.yml -o applied.parquet").status == 0
    assert pd.read_parquet("applied.parquet").equals(written)


def test_fit_writes_the_deployed_effect_on_the_out_of_fold_weight(steelyard, frames):
    run = sy.run_card("inputs/run.yml", "out", friends="root", keep="weight_top_up", set={"stage2.temperatures": 2})
    written = pd.read_parquet("out/weights.parquet")
    rows = pd.concat([frames["dy"], frames["wjets"]], ignore_index=True).astype(float)
    is_dy, passes = rows.index < len(frames["dy"]), rows.x > -2

    def compute_prior(weight, wjets_scale=0.3, dy_sum=rows.w[is_dy].sum()):  # noqa: B008
        return (weight * np.where(is_dy, 900 / dy_sum, wjets_scale))[passes].to_numpy()

    defined = rows.w * (1 + 0.1 * (rows.x > 0))
    priors = {
        "wjets_up": compute_prior(rows.w, wjets_scale=0.36),
        "other_weight": compute_prior(rows.v),
        "defined": compute_prior(defined, dy_sum=defined[is_dy].sum()),
    }
    fitted = run.reweighter
    constant = np.sum(fitted.source_weights()) / np.sum(compute_prior(rows.w) * fitted.source_ratio())
    quotient = constant * fitted.source_ratio() / fitted.weights(rows[passes], 1)
    assert quotient.std() > 0.005
    for name in fitted.variation_names_:
        deployed = fitted.weights(rows[passes], priors.get(name, compute_prior(rows.w)), variation=name)
        assert_allclose(written[f"weight_{name}"][passes], deployed * quotient, rtol=1e-12)
        assert not written[f"weight_{name}"][~passes].any()
    assert list(written.filter(like="@")) == ["ratio@2", "weight@2"]
    assert (written.input_weight_top_up == 7).all()
    assert_array_equal(read_output("out/friends/DY/dy.root").weight_defined, written.weight_defined[is_dy])


def test_variations_of_weights_need_no_further_pass(steelyard, frames, monkeypatch):
    decode_batches, file_counts = ColumnSelection.decode_batches, []

    def count_files(selection, files):
        file_counts[-1] += len(files)
        return decode_batches(selection, files)

    monkeypatch.setattr(ColumnSelection, "decode_batches", count_files)
    changes = {"top": {"target.top.scale": 0.3}, "dy": {"source.DY.scale": 950}}
    for variations in ({}, changes | {"defined": {"define.u": "v", "source.weight": "u"}}):
        file_counts.append(0)
        run = sy.run_card("inputs/run.yml", "out", variations=variations, overwrite=True)
    assert file_counts[0] == file_counts[1]
    rows = frames["other"].query("x > -2")
    expected = run.reweighter.weights(rows, rows.v, variation="defined")
    assert_array_equal(
        run.reweighter.weights(sy.Dataset("inputs/other.parquet", cut="x > -2"), variation="defined"), expected
    )
    assert not run.reweighter.model_.metadata.card.define


def test_resolved_card_repeats_the_variations(steelyard, frames):
    flags = "--set variations.top_up.target.top.scale=0.4 --set variations.more.target.data.files=inputs/d*.parquet"
    assert steelyard("fit inputs/run.yml", flags, "-o out").status == 0
    shutil.copy("inputs/top_1.parquet", "inputs/top_3.parquet")  # it matches the glob of `top_files`
    assert steelyard("fit out/card.yml -o again").status == 0
    assert Path("again/card.yml").read_text() == Path("out/card.yml").read_text()
    written = pd.read_parquet("again/weights.parquet")
    assert written.equals(pd.read_parquet("out/weights.parquet"))
    data, top, dy = ((frames[name].x > -2).sum() for name in ("data", "top_1", "dy"))
    assert written.weight_top_up.sum() == pytest.approx(data - 0.4 * top, rel=0.002)
    assert written.weight_more.sum() == pytest.approx(data + dy - 0.25 * top, rel=0.002)


def test_friend_files_are_varied(steelyard, frames):
    for stem, factor in {"top_1": 1.0, "top_2": 3.0}.items():
        for directory, shift in {"nominal": 0.0, "up": 0.5}.items():
            Path(directory).mkdir(exist_ok=True)
            frames[stem].assign(sf=factor + shift)[["sf"]].to_parquet(f"{directory}/{stem}.parquet")
    overrides = {"target.top.weight": "sf", "target.top.friend_files": "nominal/{stem}.parquet"}
    other = {"target.top.files": "inputs/top_2.parquet"}
    with pytest.raises(ValueError, match=r"variations\.other: the files of top change, so its friend_files"):
        sy.run_card("inputs/run.yml", "out", set=overrides, variations={"other": other})
    variations = {"other": other | {"target.top.friend_files": "up/{stem}.parquet"}}
    sy.run_card("inputs/run.yml", "out", set=overrides, variations=variations)
    assert steelyard("fit out/card.yml -o again").status == 0
    data, top = ((frames[name].x > -2).sum() for name in ("data", "top_2"))
    assert pd.read_parquet("again/weights.parquet").weight_other.sum() == pytest.approx(data - 0.875 * top, rel=0.005)


def test_weight_of_a_variation_is_no_default_feature(steelyard, frames):
    Path("inputs/run.yml").write_text(CARD + "keep: weight_top_up\nvariations: {a: {source.DY.weight: v}}")
    assert "x is every other column: x\n" in steelyard("fit inputs/run.yml --set x=[] -o out").err


def test_input_of_a_variation_is_never_overwritten(steelyard, frames):
    Path("out").mkdir()
    shutil.copy("inputs/top_2.parquet", "out/weights.parquet")
    flags = "--set variations.top_files.target.top.files=out/weights.parquet --overwrite -o out"
    assert "weights.parquet is an input" in steelyard("fit inputs/run.yml", flags).get_error_message()


@pytest.mark.parametrize(
    ("variations", "message"),
    [
        ("a: {classifier: fast}", "a cannot set classifier"),
        ("a: {x: w}", "a cannot set x"),
        ("a: {}", "a must hold overrides"),
        ("a: {cut: x > 0}, a: {cut: x > 1}", "a is given twice"),
        ("a: {cut: x > 0, cut: x > 1}", "a sets cut twice"),
        ("replica_0: {cut: x > 0}", "replica_0"),
        ("a: {target.top.scale: 0.25}", "variations.a: setting target.top.scale changes no"),
        ("a: {target.top.files: top_1*.parquet}", "setting target.top.files changes no"),
        ("a: {target.top.name: ttbar}", "setting target.top.name changes no"),
        ("a: {cut: x > 0, define.X: 2 * x}", "setting define.X changes no"),
        ("a: {define.u: w, source.weight: u}", "setting define.u and source.weight changes no"),
        ("a: {source.Wjets.scale: 2}", "has no dataset 'Wjets'; did you mean 'W+jets'?"),
        ("a: {target.top.scal: 2}", "did you mean 'scale'?"),
        ("a: {target.top.scale: -1}", "variations.a: scale must be positive"),
        ("a: {target.top.files: absent.parquet}", "variations.a: no file matches"),
        ("a: {source.weight: u}", "has no column 'u'"),
        ("a: {target: {margins: {x: 0.3}}}", "target must be a sample of rows"),
    ],
)
def test_invalid_variation_is_rejected_before_training(steelyard, frames, variations, message):
    Path("inputs/run.yml").write_text(f"{CARD}variations: {{{variations}}}")
    result = steelyard("fit inputs/run.yml -o out")
    assert message in result.get_error_message()
    assert "Training:" not in result.err
    assert not Path("out").exists()


def test_exact_targets_are_varied(frames):
    source = sy.Dataset("inputs/dy.parquet", define={"era": "1 * (x > 0)"})
    era = (frames["dy"].x > 0).to_numpy()
    variations = {"older": {"target.margins.x": np.float64(0.2)}, "later": {"target.margins.era": {0: 0.4, 1: 0.6}}}
    target = {"margins": {"x": 0.1, "era": {0: 0.45, 1: 0.55}}}
    sy.run_card(None, "out", source=source, target=target, variations=variations)
    sy.run_card("out/card.yml", "again")
    written = pd.read_parquet("again/weights.parquet")
    for name, expected in {"weight": (0.1, 0.55), "weight_older": (0.2, 0.55), "weight_later": (0.1, 0.6)}.items():
        assert_allclose(np.average([frames["dy"].x, era], axis=1, weights=written[name]), expected, rtol=1e-4)

    for name, counts in {"counts": [400, 600], "more": [500, 700]}.items():
        pd.DataFrame({"era": [0, 1], "n": counts, "m": [450, 550]}).to_csv(f"{name}.csv", index=False)
    variations = {"file": {"target.files": "more.csv"}, "column": {"target.count": "m"}}
    target = {"files": "counts.csv", "count": "n"}
    sy.run_card(None, "totals", source=source, target=target, x="era", normalize="target", variations=variations)
    sums = pd.read_parquet("totals/weights.parquet").groupby(era)[["weight", "weight_file", "weight_column"]].sum()
    assert_allclose(sums, [[400, 500, 450], [600, 700, 550]], rtol=1e-6)


@pytest.mark.parametrize("suffix", ["parquet", "root", "csv"])
def test_apply_writes_the_bits_of_weights(frames, suffix):
    variations = {"weight": sy.Variation(target_weight="v"), "scale_up": sy.Variation(source_weight="v")}
    fitted = sy.Reweighter(["x"], classifier=sy.RatioClassifier("fast"), n_replicas=0)
    fitted.fit(frames["dy"], frames["data"], source_weight="w", variations=variations)
    options = {"cut": "x > -2", "scale": 0.7, "sum_of_weights": "w"}
    for weight, prior, text in (
        (None, None, "a prior of their own: scale_up"),
        ("w", None, "a prior of their own: scale_up"),
        ("w * 1", None, "not the source weight of their fit: scale_up"),
        (None, "2 * w", "not the source weight of their fit: scale_up"),
    ):
        datasets = [sy.Dataset(f"inputs/{name}.parquet", weight=weight, **options) for name in ("dy", "wjets")]
        assert text in str(fitted.apply(datasets, f"out.{suffix}", prior=prior, overwrite=True))
        written = read_output(f"out.{suffix}")
        for name in (None, *variations):
            column = written[f"weight_{name}" if name else "weight"]
            assert_array_equal(column[written["selected"]], fitted.weights(datasets, prior, variation=name))
    frames["dy"].drop(columns="v").to_parquet("plain.parquet")
    with pytest.raises(ValueError, match=r"(?s)no column 'v'.*prior"):
        fitted.apply("plain.parquet", f"plain_weights.{suffix}")


@pytest.mark.parametrize(("z", "combination"), [([], "product"), ([], "fake_factor"), (["pileup"], "product")])
def test_event_weights_of_variations(steelyard, rng, z, combination):
    for name, shift in (("data", 0.3), ("mc", 0.0)):
        counts = rng.integers(0, 4, 1500)
        columns = {"pileup": rng.binomial(2, 0.5 + shift / 3, 1500), "w": rng.uniform(1, 2, 1500)}
        events = ak.Array(columns | {"Jet_x": ak.unflatten(rng.normal(shift, 1, counts.sum()), counts)})
        ak.to_parquet(events, f"{name}.parquet")
    variations = {"tilt": {"target.weight": "1 + 0.1 * pileup"}, "scale": {"source.weight": "w * (1 + 0.2 * pileup)"}}
    options = {"objects": "Jet", "z": z, "x": "Jet_x", "kind": "joint", "classifier": "histogram", "replicas": 0}
    options |= {"source_weight": "w", "object_combination": combination, "variations": variations}
    fitted = sy.run_card(None, "out", source="mc.parquet", target="data.parquet", **options).reweighter
    fitted.apply("mc.parquet", "applied.root", kind="joint")
    applied, written = read_output("applied.root"), read_output("out/weights.parquet")
    for name, prior in {"tilt": events.w, "scale": events.w * (1 + 0.2 * events.pileup)}.items():
        column = f"weight_{name}"
        expected_lists = fitted.weights(sy.Dataset("mc.parquet"), kind="joint", variation=name)
        assert_array_equal(ak.flatten(applied[f"Jet_{column}"]), expected_lists)
        factors = applied[f"Jet_{column}"] / prior
        if z:  # the event-level factor enters once, and is normalized over events
            event_factor = fitted.weights(events, 1, kind="marginal", variation=name)
            expected = prior * event_factor * ak.prod(factors / event_factor, axis=1)
            assert_allclose(applied[column], expected, rtol=0.02)
            assert ak.sum(applied[column]) == pytest.approx(ak.sum(prior), rel=0.02)
        else:
            sign = 1 if combination == "product" else np.where(counts, -((-1) ** counts), 0)
            assert_allclose(applied[column], sign * prior * ak.prod(factors, axis=1), rtol=1e-12)
        assert_allclose(written[column] * applied.weight, applied[column] * written.weight, rtol=1e-3 if z else 1e-12)
