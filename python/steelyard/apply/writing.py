"""Writing of a job's outputs, locally or on a Dask cluster, with resumption after an interruption.

A checkpoint is the result of one input file. It is complete if it has a manifest with the fingerprint of its data file.
Manifests are in a hidden directory beside the output. Their name is a hash of everything that determines the result:
the model, the options and the state of the input. A run therefore finds no manifest of a different job.
"""

import json
import shutil
from collections import Counter, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from secrets import token_hex
from typing import Any

import pyarrow as pa

from steelyard._support import progress
from steelyard._support.atomic import atomic_path, get_hidden_path, remove_stale_files
from steelyard._support.cluster import warn_without_workers
from steelyard.apply.batch_weights import BatchResult, EmptyRowError, RowCounts, WeightJob
from steelyard.apply.outputs import ARROW_SUFFIX, OutputPlan, check_outputs, tee_results
from steelyard.io.base import TableFile
from steelyard.io.locations import get_format_suffix, read_fingerprint

_MIN_RETAINED_ROWS = 1_000_000  # in the parts of a failed run; fewer are recomputed in about a second


@dataclass(frozen=True)
class Checkpoint:
    """The result of one input: `output` itself, or a part in the hidden directory that is concatenated later."""

    output: Path
    key: str
    is_output: bool

    @property
    def path(self) -> Path:
        return self.output if self.is_output else self._manifest_path.with_suffix(ARROW_SUFFIX)

    @property
    def _manifest_path(self) -> Path:
        return _get_checkpoint_directory(self.output) / f"{self.key}.json"

    def read_counts(self) -> RowCounts | None:
        """Return the manifest's counts, or None if the checkpoint is missing or outdated."""
        try:
            manifest = json.loads(self._manifest_path.read_bytes())
            return Counter(manifest["counts"]) if manifest["stamp"] == read_fingerprint(self.path) else None
        except FileNotFoundError, json.JSONDecodeError:  # a manifest may be truncated
            return None

    def save_results(self, results: Iterator[BatchResult], metadata: Mapping[str, str]) -> Generator[BatchResult]:
        """Write and yield each result. The checkpoint is complete once the generator is exhausted."""
        suffix = get_format_suffix(self.output) if self.is_output else ARROW_SUFFIX
        counts: RowCounts = Counter()
        self.output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with self._stage_file() as temporary:
            for result in tee_results(temporary, suffix, results, metadata):
                counts.update(result.counts)
                yield result
            if self.is_output:
                _delete_checkpoints(self.output)
            # This precedes the rename. Otherwise a kill in between would leave an output that looks like a user's file.
            self._manifest_path.parent.mkdir(exist_ok=True)
            self._manifest_path.write_text(json.dumps({"stamp": read_fingerprint(temporary), "counts": counts}))

    @contextmanager
    def _stage_file(self) -> Iterator[Path]:
        """Yield a temporary file that then replaces `path`. It is unique, so a lost worker's task can run again."""
        if self.is_output:
            with atomic_path(self.output, remove_stale=False) as temporary:
                yield temporary
            return
        # A part needs no lock, since its directory is deleted when a run of this output ends.
        temporary = self.path.with_name(f"{token_hex(8)}.partial")
        temporary.parent.mkdir(exist_ok=True)
        try:
            yield temporary
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)


def _get_checkpoint_directory(output: Path) -> Path:
    return get_hidden_path(output, ".resume")


def _delete_checkpoints(output: Path) -> None:
    """Remove the manifests and parts of all runs. Errors are ignored, since a canceled task may still be writing."""
    shutil.rmtree(_get_checkpoint_directory(output), ignore_errors=True)


