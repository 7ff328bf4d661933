"""Samples whose exact ratio is known, with what real samples have: events, copies, categories, ties and signs.

Each kind is a function of a random generator, and gives the arguments of `steelyard.closure`.
"""

from functools import cache, partial

import numpy as np
import pandas as pd
import uproot
from scipy.special import expit, ndtr

from bench.reference.tables import DATA

SHIFT = 0.5


def make_events(rng, *, named, even=True, n_events=1_000):
    """An event's rows share z and a category, and have correlated x. Uneven events differ in weight too."""

    def sample_events(shift, first):
        event = np.repeat(np.arange(n_events), 3 if even else rng.geometric(0.3, n_events))
        z, common = rng.normal(shift, size=n_events)[event], rng.normal(size=n_events)[event]
        x, part = 0.6 * common + 0.8 * rng.normal(size=len(z)), rng.choice(list("abcde"), n_events)[event]
        weight = rng.lognormal(0, 0 if even else 0.5, n_events)[event]
        return {"z": z, "x": x, "part": part, "event": first + event, "weight": weight}

    source, target = sample_events(0, 0), sample_events(SHIFT, n_events)
    weights = {"source_weight": "weight", "target_weight": "weight", "ratio": np.exp(SHIFT * source["z"])}
    names = {"z": "z", "features": ["x", "part"], "event_id": "event" if named else None}
    return {"source": source, "target": target, **weights, **names}


def make_copies(rng, *, at_random=False, n_rows=1_000):
    source, target = rng.normal(size=(n_rows, 3)), rng.normal([SHIFT, 0, 0], size=(5 * n_rows, 3))
    source = rng.choice(source, 5 * n_rows) if at_random else np.tile(source, (5, 1))
    return {"source": source, "target": target, "ratio": np.exp(SHIFT * source[:, 0])}


def make_categories(rng, *, n_values, n_rows, exponent=0, scale=0):
    """Frequencies fall as 1 / rank^exponent, and the log ratio has standard deviation `scale` over the values."""
    fractions, tilt = np.arange(1.0, n_values + 1) ** -exponent, rng.lognormal(0, scale, n_values)
    source, target = (rng.choice(n_values, n_rows, p=p / p.sum()) for p in (fractions, fractions * tilt))
    samples = [
        {"code": np.char.add("c", codes.astype(str)), "x": rng.normal(size=n_rows)} for codes in (source, target)
    ]
    return {"source": samples[0], "target": samples[1], "ratio": tilt[source]}


def make_rounded(rng, *, step, n_rows=4_000):
    source, target = (np.round(rng.normal([mean, 0, 0], size=(n_rows, 3)) / step) * step for mean in (0, SHIFT))
    target_mass, source_mass = (
        np.ptp(ndtr(source[:, :1] - mean + [-step / 2, step / 2]), axis=1) for mean in (SHIFT, 0)
    )
    return {"source": source, "target": target, "ratio": target_mass / source_mass, "z": 0}


def make_rounded_target(rng, *, step=0.1, n_rows=4_000):
    """The target alone was written with one decimal."""
    source, target = (rng.normal([mean, 0, 0], size=(n_rows, 3)) for mean in (0, SHIFT))
    target[:, 1] = np.round(target[:, 1] / step) * step
    return {"source": source, "target": target, "ratio": np.exp(SHIFT * source[:, 0])}


def make_conditional(rng, *, n_rows=4_000):
    """Return only a conditional ratio, on samples whose spectra of z differ."""
    z = [rng.normal(mean, scale, n_rows) for mean, scale in ((0, 1), (0.6, 0.8))]
    noise = [rng.normal(mean, size=n_rows) for mean in (0, SHIFT)]
    source, target = ({"z": z_values, "x": 0.7 * z_values + e} for z_values, e in zip(z, noise, strict=True))
    return {"source": source, "target": target, "z": "z", "conditional": np.exp(SHIFT * noise[0] - SHIFT**2 / 2)}


@cache
def read_real_table(name):
    """Return the rows, with a column `weight`."""
    if name == "cms-mutau":
        columns = ["npv", "njets", "eta_1", "pt_1", "pt_2", "m_vis", "pt_met", "mt_1", "iso_1", "jpt_1", "weight"]
        paths = [path for path in sorted((DATA.parent / name).glob("*.root")) if not path.name.startswith("Run")]
        return pd.DataFrame(uproot.concatenate(dict.fromkeys(paths, "Events"), columns, library="np"))
    if name == "madgraph-z":
        return pd.read_parquet(DATA.parent / name / "nlo.parquet")
    rows = pd.read_parquet(DATA / f"{name}.parquet")
    return rows.rename(columns={"fnlwgt": "weight"}) if name == "adult" else rows.assign(weight=1.0)


def make_resampled(rng, *, name, replace, n_rows=4_000):
    """A real table's rows go to the target with a probability that depends on two of its columns."""
    rows = read_real_table(name)
    rows = rows.iloc[rng.choice(len(rows), 2 * n_rows, replace=replace)]
    numbers = rows.select_dtypes("number").drop(columns="weight")
    ranks = numbers[rng.choice(numbers.columns, 2, replace=False)].rank(pct=True).fillna(0.5).to_numpy()
    probability = expit((ranks - 0.5) @ [2, -1.5])
    in_target = rng.random(len(rows)) < probability
    weights = {
        "source_weight": "weight",
        "target_weight": "weight",
        "ratio": (probability / (1 - probability))[~in_target],
    }
    return {"source": rows[~in_target], "target": rows[in_target], **weights}


SIMULATED = {
    "three rows an event": partial(make_events, named=True),
    "events without an id": partial(make_events, named=False),
    "uneven events": partial(make_events, named=True, even=False),
    "five copies": make_copies,
    "random copies": partial(make_copies, at_random=True),
    "500 values on 1,000 rows": partial(make_categories, n_values=500, n_rows=1_000),
    "1,000 Zipf values": partial(make_categories, n_values=1_000, n_rows=20_000, exponent=1),
    "100 shifted values": partial(make_categories, n_values=100, n_rows=5_000, exponent=0.5, scale=0.5),
    "whole numbers": partial(make_rounded, step=1),
    "one decimal": partial(make_rounded, step=0.1),
    "rounded in one sample": make_rounded_target,
    "a conditional ratio": make_conditional,
}
REAL = {
    name + ", with replacement" * replace: partial(make_resampled, name=name, replace=replace)
    for name in ("cms-mutau", "madgraph-z", "magic", "protein", "california", "adult", "flights")
    for replace in (False, True)
}
