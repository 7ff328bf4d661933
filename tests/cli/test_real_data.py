import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import uproot
from scipy.stats import wasserstein_distance

import steelyard as sy

BINNED = "--classifier histogram"


def read_weights():
    return pd.read_parquet("out/weights.parquet")


def list_mutau_files(shared):
    paths = sorted((shared / "data" / "cms-mutau").glob("*.root"))
    return [str(p) for p in paths if not p.name.startswith("Run")], [str(p) for p in paths if p.name.startswith("Run")]


def read_chi_squares(directory):
    features = json.loads(Path(directory, "report.json").read_text())["features"]
    return {name: (feature["before"]["chi2"], feature["after"]["chi2"]) for name, feature in features.items()}


def test_same_sign_subtraction_with_cut(steelyard, shared):
    source, target = list_mutau_files(shared)
    card = {
        "source": {"files": source, "weight": "weight * -q_1 * q_2"},
        "target": {"files": target, "weight": "-q_1 * q_2"},
        "cut": "(mt_1 < 40) & (iso_1 < 0.15)",
        "x": ["npv", "pt_2"],
        "stage2": {"classifier": "histogram", "parameters": {"combine": "product"}},
    }
    Path("run.yml").write_text(json.dumps(card))
    assert steelyard("fit run.yml -o out").status == 0
    assert (len(read_weights()), (read_weights().weight < 0).any()) == (19_832, True)
    before, after = read_chi_squares("out")["npv"]
    assert after < before


def test_leading_order_to_next_to_leading_order(steelyard, shared):
    directory = shared / "data" / "madgraph-z"
    card = {
        role: {"files": str(directory / f"{name}.parquet"), "weight": "weight"}
        for role, name in (("source", "lo"), ("target", "nlo"))
    }
    Path("run.yml").write_text(json.dumps(card | {"z": ["n_partons"], "x": ["z_pt"], "kind": "joint"}))
    assert steelyard("fit run.yml", BINNED, "-o out").status == 0
    assert all(after < before for before, after in read_chi_squares("out").values())


@pytest.mark.parametrize(
    ("card", "strategy", "kind"), [("type1", "amortized", "joint"), ("type2", "non-amortized", "conditional")]
)
def test_icenet_cards_match_python(steelyard, shared, card, strategy, kind):
    source, target = list_mutau_files(shared)
    z, x = ["npv", "njets", "eta_1"], ["pt_1"]
    flags = ["--source", *source, "--target", *target, "--source-weight", "weight", "--x", *x]
    assert steelyard("fit", shared / "cards" / f"{card}.yml", flags, BINNED, "-o out").status == 0
    rows = [pd.DataFrame(uproot.concatenate(paths, [*z, *x, "weight"], library="np")) for paths in (source, target)]
    binned = sy.HistogramClassifier()
    reweighter = sy.ConditionalReweighter(z, x, strategy=strategy, stage1=binned, stage2=binned)
    np.testing.assert_array_equal(
        read_weights().ratio, reweighter.fit(*rows, source_weight="weight").source_ratio(kind=kind)
    )

    assert steelyard("apply out/model.steelyard", source, "-o friends/{stem}.root").status == 0
    friends = [f"friends/{Path(path).name}:weights" for path in source]
    applied = uproot.concatenate(friends, ["weight"], library="np")["weight"]
    np.testing.assert_array_equal(applied, sy.load("out/model.steelyard").weights(rows[0], "weight"))
    assert applied.sum() == pytest.approx(read_weights().weight.sum(), rel=1e-9)


def test_punctual_flights_match_late_flights_on_held_out_rows(steelyard, shared):
    flights = pd.read_parquet(shared / "data" / "tables" / "flights.parquet").sample(frac=1, random_state=0)
    training, held_out = flights[:12_000], flights[12_000:52_000]
    training.to_parquet("seen.parquet")
    held_out.to_parquet("fresh.parquet")
    held_out.to_csv("fresh.csv", index=False)
    Path("run.yml").write_text(
        "source: {files: seen.parquet, cut: arr_delay <= 15}\ntarget: {files: seen.parquet, cut: arr_delay > 15}\n"
        "x: [departure, tailnum, carrier, sched_dep_time, distance]"
    )
    assert steelyard("fit run.yml --classifier fast -j 1 -o out").status == 0
    for suffix in ("parquet", "csv"):
        command = f"apply out/model.steelyard fresh.{suffix} --cut arr_delay<=15 --keep tailnum -o {suffix}.parquet"
        assert steelyard(command).status == 0
    applied, punctual = pd.read_parquet("parquet.parquet"), (held_out.arr_delay <= 15).to_numpy()
    assert applied.equals(pd.read_parquet("csv.parquet"))
    assert (applied.selected.tolist(), applied.tailnum.tolist()) == (punctual.tolist(), held_out.tailnum.tolist())
    assert set(held_out.tailnum[punctual]) - set(training.tailnum)

    weight = applied.weight[punctual]
    np.testing.assert_array_equal(weight, sy.load("out/model.steelyard").weights(held_out[punctual]))
    assert weight.mean() == pytest.approx(1, abs=0.1)
    pair = held_out.sched_dep_time[punctual], held_out.sched_dep_time[~punctual]
    assert wasserstein_distance(*pair, u_weights=weight) < wasserstein_distance(*pair) / 4
