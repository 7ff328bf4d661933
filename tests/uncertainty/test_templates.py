import re
from pathlib import Path

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import uproot
from sklearn.naive_bayes import GaussianNB

import steelyard as sy

EDGES = np.array([-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0])


def make_sample(seed, n, shift=0.0):
    rng = np.random.default_rng(seed)
    z, x = rng.normal(shift, size=(2, n))
    return {"z": z, "x": x + z / 2, "w": rng.uniform(0.5, 1.5, n), "c": rng.choice(["a", "b"], n)}


SOURCE, TARGET, ROWS, OTHER = (
    make_sample(0, 6_000),
    make_sample(1, 3_000, 0.2),
    make_sample(2, 3_000, 0.3),
    make_sample(3, 2_000, -0.3),
)


@pytest.fixture(scope="module", params=[GaussianNB(), sy.HistogramClassifier(4)], ids=["smooth", "binned"])
def reweighter(request):
    stages = {"stage1": request.param, "stage2": request.param}
    return sy.ConditionalReweighter("z", "x", **stages, preserve_z=False, n_replicas=1_000).fit(SOURCE, TARGET)


@pytest.fixture(scope="module")
def transfer():
    """A transfer factor of one bin, which 400 and 100 rows determine to 11%."""
    return sy.Reweighter("x", classifier=sy.HistogramClassifier(1)).fit(make_sample(4, 400), make_sample(5, 100))


def fill_replica_histograms(reweighter, rows, **options):
    in_bin = np.digitize(rows["x"], EDGES) == np.arange(1, len(EDGES))[:, None]
    return in_bin @ reweighter.replica_weights(rows, **options)


def assert_same_covariance(actual, expected, tolerance):
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    np.testing.assert_allclose(actual / scale, expected / scale, atol=tolerance)


@pytest.mark.parametrize(("kind", "normalize"), [("joint", "target"), ("conditional", "source"), ("marginal", None)])
def test_the_covariance_is_that_of_many_replicas(reweighter, kind, normalize):
    options = {"prior": "w", "kind": kind, "normalize": normalize}
    templates, weights = reweighter.templates(ROWS, "x", EDGES, **options), reweighter.weights(ROWS, **options)
    np.testing.assert_allclose(templates.nominal, np.histogram(ROWS["x"], EDGES, weights=weights)[0])
    np.testing.assert_allclose(templates.squares, np.histogram(ROWS["x"], EDGES, weights=weights**2)[0])
    assert_same_covariance(templates.covariance, np.cov(fill_replica_histograms(reweighter, ROWS, **options)), 0.12)


def test_a_tempered_kind_varies_less(reweighter):
    tempered = reweighter.with_stages("conditional", name="half", stage2=sy.StageOptions(temperature=2))
    actual = tempered.templates(ROWS, "x", EDGES, kind="half").covariance
    assert_same_covariance(actual, np.cov(fill_replica_histograms(tempered, ROWS, kind="half")), 0.12)
    assert np.trace(actual) < 0.4 * np.trace(tempered.templates(ROWS, "x", EDGES, kind="conditional").covariance)


def test_few_variations_hold_the_covariance(reweighter):
    templates = reweighter.templates(ROWS, "x", 60, kind="joint")
    shifts = templates.up - templates.nominal
    np.testing.assert_allclose(templates.nominal - templates.down, shifts, atol=1e-9)
    assert len(shifts) == len(templates.names) < 30
    assert 0.99 <= np.sum(shifts**2) / np.trace(templates.covariance) <= 1


def test_shared_variations_reproduce_correlation_between_regions(reweighter):
    options = {"kind": "joint", "normalize": "target"}
    separate = [reweighter.templates(rows, "x", EDGES, **options) for rows in (ROWS, OTHER)]
    assert not set(separate[0].names) & set(separate[1].names)
    first, second = sy.share_variations(*separate, name="fakes")
    assert first.names == second.names
    assert first.names[0] == "fakes_0"
    shifts = np.hstack([first.up - first.nominal, second.up - second.nominal])
    replicas = np.vstack([fill_replica_histograms(reweighter, rows, **options) for rows in (ROWS, OTHER)])
    assert_same_covariance(shifts.T @ shifts, np.cov(replicas), 0.12)


