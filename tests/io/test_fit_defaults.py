"""The defaults that a model inherits from its fit: the weight, the definitions and the cut on objects."""

import json
from pathlib import Path

import awkward as ak
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import steelyard as sy
from steelyard.data.cuts import split_cut

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.ExtrapolationWarning")


def make_reweighter(features):
    return sy.Reweighter(features, classifier=sy.HistogramClassifier(4), n_replicas=2)


def apply_and_read(reweighter, files, **options):
    reweighter.apply(files, "out.parquet", overwrite=True, **options)
    return ak.from_parquet("out.parquet")


@pytest.fixture
def source(write):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"eta": rng.normal(0, 1, 2000), "gen": rng.uniform(100, 200, 2000)})
    write("mc.parquet", rows)
    write("data.parquet", {"eta": rng.normal(0, 1.3, 2000)})
    return rows


@pytest.fixture
def weighted(source):
    return make_reweighter("eta").fit(sy.Dataset("mc.parquet", weight="gen"), sy.Dataset("data.parquet"))


@pytest.fixture
def folded(source):
    """A model of abs(eta), under the name eta."""
    datasets = (sy.Dataset(name, define={"eta": "abs(eta)"}) for name in ("mc.parquet", "data.parquet"))
    return make_reweighter("eta").fit(*datasets)


@pytest.mark.parametrize(
    ("options", "prior", "expected"),
    [
        ({"scale": 2}, None, "2 * gen"),
        ({"scale": 6, "sum_of_weights": 3, "subtract": True}, None, "-2 * gen"),
        ({}, None, "gen"),
        ({"scale": 2, "weight": "1"}, None, "2 + 0 * gen"),
        *(({"scale": 50, "subtract": True, "weight": "gen"}, one, "-50 + 0 * gen") for one in (1, 1.0, "1")),
        ({"scale": 2, "weight": "gen"}, "eta * eta", "2 * eta * eta"),
    ],
)
@pytest.mark.filterwarnings("ignore:the sum of weights is negative")
def test_dataset_scale_multiplies_weight_prior_or_fit_weight(source, weighted, options, prior, expected):
    expected = weighted.weights(source, source.eval(expected))
    dataset = sy.Dataset("mc.parquet", **options)
    np.testing.assert_allclose(weighted.weights(dataset, prior), expected)
    np.testing.assert_allclose(apply_and_read(weighted, dataset, prior=prior).weight, expected)
    template = weighted.templates(dataset, "eta", [-9, 9], prior=prior)
    assert template.sums[0] == pytest.approx(expected.sum())


def test_report_uses_fit_weight_for_scaled_dataset(source, weighted):
    report = weighted.report(sy.Dataset("mc.parquet", scale=2), sy.Dataset("data.parquet"))
    expected = weighted.report(source, pd.read_parquet("data.parquet"), source_weight="2 * gen")
    assert report.weights.ess_before == pytest.approx(expected.weights.ess_before)


def test_scaled_dataset_without_fit_weight_column_is_rejected(weighted):
    with pytest.raises(ValueError, match=r"(?s)no column 'gen'.*the fit's source weight.*prior=1"):
        weighted.weights(sy.Dataset("data.parquet", scale=2))


def test_redefined_column_is_computed_in_every_interface(source, folded):
    reference = make_reweighter("abs(eta)").fit(source, pd.read_parquet("data.parquet"))
    expected = reference.ratio(source)
    folded.with_card(sy.CardNotes(normalize="target")).save("model.steelyard")
    for rows in (source, {"eta": source.eta.to_numpy()}, ak.Array({"eta": source.eta}), sy.Dataset("mc.parquet")):
        np.testing.assert_array_equal(sy.load("model.steelyard").ratio(rows), expected)
    assert folded.ratio(source[:1]) == expected[0]
    np.testing.assert_array_equal(folded.replica_ratios(source), reference.replica_ratios(source))
    jagged = ak.Array({"eta": ak.unflatten(source.eta.to_numpy(), 4)})
    np.testing.assert_array_equal(ak.ravel(folded.ratio(jagged)), expected)
    written = apply_and_read(folded, "mc.parquet", keep="eta")
    np.testing.assert_array_equal(written.ratio, expected)
    np.testing.assert_array_equal(written.eta, source.eta)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_report_applies_definitions_per_sample(source, is_lazy):
    datasets = sy.Dataset("mc.parquet", define={"eta": "1.3 * eta"}), sy.Dataset("data.parquet")
    fitted = make_reweighter("eta").fit(*datasets)
    expected = fitted.report(*datasets).to_frame()
    frames = [(dd if is_lazy else pd).read_parquet(name) for name in ("mc.parquet", "data.parquet")]
    pd.testing.assert_frame_equal(fitted.report(*frames).to_frame(), expected)


