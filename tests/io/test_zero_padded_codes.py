import numpy as np
import pandas as pd
import pytest

import steelyard as sy
from steelyard.io.margins import read_margins

SOURCE = pd.DataFrame({"state": ["06", "12", "36"] * 400})
TARGET = pd.DataFrame({"state": ["06", "06", "06", "12", "36"] * 400})
COUNTS = "state,n\n06,600\n12,200\n36,200\n"


@pytest.mark.parametrize("source_format", ["frame", "categorical", "parquet", "csv", "declared csv"])
@pytest.mark.parametrize("target_format", ["frame", "csv", "totals csv", "counts csv", "margins", "margins csv"])
def test_zero_padded_code_matches_across_formats(write, source_format, target_format):
    source_csv = write("source.csv", SOURCE.to_csv(index=False))
    sources = {
        "frame": SOURCE,
        "categorical": SOURCE.astype("category"),
        "parquet": sy.Dataset(write("source.parquet", SOURCE)),
        "csv": sy.Dataset(source_csv),
        "declared csv": sy.Dataset(source_csv, csv={"text": "state"}),
    }
    margins_csv = write("margins.csv", "feature,category,value\nstate,06,0.6\nstate,12,0.2\nstate,36,0.2\n")
    targets = {
        "frame": TARGET,
        "csv": sy.Dataset(write("target.csv", TARGET.to_csv(index=False))),
        "totals csv": sy.Totals(sy.Dataset(write("counts.csv", COUNTS)), "n"),
        "counts csv": sy.Dataset("counts.csv", weight="n"),
        "margins": sy.Margins({"state": {"06": 0.6, "12": 0.2, "36": 0.2}}),
        "margins csv": read_margins(margins_csv),
    }
    reweighter = sy.Reweighter(["state"], n_replicas=0)
    weights = reweighter.fit(sources[source_format], targets[target_format]).source_weights()
    assert np.average(SOURCE["state"] == "06", weights=weights) == pytest.approx(0.6, abs=0.02)


def test_zero_padded_numbers_are_numeric_with_numeric_target(write):
    source = sy.Dataset(write("source.csv", "month\n" + "01\n09\n12\n" * 400))
    weights = sy.Reweighter(n_replicas=0).fit(source, sy.Margins({"month": 9.0})).source_weights()
    assert np.average([1, 9, 12] * 400, weights=weights) == pytest.approx(9.0, rel=1e-4)
