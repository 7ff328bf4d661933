"""`steelyard fit` on more rows than it may hold. The full size needs 7 GB of disk."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import steelyard as sy
from bench.machine import run_command
from bench.reference.problems import PROBLEMS, compute_excess_loss

PROBLEM, NAMES = PROBLEMS["gaussian"], list("abcdef")
FILE_ROWS, IN_MEMORY_ROWS = 2_000_000, 10_000_000


def make_table(rows):
    return pa.table(dict(zip(NAMES, rows.T.astype(np.float32), strict=True)))


@pytest.fixture
def directory(tmp_path):
    """A temporary directory that is deleted afterwards, since it is too large for pytest to retain."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.long
def test_a_hundred_million_rows(record_metric, scale_rows, directory):
    n, files = scale_rows(100_000_000), {0: [], 1: []}
    for label, paths in files.items():
        for first in range(0, n, FILE_ROWS):
            paths.append(directory / f"{label}-{first:09}.parquet")
            sample = PROBLEM.sample(label, min(FILE_ROWS, n - first), np.random.default_rng([label, first]))
            pq.write_table(make_table(sample), paths[-1], use_dictionary=False, compression="none")
    out = directory / "out"
    flags = [f"--x={','.join(NAMES)}", f"--output={out}"]
    log, seconds, peak = run_command("fit", "--source", *files[0], "--target", *files[1], *flags)
    print(log)
    written = pq.ParquetFile(out / "weights.parquet").iter_batches(columns=["weight"])
    assert sum(batch["weight"].to_numpy().sum() for batch in written) == pytest.approx(n, rel=1e-5)

    first_rows = [pq.read_table(paths[: IN_MEMORY_ROWS // FILE_ROWS]) for paths in files.values()]
    in_memory = sy.Reweighter(n_replicas=0, verbose=False).fit(*first_rows)
    fresh = np.vstack([PROBLEM.sample(label, 500_000, np.random.default_rng([label, 1])) for label in files])
    streamed_error, in_memory_error = (
        compute_excess_loss(PROBLEM.log_ratio(fresh), fitted.log_ratio(make_table(fresh)))
        for fitted in (sy.load(out / "model.steelyard"), in_memory)
    )
    record_metric(
        f"`steelyard fit` on {n:,} rows a side x 6, in {seconds:.0f} s: peak memory in GB", peak / 1e9, max_value=2
    )
    description = f"The same: error over that of a fit on {len(first_rows[0]):,} rows a side in memory"
    record_metric(
        f"{description} ({1e6 * streamed_error:.1f} and {1e6 * in_memory_error:.1f} micronats)",
        streamed_error / in_memory_error,
        max_value=1,
    )
