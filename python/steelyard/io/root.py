"""The reader of TTrees and RNTuples, and the writer of friend TTrees."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import awkward as ak
import pyarrow as pa
import uproot

from steelyard.data.csv_options import CsvOptions
from steelyard.data.jagged import from_arrow, is_list_type, iter_leaf_columns
from steelyard.exceptions import Option, OptionError
from steelyard.io.base import Leaf, TableFile, WriteTable, add_path_to_errors, make_columnless_table
from steelyard.io.locations import FileInfo

FRIEND_TREE = "weights"
DEFAULT_TREE = "Events"

_TREE_CLASSES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")
_METADATA_TREES = {"Runs", "LuminosityBlocks", "MetaData", "ParameterSets"}  # what NanoAOD stores beside Events
_ENTRIES_RESHUFFLED = 1 << 19  # TTree::kEntriesReshuffled, which RDataFrame sets when it writes on several threads
_MAX_CACHED_FILES = 8  # NanoAOD's 1,500 branches take half a second to parse, and megabytes to cache


class RootFile(TableFile):
    """A ROOT file. A member of a record, a leaf list or a split object is a column such as `muon.pt`.

    An empty skim has NanoAOD's metadata trees and no event tree, since no event passed its selection. It has zero rows,
    its `tree` is None, and it matches every column name until `unify_trees` gives it another file's columns.
    """

    def __init__(
        self, info: FileInfo, csv: CsvOptions, tree: str | None, default_tree: str | None = None, option: str = "tree"
    ) -> None:
        """`default_tree` is read if the file has several, and `tree` is None. Errors call `tree` `option`."""
        super().__init__(info, csv)
        self._tree_file = info
        with self._open_directory() as directory:
            classes = directory.classnames(cycle=False)
            self.trees = tuple(name for name, class_name in classes.items() if class_name in _TREE_CLASSES)
            self.histograms = _list_histograms(classes)
            self.tree = self._choose_tree(tree, default_tree or DEFAULT_TREE, option)
            if self.tree is None:
                self.n_rows, self.names = 0, ()
                return
            events = directory[self.tree]
            self.n_rows = events.num_entries
            is_ttree = isinstance(events, uproot.TTree)
            leaves = list(_iterate_branches(events) if is_ttree else _iterate_fields(events))
            if is_ttree and events.member("@fBits") & _ENTRIES_RESHUFFLED:
                self.friend_hint = (
                    f"ROOT refuses friends for {self.path}, whose tree has the bit kEntriesReshuffled. The weights are "
                    "in its stored order, so call tree->ResetBit(TTree::kEntriesReshuffled) before AddFriend"
                )
        self.names = tuple(name for name, _ in leaves)
        self.leaves = dict(leaves)
        # A branch also matches uproot's path, and the last component of that path if it is unique.
        self._aliases = {leaf.key: name for name, leaf in leaves if not leaf.members}
        basenames = {key: key.rpartition("/")[2] for key in self._aliases}
        counts = Counter(basenames.values())
        self._aliases |= {basename: self._aliases[key] for key, basename in basenames.items() if counts[basename] == 1}

    def match_columns(self, name: str) -> list[str]:
        if self.tree is None:
            return [name]
        return super().match_columns(name) or ([self._aliases[name]] if name in self._aliases else [])

    def read_batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.Table, None]]:
        if not columns:  # uproot counts rows only by a branch
            yield make_columnless_table(self.n_rows or 0), None
            return
        if self.tree is None:
            if self.options.objects:
                raise ValueError("no file of the dataset has an event tree, so its objects are unknown")
            yield pa.table(dict.fromkeys(columns, pa.nulls(0))), None
            return
        leaves = {name: self.leaves[name] for name in columns}
        keys = list(dict.fromkeys(leaf.key for leaf in leaves.values()))
        batch_row_count = self._get_batch_row_count(columns)
        with self._open_directory() as directory:
            events = directory[self.tree]
            read_arrays = _read_branches if isinstance(events, uproot.TTree) else _read_fields
            for arrays in read_arrays(events, keys, self.n_rows or 0, batch_row_count):
                by_key = dict(zip(keys, arrays, strict=True))
                table = pa.table({name: _to_arrow(by_key[leaf.key], leaf.members) for name, leaf in leaves.items()})
                for start in range(0, table.num_rows or 1, batch_row_count):
                    yield table.slice(start, batch_row_count), None

    def _choose_tree(self, tree: str | None, default_tree: str, option: str) -> str | None:
        """Return the name of the tree to read, or None for an empty skim."""
        if "Runs" in self.trees and _METADATA_TREES.issuperset(self.trees) and tree not in _METADATA_TREES:
            return None
        name = tree or (self.trees[0] if len(self.trees) == 1 else default_tree)
        if name in self.trees:
            return name
        if not self.trees and self.histograms:
            hint = Option("target_histogram", self.histograms[0])
            raise OptionError("the file has no tree, only histograms; to use one as the target, give ", hint)
        problem = f"no tree {tree!r}" if tree else "several trees" if self.trees else "no tree"
        choice = ("; choose with ", Option(option), f" from: {', '.join(self.trees)}") if self.trees else ()
        raise OptionError(f"the file has {problem}", *choice)

    @contextmanager
    def _open_directory(self) -> Iterator[Any]:
        """Open the file through a stream, since uproot would parse a colon or a bracket in a path as syntax."""
        info = self._tree_file
        if isinstance(info.location, Path):
            yield _open_cached(info.location, info.read_fingerprint())
        else:
            with info.open_stream() as stream:
                yield uproot.open(stream, array_cache=None, use_threads=False)


def unify_trees(files: Sequence[TableFile]) -> list[TableFile]:
    """Check that one dataset's files have one tree name, and give each empty skim the columns of that tree."""
    first = next((file for file in files if file.tree), None)
    if first is None:
        return list(files)
    for file in files:
        if file.tree not in (first.tree, None):
            raise ValueError(
                f"the files of one dataset must have the same tree, but {first.path} has {first.tree!r} and "
                f"{file.path} has {file.tree!r}; to chain both, make a dataset for each tree name"
            )
    return [_make_empty_view(first, file) if file.trees and not file.tree else file for file in files]


