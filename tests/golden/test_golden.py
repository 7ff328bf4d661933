"""Golden masters: the results of seeded fits, reports and commands, so that a refactoring can show that it keeps them.

They detect change; other tests check correctness. Whole arrays are compared, but no wording of a message.

Portable mode, the default, compares with `stored/` at tolerances that allow for other processors and library
versions. It omits results that a discrete decision near a threshold can change. After a deliberate change,
regenerate the files (`-k NAME` selects cases), and give the reason in the commit:

    STEELYARD_UPDATE_GOLDEN=1 make test TESTS=tests/golden

Exact mode compares every result bit for bit with a directory written on the same machine, with the same libraries
and thread count. Run the first command before a refactoring, and the second after each step:

    STEELYARD_EXACT_GOLDEN=build/golden STEELYARD_UPDATE_GOLDEN=1 make test TESTS=tests/golden
    STEELYARD_EXACT_GOLDEN=build/golden make test TESTS=tests/golden
"""

import json
from pathlib import Path

import boost_histogram as bh
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from steelyard.cli.main import main
from tests.golden.masters import assert_matches_master

# The first pattern that occurs in a key gives its tolerance, and None restricts the key to exact mode.
SENSITIVE = {
    # Matching z trains a float32 learner, and a change of BLAS kernel can move a KS distance by 0.03.
    r"^conditional_report\.": None,
    # These come from searches for the best split.
    r"\.(differences|differences_before|regions|joint_region)\b": None,
    r"\.auc(_before)?\.p_value": None,
    r"\.(auc|auc_before|drivers)\.": 0.02,
}
CLOSED_FORM = {**SENSITIVE, "": 1e-9}
ITERATIVE = {**SENSITIVE, r"replica|templates|\.band\b": 1e-4, "": 1e-5}
FLOAT32 = {r"report\.|replica_weights|templates": None, "": 0.1}

FEATURES = ["z", "x", "era"]
TWO_STAGE_KINDS = ["joint", "marginal", "conditional"]
EDGES = [-9, -1, 0, 0.5, 1.5, 9]


