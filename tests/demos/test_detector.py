import logging
import re
from pathlib import Path

import pytest

import steelyard as sy
from steelyard.cards import estimator
from steelyard.demos import detector


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_demo_applies_conditional_ratio_and_writes_outputs_atomically(steelyard, monkeypatch, caplog):
    monkeypatch.setattr(estimator, "make_classifier", lambda *_: sy.RatioClassifier(effort="fast"))
    caplog.set_level(logging.INFO, "steelyard")
    messages = []
    detector.run_demo(Path("demo"), messages.append, row_count=1500)
    output = "\n".join(messages)
    assert caplog.text
    assert ".partial" not in output + caplog.text
    assert list(Path("demo/plots").glob("*.png"))
    unweighted, conditional, joint = (
        float(re.search(rf"^{label} +([\d.]+)", output, re.M)[1])
        for label in ("simulation", ".* conditional ratio", ".* joint ratio")
    )
    assert abs(conditional - unweighted) < abs(joint - unweighted) / 2  # the mean pile-up, which is in z

    monkeypatch.setattr(estimator, "make_classifier", lambda *_: sy.HistogramClassifier(2))
    assert steelyard("fit demo/card.yml --no-preserve-z -o again").status == 0

    Path("demo/demo.yml").write_text("# edited")
    assert "not written by an unmodified demo" in steelyard("demo -o demo").get_error_message()
    before = read_files("demo")
    monkeypatch.setattr(detector, "closure", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        steelyard("demo -o demo --overwrite --debug")
    assert read_files("demo") == before