@dataclass
class OutputWriter:
    """Writes the outputs of `plan`, and skips the inputs that an interrupted run of the same job completed.

    `row_count` is the total of the progress bar, or 0 if it is unknown.
    """

    plan: OutputPlan
    row_count: int
    n_jobs: int | None
    can_resume: bool

    def write_outputs(self, job: WeightJob, protected: list[Path], scheduler: Any, *, overwrite: bool) -> RowCounts:
        """Write all outputs, none of which may be one of the `protected` paths, and return the total counts."""
        job_with_selected = replace(job, has_selected=True)
        # An interrupted run that read an empty row of a text file has added the column `selected`.
        has_text = not all(file.declares_types for files in self.plan.values() for file in files)
        if not (has_text and self.can_resume and self._start_job(job_with_selected)):
            self._start_job(job)
        check_outputs(self._list_pending_outputs(), protected, overwrite=overwrite)
        remove_stale_files(self.plan)
        try:
            self._run_job(scheduler)
        except EmptyRowError:
            self._start_job(job_with_selected)
            self._run_job(scheduler)
        for output in self.plan:
            _delete_checkpoints(output)
        remove_stale_files(self.plan)  # a worker may have died during this run
        return self._counts

    def _start_job(self, job: WeightJob) -> bool:
        """Make `job` the current job, and return whether it has a complete checkpoint."""
        self._job = job
        job_key = _hash_job(job) if self.can_resume else None
        self._checkpoints = {
            file: Checkpoint(
                output.absolute(), _hash_input(job_key, file) if job_key else token_hex(16), len(files) == 1
            )
            for output, files in self.plan.items()
            for file in files
        }
        self._completed = set()
        self._counts: RowCounts = Counter()
        for file, checkpoint in self._checkpoints.items():
            if (counts := checkpoint.read_counts()) is not None:
                self._completed.add(file)
                self._counts.update(counts, resumed=1)
        return bool(self._completed)

    def _list_pending_outputs(self) -> list[Path]:
        return [output for output, files in self.plan.items() if len(files) > 1 or files[0] not in self._completed]

    def _run_job(self, scheduler: Any) -> None:
        self._add_counts(Counter())
        try:
            if scheduler is not None:
                with connect_scheduler(scheduler) as client, warn_without_workers(client):
                    self._run_on_cluster(client)
            for output in self._list_pending_outputs():
                self._write_output(output, self.plan[output])
        except BaseException as error:
            is_small = isinstance(error, Exception) and self._counts["rows"] < _MIN_RETAINED_ROWS
            for output, files in self.plan.items():
                if not self.can_resume or (is_small and len(files) > 1):
                    _delete_checkpoints(output)
            raise

    def _add_counts(self, counts: RowCounts) -> None:
        self._counts.update(counts)
        progress.report_progress("rows", self._counts["rows"], self.row_count)

    def _write_output(self, output: Path, files: Sequence[TableFile]) -> None:
        output.parent.mkdir(parents=True, exist_ok=True)
        with closing(self._iterate_results(files)) as results:
            if len(files) == 1 and self.can_resume:
                deque(self._checkpoints[files[0]].save_results(results, self._job.metadata), maxlen=0)
            else:
                with atomic_path(output, remove_stale=False) as temporary:
                    deque(tee_results(temporary, get_format_suffix(output), results, self._job.metadata), maxlen=0)

    def _iterate_results(self, files: Sequence[TableFile]) -> Generator[BatchResult]:
        """Yield the results of every file. Those of a completed file are read, and others are computed and saved."""
        pending_files = [file for file in files if file not in self._completed]
        with closing(self._job.compute_results(pending_files, self.n_jobs)) as computed:
            groups = groupby(computed, attrgetter("file"))
            for file in files:
                checkpoint = self._checkpoints[file]
                if file in self._completed:
                    with pa.OSFile(str(checkpoint.path)) as stream:
                        for batch in pa.ipc.open_stream(stream):
                            yield BatchResult(file, pa.Table.from_batches([batch]), Counter())
                    continue
                _, results = next(groups)
                needs_part = self.can_resume and file is not files[-1]
                for result in checkpoint.save_results(results, {}) if needs_part else results:
                    self._add_counts(result.counts)
                    yield result

    def _run_on_cluster(self, client: Any) -> None:
        """Run a task for each input file. The workers must reach the inputs and the outputs by the client's paths."""
        from dask import delayed
        from distributed import as_completed

        files = [file for file in self._checkpoints if file not in self._completed]
        # The job is in the graph once, and not scattered, so that it outlives any worker. Dask runs one task a core.
        write_checkpoint = delayed(partial(_write_checkpoint, self._job, self.n_jobs or 1), traverse=False)
        tasks = [write_checkpoint(delayed((file, self._checkpoints[file]), traverse=False)) for file in files]
        futures = client.compute(tasks, optimize_graph=False)
        try:
            for future in as_completed(futures):
                self._add_counts(future.result())
        finally:
            client.cancel(futures)
        self._completed.update(files)


def _write_checkpoint(job: WeightJob, n_jobs: int, task: tuple[TableFile, Checkpoint]) -> RowCounts:
    file, checkpoint = task
    with closing(job.compute_results([file], n_jobs)) as results:
        return sum((result.counts for result in checkpoint.save_results(results, job.metadata)), Counter())


def _hash_job(job: WeightJob) -> str:
    import joblib  # slow to import, and a run on one file does not need it

    return str(joblib.hash((job, version("steelyard")), "sha1"))


def _hash_input(job_key: str, file: TableFile) -> str:
    """Return the key of a file's checkpoint. It omits the file's index, so removing one input invalidates no other."""
    state = job_key, file.describe_state(), file.options
    return sha256(repr(state).encode()).hexdigest()


@contextmanager
def connect_scheduler(scheduler: Any) -> Iterator[Any]:
    """Yield a Dask client once it has a worker. `scheduler` is an address, a cluster, or a client, which stays open."""
    from distributed import Client

    try:
        client = scheduler if isinstance(scheduler, Client) else Client(scheduler)
    except OSError as error:
        raise ValueError(f"cannot connect to a Dask scheduler at {scheduler}") from error
    try:
        with warn_without_workers(client):
            client.wait_for_workers(1)
        yield client
    finally:
        if client is not scheduler:
            client.close()
