"""Write `released/format-N` for a new format: `python -m tests.model.freeze`. An existing directory is never changed.

The models are fitted on simulated rows. Between them they must use every record and field, as test_released.py checks.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from steelyard.data.precision import Rounding
from steelyard.data.schema import Feature, Schema
from steelyard.model.nodes import ComputedInput, Mapped, Sum
from steelyard.model.serialization import FORMAT
from tests.model.reference import random_network, random_polynomial, random_rows, two_stage_model
from tests.model.test_released import RELEASED, compute_stored_column


def make_sample(rng, n, shift):
    """Generate a column of each type, with ties, missing values and rare categories."""
    pt, eta = rng.gamma(3, 10 + 2 * shift, n), rng.normal(0, 1, n)
    eta += shift * np.sin(pt / 6)
    region = np.where(rng.random(n) < 0.4 + 0.2 * shift, "barrel", "endcap").astype(object)
    region[:1] = "Zürich"
    return pa.table(
        {
            "pt": pt,
            "eta": eta.astype(np.float32),
            "n": rng.poisson(3 + shift, n),
            "wp": np.where(rng.random(n) < 0.1, -999.0, rng.binomial(9, 0.4 + 0.1 * shift, n) / 10),
            "iso": rng.choice([np.nan, np.inf, *rng.random(30)], n),
            "region": pa.array(region, mask=np.arange(n) % 17 == 16),
            "side": pa.array(rng.choice(["left", "right"], n)).dictionary_encode(),
            "run": pa.array(rng.choice([1, 7, 20_000_001], n)).dictionary_encode(),
            "tight": rng.random(n) < 0.5 + 0.1 * shift,
            "when": (1_700_000_000 + rng.exponential(1e6 * (1 + shift), n).astype(int)).astype("datetime64[s]"),
            "wait": rng.poisson(30 + 5 * shift, n).astype("timedelta64[s]"),
            "w": rng.uniform(0.5, 1.5, n),
        }
    )


def build_synthetic_model(rng):
    """Build a model with refitted replicas, and the nodes, factors and metadata that a small fit may lack."""
    model = two_stage_model(rng)
    shared = ComputedInput(random_polynomial(rng, 3, 2, (3, 4), 0))
    networks = [Mapped((shared,), random_network(rng, [1, 3], name)) for name in ("smooth", "identity")]
    stages = {**model.stages, "stage2": Sum((model.stages["stage2"], *networks), (1.0, 0.3, 0.2))}
    card = sy.CardNotes(
        "joint", "target", {"source": "w"}, {"source": "n > 0", "target": None}, {"source": ("-999",)}, "Muon",
        {"p": "2 * pt"}, {"max_ratio": 5}, "product", {"p": "pt"}, "Muon_pt > 5",
    )  # fmt: skip
    metadata = replace(
        model.metadata, card=card, warnings=("a warning",), info_messages=("a remark",), target_weighted=True
    )
    metadata = replace(metadata, balance={"joint": sy.Balance(("a",), ("a",), {"b": 0.2}, 90.0, 80.0, False)})
    features = (Feature("a"), Feature("b", rounding=Rounding(2, 1.5)), Feature("c"))
    model = replace(
        model,
        ratio_specs={
            kind: replace(spec, event_scale=1.25, unseen_scale=0.9) for kind, spec in model.ratio_specs.items()
        },
    )
    return sy.ConditionalReweighter.from_model(
        replace(model, schema=Schema(features, 3), stages=stages, metadata=metadata)
    )


def fit_reweighters(rng, rows):
    source, target, options = make_sample(rng, 6_000, 0), make_sample(rng, 6_000, 1), {"n_replicas": 3}
    bins, trees = sy.HistogramClassifier(bins=3), LGBMClassifier(n_estimators=4, num_leaves=6, verbose=-1)
    two_stages = sy.ConditionalReweighter(z=["n"], x=["abs(eta)"], stage1=bins, stage2=LogisticRegression(), **options)
    two_stages.fit(source, target, source_weight="w")
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(source.select(["wp", "region", "w"]), file := Path(directory) / "source.parquet")
        binned = sy.Reweighter(features=["wp", "region"], missing=-999, classifier=bins, **options)
        binned.fit(sy.Dataset(file, weight="w", cut="w > 0.6"), target)
    totals = sy.Totals({"side": ["left", "right"] * 2, "tight": [False, False, True, True], "n": [5, 0, 7, 9]}, "n")
    by_weight = {"slope_up": sy.Variation(source_weight="w * (1 + 0.1 * tanh(eta))")}
    by_rows = {"other": sy.Variation(target=make_sample(rng, 2_000, 2))}
    other_totals = sy.Totals({"side": ["left", "right"], "n": [4, 7]}, "n")
    return {
        "varied": sy.ConditionalReweighter(
            "n", "eta", stage1=bins, stage2=sy.RatioClassifier("fast"), n_replicas=0
        ).fit(source, target, source_weight="w", variations=by_weight | by_rows),
        "varied-totals": sy.Reweighter(n_replicas=0).fit(
            source,
            sy.Margins({"side": {"left": 0.4, "right": 0.6}}),
            variations={"other": sy.Variation(target=other_totals)},
        ),
        "default": sy.Reweighter(features=["pt", "eta"], **options).fit(source, target),
        "every-column": sy.Reweighter(
            features=source.column_names[:-1], missing={"wp": -999}, classifier=trees, n_replicas=0
        ).fit(source, target),
        "two-stages": two_stages.with_stages("joint", name="tempered", stage2=sy.StageOptions(temperature=2)),
        "binned": binned,
        # Its source is the stored rows, so its weights show that they are still recognized.
        "seen": sy.Reweighter(features=["pt", "eta"], classifier=sy.HistogramClassifier(bins=12), **options).fit(
            rows, target
        ),
        "totals": sy.Reweighter(**options).fit(source, totals),
        "margins": sy.Reweighter(**options).fit(source, sy.Margins({"side": {"left": 0.4, "right": 0.6}, "pt": 33.0})),
        "by-hand": build_synthetic_model(rng),
    }


def main():
    directory, rng = RELEASED / f"format-{FORMAT}", np.random.default_rng(FORMAT)
    rows = make_sample(rng, 200, 0)
    for name, column in zip("abc", random_rows(rng, len(rows)).T, strict=True):
        rows = rows.append_column(name, [column])
    reweighters = fit_reweighters(rng, rows)
    directory.mkdir()
    pq.write_table(rows, directory / "rows.parquet")
    rows, columns = pq.read_table(directory / "rows.parquet"), {}
    for name, reweighter in reweighters.items():
        reweighter.save(directory / f"{name}.steelyard")
        loaded, last = sy.load(directory / f"{name}.steelyard"), reweighter.model_.n_replicas - 1
        outputs = [
            "",
            "/weight source",
            "/weight target",
            *[f"/replica {last}", f"/weight target {last}"] * (last >= 0),
            *(f"/variation {variation}" for variation in reweighter.variation_names_),
        ]
        for column in (f"{name}/{kind}{output}" for kind in reweighter.model_.ratio_specs for output in outputs):
            columns[column] = compute_stored_column(loaded, rows, column)
    pq.write_table(pa.table(columns), directory / "ratios.parquet", store_schema=False, write_statistics=False)


if __name__ == "__main__":
    main()