def test_file_report_applies_target_definitions(source):
    datasets = sy.Dataset("mc.parquet", define={"eta": "1.3 * eta"}), sy.Dataset("data.parquet")
    make_reweighter("eta").fit(*datasets).save("model.steelyard")
    report = sy.run_report("model.steelyard", "check", source="mc.parquet", target="data.parquet")
    pd.testing.assert_frame_equal(report.to_frame(), sy.load("model.steelyard").report(*datasets).to_frame())


def test_export_names_input_by_its_definition(source, folded):
    assert folded.to_cpp("sf.hpp").usage[0] == "double sf::ratio(double abs(eta))"
    correctionlib = pytest.importorskip("correctionlib")
    folded.to_correctionlib("sf.json")
    [correction] = [c for c in json.loads(Path("sf.json").read_text())["corrections"] if c["name"] == "ratio"]
    [name] = [entry["name"] for entry in correction["inputs"]]
    actual = correctionlib.CorrectionSet.from_file("sf.json")["ratio"].evaluate(source.eval(name).to_numpy())
    np.testing.assert_allclose(actual, folded.ratio(source))


def test_defined_column_may_be_precomputed_or_use_renamed_inputs(source, write):
    define = {"half": "eta / 2", "size": "abs(half)"}
    fitted = make_reweighter("size").fit(*(sy.Dataset(name, define=define) for name in ("mc.parquet", "data.parquet")))
    expected = fitted.ratio(source)
    precomputed = {"size": np.abs(source.eta.to_numpy() / 2)}
    np.testing.assert_array_equal(fitted.ratio(precomputed), expected)
    np.testing.assert_array_equal(apply_and_read(fitted, write("size.parquet", precomputed)).ratio, expected)
    renamed = write("renamed.parquet", {"Eta1": source.eta})
    np.testing.assert_array_equal(apply_and_read(fitted, renamed, define={"eta": "Eta1"}).ratio, expected)
    with pytest.raises(ValueError, match=r"(?s)no column 'eta'.*definition of 'size'"):
        fitted.ratio({"pt": [1.0]})


@pytest.fixture
def muons(write):
    def write_events(name, seed, scale):
        rng = np.random.default_rng(seed)
        counts = rng.poisson(2, 1500)
        pt = ak.unflatten(rng.gamma(3, scale, counts.sum()), counts)
        events = ak.Array({"Muon_pt": pt, "HLT": rng.random(1500) < 0.3, "flags": rng.integers(0, 8, 1500)})
        ak.to_parquet(events, name)
        return events

    write_events("data.parquet", 1, 12)
    return write_events("mc.parquet", 0, 10)


def fit_muons(cut):
    return make_reweighter("Muon_pt").fit(
        *(sy.Dataset(f"{n}.parquet", objects="Muon", cut=cut) for n in ("mc", "data"))
    )


@pytest.mark.parametrize(
    ("dataset_cut", "further_cut"),
    [
        ("HLT", None),
        ("HLT", "Muon_pt > 0"),
        ("Muon_pt > 0 and HLT", None),
        ("HLT & (Muon_pt > 0)", "flags >= 0"),
        ("HLT & positive", None),
        ("good", None),
    ],
)
def test_object_cut_never_adds_events(muons, dataset_cut, further_cut):
    define = {"positive": "Muon_pt > 0", "good": "HLT && positive"}
    written = apply_and_read(fit_muons(None), sy.Dataset("mc.parquet", cut=dataset_cut, define=define), cut=further_cut)
    np.testing.assert_array_equal(written.selected, muons.HLT)
    np.testing.assert_array_equal(written.weight > 0, muons.HLT)


