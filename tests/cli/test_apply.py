import errno
import os
import subprocess
import sys
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import uproot
from distributed import Client, LocalCluster, WorkerPlugin

import steelyard as sy


def read_output(path):
    if path.endswith(".root"):
        with uproot.open(path) as file:
            return file["weights"].arrays(library="np") | {"kind": [file["weights"].title.removeprefix("kind=")]}
    if path.endswith(".parquet"):
        return pq.read_table(path).to_pydict() | {"kind": [pq.read_schema(path).metadata[b"steelyard.kind"].decode()]}
    return pyarrow.csv.read_csv(path).to_pydict()


def list_files():
    return sorted(str(path) for path in Path().rglob("*"))


@pytest.mark.parametrize("output", ["out.parquet", "out.root", "new/out.csv.gz"])
def test_input_and_output_formats_preserve_rows(steelyard, model, reweighter, samples, output):
    rows = samples[0]
    pq.write_table(rows[:500], "a.parquet")
    with uproot.recreate("b.root") as file:
        file["Events"] = {name: rows[name][500:1000].to_numpy() for name in reversed(rows.column_names)}
    rows[1000:].to_pandas().to_csv("c.csv", sep=";")
    Path("inputs.yml").write_text("source: {files: [a.parquet, b.root, c.csv], batch_size: 100}")
    result = steelyard("apply", model, "inputs.yml --kind conditional --keep event -j 3 -o", output)
    assert (result.status, "1,500 rows" in result.out) == (0, True)
    written = read_output(output)
    np.testing.assert_array_equal(written["ratio"], reweighter.ratio(rows, kind="conditional"))
    np.testing.assert_array_equal(written["weight"], sy.load(model).weights(rows, "w", kind="conditional"))
    assert list(written["event"]) == rows["event"].to_pylist()  # above 2^53
    assert set(written["kind"]) == {"conditional"}


def test_cut_and_prior_expression_with_one_output_per_input(steelyard, model, reweighter, samples):
    flags = "--kind joint --cut z>0 --prior w*2 --normalize target --keep w -o out/{stem}.parquet"
    assert steelyard("apply", model, "mc.parquet data.parquet", flags).status == 0
    for name, rows in zip(("mc", "data"), samples, strict=True):
        written, passes = read_output(f"out/{name}.parquet"), rows["z"].to_numpy() > 0
        weights = sy.load(model).weights(rows, 2 * rows["w"].to_numpy(), "target", kind="joint")
        np.testing.assert_array_equal(written["weight"], np.where(passes, weights, 0))
        np.testing.assert_array_equal(np.isfinite(written["ratio"]), passes)
        assert (written["selected"], written["w"]) == (passes.tolist(), rows["w"].to_pylist())


def test_out_of_range_rows_are_reported_and_unknown_values_require_flag(steelyard, model):
    pq.write_table(pa.table({"z": [0, 1e30, -np.inf, np.nan], "x": [0, 0, 1e9, 0], "weight": [7] * 4}), "far.parquet")
    command = f"apply {model} far.parquet --kind joint --prior 1 --keep weight -o out.parquet"
    assert all(part in steelyard(command).get_error_message() for part in ("column 'z'", "row 2", "--unknown one"))
    result = steelyard(command, "--unknown one")
    assert "2 rows are outside the training range" in result.out
    assert "2 rows have a value with no learned ratio" in result.out
    assert all(0 < ratio < 40 for ratio in read_output("out.parquet")["ratio"])
    assert read_output("out.parquet")["ratio"][2:] == [1, 1]
    assert read_output("out.parquet")["input_weight"] == [7] * 4


def test_keep_unifies_signed_and_unsigned_columns(steelyard, model):
    for name, event in (("a", 5), ("b", 2**63 + 1), ("c", -1)):
        Path(f"{name}.csv").write_text(f"z,w,event\n0,1,{event}\n")
    assert steelyard("apply", model, "a.csv b.csv --kind marginal --keep event -o out.parquet").status == 0
    assert read_output("out.parquet")["event"] == [5, 2**63 + 1]
    result = steelyard("apply", model, "b.csv c.csv --kind marginal --keep event -o bad.parquet")
    assert "c.csv: column 'event' must become uint64" in result.get_error_message()


def test_marginal_needs_only_z_and_empty_input_gives_empty_output(steelyard, model):
    Path("none.csv").write_text("z,w\n")
    assert steelyard("apply", model, "none.csv --kind marginal --keep z -o out.parquet").status == 0
    assert read_output("out.parquet") == {"ratio": [], "weight": [], "z": [], "kind": ["marginal"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mc.parquet -o out.csv", "--kind is required"),
        ("mc.parquet --kind both -o out.csv", "one of 'joint', 'conditional', 'marginal'"),
        ("mc.parquet --kind joint -o mc.parquet --overwrite", "is an input"),
        ("mc.parquet --kind joint -o {stem}.parquet --overwrite", "is an input"),
        ("mc.parquet --kind joint -o data.parquet", "--overwrite"),
        ("mc.parquet --kind joint -o out.xlsx", "must end in"),
        ("mc.parquet --kind joint --keep evnt -o out.csv", "did you mean 'event'"),
        ("mc.parquet bare.csv --kind joint -o out.csv", "--prior 1"),
        ("mc.parquet gap.csv --kind joint -o out.csv", "gap.csv: prior (column 'w') must be finite, got nan in row 1"),
        ("mc.parquet --kind joint -j 0 -o out.csv", "a number of cores"),
    ],
)
def test_invalid_input_is_rejected_without_output(steelyard, model, arguments, message):
    Path("bare.csv").write_text("z,x\n1,2\n")
    Path("gap.csv").write_text("z,x,w\n1,2,3\n1,2,\n")
    before = list_files()
    assert message in steelyard("apply", model, arguments).get_error_message()
    assert list_files() == before