def _make_empty_view(template: TableFile, skim: TableFile) -> TableFile:
    """Return a file at the location of `skim` that reads zero entries of the tree of `template`."""
    view = copy(template)
    view.info, view.path, view.trees, view.histograms = skim.info, skim.path, skim.trees, skim.histograms
    view.n_rows, view.friend_hint = 0, None
    return view


def _read_branches(tree: Any, keys: Sequence[str], row_count: int, batch_row_count: int) -> Iterator[list[Any]]:
    """Yield a TTree's arrays in batches. Each branch is read alone, since uproot confuses those that share a name."""
    if not row_count:
        yield [tree[key].array(entry_stop=0) for key in keys]
        return
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        iterators = [
            tree[key].iterate(step_size=batch_row_count, how=tuple, decompression_executor=pool) for key in keys
        ]
        for results in zip(*iterators, strict=True):
            yield [arrays[0] for arrays in results]


def _read_fields(ntuple: Any, keys: Sequence[str], row_count: int, batch_row_count: int) -> Iterator[list[Any]]:
    """Yield an RNTuple's arrays in complete clusters, since uproot decodes all of a cluster to read any part of it.

    Clusters smaller than `batch_row_count` are read together.
    """
    cluster_starts = [cluster.num_first_entry for cluster in ntuple.cluster_summaries]
    start_by_batch = {
        start // batch_row_count: start for start in cluster_starts if batch_row_count <= start < row_count
    }
    is_requested = set(keys).__contains__  # uproot would interpret a string as a pattern
    for start, stop in pairwise([0, *start_by_batch.values(), row_count]):
        records = ntuple.arrays(filter_name=is_requested, entry_start=start, entry_stop=stop)
        yield [records[tuple(key.split("."))] for key in keys]


@lru_cache(maxsize=_MAX_CACHED_FILES)
def _open_cached(path: Path, fingerprint: str) -> Any:
    """Return uproot's directory, which caches the trees that it has parsed. `fingerprint` is part of the cache key."""
    return uproot.open(_ReopeningStream(path), array_cache=None, use_threads=False)