def generate_sample(row_count, shift, seed):
    """Generate rows whose numbers are rounded, so that their bits are the same on every processor."""
    rng = np.random.default_rng(seed)
    z = rng.normal(shift, 1, row_count)
    x = rng.normal(0.5 * z + shift, 1 + shift / 2)
    columns = {
        "z": z,
        "x": x,
        "era": rng.choice(["B", "C", "D"], row_count, p=[0.3 + shift / 3, 0.3, 0.4 - shift / 3]),
        "partial": np.where(rng.random(row_count) < 0.1 + shift / 4, np.nan, rng.normal(shift, 1, row_count)),
        "coded": np.where(rng.random(row_count) < 0.2, -999, rng.normal(shift, 1, row_count)),
        "y": rng.normal(z + x**2 / 4, 0.5),
        "event": seed * 1_000_000 + np.sort(rng.integers(0, row_count // 2, row_count)),
        "w": rng.choice([1.0, 1.5, 2.25], row_count),
        "signed": rng.choice([-1.0, 1.0, 2.0], row_count, p=[0.1, 0.6, 0.3]),
    }
    return pd.DataFrame(columns).round(6)


SOURCE = generate_sample(1200, 0.0, seed=1)
TARGET = generate_sample(1000, 0.4, seed=2)
UNSEEN = generate_sample(80, 0.0, seed=3)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def remove_wording(report):
    """Return the contents of report.json without its sentences and its record of the run."""
    results = {key: value for key, value in report.items() if key not in ("findings", "record")}
    results["graded_findings"] = [finding["level"] for finding in report["graded_findings"]]
    return results


def read_report(path):
    return remove_wording(json.loads(Path(path).read_text()))


def read_columns(path):
    return pq.read_table(path).to_pydict()


def write_sample(sample, path):
    sample.to_parquet(path, row_group_size=700)


def run_command(arguments):
    assert main(arguments.split()) == 0


def collect_templates(templates):
    return {name: getattr(templates, name) for name in ("edges", "nominal", "squares", "covariance", "up", "down")}


def collect_fit(reweighter, weight, kinds=("joint",)):
    """Return the source's weights, the deployed model's weights and replicas, and the counts of the fit."""
    summary = reweighter.fit_summary_
    results = {"summary": {name: getattr(summary, name) for name in ("n_rows", "effective_rows", "n_replicas")}}
    for kind in kinds:
        results[kind] = {
            "source_ratio": reweighter.source_ratio(kind=kind),
            "weights": reweighter.weights(UNSEEN, weight, kind=kind),
        }
    results["target_yield_weights"] = reweighter.weights(UNSEEN, weight, kind="joint", normalize="target")
    if summary.n_replicas:
        results["replica_weights"] = reweighter.replica_weights(UNSEEN[:10], weight, kind=kinds[-1])
        templates = reweighter.templates(UNSEEN, "y", EDGES, prior=weight, kind=kinds[-1])
        results["templates"] = collect_templates(templates)
    return results


def create_two_stage_reweighter(classifier, x=("x", "era"), **options):
    return sy.ConditionalReweighter(["z"], list(x), stage1=classifier, stage2=classifier, **options)


def create_logistic_classifier():
    return LogisticRegression(tol=1e-10, solver="newton-cholesky")


# Each case has a reweighter, the source's weight column and the tolerances. `preserve_z` trains a float32 learner.
FITS = {
    "histogram": (sy.Reweighter(FEATURES, classifier=sy.HistogramClassifier(3)), "signed", CLOSED_FORM),
    "histogram_missing_events": (
        sy.Reweighter(["partial", "coded"], classifier=sy.HistogramClassifier(3), missing=[-999], event_id="event"),
        "w",
        CLOSED_FORM,
    ),
    "histogram_two_stages": (
        create_two_stage_reweighter(sy.HistogramClassifier(3), max_ratio=2.5, preserve_z=False),
        "signed",
        CLOSED_FORM,
    ),
    "logistic_balanced": (
        sy.Reweighter(FEATURES, classifier=create_logistic_classifier(), balance=["means", "y"], n_replicas=8),
        "w",
        ITERATIVE,
    ),
    "logistic_two_stages": (
        create_two_stage_reweighter(create_logistic_classifier(), strategy="non-amortized", preserve_z=False),
        "w",
        ITERATIVE,
    ),
    "fast": (sy.Reweighter([*FEATURES, "partial"], classifier=sy.RatioClassifier("fast")), "w", FLOAT32),
    "fast_two_stages": (create_two_stage_reweighter(sy.RatioClassifier("fast")), "signed", FLOAT32),
    "default": (sy.Reweighter(FEATURES), "w", FLOAT32),
    "default_two_stages": (create_two_stage_reweighter(None, ["x", "partial"], event_id="event"), "signed", FLOAT32),
}


@pytest.mark.parametrize("name", FITS)
def test_fit_and_report(name):
    reweighter, weight, tolerances = FITS[name]
    kinds = ["joint"] if isinstance(reweighter, sy.Reweighter) else TWO_STAGE_KINDS
    weights = {"source_weight": weight, "target_weight": "w"}
    reweighter.fit(SOURCE, TARGET, **weights)
    results = collect_fit(reweighter, weight, kinds)
    report = reweighter.report(SOURCE, TARGET, kind="joint", spectators="y", bins=8, **weights)
    results["report"] = remove_wording(report.to_dict())
    if "conditional" in kinds:
        report = reweighter.report(SOURCE, TARGET, kind="conditional", bins=8, **weights)
        results["conditional_report"] = remove_wording(report.to_dict())
    assert_matches_master(name, results, tolerances)


def test_strong_shift():
    """The deployed stages get a tilt, and Stage 2 has very uneven weights. The ratios vary by instruction set."""
    reweighter = create_two_stage_reweighter(None, n_replicas=4).fit(SOURCE, generate_sample(1000, 1.1, seed=6))
    results = collect_fit(reweighter, "w", TWO_STAGE_KINDS)
    assert_matches_master("strong_shift", results, {"^summary": 1e-9, "": None})


def test_closure_of_precomputed_ratios():
    ratio = (1 + 0.3 * SOURCE.z + 0.1 * SOURCE.x).clip(0.1).round(6).to_numpy()
    gapped_source = SOURCE[SOURCE.x < 1.5]
    reports = {
        "corrected": sy.closure(SOURCE, TARGET, ratio=ratio, source_weight="signed", features=[*FEATURES, "partial"]),
        "uncovered": sy.closure(gapped_source, TARGET, features=["z", "x"], event_id="event", bins=8),
    }
    assert_matches_master(
        "closure", {name: remove_wording(each.to_dict()) for name, each in reports.items()}, CLOSED_FORM
    )


def test_verdicts_across_thresholds():
    """Each offset moves the p-values a little, so that a change of a verdict's threshold changes some severity."""
    source, target = SOURCE[["z"]][:600], SOURCE[["z"]][600:]
    results = {}
    for offset in np.arange(0, 24) / 64:
        report = remove_wording(sy.closure(source, target + offset, bins=8).to_dict())
        results[f"offset {offset}"] = [report["verdict"], *report["graded_findings"]]
    assert_matches_master("verdicts", results, CLOSED_FORM)


def test_shared_template_variations():
    reweighter = sy.Reweighter(["z", "x"], classifier=sy.HistogramClassifier(3)).fit(SOURCE, TARGET, source_weight="w")
    regions = [reweighter.templates(rows, "y", EDGES, prior="w", normalize="target") for rows in (SOURCE, UNSEEN)]
    shared = sy.share_variations(*regions, name="shape")
    assert_matches_master("templates", {"regions": [collect_templates(each) for each in shared]}, CLOSED_FORM)


def create_totals():
    bands = pd.cut(TARGET.z, [-9, -0.5, 0.5, 9])
    return sy.Totals(TARGET.groupby(["era", bands], observed=True).size().reset_index(name="n"), "n")


def create_margins():
    return sy.Margins({"era": {"B": 450, "C": 300, "D": 250}, "z": 0.3, "partial": 0.2, "x > 1": 0.3})


def create_histogram():
    axis = bh.axis.Regular(6, -2, 2)
    return bh.Histogram(axis).fill(TARGET.z, weight=TARGET.w)


EXACT_TARGETS = {"totals": (create_totals, None), "margins": (create_margins, None), "bins": (create_histogram, ["z"])}


@pytest.mark.parametrize("name", EXACT_TARGETS)
def test_exact_target(name):
    create_target, features = EXACT_TARGETS[name]
    target = create_target()
    reweighter = sy.Reweighter(features).fit(SOURCE, target, source_weight="w")
    results = collect_fit(reweighter, "w")
    results["report"] = remove_wording(reweighter.report(SOURCE, target, source_weight="w", bins=8).to_dict())
    results["mean"] = collect_estimate(sy.estimate_mean(SOURCE, target, "y", features=features, source_weight="w"))
    # Against margins every correlation matches, so rounding selects the pair with the largest difference.
    tolerances = {r"^report\.correlation\.": None, **ITERATIVE} if name == "margins" else CLOSED_FORM
    assert_matches_master(f"exact_{name}", results, tolerances)


def collect_estimate(estimate):
    results = {name: getattr(estimate, name) for name in ("value", "stderr", "dof", "effective_rows", "unreached")}
    return {**results, "interval": estimate.interval()}


def test_mean_over_target_rows():
    binned = sy.Reweighter(classifier=sy.HistogramClassifier(3), event_id="event")
    results = {
        name: collect_estimate(
            sy.estimate_mean(SOURCE, TARGET, "y", features=FEATURES, source_weight="w", reweighter=each)
        )
        for name, each in {"default": None, "histogram": binned}.items()
    }
    # The outcome's regression includes boosted trees, whatever the reweighter is.
    assert_matches_master("mean", results, {"dof": 0.1, "stderr": 0.002, "": 0.01})


DATASETS_CARD = """
source:
  weight: w * (1 + 0.125 * abs(z))
  datasets:
    - {name: first, files: source_0.parquet, scale: 900, sum_of_weights: w}
    - {name: second, files: source_1.parquet, scale: 0.5, define: {x: 1.0625 * x}}
target:
  - {name: data, files: target.parquet}
  - {name: background, files: unseen.parquet, scale: 0.25, subtract: true}
cut: x > -2.5
z: [z]
x: [x, era]
spectators: [y]
kind: joint
classifier: histogram
normalize: target
preserve_z: false
replicas: 0
keep: [event]
stage1: {parameters: {bins: 6}, max_factor: 1.5}
stage2: {parameters: {bins: 3}, max_factor: 2, shrink: 0.2, temperatures: [2]}
validation: {central: abs(z) < 1}
report: {bins: 8}
"""


def test_card_with_several_datasets():
    samples = {"source_0": SOURCE[:700], "source_1": SOURCE[700:], "target": TARGET, "unseen": UNSEEN}
    for name, sample in samples.items():
        write_sample(sample, f"{name}.parquet")
    Path("card.yml").write_text(DATASETS_CARD)
    run_command("fit card.yml -o run")
    run_command("apply run/model.steelyard unseen.parquet --kind conditional --cut z<1 -o applied.parquet")
    results = {
        "fit": read_columns("run/weights.parquet"),
        "report": read_report("run/report.json"),
        "validation": read_report("run/validation.central.report.json"),
        "apply": read_columns("applied.parquet"),
    }
    assert_matches_master("card_datasets", results, CLOSED_FORM)


OBJECTS_CARD = """
source: {files: source.parquet, weight: w}
target: target.parquet
objects: Muon
cut: Muon_x > -2
z: [pileup]
x: [Muon_x]
kind: joint
classifier: histogram
preserve_z: false
replicas: 4
write_replicas: true
stage1: {parameters: {bins: 3}}
stage2: {parameters: {bins: 3}}
report: {bins: 8}
"""


def write_events(sample, path):
    """Write events of 0 to 3 objects, which take `Muon_x` from the rows of `sample`."""
    object_counts = np.resize([1, 2, 0, 3, 2], len(sample) // 2)
    offsets = np.concatenate([[0], np.cumsum(object_counts)])
    events = sample[: len(object_counts)]
    muons = pa.ListArray.from_arrays(offsets, sample.x.to_numpy()[::-1])
    pq.write_table(pa.table({"pileup": events.z, "w": events.w, "Muon_x": muons}), path)


def test_card_with_objects():
    for name, sample in {"source": SOURCE, "target": TARGET, "unseen": UNSEEN}.items():
        write_events(sample, f"{name}.parquet")
    Path("card.yml").write_text(OBJECTS_CARD)
    run_command("fit card.yml -o run")
    run_command("apply run/model.steelyard unseen.parquet --replicas -o applied.parquet")
    results = {
        "fit": read_columns("run/weights.parquet"),
        "report": read_report("run/report.json"),
        "apply": read_columns("applied.parquet"),
    }
    assert_matches_master("card_objects", results, CLOSED_FORM)


LARGE_FITS = {
    "large_histogram": (sy.Reweighter(FEATURES, classifier=sy.HistogramClassifier(3)), CLOSED_FORM),
    "large_logistic_two_stages": (
        create_two_stage_reweighter(create_logistic_classifier(), n_replicas=8, preserve_z=False),
        ITERATIVE,
    ),
}


@pytest.mark.parametrize("name", LARGE_FITS)
def test_subsampled_fit_and_report(name):
    reweighter, tolerances = LARGE_FITS[name]
    write_sample(generate_sample(3000, 0.0, seed=4), "source.parquet")
    write_sample(generate_sample(2500, 0.4, seed=5), "target.parquet")
    source, target = sy.Dataset("source.parquet", weight="w"), sy.Dataset("target.parquet")
    reweighter.set_params(subsample_size=1000).fit(source, target)
    results = collect_fit(reweighter, "w")
    results["report"] = remove_wording(reweighter.report(source, target, kind="joint", bins=8).to_dict())
    assert_matches_master(name, results, tolerances)