def test_two_fits_cannot_share_variations(reweighter, transfer):
    with pytest.raises(ValueError, match="from one fit"):
        sy.share_variations(transfer.templates(ROWS, "x", 3), reweighter.templates(ROWS, "x", 3, kind="joint"))


@pytest.mark.filterwarnings("ignore:jsonschema.RefResolver")
def test_a_sideband_corrects_the_transfer_factor_in_a_pyhf_fit(transfer):
    """The true background is 10% above the prediction. Only a shared nuisance parameter carries that across."""
    pyhf = pytest.importorskip("pyhf")
    separate = [transfer.templates(rows, "x", [-9, 9], prior=40.0, normalize="target") for rows in (ROWS, OTHER)]
    signal = {"name": "signal", "data": [5_000.0], "modifiers": [{"name": "mu", "type": "normfactor", "data": None}]}

    def fit_signal_strength(regions):
        search, sideband = ({"name": "b", "data": t.nominal.tolist(), "modifiers": t.to_pyhf()} for t in regions)
        channels = [{"name": "search", "samples": [signal, search]}, {"name": "sideband", "samples": [sideband]}]
        model = pyhf.Model({"channels": channels}, poi_name="mu")
        observed = [1.1 * regions[0].nominal[0] + 5_000, 1.1 * regions[1].nominal[0], *model.config.auxdata]
        return pyhf.infer.mle.fit(observed, model)[model.config.poi_index]

    assert fit_signal_strength(sy.share_variations(*separate)) == pytest.approx(1, abs=0.01)
    assert (
        fit_signal_strength([sy.share_variations(t, name=name)[0] for t, name in zip(separate, "ab", strict=True)])
        > 1.5
    )


def test_the_root_file_has_the_names_that_combine_reads(reweighter, tmp_path):
    templates = reweighter.templates(ROWS, "x", EDGES, kind="joint")
    templates.to_root(tmp_path / "shapes.root", "fakes")
    with uproot.open(tmp_path / "shapes.root") as file:
        assert len(file.keys()) == 1 + 2 * len(templates.names)
        assert np.array_equal(file["fakes"].axis().edges(), EDGES)
        assert np.array_equal(file["fakes"].values(), templates.nominal)
        assert np.array_equal(file["fakes"].variances(), templates.squares)
        for name, up, down in zip(templates.names, templates.up, templates.down, strict=True):
            assert np.array_equal(file[f"fakes_{name}Up"].values(), up)
            assert np.array_equal(file[f"fakes_{name}Down"].values(), down)


def test_infinite_edge_is_finite_in_root_file(transfer, tmp_path):
    transfer.templates(ROWS, "x", [0, 1, 3, np.inf]).to_root(tmp_path / "shapes.root")
    with uproot.open(tmp_path / "shapes.root") as file:
        assert file["nominal"].axis().edges().tolist() == [0, 1, 3, 4]


def test_exported_variations_have_no_negative_yield():
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier([0, 1, 2])).fit(
        np.r_[np.linspace(0, 0.9, 50), 1.5][:, None], np.linspace(0, 0.95, 60)[:, None]
    )
    templates = reweighter.templates(np.array([[0.5], [1.5]]), 0, [0, 1, 2])
    assert templates.down.min() < 0
    assert min(min(item["data"]["lo_data"]) for item in templates.to_pyhf()) == 0


def test_a_column_may_be_an_expression_an_array_or_text(transfer):
    by_name, by_value = (transfer.templates(ROWS, column, 4) for column in ("abs(z)", np.abs(ROWS["z"])))
    assert np.array_equal(by_name.nominal, by_value.nominal)
    np.testing.assert_allclose(by_name.nominal, np.histogram(np.abs(ROWS["z"]), 4)[0])
    by_text = transfer.templates(ROWS, "c", None)
    assert by_text.categories == ("a", "b")
    np.testing.assert_allclose(by_text.nominal, np.unique(ROWS["c"], return_counts=True)[1])


