import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from steelyard.cards.report_commands import run_closure

EXACT = "exp(0.3 * z + 0.3 * (x - 0.5 * z) - 0.09)"


def read_report(directory="out"):
    return json.loads(Path(directory, "report.json").read_text())


def test_closure_reads_ratio_from_expression_or_ratio_files(steelyard, files, samples):
    rows = samples[0].to_pandas()
    exact = np.prod([norm.pdf(v, 0.3) / norm.pdf(v) for v in (rows.z, rows.x - 0.5 * rows.z)], axis=0)
    pd.DataFrame({"sf": exact}).to_csv("theirs.csv", index=False)
    command = f"closure {files} --z z --cut z>-2 --strict --overwrite -o out"
    assert steelyard(command, ["--ratio", EXACT]).status == 0
    inline = read_report()["features"]["x"]["after"]["ks"]
    assert steelyard(command, "--ratio sf --ratio-files theirs.csv").status == 0
    assert read_report()["features"]["x"]["after"]["ks"] == pytest.approx(inline)
    assert steelyard(command, "--ratio 1/sf --ratio-files theirs.csv").status == 3
    assert "--ratio-files needs --ratio" in steelyard(command, "--ratio-files theirs.csv").get_error_message()


def test_fit_card_configures_report_and_closure(steelyard, files):
    Path("run.yml").write_text("classifier: histogram\nfriends: csv\nreport: {units: {x: GeV}, bins: 7}")
    assert steelyard("fit run.yml", files, ["--label", "x=Muon pT"], "-o fit").status == 0
    assert steelyard("report fit/model.steelyard fit/card.yml --bins 5 -o again").status == 0
    run_closure("fit/card.yml", "theirs", ratio="ratio", ratio_files="fit/weights.parquet")
    for directory in ("fit", "again", "theirs"):
        assert all(text in Path(directory, "report.json").read_text() for text in ("Muon pT", "GeV"))
    fit, again, external = (
        read_report(directory)["features"]["x"]["after"] for directory in ("fit", "again", "theirs")
    )
    assert again["ndf"] < fit["ndf"] <= 7
    assert external["ks"] == pytest.approx(fit["ks"])
    assert "holds a model" in steelyard("closure fit/card.yml --overwrite -o fit").get_error_message()


def test_export_selects_format_by_extension(steelyard, model):
    assert "cannot tell the format" in steelyard("export", model, "--kind joint -o new/c.txt").get_error_message()
    assert (
        "--float32 does not apply" in steelyard("export", model, "--kind joint --float32 -o d.hpp").get_error_message()
    )
    assert not Path("new").exists()
    assert steelyard("export", model, "--kind joint -o c.hpp").status == 0
    assert "namespace c" in Path("c.hpp").read_text()
    pytest.importorskip("correctionlib")
    assert steelyard("export", model, "--kind joint -o c.json").status == 0
    assert '"schema_version"' in Path("c.json").read_text()
