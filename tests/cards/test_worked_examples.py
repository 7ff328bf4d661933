"""The cards of docs/simulation-to-data.md, compared with results that are computed without steelyard."""

import json
import re
import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import uproot

import steelyard as sy
from steelyard.demos import nanoaod

DOCS = Path(__file__).parents[2] / "docs"


def copy_card(card):
    return shutil.copy(DOCS / "cards" / f"{card}.yml", ".")


def read_tree(path, name):
    with uproot.open(path) as file:
        return file[name].arrays()


@pytest.fixture
def mutau(shared, steelyard):
    """Every row of the files, which are copied to the test's directory. `w` is 1 in data and negative in simulation."""
    frames = []
    for path in sorted((shared / "data" / "cms-mutau").glob("*.root")):
        frame = ak.to_dataframe(read_tree(shutil.copy(path, "."), "Events"))
        frames.append(frame.assign(file=path.stem, w=1.0 if path.stem.startswith("Run") else -frame.weight))
    return pd.concat(frames, ignore_index=True).eval("opposite = q_1 * q_2 < 0")


def test_documentation_quotes_cards_verbatim():
    quoted_cards = re.findall(r"^```yaml\n(.*?)^```", (DOCS / "simulation-to-data.md").read_text("utf-8"), re.M | re.S)
    for card in DOCS.glob("cards/*.yml"):
        assert card.read_text("utf-8").partition("\n\n")[2] in quoted_cards


def test_drell_yan_card_reaches_friend_tree_pyhf_and_correctionlib(steelyard, mutau):
    run = sy.run_card(copy_card("drell-yan"), "out")
    rows = mutau.query("mt_1 < 30 and iso_1 < 0.1")
    is_signal = rows.opposite & (rows.file == "DYJetsToLLSkim")
    signal, rest = rows[is_signal], rows[~is_signal]
    net = rest.w * np.where(rest.opposite, 1, -1)

    friend = read_tree("out/friends/DYJetsToLLSkim.root", "weights")
    assert len(friend) == (mutau.file == "DYJetsToLLSkim").sum()
    assert np.flatnonzero(friend.weight).tolist() == signal.index.tolist()
    weight = friend.weight[friend.selected].to_numpy()
    assert weight.sum() == pytest.approx(signal.weight.sum())
    assert run.transfer_factor[0] == pytest.approx(net.sum() / signal.weight.sum())
    for name in ("npv", "njets", "pt_1", "pt_2", "pt_met", "m_vis"):
        expected_mean = np.average(rest[name], weights=net)
        before, after = (abs(np.average(signal[name], weights=w) - expected_mean) for w in (signal.weight, weight))
        assert after < (0.8 * before if name == "m_vis" else 0.05 * signal[name].std())  # m_vis is only a spectator
    assert run.report.verdict == "pass"
    assert "ResetBit(TTree::kEntriesReshuffled)" in str(run)

    # Each variation changes the jet multiplicity and the yield as the subtraction of its cross section does.
    fitted, jet_edges = sy.load("out/model.steelyard"), [0, 1, 2, 99]
    is_top, is_wjets = rest.file == "TTbarSkim", rest.file.str.startswith("W")
    variations = {"ttbar_up": 0.1 * is_top, "ttbar_down": -0.1 * is_top}
    variations |= {"wjets_up": 0.15 * is_wjets, "wjets_down": -0.15 * is_wjets}
    templates = fitted.templates(signal, "njets", jet_edges, prior="weight", normalize="target")
    for name, change in variations.items():
        expected_shift = np.histogram(rest.njets, jet_edges, weights=net * change)[0]
        shift = templates.variation_sums[name] - templates.sums
        assert np.abs(shift - expected_shift).max() < 0.25 * np.abs(expected_shift).max(), name
        assert shift.sum() == pytest.approx(expected_shift.sum(), rel=0.01)
        assert ak.sum(friend[f"weight_{name}"]) == pytest.approx(signal.weight.sum(), rel=0.001)

    assert_pyhf_fit_recovers_yield(fitted, signal, rest.assign(net=net), variations)

    correctionlib = pytest.importorskip("correctionlib")
    assert steelyard("export out/model.steelyard --name drell_yan -o drell_yan.json").status == 0
    correction = correctionlib.CorrectionSet.from_file("drell_yan.json")["drell_yan_systematics"]
    inputs = [signal[variable.name].to_numpy(float) for variable in correction.inputs[1:]]
    nominal, expected_nominal = np.log(correction.evaluate("nominal", *inputs)), fitted.log_ratio(signal)
    assert np.std(nominal - expected_nominal) < 0.1 * expected_nominal.std()
    for name in variations:
        shift = np.log(correction.evaluate(name, *inputs)) - nominal
        expected_shift = fitted.log_ratio(signal, variation=name) - expected_nominal
        assert np.std(shift - expected_shift) < 0.2 * expected_shift.std(), name