def test_objects_and_files_are_filled_row_by_row(transfer, tmp_path):
    expected = transfer.templates(ROWS, "x", EDGES, prior="w", normalize="target")
    jagged = ak.Array({name: ak.unflatten(ROWS[name], 3) for name in "xw"})
    ak.to_parquet(ak.Array({name: ROWS[name] for name in "xw"}), tmp_path / "rows.parquet", extensionarray=False)
    for rows, prior in [(jagged, "w"), (sy.Dataset(tmp_path / "rows.parquet", weight="w"), None)]:
        np.testing.assert_allclose(
            transfer.templates(rows, "x", EDGES, prior=prior, normalize="target").up, expected.up
        )


def test_an_empty_histogram_has_no_variance(reweighter):
    templates = reweighter.templates(ROWS, "x", [50, 60, 70], kind="joint")
    assert not templates.nominal.any()
    assert not templates.covariance.any()


@pytest.mark.parametrize(
    ("column", "bins", "message"),
    [
        ("y", 3, "no column 'y'"),
        ([1.0], 3, "3000 entries"),
        ("x", [1, 0], "increasing"),
        ("x", 6_000, "at most 5,000"),
        ("x", None, "holds numbers"),
    ],
)
def test_invalid_columns_and_bins_are_rejected(transfer, column, bins, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        transfer.templates(ROWS, column, bins)


def make_channel_rows(*channels):
    return {"x": np.zeros(len(channels)), "channel": np.array(channels)}


def test_shared_templates_have_one_set_of_categories(transfer, tmp_path):
    separate = [
        transfer.templates(make_channel_rows(*channels), "channel", None, normalize="target")
        for channels in (("ee", "mm", "mm"), ("ee", "em", "em", "em"))
    ]
    first, second = sy.share_variations(*separate)
    assert first.categories == second.categories == ("ee", "em", "mm")
    np.testing.assert_allclose([first.nominal, second.nominal], np.array([[1, 0, 2], [1, 3, 0]]) / 4)
    np.testing.assert_allclose(first.squares, np.array([1, 0, 2]) / 16)
    np.testing.assert_allclose(first.up, np.insert(separate[0].up, 1, 0, axis=1))

    path = tmp_path / "shapes.root"
    separate[0].to_root(path, "first")
    with pytest.raises(ValueError, match=re.escape("bins=['ee', 'em', 'mm']")):
        separate[1].to_root(path, "second")
    first.to_root(path, "first")
    second.to_root(path, "second")
    with uproot.open(path) as file:
        assert file["first"].axis().labels() == file["second"].axis().labels() == ["ee", "em", "mm"]


def test_listed_categories_are_kept(transfer):
    rows = make_channel_rows("ee", "mm", "mm")
    templates = [transfer.templates(rows, "channel", bins) for bins in (None, ["mm", "em", "ee"], ["ee"])]
    shared = sy.share_variations(*templates)
    assert [item.categories for item in shared] == [("mm", "em", "ee"), ("mm", "em", "ee"), ("ee",)]
    np.testing.assert_allclose(shared[0].nominal, [2, 0, 1])


def test_different_inferred_edges_are_reported(transfer, tmp_path):
    first, second = (transfer.templates(rows, "x", 4) for rows in (ROWS, OTHER))
    with pytest.warns(sy.SteelyardWarning, match="same edges"):
        sy.share_variations(first, second)
    first.to_root(tmp_path / "shapes.root", "first")
    with pytest.warns(sy.SteelyardWarning, match="same edges"):
        second.to_root(tmp_path / "shapes.root", "second")


def fit_pyhf_model(templates, observed, signal):
    """Return the fitted parameters by name, for one region per template."""
    pyhf = pytest.importorskip("pyhf")
    sample = {"name": "signal", "data": signal, "modifiers": [{"name": "mu", "type": "normfactor", "data": None}]}
    channels = [
        {"name": f"region_{index}", "samples": [{"name": "b", "data": t.nominal.tolist(), "modifiers": t.to_pyhf()}]}
        for index, t in enumerate(templates)
    ]
    channels[0]["samples"].append(sample)
    model = pyhf.Model({"channels": channels}, poi_name="mu")
    return dict(zip(model.config.par_order, pyhf.infer.mle.fit([*observed, *model.config.auxdata], model), strict=True))


@pytest.mark.filterwarnings("ignore:jsonschema.RefResolver")
def test_negative_bin_has_a_reported_floor(transfer, tmp_path):
    rows = {"x": [0.5, 1.5, 2.5, 2.5], "w": [100.0, 100.0, 1.0, -2.02]}
    with pytest.warns(sy.SteelyardWarning, match="negative in 1 of 3 bins, and lowest in bin 2: -1.02 ") as caught:
        templates = transfer.templates(rows, "x", [0, 1, 2, 3], prior="w")
    assert caught[0].filename == __file__
    np.testing.assert_allclose(templates.sums, [100, 100, -1.02])
    np.testing.assert_allclose(templates.nominal, [100, 100, 1e-4])
    templates.to_root(tmp_path / "shapes.root")
    with uproot.open(tmp_path / "shapes.root") as file:
        assert all(histogram.values().min() > 0 for histogram in file.values())
    assert fit_pyhf_model([templates], [150, 100, 1], [50.0, 0.0, 0.0])["mu"] == pytest.approx(1, abs=0.01)


def test_empty_template_is_not_written(transfer, tmp_path):
    with pytest.raises(ValueError, match="'fakes' is empty"):
        transfer.templates(ROWS, "x", [50, 60, 70]).to_root(tmp_path / "shapes.root", "fakes")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("directory", ["", "search/"])
def test_root_file_keeps_other_processes_and_replaces_its_own(transfer, tmp_path, directory):
    path = tmp_path / "shapes.root"
    with uproot.recreate(path) as file:
        file[f"{directory}data_obs"] = np.histogram(TARGET["x"], EDGES)
    first, second = (transfer.templates(rows, "x", EDGES) for rows in (ROWS, OTHER))
    for templates, process, name in [(first, "tt", "old"), (first, "tt_lep", "sf"), (second, "tt", "sf")]:
        sy.share_variations(templates, name=name)[0].to_root(path, directory + process)
    with uproot.open(path) as file:
        names = ["data_obs", "tt", "tt_sf_0Up", "tt_sf_0Down", "tt_lep", "tt_lep_sf_0Up", "tt_lep_sf_0Down"]
        assert sorted(file.keys(filter_classname="TH1D", cycle=False)) == sorted(directory + name for name in names)
        assert np.array_equal(file[f"{directory}tt"].values(), second.nominal)
        assert np.array_equal(file[f"{directory}tt_lep"].values(), first.nominal)

    content = path.read_bytes()
    with pytest.raises(ValueError, match="would replace"):
        sy.share_variations(first, name="lep_sf")[0].to_root(path, f"{directory}tt")
    assert path.read_bytes() == content


def test_file_of_another_format_is_not_overwritten(transfer, tmp_path):
    (tmp_path / "card.txt").write_text("imax 1")
    with pytest.raises(ValueError, match="not a ROOT file"):
        transfer.templates(ROWS, "x", EDGES).to_root(tmp_path / "card.txt")
    assert (tmp_path / "card.txt").read_text() == "imax 1"


def fit_scaled_targets(factors, n_replicas=0):
    """Fit a ratio of two bins. Each variation multiplies the target's weight at x > 0 by its factor."""
    variations = {name: sy.Variation(target_weight=f"1 + {factor - 1} * (x > 0)") for name, factor in factors.items()}
    classifier = sy.HistogramClassifier([-9, 0, 9], smoothing=0)
    return sy.Reweighter("x", classifier=classifier, n_replicas=n_replicas).fit(SOURCE, TARGET, variations=variations)


def fill_two_bins(reweighter, rows, **options):
    return reweighter.templates(rows, "x", [-9, 0, 9], normalize="target", **options)


def test_systematic_variations_are_paired_or_mirrored(tmp_path):
    factors = {"top_down": 0.9, "generator": 1.1, "top": 1.05, "top_up": 1.3, "pdf_down": 0.8, "large_up": 2.5}
    templates = fill_two_bins(fit_scaled_targets(factors), ROWS)
    assert templates.names == ("top", "generator", "top_mirrored", "pdf", "large")
    np.testing.assert_allclose(templates.up / templates.nominal, np.c_[np.ones(5), [1.3, 1.1, 1.05, 1.2, 2.5]], 1e-5)
    expected = np.c_[np.ones(5), [0.9, 0.9, 0.95, 0.8, -0.5]]
    np.testing.assert_allclose(templates.down / templates.nominal, expected, 1e-5)
    assert not templates.covariance.any()
    templates.to_root(tmp_path / "shapes.root", "dy")
    with uproot.open(tmp_path / "shapes.root") as file:
        for name, factor in {"dy_topUp": 1.3, "dy_topDown": 0.9, "dy_largeDown": 0}.items():
            np.testing.assert_allclose(file[name].values(), templates.nominal * [1, factor], 1e-5)


def test_exported_variation_keeps_a_positive_yield():
    templates = fit_scaled_targets({"large": 2.5}).templates(ROWS, "x", [0, 9], normalize="target")
    assert 0 < templates.to_pyhf()[0]["data"]["lo_data"][0] < 1e-5 * templates.nominal[0]


def test_statistical_names_must_differ_from_systematic_names():
    templates = fill_two_bins(fit_scaled_targets({"sf_0_up": 1.1}, "auto"), ROWS)
    assert sy.share_variations(templates, name="stat")[0].names == ("stat_0", "stat_1", "sf_0")
    with pytest.raises(ValueError, match="systematic 'sf_0'"):
        sy.share_variations(templates, name="sf")


@pytest.mark.filterwarnings("ignore:jsonschema.RefResolver")
@pytest.mark.parametrize(("factor", "expected"), [(1.3, 1), (0.9, -1)])
def test_pyhf_fit_measures_a_pair_as_one_parameter(factor, expected):
    """The signal is degenerate with the variation in its own region, so only the sideband can separate them."""
    reweighter = fit_scaled_targets({"top_up": 1.3, "top_down": 0.9})
    regions = sy.share_variations(*(fill_two_bins(reweighter, rows, prior=500.0) for rows in (ROWS, OTHER)))
    observed = np.r_[regions[0].nominal * [1, factor] + [0, 20_000], regions[1].nominal * [1, factor]]
    fitted = fit_pyhf_model(regions, observed, [0.0, 20_000.0])
    assert fitted == pytest.approx({"top": expected, "mu": 1}, abs=0.01)


def test_variation_of_the_source_weight_replaces_only_a_default_prior(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "rows.parquet")
    variations = {"scale": sy.Variation(source_weight="w * (1 + (z > 0))")}
    reweighter = sy.Reweighter("x", classifier=sy.HistogramClassifier(4), n_replicas=0)
    reweighter.fit(SOURCE, TARGET, source_weight="w", variations=variations)
    for prior, expected_prior in [(None, ROWS["w"] * (1 + (ROWS["z"] > 0))), (2.0, 2.0)]:
        templates = reweighter.templates(sy.Dataset(tmp_path / "rows.parquet"), "z", EDGES, prior=prior)
        weights = expected_prior * reweighter.weights(ROWS, 1.0, variation="scale")
        np.testing.assert_allclose(
            templates.variation_sums["scale"], np.histogram(ROWS["z"], EDGES, weights=weights)[0]
        )


def test_covariance_of_format_1_is_that_of_its_refits():
    directory = Path(__file__).parents[1] / "model" / "released" / "format-1"
    rows, reweighter = pq.read_table(directory / "rows.parquet"), sy.load(directory / "card.steelyard")
    half = np.arange(len(rows)) % 2
    templates = reweighter.templates(rows, half, 2, prior=1.0, normalize=None, kind="joint")
    refits = [np.bincount(half, item) for item in reweighter.replica_ratios(rows, kind="joint").T]
    np.testing.assert_allclose(templates.covariance, np.cov(refits, rowvar=False))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("edges", [np.arange(7, 12) / 10, np.arange(7, 12) * 0.1], ids=["written", "computed"])
def test_a_common_value_on_an_edge_is_in_the_bin_above_it(transfer, dtype, edges):
    rows = {"x": np.zeros(100), "point": np.repeat([0.7, 0.8, 0.9, 1.0], [10, 20, 30, 40]).astype(dtype)}
    assert transfer.templates(rows, "point", edges).nominal == pytest.approx([10, 20, 30, 40])


def test_a_column_in_another_order_than_the_rows_is_rejected(transfer):
    rows = pd.DataFrame(ROWS)
    with pytest.raises(ValueError, match="column has another index"):
        transfer.templates(rows.sort_values("z"), rows.x, EDGES)