class _ReopeningStream(threading.local):
    """A stream that keeps no file handle open between reads. Its position is thread-local."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        with self._path.open("rb") as stream:
            stream.seek(self._position)
            content = stream.read(size)
        self._position += len(content)
        return content


def read_histogram(info: FileInfo, name: str) -> Any:
    """Return the TH1, TH2 or TH3 with this name, as an uproot object."""
    with add_path_to_errors(info.path), info.open_stream() as stream:
        file = uproot.open(stream)
        names = _list_histograms(file.classnames(cycle=False))
        if name not in names:
            raise ValueError(f"the file has no histogram {name!r}; it has: {', '.join(names) or 'none'}")
        return file[name]


def _list_histograms(classes: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(name for name, class_name in classes.items() if class_name.startswith(("TH1", "TH2", "TH3")))


def _iterate_fields(ntuple: Any) -> Iterator[tuple[str, Leaf]]:
    for path, is_jagged in iter_leaf_columns(ntuple.to_akform()[0]):
        name = ".".join(path)
        yield name, Leaf(name, (), is_jagged)


def _iterate_branches(parent: Any, parent_key: str = "", parent_name: str = "") -> Iterator[tuple[str, Leaf]]:
    """Yield the columns of a tree or a split branch. A branch that uproot cannot read is skipped."""
    for branch in parent.branches:
        key = f"{parent_key}{branch.name}"
        name = branch.name.rstrip(".")
        if parent_name:  # ROOT may repeat the parent's name in a member's, and ends an array's in [n]
            member = name.removeprefix(parent.name.rstrip(".") + ".").partition("[")[0]
            name = f"{parent_name}.{member}"
        if branch.branches:
            yield from _iterate_branches(branch, f"{key}/", name)
            continue
        try:
            form = branch.interpretation.awkward_form(branch.file)
        except Exception:  # uproot fails in many ways on experiment-specific classes
            continue
        for members, is_jagged in iter_leaf_columns(form):
            yield ".".join([name, *members]), Leaf(key, members, is_jagged)


def _to_arrow(array: Any, members: tuple[str, ...]) -> pa.Array:
    return ak.to_arrow(array[members] if members else array, extensionarray=False)


@contextmanager
def open_root_writer(path: Path, schema: pa.Schema, metadata: Mapping[str, str]) -> Iterator[WriteTable]:
    """Open a file with the tree `FRIEND_TREE`, whose title holds `metadata`."""
    title = ", ".join(f"{key}={value}" for key, value in metadata.items())
    empty_arrays = _to_branch_arrays(schema.empty_table())
    types = {name: ak.type(array).content for name, array in empty_arrays.items()}
    with path.open("w+b") as stream, uproot.recreate(stream, compression=None) as file:
        tree = file.mktree(FRIEND_TREE, types, title=title)

        def write_table(table: pa.Table) -> None:
            if table.num_rows:
                tree.extend(_to_branch_arrays(table))

        yield write_table


def _to_branch_arrays(table: pa.Table) -> dict[str, Any]:
    return {name: _to_branch_array(name, table[name]) for name in table.column_names}


def _to_branch_array(name: str, column: pa.ChunkedArray) -> Any:
    dtype = column.type
    if is_list_type(dtype) and pa.types.is_primitive(dtype.value_type):
        lists = from_arrow(column)
        values = _to_branch_array(name, lists.values)
        if pa.types.is_fixed_size_list(dtype):
            return values.reshape(len(lists), dtype.list_size)
        return ak.unflatten(values, lists.counts)
    if dtype == pa.string():
        return ak.enforce_type(ak.from_arrow(column.fill_null("").combine_chunks()), "string")
    if not pa.types.is_floating(dtype):
        if not (pa.types.is_integer(dtype) or dtype == pa.bool_()):
            raise ValueError(f"a ROOT tree cannot hold column {name!r} of type {dtype}; write Parquet instead")
        if column.null_count:
            raise ValueError(f"a ROOT tree cannot hold the missing values of column {name!r}; write Parquet instead")
    return column.to_numpy()