def test_full_disk_preserves_previous_output(steelyard, model, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out.parquet").write_text("earlier")
    before = list_files()
    monkeypatch.setattr(pq.ParquetWriter, "write_table", raise_disk_full)
    result = steelyard("apply", model, "mc.parquet --kind joint --overwrite -o out.parquet")
    assert (result.status, "No space left" in result.err) == (1, True)
    assert (list_files(), Path("out.parquet").read_text()) == (before, "earlier")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGKILL"])
def test_killed_run_writes_no_final_file(steelyard, model, stop):
    code = (
        "import os, signal, time, pyarrow.parquet as pq; from steelyard.cli.main import main\n"
        f"pq.ParquetWriter.write_table = lambda *_: (os.kill(os.getpid(), signal.{stop}), time.sleep(60))\n"
        f"main('apply {model} mc.parquet --kind joint -o out/w.parquet'.split())"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode in (143, -9)
    suffixes = [path.suffix for path in Path("out").iterdir()]
    assert suffixes == ([] if stop == "SIGTERM" else [".partial"])


def test_exported_onnx_matches_ratio(steelyard, model, reweighter, samples):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert steelyard("export", model, "--kind conditional -o ratio.onnx").status == 0
    rows = np.column_stack([samples[0]["z"], samples[0]["x"]])
    ratio = onnxruntime.InferenceSession("ratio.onnx").run(None, {"features": rows})[0]
    np.testing.assert_allclose(ratio.ravel(), reweighter.ratio(samples[0], kind="conditional"), rtol=1e-6)
    assert "is an input" in steelyard("export", model, "--kind joint --overwrite -o", model).get_error_message()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path_factory.mktemp("dask")}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as local:
        yield local


def test_cluster_output_is_unchanged_by_worker_loss(steelyard, model, cluster, samples, tmp_path):
    marker = tmp_path / "killed"

    class KillFirstWorker(WorkerPlugin):
        """The first worker to start on its second file dies with that file half written."""

        def setup(self, worker):
            write, calls = pa.ipc.RecordBatchStreamWriter.write_batch, []

            def write_or_exit(*arguments):
                write(*arguments)
                calls.append(None)
                if len(calls) == 2 and not marker.exists():
                    marker.touch()
                    os._exit(1)

            pa.ipc.RecordBatchStreamWriter.write_batch = write_or_exit

    for part in range(6):
        pq.write_table(samples[0][250 * part : 250 * (part + 1)], f"part{part}.parquet")
    with Client(cluster) as client:
        client.register_plugin(KillFirstWorker())
        worker_directories = client.run(os.getcwd).values()  # a worker that is restarted gets the test's directory
    command = f"apply {model} part*.parquet --kind joint --keep event --cut x<1"
    local = steelyard(command, "-o here/all.csv")
    remote = steelyard(command, "-o there/all.csv --scheduler", cluster.scheduler_address)
    assert marker.exists()
    assert not any(Path(directory, "there").exists() for directory in worker_directories)
    assert remote.out == local.out.replace("here", "there"), remote.err
    assert Path("there/all.csv").read_bytes() == Path("here/all.csv").read_bytes()
    assert steelyard(command, "-o there/{stem}.root --scheduler", cluster.scheduler_address).status == 0
    assert sorted(path.name for path in Path("there").iterdir()) == ["all.csv", *(f"part{i}.root" for i in range(6))]
    np.testing.assert_array_equal(
        read_output("there/part5.root")["weight"], read_output("here/all.csv")["weight"][1250:]
    )


def test_folds_and_replicas_run_on_cluster(steelyard, files, cluster):
    command = f"fit {files} --classifier histogram --replicas 2"
    with Client(cluster) as client:
        client.wait_for_workers(2)  # another test kills one, and joblib sends nothing to a cluster of one
        before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        assert steelyard(command, "-o there --scheduler", cluster.scheduler_address).status == 0
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > before
    assert steelyard(command, "-o here").status == 0
    assert pq.read_table("there/weights.parquet") == pq.read_table("here/weights.parquet")
    rows = pq.read_table("mc.parquet")
    np.testing.assert_array_equal(
        *(sy.load(f"{run}/model.steelyard").replica_ratios(rows) for run in ("here", "there"))
    )


def test_dask_collections_stay_lazy_and_reduce_on_cluster(reweighter, samples, cluster):
    full_frame = samples[1].to_pandas()
    expected = reweighter.weights(full_frame, "w", kind="joint")
    with Client(cluster):
        frame = dd.from_pandas(full_frame, npartitions=4)
        frame["weight"] = reweighter.weights(frame, "w", kind="joint")
        np.testing.assert_array_equal(frame["weight"].compute(), expected)
        arrays = {name: da.from_array(full_frame[name].to_numpy(), 400) for name in full_frame}
        np.testing.assert_array_equal(reweighter.weights(arrays, "w", kind="joint").compute(), expected)
        filled = sy.histograms(frame, "weight", features=["x"], bins=8)
    np.testing.assert_allclose(filled.values[0], np.histogram(full_frame["x"], 8, weights=expected)[0])


def test_export_lists_columns_of_each_input(steelyard):
    pytest.importorskip("onnxruntime")
    rows = {"zone": np.array(["EB", "EE"] * 50), "pt": np.arange(100.0)}
    sy.Reweighter(classifier=sy.HistogramClassifier(2)).fit(rows, rows).save("m.steelyard")
    assert "  columns: pt\n  columns of the input 'text': zone\n" in steelyard("export m.steelyard -o m.onnx").out
