"""Cards whose samples are subsampled."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import steelyard as sy
from steelyard.io.selection import ColumnSelection

ROW_COUNT = 6_000


@pytest.fixture
def target(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    for name, shift in (("source", 0.0), ("target", 0.3)):
        z = rng.normal(shift, 1, ROW_COUNT)
        frame = pd.DataFrame({"z": z, "x": rng.normal(z / 2 + shift), "spectator": rng.random(ROW_COUNT)})
        frame.to_parquet(f"{name}.parquet")
    return frame


@pytest.mark.parametrize(
    ("kind", "write_replicas", "expected_pass_count"),
    [("joint", False, 6), ("conditional", False, 5), ("conditional", True, 6), ("joint", True, 7)],
)
def test_pass_count_of_a_two_stage_card(target, monkeypatch, kind, write_replicas, expected_pass_count):
    passes = []
    decode_batches = ColumnSelection.decode_batches

    def record_pass(selection, files, *arguments, **options):
        passes.extend(files)
        return decode_batches(selection, files, *arguments, **options)

    monkeypatch.setattr(ColumnSelection, "decode_batches", record_pass)
    options = {"z": "z", "x": "x", "spectators": "spectator", "classifier": "fast", "friends": "parquet"}
    run = sy.run_card(
        None,
        "out",
        source="source.parquet",
        target="target.parquet",
        kind=kind,
        subsample_size=500,
        write_replicas=write_replicas,
        **options,
    )
    assert len(passes) == expected_pass_count
    if kind == "joint":
        histogram = run.report.features["spectator"].histograms["target"]
        counts, _ = np.histogram(target.spectator, histogram.edges)
        assert_allclose(histogram.values() / histogram.sums.sum(), counts / ROW_COUNT)
