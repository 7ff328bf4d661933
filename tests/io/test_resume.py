import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import steelyard as sy
from steelyard.apply.batch_weights import WeightJob
from steelyard.apply.run import apply_model

FILES = [f"{name}.parquet" for name in "abcd"]
OUTPUTS = ["out/{stem}.parquet", "out/all.parquet"]


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    return (
        sy.Reweighter(classifier=sy.HistogramClassifier(4))
        .fit({"x": rng.normal(0, 1, 400)}, {"x": rng.normal(1, 1, 400)})
        .model_
    )


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(FILES):  # the first has no rows
        pd.DataFrame({"x": np.linspace(-1, 2, 5 * number), "w": 2.0}).to_parquet(name)


@pytest.fixture
def run(model, monkeypatch):
    """A function that applies the model and returns the stems of the files that it computed.

    It raises `error` on reaching the file with the stem `stop`.
    """
    compute_result = WeightJob.compute_result

    def run_apply(out, *, stop=None, error=KeyboardInterrupt, files=FILES, model=model, **options):
        stems = {}

        def record_batch(self, batch, n_jobs):
            if batch.path.stem == stop:
                raise error
            stems[batch.path.stem] = None
            return compute_result(self, batch, n_jobs)

        monkeypatch.setattr(WeightJob, "compute_result", record_batch)
        try:
            run_apply.applied = apply_model(model, files, out, n_jobs=1, **options)
        except KeyboardInterrupt:
            assert stop
        return "".join(stems)

    return run_apply


def read_outputs(directory):
    return {path.name: pq.read_table(path).to_pydict() for path in Path(directory).iterdir()}


@pytest.mark.parametrize(("out", "recomputed"), [(OUTPUTS[0], "d"), (OUTPUTS[1], "cd")])
def test_resumed_run_matches_uninterrupted_run(run, out, recomputed):
    run(out.replace("out", "uninterrupted"), prior="w")
    uninterrupted = run.applied
    run(out, stop="d", prior="w")
    assert run(out, prior="w") == recomputed
    assert read_outputs("out") == read_outputs("uninterrupted")
    assert replace(run.applied, outputs=uninterrupted.outputs) == replace(uninterrupted, resumed=4 - len(recomputed))
    with pytest.raises(ValueError, match="exists"):  # a completed run cannot be resumed
        run(out, prior="w")


@pytest.mark.parametrize("out", OUTPUTS)
@pytest.mark.parametrize("change", ["model", "prior", "cut", "keep", "normalize", "scale", "define"])
def test_changed_model_or_option_invalidates_checkpoints(run, model, out, change):
    other = {
        "model": {"model": replace(model, ratio_specs={"joint": replace(model.ratio_specs["joint"], max_ratio=1.5)})},
        "prior": {"prior": 3},
        "cut": {"cut": "x > 1"},
        "keep": {"keep": "w"},
        "normalize": {"normalize": "target"},
        "scale": {"files": sy.Dataset(FILES, scale=2)},
        "define": {"define": {"v": "2 * w"}},
    }[change]
    options = {"prior": "v", "cut": "x > 0", "define": {"v": "w"}}
    run(out, stop="d", **options)
    if "{stem}" in out:
        with pytest.raises(ValueError, match="exists"):
            run(out, **options | other)
    assert run(out, overwrite=True, **options | other) == "abcd"
    assert not list(Path("out").glob(".*"))


def test_modified_input_or_output_is_recomputed(run):
    run(OUTPUTS[0], stop="d")
    pd.DataFrame({"x": [0.0]}).to_parquet("a.parquet")
    Path("out/c.parquet").write_text("the user's")
    with pytest.raises(ValueError, match="exists"):
        run(OUTPUTS[0])
    assert run(OUTPUTS[0], overwrite=True) == "acd"


def test_run_resumes_after_invalid_file_is_removed(run):
    pd.DataFrame({"x": np.zeros(1_000_000)}).to_parquet("b.parquet")  # a smaller failed run deletes its parts
    Path("d.parquet").write_bytes(pd.DataFrame({"x": ["text"]}).to_parquet())
    for out, recomputed in zip(OUTPUTS, ["", "c"], strict=True):
        with pytest.raises(ValueError, match=r"d\.parquet"):
            run(out)
        assert run(out, files=FILES[:3]) == recomputed


def test_run_resumes_after_empty_row(run):
    for name in "abc":
        Path(f"{name}.csv").write_text("x,w\n1,1\n" + ",\n" * (name == "b"))
    run(OUTPUTS[0], files="?.csv", stop="c")
    assert run(OUTPUTS[0], files="?.csv") == "c"
    assert [rows["selected"] for _, rows in sorted(read_outputs("out").items())] == [[True], [True, False], [True]]


@pytest.mark.parametrize(("files", "out"), [(FILES[1:2], OUTPUTS[1]), (FILES, OUTPUTS[0]), (FILES, OUTPUTS[1])])
def test_next_run_removes_temporary_files_of_killed_run(run, model, files, out):
    Path("model.pickle").write_bytes(pickle.dumps(model))
    code = (
        "import os, pickle, pyarrow.parquet as pq; from steelyard.apply.run import apply_model\n"
        "pq.ParquetWriter.write_table = lambda *_: os._exit(9)\n"
        f"apply_model(pickle.load(open('model.pickle', 'rb')), {files}, {out!r})"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 9
    assert list(Path("out").glob(".*.partial"))
    run(out, files=files)
    assert set(Path("out").iterdir()) == set(run.applied.outputs)
