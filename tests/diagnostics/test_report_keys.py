"""The keys of report.json are a format: released keys stay, whatever the Python names."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np

import steelyard as sy
from steelyard.diagnostics.report_keys import RECORD_KEYS, REPORT_KEYS


def list_key_paths(value, prefix=""):
    if isinstance(value, dict):
        return {
            path
            for key, item in value.items()
            for path in [f"{prefix}/{key}", *list_key_paths(item, f"{prefix}/{key}")]
        }
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    return set()


def make_report_keys():
    """The key paths of a failing two-stage report, which has a record of every type."""
    rng = np.random.default_rng(0)
    source, target = ({name: rng.normal(shift, 1 + shift, 6_000) for name in "zx"} for shift in (0, 0.6))
    source["run"], target["run"] = rng.integers(10, size=(2, 6_000))
    target["run"][target["x"] > 2.5] = 3
    bins = sy.HistogramClassifier(2)
    reweighter = sy.ConditionalReweighter(["z"], ["x"], stage1=bins, stage2=bins, balance="means").fit(source, target)
    return list_key_paths(reweighter.report(source, target, kind="joint", spectators=["run"]).to_dict())


def test_released_keys_are_written():
    released = json.loads(Path(__file__).with_name("report-keys-0.2.0.json").read_text())
    assert set(released) <= make_report_keys()


def test_every_attribute_has_a_key():
    for cls, attribute_by_key in {**RECORD_KEYS, sy.ClosureReport: REPORT_KEYS}.items():
        assert {field.name for field in fields(cls)} <= set(attribute_by_key.values()), cls


def test_frame_columns_are_the_keys_of_a_comparison():
    source, target = np.random.default_rng(0).normal(size=(2, 200))
    report = sy.closure({"x": source}, {"x": target})
    row = report.to_frame().loc["x"]
    assert row["least_p_value"] == report.features["x"].after.min_p_value
    assert set(report.to_dict()["features"]["x"]["after"]) <= set(row.index)
