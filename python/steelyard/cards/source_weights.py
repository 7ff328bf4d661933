"""The weight files of a card's source: one file with all rows, and a friend file for each input."""

import csv
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from steelyard._support.redaction import redact_urls
from steelyard._support.runtime import get_thread_count
from steelyard.apply.batch_weights import (
    REPLICA_PREFIX,
    BatchResult,
    EmptyRowError,
    RowCounts,
    WeightColumns,
    WeightJob,
)
from steelyard.apply.outputs import (
    OutputPlan,
    open_writer,
    plan_outputs,
    tee_results,
)
from steelyard.apply.run import get_text_flags
from steelyard.apply.variation_priors import WeightChanges, define_model_priors
from steelyard.cards.estimator import list_tempered_kinds
from steelyard.cards.settings import FitSettings
from steelyard.data.table import Table
from steelyard.estimators.base import BaseReweighter
from steelyard.io.base import TableFile
from steelyard.io.dataset import ConcatDataset
from steelyard.io.locations import DATASET_PLACEHOLDER, STEM_PLACEHOLDER, get_format_suffix
from steelyard.io.selection import Batch, prefetch_tasks
from steelyard.reweighting.training_record import TrainingRecord

_FRIEND_DIRECTORY = Path("friends")
FRIEND_INDEX = _FRIEND_DIRECTORY / "index.csv"


def plan_friends(source: ConcatDataset, settings: FitSettings) -> OutputPlan:
    """Return the input of each friend file, by its path relative to the output directory."""
    if not settings.friends:
        return {}
    directory = _FRIEND_DIRECTORY / DATASET_PLACEHOLDER if len(source.datasets) > 1 else _FRIEND_DIRECTORY
    return plan_outputs(directory / f"{STEM_PLACEHOLDER}.{settings.friends}", source.files)


def list_previous_friends(directory: Path) -> list[Path]:
    """Return the friend index of the previous run in `directory` and the files that it lists. Others are the user's."""
    if not (directory / FRIEND_INDEX).is_file():
        return []
    with (directory / FRIEND_INDEX).open(newline="", encoding="utf-8", errors="replace") as stream:
        listed = {row.get("friend") for row in csv.DictReader(stream)}
    existing = (path.relative_to(directory) for path in (directory / _FRIEND_DIRECTORY).rglob("*"))
    return [FRIEND_INDEX, *(path for path in existing if path.as_posix() in listed)]


def write_source_weights(
    reweighter: BaseReweighter,
    settings: FitSettings,
    source: ConcatDataset,
    source_changes: Mapping[str, WeightChanges],
    path: Path,
) -> int:
    """Write all rows to `path`, and the friends beside it, in one pass. Return the number of replicas written."""
    model, kind, record = reweighter.model_, settings.effective_kind, reweighter.training_
    source, variations = define_model_priors(model, source, source_changes)
    friends = plan_friends(source, settings)
    replicas = settings.write_replicas and model.n_replicas > 0
    is_text = get_text_flags(model.get_features(kind))
    columns = list(is_text) if replicas or variations or source.objects or not settings.out_of_fold else []
    columns += filter(None, variations.values())
    columns += map(str, record.required_columns if record else ())
    job = _SourceWeightJob(
        source.select_columns(columns, settings.keep, is_text),
        model,
        kind,
        source.weight,
        has_selected=source.has_cut,
        has_dataset=source.has_names,
        replicas=replicas,
        variations=variations,
        record=record if settings.out_of_fold else None,
        tempered_kinds=list_tempered_kinds(settings),
    )
    if replicas and settings.out_of_fold:
        job = replace(job, replica_factors=job.compute_replica_factors(source.files, reweighter.n_jobs))
    friend_paths = {file: path.parent / name for name, (file,) in friends.items()}

    def write_friends(job: WeightJob) -> Generator[BatchResult]:
        """Yield the result of every batch, after writing it to the friend of its input file, if there is one."""
        for file, results in groupby(job.compute_results(source.files, reweighter.n_jobs), attrgetter("file")):
            if friend_path := friend_paths.get(file):
                friend_path.parent.mkdir(parents=True, exist_ok=True)
                results = tee_results(friend_path, get_format_suffix(friend_path), results, job.metadata)
            yield from results

    def write_files(job: WeightJob) -> None:
        with closing(write_friends(job)) as results:
            deque(tee_results(path, path.suffix, results, job.metadata), maxlen=0)

    try:
        write_files(job)
    except EmptyRowError:
        write_files(replace(job, has_selected=True))
    if friends:
        _write_friend_index(friends, path.parent / FRIEND_INDEX)
    return model.n_replicas * replicas


