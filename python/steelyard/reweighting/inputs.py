"""Read the samples of a fit. This is the only module that decides whether a sample is subsampled."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any, cast

import numpy as np

from steelyard._support.jobs import run_in_threads
from steelyard.data.dataset_protocol import to_dataset
from steelyard.data.features import choose_features
from steelyard.data.lazy import has_unordered_shuffle, is_lazy_frame
from steelyard.data.names import Definitions, Name
from steelyard.data.sample import Sample, Weight, read_sample
from steelyard.data.schema import MissingValues, Schema, learn_schema
from steelyard.data.table import Rows, Table
from steelyard.kernels.arrays import FloatArray
from steelyard.learners.exact.problem import ExactProblem, detect_grouped_problem, read_problem
from steelyard.learners.external import describe_missing_weight_support
from steelyard.learners.groups import read_event_ids
from steelyard.learners.preprocessing import TrainingSet, build_training_set
from steelyard.learners.ratio import RatioClassifier
from steelyard.reweighting.config import DEFAULT_SUBSAMPLE_SIZE, FitConfig
from steelyard.reweighting.constraints import list_balance_columns

_MAX_SUBSAMPLE_CELLS = 60_000_000  # 480 MB; at the default subsample size, this applies from 41 columns
_MIN_BYTES_PER_TEXT_ROW = 20  # gives an upper estimate of the row count of a text file


def read_samples(config: FitConfig, rows: Sequence[Rows], weights: Sequence[Weight]) -> tuple[Sample, Sample]:
    """Read the source and the target, each with all the columns that `config` names in one pass.

    A large sample is subsampled, unless a classifier does not accept the sample weights that this requires.
    """
    columns = [*config.z, *(config.x or ()), *list_balance_columns(config.balance)]
    classifiers = [classifier for classifier in config.classifiers.values() if classifier is not None]
    read = partial(
        open_sample,
        all_columns=config.x is None,
        event_id=config.event_id,
        load_all=not all(
            hasattr(classifier, "cross_fit") or not describe_missing_weight_support(classifier)
            for classifier in classifiers
        ),
        subsample_size=config.subsample_size,
        n_jobs=config.n_jobs,
    )
    source = read(rows[0], weights[0], "source", columns, check_order=True)
    return source, read(rows[1], weights[1], "target", columns)


def open_sample(
    rows: Rows,
    weight: Weight,
    role: str,
    columns: Sequence[Name],
    *,
    all_columns: bool = False,
    spectators: Sequence[Name] = (),
    event_id: Sequence[Name] = (),
    load_all: bool = False,
    definitions: Definitions | None = None,
    check_order: bool = False,
    subsample_size: int = DEFAULT_SUBSAMPLE_SIZE,
    n_jobs: int | None = None,
) -> Sample:
    """Read a sample as `read_sample` does, but subsample a large dataset or Dask frame.

    Parameters
    ----------
    columns
        The columns that a subsample holds, and whose rare values it retains.
    event_id
        The columns that identify an event, whose rows a subsample selects together.
    all_columns
        Treat every column of `rows` as if it were in `columns`.
    spectators
        Further columns to hold if `rows` has them, which do not affect the selection of rows.
    load_all
        Read every row, whatever the size.
    definitions
        A fit's definitions, for a Dask frame. A dataset holds its own.
    check_order
        Determine `Table.has_stable_order` for a Dask frame.
    """
    dataset: Any = to_dataset(rows)
    names = list(dict.fromkeys([*columns, *event_id]))
    read_all = partial(read_sample, rows, weight, role, names, spectators)
    if load_all or (dataset is None and not is_lazy_frame(rows)):
        return read_all()
    if all_columns:
        names = list(dict.fromkeys([*names, *_list_column_names(rows)]))
    subsample_size = min(subsample_size, _MAX_SUBSAMPLE_CELLS // max(1, len(names)))
    # An array of weights is in memory already, and cannot be split into batches.
    is_weight_array = not isinstance(weight, str | Real | None)
    if dataset is not None and (is_weight_array or _estimate_max_row_count(dataset) <= 2 * subsample_size):
        return read_all()

    # PyArrow is slow to import.
    from steelyard.reweighting.out_of_core import DatasetSource, FrameSource, read_subsample

    held_names = list(dict.fromkeys([*names, *list_available_columns(rows, spectators, definitions)]))
    source: DatasetSource | FrameSource
    if dataset is None:
        source = FrameSource(rows, weight, role, held_names, definitions or {})
    else:
        source = DatasetSource(dataset, dataset.weight if weight is None else weight, role, held_names, n_jobs)
    design_names = [name for name in names if name != source.weight and (name in columns or name not in event_id)]
    sample = read_subsample(source, design_names, event_id, subsample_size)
    if check_order and isinstance(source, FrameSource):
        # Two computations of a shuffle can agree by coincidence. A population is checked in each later pass.
        is_stable = not has_unordered_shuffle(rows) and (sample.population is not None or source.has_stable_order())
        sample.table.has_stable_order = is_stable
    return sample


def list_available_columns(rows: Rows, columns: Sequence[Name], definitions: Definitions | None = None) -> list[Name]:
    """Return the names and expressions in `columns` that a dataset or a Dask frame provides. Other `rows` give []."""
    if is_lazy_frame(rows):
        rows = dict.fromkeys(rows.columns, ())
    elif to_dataset(rows) is None:
        return []
    return list(filter(Table(rows, "rows", definitions=definitions).has_column, columns))


def select_features(
    config: FitConfig, source: Sample, target: Sample, excluded: Sequence[Name] = ()
) -> tuple[Name, ...]:
    """Return the names of z and then of x, checked against both samples. The default x excludes `excluded`."""
    z = config.z and choose_features(config.z, source, target, argument="z")
    argument = "x" if z else "features"
    x = choose_features(
        config.x, source, target, argument=argument, excluded_names=[*z, *excluded], event_id=config.event_id
    )
    if overlap := [name for name in x if name in z]:
        raise ValueError(f"a column must be in z or in x, got {overlap} in both")
    return z + x


def read_exact_problem(config: FitConfig, rows: Sequence[Rows], weights: Sequence[Weight]) -> ExactProblem:
    """Read the source in `rows`, and its target, which is `Totals`, `Margins` or a histogram."""
    return read_problem(
        rows[0],
        rows[1],
        weights,
        leading_names=config.z,
        features=config.x,
        missing=config.missing,
        n_jobs=config.n_jobs,
    )


def detect_count_table(config: FitConfig, source: Sample, target: Sample, names: Sequence[Name]) -> ExactProblem | None:
    """Return the exact problem if `target` is a table of counts, and `config` has no classifier to learn from it."""
    if not all(isinstance(classifier, RatioClassifier | None) for classifier in config.classifiers.values()):
        return None
    if target.population or not set(list_balance_columns(config.balance)) <= set(names):
        return None
    problem = detect_grouped_problem(source, target, names, config.missing)
    if problem is None or source.population is None:
        return problem
    # The counts must be matched by every row. Such a table has few columns, so they fit in memory.
    from steelyard.reweighting.out_of_core import PartitionedSource, read_subsample

    all_rows = read_subsample(cast("PartitionedSource", source.population.source), names, config.event_id)
    all_rows.table.has_stable_order = source.table.has_stable_order
    return detect_grouped_problem(all_rows, target, names, config.missing)


def encode_samples(
    source: Sample, target: Sample, names: Sequence[Name], missing: MissingValues, reused: Schema | None = None
) -> tuple[Sample, Sample]:
    """Learn the schema of `names` and encode both samples, unless they are encoded with those features already.

    `reused` is the schema of a stage that was fitted earlier.
    """
    if source.schema == target.schema and source.schema.names == tuple(names):
        return source, target
    schema = learn_schema((source, target), names, missing, reused=reused)
    return schema.encode_sample(source), schema.encode_sample(target)


def prepare_training_set(config: FitConfig, samples: Sequence[Sample], weights: Sequence[FloatArray]) -> TrainingSet:
    """Stack the encoded `samples` and assign their folds. `weights` holds each sample's nonzero weights."""
    X = np.empty((sum(map(len, weights)), len(samples[0].columns)), order="F")

    def fill_column(index: int) -> None:
        np.concatenate([sample.columns[index][sample.nonzero_rows] for sample in samples], out=X[:, index])

    jobs = [partial(fill_column, index) for index in range(X.shape[1])]
    run_in_threads(jobs, n_jobs=config.n_jobs, elements_per_job=len(X))
    return build_training_set(
        X,
        weights,
        samples[0].schema.features,
        events=read_event_ids(samples, config.event_id),
        n_folds=config.n_folds,
        random_state=config.random_state,
        n_jobs=config.n_jobs,
    )


def _list_column_names(rows: Rows) -> Sequence[Name]:
    if (dataset := to_dataset(rows)) is not None:
        return dataset.names
    return list(rows.columns) if is_lazy_frame(rows) else []


def _estimate_max_row_count(dataset: Any) -> float:
    """Estimate the row count before the cut. For a text file it follows from the size, which a URL does not give."""
    total = 0.0
    for file in dataset.files:
        if file.n_rows is not None:
            total += file.n_rows
        elif isinstance(file.info.location, str):
            return np.inf
        else:
            total += file.info.location.stat().st_size / _MIN_BYTES_PER_TEXT_ROW
    return total
