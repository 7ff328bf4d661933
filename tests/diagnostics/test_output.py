"""The output formats of a report: text, JSON, the page and the plots."""

import base64
import json
import warnings
from html.parser import HTMLParser
from xml.etree import ElementTree

import hist
import mplhep
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import steelyard as sy
from steelyard.diagnostics import plots

NAMES = ["<b>x</b>", "$x_{$", "=1+1", "../up\x1b[2J"]
LABELS = ["<script>", "$y^{$"]
SUMMARIES = {"balance", "differences", "driver-1", "driver-2", "driver-3", "map-before", "map-after", "slices-1"}
SUMMARIES |= {"ratios", "tradeoff"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data.strip())


@pytest.fixture(scope="module")
def report():
    rng = np.random.default_rng(0)
    source, target = (
        {name: rng.normal(mean, size=1500) for name in NAMES[:3]} | {NAMES[3]: rng.choice(LABELS, 1500)}
        for mean in (0, 0.5)
    )
    ratio = np.exp(0.5 * source[NAMES[0]])
    return sy.closure(source, target, ratio=ratio, z=NAMES[3], conditional=ratio)


def test_text_starts_with_verdict_and_has_row_per_variable(report):
    lines = str(report).splitlines()
    assert lines[0] == "Verdict: fail"
    [row] = [line for line in lines if line.startswith("=1+1")]
    assert f"{report.features['=1+1'].after.ks:.4f}" in row
    assert row.endswith("fail")
    assert all(line.isprintable() and len(line) <= 100 for line in lines)


