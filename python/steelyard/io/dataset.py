"""`Dataset`, and the concatenation of several datasets into one sample."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard._support import progress
from steelyard.data.csv_options import CsvArgument, CsvOptions, validate_csv_options
from steelyard.data.cuts import join_cuts, split_cut
from steelyard.data.dataset_protocol import DATASET_WEIGHT_COLUMN, DatasetProtocol
from steelyard.data.names import (
    Definitions,
    ResolvedExpression,
    inline_definitions,
    list_dependencies,
    list_source_columns,
    merge_definitions,
    resolve_names,
    validate_definitions,
)
from steelyard.io.base import DEFAULT_BATCH_SIZE, ReadOptions, TableFile, add_path_to_errors
from steelyard.io.column_types import concat_batches
from steelyard.io.friends import FriendFiles, JoinedFile, find_friend_files
from steelyard.io.locations import TEXT_SUFFIXES, FileInfos, Files, Location, find_files
from steelyard.io.parquet import ParquetFile
from steelyard.io.selection import ColumnSelection, map_ordered
from steelyard.io.sum_of_weights import compute_sum_of_weights
from steelyard.io.terms import resolve_in_file, resolve_row_terms
from steelyard.io.text import TextFile

_MAX_EVENTS_PER_FILE = 1 << 40  # more than any file has, and 64-bit event ids still allow 8 million files
_READER_OPTIONS = ("tree", "csv", "friend_files", "friend_tree")
_WEIGHT_DIVISOR_OPTIONS = (*_READER_OPTIONS, "_inlined_sum_of_weights", "defaults")


class ConcatDataset(DatasetProtocol):
    """The concatenation of datasets into one sample. A list of datasets is converted to this.

    Its `cut`, `define` and `csv` are what all the datasets have in common.
    """

    datasets: Sequence[Dataset]
    cut: str | None

    def __init__(self, datasets: Iterable[Dataset]) -> None:
        self.datasets = tuple(datasets)
        _check_datasets(self.datasets)
        first, *others = self.datasets
        self.objects = first.objects
        self.cut = first.cut if all(other.cut == first.cut for other in others) else None
        self.weight = None
        if any(dataset.weight for dataset in self.datasets):
            weights = {dataset.weight or "1" for dataset in self.datasets}
            self.weight = DATASET_WEIGHT_COLUMN if len(weights) > 1 else weights.pop()
        self.declares_weight = any(dataset.declares_weight for dataset in self.datasets)
        self.define = {
            name: text for name, text in first.define.items() if all(other.define.get(name) == text for other in others)
        }
        common_markers = tuple(marker for marker in first.csv.na if all(marker in other.csv.na for other in others))
        self.csv = first.csv.model_copy(update={"na": common_markers})

    def __repr__(self) -> str:
        return repr(list(self.datasets))

    @staticmethod
    def concat_datasets(datasets: Sequence[Dataset]) -> ConcatDataset:
        return datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)

    def replace_options(self, **options: Any) -> ConcatDataset:
        """Return the same files, with these keyword arguments of every dataset replaced."""
        return ConcatDataset([dataset.replace_options(**options) for dataset in self.datasets])

    def inherit_options(
        self, define: Definitions, na: Sequence[str], objects: str | None, cut: str | None
    ) -> ConcatDataset:
        if not (define or na or objects):
            return self
        first_file = self.datasets[0].readers[0]
        if not any(map(first_file.is_jagged, first_file.names)):
            objects = None  # each row is an object already

        def inherit_options(dataset: Dataset) -> Dataset:
            dataset = dataset.replace_options(csv=dataset.csv.model_copy(update={"na": dataset.csv.na or tuple(na)}))
            definitions = merge_definitions(define, dataset.define, dataset.has_column)
            dataset = dataset.replace_options(define=definitions, objects=self.objects or objects)
            if cut is None or not dataset.objects or set(split_cut(cut, definitions)) <= set(dataset.conditions):
                return dataset
            return dataset.replace_options(cut=join_cuts([dataset.cut, cut]))

        return ConcatDataset.concat_datasets(list(map(inherit_options, self.datasets)))

    @property
    def paths(self) -> list[Location]:
        """The path of each file as the user wrote it. A URL is a `str`."""
        return [info.path for dataset in self.datasets for info in dataset.file_infos]

    @property
    def local_paths(self) -> list[Path]:
        """The absolute path of each file and friend file that is not a URL."""
        file_sets = (infos for dataset in self.datasets for infos in (dataset.file_infos, *dataset.friend_files))
        locations = (info.location for infos in file_sets for info in infos)
        return [location for location in locations if isinstance(location, Path)]

    @property
    def has_cut(self) -> bool:
        return any(dataset.cut for dataset in self.datasets)

    @property
    def has_names(self) -> bool:
        """Whether an output needs the column `dataset`."""
        return len(self.datasets) > 1 or self.datasets[0].name is not None

    @property
    def labels(self) -> list[str]:
        """Each dataset's `name`, or else the stem of its first file, with the dataset's number if that is ambiguous."""
        labels = [dataset.name or dataset.file_infos[0].stem for dataset in self.datasets]
        counts = Counter(labels)
        return [
            label if self.datasets[index].name or counts[label] == 1 else f"{label} ({index + 1})"
            for index, label in enumerate(labels)
        ]

    @cached_property
    def files(self) -> list[TableFile]:
        """The reader of each file, with the options of its dataset."""
        files = []
        file_indices: dict[Location, int] = {}
        for dataset, label in zip(self.datasets, self.labels, strict=True):
            define = dataset.define
            if self.weight == DATASET_WEIGHT_COLUMN:
                define = {**define, DATASET_WEIGHT_COLUMN: dataset.weight or "1"}
            options = ReadOptions(
                label,
                dataset.conditions,
                define,
                dataset.defaults,
                dataset.objects,
                dataset.weight_factor,
                dataset.batch_size or DEFAULT_BATCH_SIZE,
            )
            for file in map(copy, dataset.readers):
                file.options = options
                file_index = file_indices.setdefault(file.info.canonical_location, len(file_indices))
                file.first_event_id = _MAX_EVENTS_PER_FILE * file_index
                files.append(file)
        return files

    @property
    def names(self) -> tuple[str, ...]:
        first = next((dataset for dataset in self.datasets if dataset.readers[0].names), self.datasets[0])
        return tuple(dict.fromkeys([*first.readers[0].names, *first.defaults, *first.define]))

    @property
    def n_rows(self) -> int | None:
        """The number of entries before the cut. None with text files, which do not store it."""
        counts = [file.n_rows for file in self.files]
        return None if None in counts else sum(filter(None, counts))

    def require_columns(self, columns: Iterable[str]) -> None:
        texts = [*columns, *filter(None, [self.weight])]
        for file in self.files:
            resolve_row_terms(file, texts, self.files)

    def has_inputs(self, text: str) -> bool:
        for dataset in self.datasets:
            with suppress(ValueError):  # an invalid expression
                terms = resolve_names([text], dataset.define, dataset.has_column, str, "")
                if all(map(dataset.has_column, list_source_columns(terms.values()))):
                    return True
        return False

    def list_input_columns(self, texts: Iterable[str | None]) -> list[str]:
        file = self.files[0]
        terms = resolve_in_file(file, filter(None, texts), self.files)
        inputs = [
            name
            for term in list_dependencies(terms.values())
            if isinstance(term, ResolvedExpression)
            for name in term.inputs
        ]
        added = [name for name in [*terms, *inputs] if name in file.options.define or name in file.options.defaults]
        return list(dict.fromkeys([*added, *map(file.find_column, list_source_columns(terms.values()))]))

    def select_columns(
        self, columns: Iterable[str], keep: Iterable[str] = (), is_text: Mapping[str, bool] | None = None
    ) -> ColumnSelection:
        """Return the `ColumnSelection` that reads these names and expressions, and the weight, in batches."""
        return ColumnSelection(self.files, columns, self.weight, keep, is_text)

    def read_columns(self, columns: Sequence[str], *, is_text: Mapping[str, bool] | None = None) -> pa.Table:
        selection = self.select_columns(columns, is_text=is_text)
        tables, entry_count, total = [], 0, self.n_rows or 0
        for batch in map_ordered(selection.decode_batches(self.files), pa.cpu_count()):
            tables.append((batch.path, batch.rows))
            entry_count += batch.entry_count
            progress.report_progress("rows", entry_count, total)
        rows = concat_batches(tables)
        if entry_count and not rows.num_rows and self.has_cut:
            raise ValueError(f"none of the {entry_count:,} rows of {self!r} passes the cut")
        return rows

    def find_event_columns(self, names: Sequence[str]) -> list[str]:
        if not self.objects:
            return []
        file = next((file for file in self.files if file.n_rows != 0), self.files[0])
        with closing(ColumnSelection([file], names).decode_batches([file])) as tasks:
            batch = next(tasks)()
        return list(batch.entry_columns)

    def find_object_cut(self) -> str | None:
        """Return the conditions on objects that the cuts of all datasets have in common."""
        first, *others = self.datasets
        common = [text for text in first.conditions if all(text in other.conditions for other in others)]
        if not (self.objects and common):
            return None
        event_conditions = self.find_event_columns(common)
        return join_cuts(text for text in common if text not in event_conditions)

    def declares_categories(self, name: str) -> bool:
        for file in self.files:
            for column in map(file.find_column, list_source_columns(resolve_in_file(file, [name]).values())):
                if any(column in file.match_columns(text) for text in file.csv.text):
                    return True
                if file.get_owner(column).declares_types:
                    stored, _ = next(file.read_batches([column]))
                    if pa.types.is_dictionary(stored[column].type):
                        return True
        return False

    def compute_cut_mask(self) -> NDArray[np.bool_]:
        """Return the mask of the entries, or with `objects` of the objects, that belong to the sample."""
        batches = map_ordered(self.select_columns([]).decode_batches(self.files), 1)
        return np.concatenate([batch.scatter_rows(np.ones(len(batch.rows), bool), False) for batch in batches])


class Dataset(ConcatDataset):
    """A sample in Parquet, ROOT or text files, with its weight and its cut.

    A dataset, or a list of datasets, is accepted wherever a table of rows is. The weight of a row is
    `weight * scale / sum_of_weights`. The constructor only finds the files. Each call that takes the dataset then reads
    the columns that it needs.

    Parameters
    ----------
    files : path, str or list of them
        Paths, globs, directories of Parquet files or URLs, in any mix of formats. The matches of a glob are sorted.
    name : str, optional
        The dataset's name in outputs and reports. The default is the stem of its first file.
    tree : str, optional
        The tree to read from a ROOT file that has several. The default is "Events".
    weight : str, optional
        A column or an expression. It is the rows' weight in every call that is passed no other weight.
    cut : str, optional
        A condition. Only the rows that pass it belong to the sample.
    scale : float, default 1.0
        A positive factor on every weight, such as cross section times luminosity.
    sum_of_weights : float or str, optional
        The divisor of every weight. A string is summed over all files before the cut, and is a branch of another tree,
        such as "Runs/genEventSumw", a histogram, or a column or an expression of the rows.
    subtract : bool, default False
        Whether to negate the weights, as for a background in "data minus backgrounds".
    define : dict, optional
        Additional columns, as a mapping from name to expression or number. Each can read the earlier ones.
    defaults : dict, optional
        A value for each column that some of the files lack, such as `{"HLT_B": False}`.
    friend_files : path, str or list of them, optional
        Files with more columns of the same rows, one for each of `files`: a glob, a list in the same order, or a
        pattern such as "friends/{stem}.root". A list of these adds several friends to each file.
    friend_tree : str, optional
        The tree to read from a friend file that has several. The default is the name of the dataset's tree.
    objects : str, optional
        A collection such as "Muon", or a jagged column. Each object is then a row, with its event's columns.
    csv : dict, optional
        Options for text files: `header_line`, `units_row`, `delimiter`, `decimal`, `thousands`, `encoding`, `text` and
        `na`. The missing-value markers in `na` apply to every format.
    batch_size : int, optional
        The size of one batch: values (rows times columns read) for Parquet and ROOT, and bytes for text. The default
        is 2**22. A smaller size uses less memory and more time.

    Raises
    ------
    ValueError
        If an element of `files` matches no file, a file is listed twice, `friend_files` cannot be paired with `files`,
        or an option has an invalid value.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import steelyard as sy
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Path(directory, "events.csv")
    ...     _ = path.write_text("pt,w\\n10,1\\n30,2\\n50,3\\n")
    ...     dataset = sy.Dataset(path, weight="w", cut="pt > 20", scale=10)
    ...     histogram = sy.histograms(dataset, features=["pt"], bins=[0, 40, 80])["pt"]
    >>> histogram.values().tolist()
    [20.0, 30.0]
    """

    def __init__(
        self,
        files: Files | FileInfos,
        *,
        name: str | None = None,
        tree: str | None = None,
        weight: str | None = None,
        cut: str | None = None,
        scale: float = 1.0,
        sum_of_weights: float | str | None = None,
        subtract: bool = False,
        define: Mapping[str, str | float] | None = None,
        defaults: Mapping[str, bool | float | str] | None = None,
        friend_files: FriendFiles | None = None,
        friend_tree: str | None = None,
        objects: str | None = None,
        csv: CsvArgument = None,
        batch_size: int | None = None,
    ) -> None:
        strings = {
            "name": name,
            "tree": tree,
            "weight": weight,
            "cut": cut,
            "objects": objects,
            "friend_tree": friend_tree,
        }
        for argument, value in strings.items():
            if not isinstance(value, str | None):
                raise TypeError(f"{argument} must be a string or None, got {type(value).__name__}")
        if not isinstance(subtract, bool | np.bool_):
            raise TypeError(f"subtract must be True or False, got {subtract!r}")
        if not (batch_size is None or (isinstance(batch_size, Integral) and batch_size > 0)):
            raise ValueError(f"batch_size must be a positive integer, got {batch_size!r}")
        if isinstance(sum_of_weights, str):
            with suppress(ValueError):  # YAML parses 7.1e9 as a string
                sum_of_weights = float(sum_of_weights)
        if not isinstance(sum_of_weights, str | None):
            sum_of_weights = _validate_positive(sum_of_weights, "sum_of_weights")
        self.name = name
        self.tree = tree
        self.cut = cut
        self.scale = _validate_positive(scale, "scale")
        self.sum_of_weights = sum_of_weights
        self.subtract = bool(subtract)
        self.weight = weight or ("1" if self.scale != 1 or sum_of_weights or subtract else None)
        self.declares_weight = bool(weight)
        self.define = validate_definitions({} if define is None else define)
        self.defaults = _validate_defaults({} if defaults is None else defaults)
        self.objects = objects
        self.csv = validate_csv_options(csv)
        self.batch_size = batch_size
        self.file_infos: FileInfos = files if isinstance(files, FileInfos) else find_files(files)
        self.friend_files = find_friend_files(friend_files or (), self.file_infos, name or self.file_infos[0].stem)
        self.friend_tree = friend_tree

    def __repr__(self) -> str:
        options = {key: repr(value) for key, value in self.get_options().items() if value and key != "csv"}
        if self.friend_files:
            options["friend_files"] = f"[{', '.join(map(str, self.friend_files))}]"
        if self.scale == 1:
            del options["scale"]
        return f"Dataset({self.file_infos}{''.join(f', {key}={value}' for key, value in options.items())})"

    @property
    def datasets(self) -> tuple[Dataset, ...]:  # type: ignore[override]
        return (self,)

    def get_options(self) -> dict[str, Any]:
        """Return the keyword arguments that construct this dataset from its files. Those that are None are omitted."""
        options = {key: getattr(self, key) for key in Dataset.__init__.__kwdefaults__ or ()}
        if not self.declares_weight:
            del options["weight"]
        return {key: value for key, value in options.items() if value is not None}

    def has_column(self, name: str) -> bool:
        """Return whether a file or `defaults` has the column. Definitions do not count."""
        return name in self.defaults or any(file.match_columns(name) for file in self.readers)

    @cached_property
    def conditions(self) -> tuple[str, ...]:
        """The value of `ReadOptions.conditions`."""
        if not self.cut:
            return ()
        if not self.objects or self.has_column(self.cut):
            return (self.cut,)
        return tuple(split_cut(self.cut, self.define))

    def replace_options(self, **options: Any) -> Dataset:
        result = Dataset(self.file_infos, **self.get_options() | options)
        # These cached properties read every file, so they are reused unless an option that they depend on changes.
        for attribute, keys in (("readers", _READER_OPTIONS), ("_weight_divisor", _WEIGHT_DIVISOR_OPTIONS)):
            if attribute in vars(self) and all(getattr(result, key) == getattr(self, key) for key in keys):
                setattr(result, attribute, getattr(self, attribute))
        return result

    @cached_property
    def readers(self) -> list[TableFile]:
        """The reader of each file, with the default `ReadOptions`. Constructing one reads the column names."""
        readers = _open_files(self.file_infos, self.csv, self.tree)
        if not (self.friend_files and readers[0].names):
            return readers
        friend_sets = [
            _open_files(infos, self.csv, self.friend_tree, default_tree=readers[0].tree, option="friend_tree")
            for infos in self.friend_files
        ]
        return [JoinedFile(main, friends) for main, *friends in zip(readers, *friend_sets, strict=True)]

    @property
    def weight_factor(self) -> float:
        """`scale / sum_of_weights`, negated if the dataset is subtracted."""
        return (-1 if self.subtract else 1) * self.scale / self._weight_divisor

    @property
    def _inlined_sum_of_weights(self) -> float | str | None:
        total = self.sum_of_weights
        return inline_definitions(total, self.define) if isinstance(total, str) else total

    @cached_property
    def _weight_divisor(self) -> float:
        total = self.sum_of_weights
        if isinstance(total, str):
            total = _validate_positive(compute_sum_of_weights(self, total), f"sum_of_weights ({total} of {self!r})")
        return total or 1.0


def _open_files(infos: FileInfos, csv: CsvOptions, tree: str | None, **root_options: Any) -> list[TableFile]:
    has_root_files = any(info.suffix == ".root" for info in infos)
    if has_root_files:
        from steelyard.io import root  # it needs steelyard[root]

    readers: list[TableFile] = []
    for info in infos:
        with add_path_to_errors(info.path):
            if info.suffix == ".root":
                readers.append(root.RootFile(info, csv, tree, **root_options))
            elif info.suffix.startswith(TEXT_SUFFIXES):
                readers.append(TextFile(info, csv))
            else:
                readers.append(ParquetFile(info, csv))
    return root.unify_trees(readers) if has_root_files else readers


def _validate_positive(value: object, argument: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, got {value!r}")
    number = float(value)
    if not 0 < number < math.inf:
        hint = "; to negate a dataset's weights, set subtract" if argument == "scale" and number < 0 else ""
        raise ValueError(f"{argument} must be positive and finite, got {value}{hint}")
    return number


def _validate_defaults(defaults: Mapping[str, Any]) -> dict[str, bool | float | str]:
    if not isinstance(defaults, Mapping):
        raise TypeError(f"defaults must be a dict from column names to values, got {type(defaults).__name__}")
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in defaults.items()}
    for name, value in values.items():
        if not (isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value))):
            raise TypeError(f"defaults must map names to finite numbers, booleans or strings, got {name!r}: {value!r}")
    return values


def _check_datasets(datasets: Sequence[Dataset]) -> None:
    """Raise an error unless the datasets can be concatenated, and no row would be counted twice."""
    keys = set()
    for dataset in datasets:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"a list of datasets must contain only Dataset objects, got {type(dataset).__name__}")
        if dataset.objects != datasets[0].objects:
            raise ValueError(f"a sample's datasets must have the same objects, got {datasets[0]!r} and {dataset!r}")
        # Two datasets may have a file in common if they take different rows or values from it.
        options = (
            dataset.tree,
            dataset.cut,
            dataset.weight,
            dataset.subtract,
            str(dataset.define),
            str(dataset.friend_files),
            dataset.friend_tree,
        )
        for info in dataset.file_infos:
            key = info.canonical_location, options
            if key in keys:
                raise ValueError(f"{info.path} is in two datasets with the same cut, so its rows would count twice")
            keys.add(key)
