"""Toy files in the layout of CMS NanoAOD: three simulated processes, and data whose muons differ slightly.

The simulation models every spectrum correctly. It mismodels a muon's isolation and impact parameter, as a function of
pt and eta but not of the process. So `exact_ratio` is both the joint and the conditional ratio of a muon, and its
product over the muons of an event is the ratio of the event.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import uproot

from steelyard.kernels.arrays import Float64Array


@dataclass(frozen=True)
class PhysicsProcess:
    """The parameters of one simulated process."""

    cross_section: float
    """In pb, before the skim."""
    skim_efficiency: float
    muon_count_probabilities: tuple[float, ...]
    """The probabilities of 0, 1, 2, ... muons in an event."""
    mean_muon_pt: float
    mean_jet_count: float
    mean_met: float
    gen_weight: float
    negative_fraction: float


PROCESSES = {
    "dy": PhysicsProcess(6000.0, 0.5, (0.05, 0.25, 0.68, 0.02), 40.0, 0.6, 20.0, 25_000.0, 0.1),
    "ttbar": PhysicsProcess(800.0, 0.75, (0.2, 0.5, 0.25, 0.05), 60.0, 3.5, 70.0, 300.0, 0.01),
    "wjets": PhysicsProcess(60_000.0, 0.02, (0.1, 0.88, 0.02), 33.0, 1.0, 40.0, 1.0, 0.0),
}

_MIN_MUON_PT = 15.0
_LOG_ISOLATION_STD = 0.7
_FILES_PER_SAMPLE = 2


def write(directory: str | PathLike[str], n_events: int = 20_000, seed: int = 0) -> dict[str, float]:
    """Write two ROOT files for the data and for each process: `data_0.root`, `data_1.root`, `dy_0.root` and so on.

    Parameters
    ----------
    directory
        The output directory, which is created if necessary.
    n_events
        The approximate number of events in the data, and in all simulated processes together.
    seed
        The random seed.

    Returns
    -------
    dict
        The `scale` of each process: its cross section times the luminosity of the data.
    """
    rng = np.random.default_rng(seed)
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    skimmed_cross_sections = {
        name: process.cross_section * process.skim_efficiency for name, process in PROCESSES.items()
    }
    luminosity = n_events / sum(skimmed_cross_sections.values())
    expected_counts = {
        name: luminosity * cross_section / _FILES_PER_SAMPLE for name, cross_section in skimmed_cross_sections.items()
    }
    for index in range(_FILES_PER_SAMPLE):
        first_event = index * 2 * n_events
        data = ak.concatenate(
            [
                generate_events(name, rng.poisson(event_count), rng, real=True)
                for name, event_count in expected_counts.items()
            ]
        )
        write_file(directory / f"data_{index}.root", [data[rng.permutation(len(data))]], first_event=first_event)
        for name, event_count in expected_counts.items():
            events = generate_events(name, round(event_count), rng, real=False)
            generated_weight = ak.sum(events.genWeight) / PROCESSES[name].skim_efficiency
            write_file(directory / f"{name}_{index}.root", [events], float(generated_weight), first_event=first_event)
    return {name: luminosity * process.cross_section for name, process in PROCESSES.items()}


def generate_events(name: str, n_events: int, rng: np.random.Generator, *, real: bool) -> ak.Array:
    """Generate events of the process `name`: observed ones if `real` is true, and otherwise simulated ones."""
    process = PROCESSES[name]
    muon_counts = rng.choice(len(process.muon_count_probabilities), n_events, p=process.muon_count_probabilities)
    muon_count = muon_counts.sum()
    jet_counts = rng.poisson(process.mean_jet_count, n_events)
    pileup = 1 + rng.poisson(29, n_events)
    pt = _sort_within_events(
        _MIN_MUON_PT + rng.gamma(3, (process.mean_muon_pt - _MIN_MUON_PT) / 3, muon_count), muon_counts
    )
    eta = 4.8 * rng.beta(2, 2, muon_count) - 2.4
    isolation = _compute_mean_log_isolation(pt, np.repeat(pileup, muon_counts)) + real * _compute_isolation_shift(
        pt, eta
    )
    muons = {
        "pt": pt,
        "eta": eta,
        "phi": rng.uniform(-np.pi, np.pi, muon_count),
        "pfRelIso04_all": rng.lognormal(isolation, _LOG_ISOLATION_STD),
        "sip3d": np.abs(rng.normal(0, _compute_resolution(eta) if real else np.ones(muon_count))),
    }
    flags = {"charge": rng.choice(np.array([-1, 1], np.int32), muon_count), "looseId": rng.random(muon_count) < 0.95}
    jets = {
        "pt": _sort_within_events(30 + rng.exponential(35, jet_counts.sum()), jet_counts),
        "eta": rng.normal(0, 1.6, jet_counts.sum()),
    }
    events = {
        "PV_npvs": pileup.astype(np.int32),
        "MET_pt": rng.gamma(3, process.mean_met / 3, n_events).astype(np.float32),
        "Muon": ak.unflatten(ak.zip(_to_float32(muons) | flags), muon_counts),
        "Jet": ak.unflatten(ak.zip(_to_float32(jets)), jet_counts),
    }
    if not real:
        is_negative = rng.random(n_events) < process.negative_fraction
        events["genWeight"] = np.where(is_negative, -process.gen_weight, process.gen_weight).astype(np.float32)
    return ak.Array(events)


def exact_ratio(muons: Any) -> Float64Array:
    """Compute the true density ratio of data to simulation for each muon.

    Parameters
    ----------
    muons
        A table with the flat or jagged columns `Muon_pt`, `Muon_eta`, `Muon_sip3d`, `Muon_pfRelIso04_all` and
        `PV_npvs`.

    Returns
    -------
    array
        The ratios, in the shape of `Muon_pt`.
    """
    pt, eta, sip3d = muons["Muon_pt"], muons["Muon_eta"], muons["Muon_sip3d"]
    pull = (
        np.log(muons["Muon_pfRelIso04_all"]) - _compute_mean_log_isolation(pt, muons["PV_npvs"])
    ) / _LOG_ISOLATION_STD
    shift = _compute_isolation_shift(pt, eta) / _LOG_ISOLATION_STD
    width = _compute_resolution(eta)
    ratio: Float64Array = np.exp(pull * shift - shift**2 / 2 + sip3d**2 * (1 - width**-2) / 2) / width
    return ratio


def write_file(
    path: Path, baskets: Iterable[ak.Array], sum_of_weights: float | None = None, *, first_event: int = 0
) -> None:
    """Write the tree `Events`, with branches such as `nMuon` and `Muon_pt`, and `sum_of_weights` in a tree `Runs`."""
    with path.open("w+b") as stream, uproot.recreate(stream, compression=uproot.ZSTD(1)) as file:
        tree = None
        for events in baskets:
            event_numbers = np.arange(first_event, first_event + len(events), dtype=np.uint64)
            first_event += len(events)
            branches = {"run": ak.Array(np.ones(len(events), np.uint32)), "event": ak.Array(event_numbers)}
            branches |= {name: events[name] for name in events.fields}
            if tree is None:
                tree = file.mktree("Events", {name: values.type.content for name, values in branches.items()})
            tree.extend(branches)
        if sum_of_weights is not None:
            file.mktree("Runs", {"genEventSumw": np.float64}).extend({"genEventSumw": np.array([sum_of_weights])})


def _compute_mean_log_isolation(pt: Any, pileup: Any) -> Any:
    return np.log(2 / pt) + 0.02 * (pileup - 30)


def _compute_isolation_shift(pt: Any, eta: Any) -> Any:
    return 0.1 + 0.12 * np.abs(eta) - 0.15 * np.log(pt / 40)


def _compute_resolution(eta: Any) -> Any:
    """Return the impact parameter resolution in data, relative to the simulation."""
    return 1.03 + 0.03 * eta**2


def _sort_within_events(values: Float64Array, counts: Any) -> Float64Array:
    """Sort the objects of each event in descending order."""
    return values[np.lexsort((-values, np.repeat(np.arange(len(counts)), counts)))]


def _to_float32(columns: Mapping[str, Float64Array]) -> dict[str, Any]:
    return {name: values.astype(np.float32) for name, values in columns.items()}