def test_json_is_strict_and_complete(report, tmp_path):
    report.to_json(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert saved == report.to_dict()
    assert [saved[key] for key in ("verdict", "findings", "ess")] == [report.verdict, report.findings, report.ess]
    assert saved["features"]["=1+1"]["p_value"] == report.features["=1+1"].p_value
    assert saved["features"][NAMES[3]]["after"]["wasserstein"] is None


def test_page_is_self_contained_and_escapes_names(report, tmp_path):
    report.to_html(tmp_path / "report.html")
    page, notebook = Page((tmp_path / "report.html").read_text("utf-8")), Page(report._repr_html_())
    for document in (page, notebook):
        assert not document.tags & {"b", "script", "link"}
        assert {"Verdict: fail", *NAMES[:3], *report.findings} <= set(document.text)
    assert len(page.addresses) == len(NAMES) + len(SUMMARIES)
    images = [base64.b64decode(address.removeprefix("data:image/svg+xml;base64,")) for address in page.addresses]
    rendered = {text for image in images for text in ElementTree.fromstring(image).itertext()}
    assert {*NAMES[:3], *LABELS} <= rendered


def test_plots_are_saved_inside_output_directory(report, tmp_path):
    paths = report.save_plots(tmp_path / "plots")
    assert sorted(paths) == sorted(tmp_path.rglob("*.png"))
    assert len(paths) == len(NAMES) + len(SUMMARIES)
    assert {path.stem for path in paths} > SUMMARIES
    assert all(path.parent.name == "plots" and path.read_bytes().startswith(b"\x89PNG") for path in paths)


def test_overlay_draws_histograms_and_ratio(report):
    ax = Figure().subplots()
    upper, lower = plots.overlay(report, NAMES[0], ax)
    target, after = (report.features[NAMES[0]].histograms[stage].values() for stage in ("target", "after"))
    [points] = [line for line in upper.lines if line.get_label() == "target"]
    assert upper is ax
    np.testing.assert_allclose(points.get_ydata(), target)
    np.testing.assert_allclose(lower.lines[-1].get_ydata()[target > 0], after[target > 0] / target[target > 0])
    with pytest.raises(ValueError, match="has no column 'absent'"):
        plots.overlay(report, "absent", ax)


def test_balance_plot_puts_worst_variable_on_top(report):
    ax = plots.balance(report, Figure().subplots(), measure="mean_difference")
    worst = max(NAMES[:3], key=lambda name: abs(report.features[name].after.mean_difference))
    assert ax.get_yticklabels()[-1].get_text() == worst


def test_hist_and_mplhep_accept_histograms(report):
    histogram = report.features[NAMES[0]].histograms["after"]
    assert hist.Hist(histogram).sum(flow=True).value == pytest.approx(1500)
    [artists] = mplhep.histplot(histogram, ax=Figure().subplots(), flow="none")
    np.testing.assert_allclose(artists.stairs.get_data().values, histogram.values())


VALUES = st.sampled_from([0.0, 1.0, -999.0, 0.1, 1e-9, 1e18, 1e200, np.nan, np.inf, -np.inf]) | st.floats(-10, 10)


@settings(max_examples=25)
@given(
    st.lists(VALUES, min_size=1, max_size=6), st.sampled_from([1, 3, 90]), st.sampled_from([1, 2, 70]), st.booleans()
)
def test_small_samples_get_report_without_warnings(values, n_source, n_target, signed):
    rng = np.random.default_rng(0)
    source, target = rng.choice(values, (n_source, 2)), rng.choice(values[::2], (n_target, 2))
    ratio = np.resize([3, 0, -1] if signed else [1, 2], n_source)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = sy.closure(source, target, ratio=ratio, z=0, conditional=ratio)
        assert str(report).startswith(f"Verdict: {report.verdict}")
        json.dumps(report.to_dict(), allow_nan=False)
        plots.overlay(report, 1, *Figure().subplots(2))
    assert 0 <= report.uncovered <= 1
    assert all(0 <= feature.p_value <= 1 for feature in report.features.values())


def test_overlay_formats_dates_and_limits_categories(rng):
    def generate_sample(days):
        names = np.char.add("n", np.minimum(rng.integers(60, size=3000), 49).astype(str))
        return {"day": np.datetime64("2024-01-01") + (np.arange(3000) % days).astype("m8[D]"), "name": names}

    report = sy.closure(generate_sample(20), generate_sample(31), z="day")
    assert str(report.regions[0]) == "'day' is from 2024-01-21 to 2024-01-31"
    assert report.slices[0].slice == "day < 2024-01-09"
    days, names = (plots.overlay(report, name, Figure().subplots())[1] for name in ("day", "name"))
    assert "2024-01-16" in [label.get_text() for label in days.get_xticklabels()]
    assert names.get_xlabel() == "name: the heaviest and the worst of 50"
    assert "n49" in [label.get_text() for label in names.get_xticklabels()]


def test_text_lists_twenty_variables_and_frame_lists_all(rng):
    source, target = ({f"v{c}": rng.normal(shift * (c == 17), size=400) for c in range(25)} for shift in (0, 1))
    source["c"], target["c"] = (rng.choice(["a", "b"], 400, p=[p, 1 - p]) for p in (0.5, 0.2))
    report = sy.closure(source, target)
    rows = [line.split()[:2] for line in str(report).splitlines() if line.split()[1:2] in (["KS"], ["TV"])]
    assert (len(rows), rows[:2]) == (20, [["v17", "KS"], ["c", "TV"]])
    assert "and 6 more" in str(report)
    frame = report.to_frame()
    assert (len(frame), list(frame.index[:2]), frame.loc["v17", "verdict"]) == (26, ["v17", "c"], "fail")
    s, t = (np.mean(rows["c"] == "a") for rows in (source, target))
    by_category = report.to_frame(categories=True).set_index("category").mean_difference
    assert by_category["a"] == pytest.approx((s - t) / np.sqrt((s * (1 - s) + t * (1 - t)) / 2))


def test_labels_units_and_inverted_ratio_panel(rng):
    source, target = ({"pt": rng.normal(mean, size=2000)} for mean in (0, 0.3))
    report = sy.closure(source, target, labels={"pt": "$p_T$"}, units={"pt": "GeV"}, ratio_panel="target/source")
    _, lower = plots.overlay(report, "pt", Figure().subplots())
    top, bottom = (report.features["pt"].histograms[stage].values() for stage in ("target", "after"))
    assert (lower.get_xlabel(), lower.get_ylabel()) == ("$p_T$ [GeV]", "target / source")
    np.testing.assert_allclose(lower.lines[-1].get_ydata()[bottom > 0], top[bottom > 0] / bottom[bottom > 0])


@pytest.mark.parametrize("label", ["$x_{$", "$" + " + ".join([r"\frac{p_T}{m}"] * 8) + "$"])
def test_invalid_or_long_mathtext_label_is_rendered(rng, label):
    report = sy.closure(rng.normal(size=200), rng.normal(size=200), labels={0: label})
    ax = plots.ratio_against(report, 0, Figure().subplots())
    ax.figure.draw_without_rendering()
    assert ax.get_xlabel() == label


def test_headlines_omit_imprecise_statistics(rng):
    small, large = (str(sy.closure(*rng.normal(size=(2, n, 3)))) for n in (60, 3000))
    assert "AUC:" not in small
    assert "AUC:" in large
    assert "correlation" not in small + large


def test_pair_map_contains_cell_ratios(rng):
    source, target = ({"a": rng.random(8000) < p, "b": rng.random(8000) < p} for p in (0.5, 0.7))
    rendered = plots.pair_map(sy.closure(source, target), Figure().subplots()).collections[0].get_array()
    np.testing.assert_allclose(rendered, np.outer([0.6, 1.4], [0.6, 1.4]), rtol=0.1)


def test_page_is_written_when_all_pair_cells_are_sparse(rng, tmp_path):
    source, target = ({name: rng.normal(shift, 1, 120) for name in "ab"} for shift in (0, 1))
    report = sy.closure(source, target, ratio=np.exp(source["a"]))
    assert plots.pair_map(report).collections[0].get_array().mask.all()
    report.to_html(tmp_path / "report.html")