def assert_pyhf_fit_recovers_yield(fitted, signal, rest, variations):
    """Fit the visible mass of the opposite-sign data. A cross section is one parameter of the signal and the rest."""
    pyhf = pytest.importorskip("pyhf")
    edges = [0, 50, 60, 70, 80, 100, 1000]
    templates = fitted.templates(signal, "m_vis", edges, prior="weight")
    assert templates.names[-2:] == ("ttbar", "wjets")
    is_observed = rest.opposite & rest.file.str.startswith("Run")

    def fill_background(change=0.0):
        return np.histogram(rest.m_vis, edges, weights=-rest.net * (1 + change) * ~is_observed)[0].tolist()

    background_modifiers = [
        {
            "name": name,
            "type": "histosys",
            "data": {
                "hi_data": fill_background(variations[f"{name}_up"]),
                "lo_data": fill_background(variations[f"{name}_down"]),
            },
        }
        for name in ("ttbar", "wjets")
    ]
    signal_modifiers = [*templates.to_pyhf(), {"name": "mu", "type": "normfactor", "data": None}]
    samples = [
        {"name": "DY", "data": templates.nominal.tolist(), "modifiers": signal_modifiers},
        {"name": "rest", "data": fill_background(), "modifiers": background_modifiers},
    ]
    model = pyhf.Model({"channels": [{"name": "mutau", "samples": samples}]}, poi_name="mu")
    assert set(model.config.parameters) == {"mu", *templates.names}
    observed = np.histogram(rest.m_vis[is_observed], edges)[0]
    best = pyhf.infer.mle.fit([*observed, *model.config.auxdata], model)
    assert best[model.config.poi_index] == pytest.approx(rest.net.sum() / signal.weight.sum(), abs=0.05)


def test_transfer_factor_has_counting_error_and_predicts_other_regions(steelyard, mutau):
    def compute_yields(cut):
        """Return the same-sign and opposite-sign QCD yields, and their errors."""
        by_sign = mutau.query(f"{cut} and mt_1 < 50").groupby("opposite").w
        return by_sign.sum().to_numpy(), by_sign.agg(np.linalg.norm).to_numpy()

    run = sy.run_card(copy_card("transfer-factor"), "out", write_replicas=True)
    (same, opposite), errors = compute_yields("iso_1 > 0.25")
    factor, relative_error = opposite / same, np.hypot(*errors / (same, opposite))
    assert run.transfer_factor == (pytest.approx(factor), pytest.approx(factor * relative_error, rel=0.02))
    assert f"{factor:.4g} ± {factor * relative_error:.2g}" in str(run)
    written = pd.read_parquet("out/weights.parquet")
    assert written.weight.sum() == pytest.approx(opposite)
    assert written.filter(like="replica").sum().std() == pytest.approx(opposite * relative_error, rel=0.15)

    (same, opposite), errors = compute_yields("0.15 < iso_1 <= 0.25")
    match = re.search(r"predict a yield of ([\d,]+) ± (\d+), and the target has ([\d,]+)", " ".join(str(run).split()))
    predicted, error, observed = (float(number.replace(",", "")) for number in match.groups())
    assert (predicted, observed) == (pytest.approx(factor * same, rel=0.02), round(opposite))
    assert error == pytest.approx(predicted * np.hypot(relative_error, errors[0] / same), rel=0.15)
    assert run.validation["nearly-isolated"].verdict == "pass"

    flags = "--cut iso_1<0.1&&mt_1<50 --replicas -o qcd.parquet"
    assert steelyard("apply out/model.steelyard transfer-factor.yml", flags).status == 0
    qcd, expected = pd.read_parquet("qcd.parquet"), factor * compute_yields("iso_1 < 0.1")[0][0]
    assert qcd.weight.sum() == pytest.approx(expected, rel=0.03)
    assert 0.85 < qcd.filter(like="replica").sum().std() / (expected * relative_error) < 1.5  # the shape adds a little