def _write_friend_index(friends: OutputPlan, path: Path) -> None:
    rows = [
        {
            "dataset": file.options.dataset_name,
            "input": redact_urls(str(file.info.location)),
            "friend": name.as_posix(),
        }
        for name, (file,) in friends.items()
    ]
    table = pa.Table.from_pylist(rows)
    with open_writer(path, path.suffix, table.schema, {}) as write_table:
        write_table(table)


@dataclass(frozen=True, kw_only=True)
class _SourceWeightJob(WeightJob):
    """A job for the training source, whose output also has `ratio` and `weight` at each temperature."""

    record: TrainingRecord | None
    """The out-of-fold ratios, or None to write those of the deployed model."""
    tempered_kinds: Collection[str]
    replica_factors: Mapping[str, float] = field(default_factory=dict)
    first_row: int = 0
    """The index in the source of the current batch's first row."""

    def compute_results(self, files: Sequence[TableFile], n_jobs: int | None) -> Generator[BatchResult]:
        n_threads = get_thread_count(n_jobs)
        for job, batch in self._iterate_batches(files, n_threads):
            yield job.compute_result(batch, n_threads)

    def compute_replica_factors(self, files: Sequence[TableFile], n_jobs: int | None) -> dict[str, float]:
        """Return the factor for each replica's column that makes its yield exactly what its constant specifies."""
        n_threads = get_thread_count(n_jobs)
        sums: dict[str, float] = defaultdict(float)
        for job, batch in self._iterate_batches(files, n_threads):
            table = Table(batch.rows, "source", batch.row_numbers)
            for name, column in job.compute_kind_columns(table, n_threads).items():
                sums[name] += column.sum()
        yields = sums["weight"] * self.model.compute_replica_scales(self.kind) / self.model.get_scale(self.kind)
        return {
            f"{REPLICA_PREFIX}{index}": total / sums[f"{REPLICA_PREFIX}{index}"] for index, total in enumerate(yields)
        }

    def compute_output_columns(self, table: Table, n_jobs: int) -> tuple[WeightColumns, RowCounts]:
        columns = self.compute_kind_columns(table, n_jobs)
        for name, factor in self.replica_factors.items():
            columns[name] *= factor
        for kind in self.tempered_kinds:
            tempered_columns = replace(self, kind=kind, replicas=False, variations={}).compute_kind_columns(
                table, n_jobs
            )
            columns |= {name + kind.removeprefix(self.kind): values for name, values in tempered_columns.items()}
        return columns, Counter()

    def compute_kind_columns(self, table: Table, n_jobs: int) -> WeightColumns:
        if self.record is None:
            return super().compute_kind_columns(table, n_jobs)
        ratio = self.record.compute_batch_ratios(self.model, self.kind, table, self.first_row)
        if len(ratio) != table.n_rows:
            raise ValueError("the source has more rows than when it was fitted")
        prior = None if self.prior is None else table.get_weights(self.prior, "prior")
        scale = self.record.compute_scale(self.model, self.kind, self.normalize)
        weight = self.model.compute_weights(ratio, prior, scale=scale)
        columns = {"ratio": ratio, "weight": weight}
        if not (self.replicas or self.variations):
            return columns
        # A replica or a variation changes the out-of-fold weight by the same factor as the deployed weight. The
        # quotient has no prior, since a variation's may be nonzero where the nominal one is 0.
        deployed, prediction = self._predict_columns(table, n_jobs)
        deployed_factor = self.model.compute_weights(
            deployed["ratio"], kind=self.kind, normalize=self.normalize, row_scales=prediction.row_scales
        )
        quotient = np.divide(ratio * scale, deployed_factor, out=np.ones(len(ratio)), where=deployed_factor != 0)
        return columns | {name: values * quotient for name, values in deployed.items() if name not in columns}

    def _iterate_batches(self, files: Sequence[TableFile], n_threads: int) -> Iterator[tuple[Self, Batch]]:
        """Yield each batch with a job that has its `first_row`. That depends on the cut, so batches are sequential."""
        first_row = 0
        for make_batch in prefetch_tasks(self.selection.decode_batches(files), n_threads):
            batch = make_batch()
            yield replace(self, first_row=first_row), batch
            first_row += batch.rows.num_rows
