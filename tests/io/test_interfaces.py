"""One sample gives the same weights in every format, in Python and through a card."""

from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import awkward as ak
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import uproot
import yaml

import steelyard as sy

FEATURES = ["Muon_pt", "Muon_eta"]
BINS = 4

# Each option as steelyard takes it, beside the same computation in pandas.
WEIGHTS = {
    None: lambda rows: np.ones(len(rows)),
    "w": lambda rows: rows.w,
    "w * where(met > 50, 1.5, 1)": lambda rows: rows.w * np.where(rows.met > 50, 1.5, 1),
}
EVENT_CUTS = {
    None: lambda rows: np.ones(len(rows), bool),
    "trigger": lambda rows: rows.trigger == 1,
    "!(iso > 0.7)": lambda rows: rows.iso <= 0.7,  # iso has missing values
}
OBJECT_CUTS = {None: lambda rows: np.ones(len(rows), bool), "Muon_pt > 15": lambda rows: rows.Muon_pt > 15}
DEFINITIONS = [
    ({}, lambda rows: rows),
    ({"Muon_eta": "abs(Muon_eta)"}, lambda rows: rows.assign(Muon_eta=rows.Muon_eta.abs())),
    ({"gain": "1.25", "Muon_pt": "gain * Muon_pt"}, lambda rows: rows.assign(Muon_pt=1.25 * rows.Muon_pt)),
]


@dataclass
class Options:
    weight: str | None
    scale: float
    event_cut: str | None
    object_cut: str | None
    definition_index: int
    has_objects: bool

    @property
    def cut(self):
        return " && ".join(filter(None, [self.event_cut, self.object_cut])) or None

    def make_keys(self, suffix):
        """Return the keys of a dataset. A CSV file holds one row for each object."""
        keys = {"cut": self.cut, "define": DEFINITIONS[self.definition_index][0]}
        return keys | ({"objects": "Muon"} if self.has_objects and suffix != "csv" else {})

    def prepare_with_pandas(self, rows):
        """Return the rows that pass the cut, with the definitions applied."""
        rows = DEFINITIONS[self.definition_index][1](rows)
        return rows[EVENT_CUTS[self.event_cut](rows) & OBJECT_CUTS[self.object_cut](rows)]


def draw_options(seed):
    """Draw the options. Every second seed has objects."""
    rng = np.random.default_rng(seed)
    choices = [WEIGHTS, [1.0, 0.25, 3.0], EVENT_CUTS, OBJECT_CUTS, range(len(DEFINITIONS))]
    return Options(*(list(values)[rng.integers(len(values))] for values in choices), has_objects=seed % 2 == 1)


def write_sample(name, rng, shift, has_objects, event_count=600):
    """Write the sample in each format, and return it as a frame with one row for each object."""
    counts = rng.poisson(1.5, event_count) if has_objects else np.ones(event_count, int)
    events = {
        "event": np.arange(event_count) + 10_000 * (name == "target"),
        "w": rng.choice([-0.5, 1.0, 2.0], event_count, p=[0.05, 0.55, 0.4]),
        "met": rng.exponential(40, event_count),
        "trigger": (rng.random(event_count) < 0.8).astype(np.int32),
        "iso": np.where(rng.random(event_count) < 0.1, np.nan, rng.random(event_count)),
    }
    muons = {"Muon_pt": rng.gamma(3, 10 + 10 * shift, counts.sum()), "Muon_eta": rng.normal(shift, 1, counts.sum())}
    frame = pd.DataFrame({column: values.repeat(counts) for column, values in events.items()} | muons)
    stored = events | (
        {column: ak.unflatten(values, counts) for column, values in muons.items()} if has_objects else muons
    )
    frame.to_csv(f"{name}.csv", index=False)
    ak.to_parquet(ak.Array(stored), f"{name}.parquet", extensionarray=False)
    with uproot.recreate(f"{name}.root") as file:
        file["Events"] = stored
    return frame


def make_reweighter():
    return sy.Reweighter(FEATURES, classifier=sy.HistogramClassifier(BINS), event_id="event", n_replicas=0)


def read_weights(path, is_jagged):
    """Return the weights of the rows or objects that have a ratio."""
    columns = ak.from_arrow(pq.read_table(path))
    prefix = "Muon_" * is_jagged
    ratio, weight = (ak.ravel(columns[prefix + name]).to_numpy() for name in ("ratio", "weight"))
    return weight[~np.isnan(ratio)]


@pytest.mark.filterwarnings("ignore::steelyard.ExtrapolationWarning")
@pytest.mark.parametrize("seed", range(12))
def test_every_format_and_interface_gives_the_same_weights(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options, rng = draw_options(seed), np.random.default_rng(seed)
    raw_source = write_sample("source", rng, 0.0, options.has_objects)
    raw_target = write_sample("target", rng, 0.2, options.has_objects)
    source, target = map(options.prepare_with_pandas, (raw_source, raw_target))
    prior = options.scale * np.asarray(WEIGHTS[options.weight](source))
    reference = make_reweighter().fit(source, target, source_weight=prior)
    cross_fitted, deployed = reference.source_weights(), reference.weights(source, prior)
    assert np.std(deployed / prior) > 0.01

    def assert_equal(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-9)

    expression = f"{options.scale} * ({options.weight or 1})"
    lazy_source, lazy_target = (dd.from_pandas(rows, npartitions=3) for rows in (source, target))
    assert_equal(
        make_reweighter().fit(lazy_source, lazy_target, source_weight=expression).source_weights(), cross_fitted
    )

    for suffix in ("csv", "parquet", "root"):
        keys, weighting = options.make_keys(suffix), {"weight": options.weight, "scale": options.scale}
        is_jagged = "objects" in keys
        dataset = sy.Dataset(f"source.{suffix}", **keys, **weighting)
        fitted = make_reweighter().fit(dataset, sy.Dataset(f"target.{suffix}", **keys))
        assert_equal(fitted.source_weights(), cross_fitted)
        assert_equal(fitted.weights(dataset), deployed)

        # The model supplies the weight, the definitions, the objects and their cut.
        bare = sy.Dataset(f"source.{suffix}", scale=options.scale, cut=options.event_cut if is_jagged else options.cut)
        assert_equal(fitted.weights(bare), deployed)
        fitted.apply(bare, f"applied-{suffix}.parquet")
        assert_equal(read_weights(f"applied-{suffix}.parquet", is_jagged), deployed)
        undefined = raw_source.loc[source.index]
        assert_equal(fitted.weights(undefined, expression), deployed)
        assert_equal(fitted.weights(dd.from_pandas(undefined, npartitions=2), expression).compute(), deployed)

    # A card takes longer, so each seed runs one format.
    suffix = ("csv", "parquet", "root")[seed % 3]
    keys = options.make_keys(suffix)
    card = keys | {"source": {"files": f"source.{suffix}", **weighting}, "target": f"target.{suffix}", "x": FEATURES}
    card |= {"classifier": "histogram", "stage2": {"parameters": {"bins": BINS}}, "event_id": "event", "replicas": 0}
    Path("run.yml").write_text(yaml.safe_dump(card, sort_keys=False))
    run = sy.run_card("run.yml", "first")
    assert_equal(read_weights("first/weights.parquet", "objects" in keys), cross_fitted)
    assert_equal(run.reweighter.weights(undefined, expression), deployed)
    if seed < 4:
        with chdir("first"):
            sy.run_card("card.yml", "../second")
        assert Path("second/weights.parquet").read_bytes() == Path("first/weights.parquet").read_bytes()
        assert Path("second/card.yml").read_text() == Path("first/card.yml").read_text()