def test_muon_ratio_is_recovered_from_three_processes(steelyard):
    nanoaod.write(".")
    assert steelyard("fit", copy_card("muons"), "--strict -o out").status == 0
    written = ak.from_parquet("out/weights.parquet")
    for name, expected in {"DY": 12_500, "ttbar": 2_500, "W+jets": 5_000}.items():  # scale * skim_efficiency
        assert ak.sum(written.weight[written.dataset == name]) == pytest.approx(expected, rel=0.03)

    nanoaod.write("fresh", seed=1)
    assert steelyard("apply out/model.steelyard fresh/ttbar_0.root --cut Muon_looseId -o tt.root").status == 0
    for events, friend, max_relative_error in (
        ("dy_0.root", "out/friends/DY/dy_0.root", 0.35),
        ("fresh/ttbar_0.root", "tt.root", 0.45),
    ):
        events, friend = read_tree(events, "Events"), read_tree(friend, "weights")
        exact, actual = (ratio[events.Muon_looseId] for ratio in (nanoaod.exact_ratio(events), friend.Muon_ratio))
        np.testing.assert_allclose(friend.ratio, ak.prod(actual, axis=1))
        exact, actual = (np.log(ak.flatten(ratio).to_numpy()) for ratio in (exact, actual))
        assert np.sqrt(np.mean((actual - exact) ** 2)) < max_relative_error * exact.std()
        assert np.polyfit(exact, actual, 1)[0] == pytest.approx(1, abs=0.12)


def test_real_nanoaod_card_writes_friend_files_and_report(steelyard, shared):
    dy, top, data = (str(shared / "data" / "root-files" / f"nano_{name}.root") for name in ("dy", "tt_v12", "dimuon"))
    source = [
        {"name": "DY", "files": dy, "scale": 6e9, "sum_of_weights": "Runs/genEventSumw_"},
        {"name": "ttbar", "files": top, "scale": 50, "sum_of_weights": "genWeight"},
    ]
    card = {"source": {"weight": "genWeight", "datasets": source}, "target": data, "objects": "Muon"}
    Path("run.yml").write_text(json.dumps(card | {"x": ["Muon_pt", "abs(Muon_eta)"], "friends": "root"}))
    assert steelyard("fit run.yml -o out").status == 0
    assert steelyard("apply out/model.steelyard run.yml -o new/{dataset}.root").status == 0
    with uproot.open(top) as file:
        events = file["Events"].arrays(["nMuon", "genWeight"])
    for friend in (read_tree("out/friends/ttbar/nano_tt_v12.root", "weights"), read_tree("new/ttbar.root", "weights")):
        assert ak.num(friend.Muon_ratio).tolist() == events.nMuon.tolist()
        prior = 50 * events.genWeight / ak.sum(events.genWeight)
        np.testing.assert_allclose(friend.weight[events.nMuon == 0], prior[events.nMuon == 0], rtol=1e-5)
    assert steelyard("closure run.yml --ratio-files out/weights.parquet --ratio Muon_ratio -o again").status == 0
    from_fit, again = (
        json.loads(Path(run, "report.json").read_text())["features"]["Muon_pt"] for run in ("out", "again")
    )
    assert again["after"]["ks"] == pytest.approx(from_fit["after"]["ks"])