def test_objects_outside_fit_cut_get_no_factor(muons, write):
    fitted = fit_muons("HLT && Muon_pt > 20")
    is_inside = muons.Muon_pt > 20
    ak.to_parquet(muons[["Muon_pt"]], "untriggered.parquet")  # the fit's condition on events is not applied
    ratios = fitted.ratio(muons)
    np.testing.assert_allclose(apply_and_read(fitted, "untriggered.parquet").ratio, ak.prod(ratios[is_inside], axis=1))
    np.testing.assert_array_equal(fitted.ratio(sy.Dataset("mc.parquet")), ak.ravel(ratios[is_inside]))
    narrower = ak.prod(ratios[is_inside & (muons.Muon_pt < 40)], axis=1)
    np.testing.assert_allclose(apply_and_read(fitted, "mc.parquet", cut="Muon_pt < 40").ratio, narrower)
    np.testing.assert_allclose(apply_and_read(fitted, "mc.parquet", all_objects=True).ratio, ak.prod(ratios, axis=1))


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        ("a > 1 && (b < 2 && !c)", ["a > 1", "b < 2", "~c"]),
        ("(a > 1) & b & (c < 2)", ["a > 1", "b", "c < 2"]),
        ("a & c & (flags & (1 << 2))", ["a", "c", "flags & 1 << 2"]),
        ("(a > 1) * (c < 2)", ["a > 1", "c < 2"]),
        ("tight && a > 0", ["c > 1", "b != 0", "a > 0"]),
        ("good", ["good"]),  # its b is the input's, which a later definition hides
        ("flags & 4 && a", ["(flags & 4) != 0", "a != 0"]),
        ("a > 1 || b > 1 && c", ["a > 1 or (b > 1 and c)"]),
        ("`m (GeV)` > 1 && `m (GeV)` > 1", ["`m (GeV)` > 1"]),
    ],
)
def test_cut_splits_into_conditions(cut, expected):
    assert split_cut(cut, {"good": "a > 1 && b", "b": "b > 0 && c", "tight": "c > 1 && b"}) == expected


@pytest.mark.parametrize("cut", ["flags & 4 && Muon_pt > 20", "((flags & 4) != 0) & (Muon_pt > 20)"])
def test_bit_test_selects_events(muons, cut):
    written = apply_and_read(fit_muons(None), "mc.parquet", cut=cut)
    np.testing.assert_array_equal(written.selected, (muons.flags & 4) != 0)


def test_overriding_definition_reads_earlier_definitions(source):
    define = {"a": "2 * eta", "b": "a + 1"}
    fitted = make_reweighter("b").fit(*(sy.Dataset(name, define=define) for name in ("mc.parquet", "data.parquet")))
    actual = fitted.ratio(sy.Dataset("mc.parquet", define={"eta": "-a", "b": "eta + 1"}))
    np.testing.assert_array_equal(actual, fitted.ratio({"b": -2 * source.eta.to_numpy() + 1}))


def test_reused_stage1_requires_source_definitions(folded):
    binned = sy.HistogramClassifier(3)
    reweighter = sy.ConditionalReweighter("eta", "2 * eta", stage1=binned, stage2=binned, preserve_z=False)
    with pytest.raises(ValueError, match=r"Stage 1 reads 'eta' as 'abs\(eta\)'"):
        reweighter.fit(sy.Dataset("mc.parquet"), sy.Dataset("data.parquet"), marginal=folded)
    datasets = [sy.Dataset(name, define={"eta": "abs(eta)"}) for name in ("mc.parquet", "data.parquet")]
    actual = reweighter.fit(*datasets, marginal=folded).ratio(datasets[0], kind="marginal")
    np.testing.assert_allclose(actual, folded.ratio(datasets[0]))


def test_object_model_accepts_flat_files(muons, write):
    flat = sy.Dataset(write("flat.parquet", {"Muon_pt": ak.ravel(muons.Muon_pt).to_numpy() * 1.2}))
    source = sy.Dataset("mc.parquet", objects="Muon")
    fitted = make_reweighter("Muon_pt").fit(source, flat)
    assert fitted.report(source, flat).weights.n_target == len(fitted.ratio(flat)) == ak.count(muons.Muon_pt)


def test_file_with_only_rare_training_values_is_weighted(write):
    common = {"kind": np.random.default_rng(0).choice(["a", "b"], 30_000)}
    files = [write("p1.parquet", common), write("p2.parquet", {"kind": [f"rare{index}" for index in range(100)]})]
    fitted = make_reweighter("kind").fit(sy.Dataset(files), sy.Dataset(files[0]))
    np.testing.assert_array_equal(apply_and_read(fitted, files).ratio, fitted.ratio(sy.Dataset(files)))
    with pytest.raises(ValueError, match="rare or absent in training in 90 of 90 rows"):
        fitted.ratio({"kind": ["A1", "B1"] * 45})
