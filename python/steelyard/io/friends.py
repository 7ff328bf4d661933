"""Friend files, which hold more columns of the rows of a dataset's files."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import takewhile
from typing import Any, TypeGuard

import pyarrow as pa
import pyarrow.compute as pc

from steelyard.data.jagged import apply_elementwise, from_arrow, to_arrow
from steelyard.exceptions import Option, OptionError
from steelyard.io.base import ColumnContent, TableFile, add_path_to_errors, make_columnless_table
from steelyard.io.locations import STEM_PLACEHOLDER, FileInfos, Files, fill_placeholders, find_files

type FriendFiles = Files | Iterable[Files]
"""One set of friend files, which has a file for each input file, or a list of such sets."""

_EVENT_NUMBER = re.compile(r"(event|evt)_?(number|id)?", re.IGNORECASE)
_NAME_TOKEN = re.compile(r"\d+|[^\W\d_]+")


def find_friend_files(friend_files: FriendFiles, inputs: FileInfos, dataset_name: str) -> tuple[FileInfos, ...]:
    """Return the sets of friend files. The file at each index of a set belongs to that of `inputs`."""
    entries: list[Any] = list(friend_files) if _is_list(friend_files) else [friend_files]
    sets = [_expand_entry(entry, inputs, dataset_name) for entry in entries]
    counts = list(map(len, sets))
    if all(count == len(inputs) for count in counts):
        pairs = zip(entries, sets, strict=True)
        return tuple(_pair_files(friends, inputs, is_ordered=_is_list(entry)) for entry, friends in pairs)
    if sum(counts) == len(inputs) and not any(map(_is_list, entries)):  # the entries together are one set
        return (_pair_files(find_files(entries), inputs, is_ordered=True),)
    actual = len(counts) if max(counts) == 1 else " and ".join(map(str, counts))
    raise ValueError(
        f"friend_files must have one file for each input of {dataset_name!r}: expected {len(inputs)}, got {actual}; "
        f"to pair them by name, write a pattern such as 'friends/{STEM_PLACEHOLDER}.root'"
    )


def _is_list(files: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(files, Iterable) and not isinstance(files, str | os.PathLike)


def _expand_entry(entry: Any, inputs: FileInfos, dataset_name: str) -> FileInfos:
    if isinstance(entry, FileInfos):
        return entry
    if not isinstance(entry, str | os.PathLike):
        return find_files(entry if _is_list(entry) else [entry])
    template = os.fspath(entry)
    paths = dict.fromkeys(fill_placeholders(template, dataset_name, info.stem) for info in inputs)
    if STEM_PLACEHOLDER in template and len(paths) < len(inputs):
        problem = (
            f"friend_files cannot be paired by {STEM_PLACEHOLDER}, since files of {dataset_name!r} have the same name"
        )
        raise ValueError(f"{problem}; list them in order")
    return find_files(paths)


def _pair_files(friends: FileInfos, inputs: FileInfos, *, is_ordered: bool) -> FileInfos:
    """Return `friends` in the order of `inputs`. If their names pair them one to one, a glob is sorted by that.

    Sorting alone can pair files wrongly: `mc_1.root` precedes `mc_10.root`, but `mc_1_sw.root` follows `mc_10_sw.root`.
    """
    input_keys = _list_name_keys(inputs)
    friend_by_key = dict(zip(_list_name_keys(friends), friends, strict=True))
    if len(friend_by_key) < len(inputs) or friend_by_key.keys() != set(input_keys):
        return friends
    by_name = FileInfos(friend_by_key[key] for key in input_keys)
    for info, listed, named in zip(inputs, friends, by_name, strict=True):
        if is_ordered and listed is not named:
            raise ValueError(
                f"friend_files pairs {info.path} with {listed.path} by position, but with {named.path} by name; "
                "list them in the order of the dataset's files"
            )
    return by_name


def _list_name_keys(infos: FileInfos) -> list[tuple[str, ...]]:
    """Return the words and numbers of each file's stem, without the prefix and the suffix that all have in common."""
    keys = [tuple(_NAME_TOKEN.findall(info.stem)) for info in infos]
    for _ in range(2):
        common_length = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*keys, strict=False))))
        keys = [key[common_length:][::-1] for key in keys]
    return keys


class JoinedFile(TableFile):
    """A file and its friends as one table. Their rows are matched by position.

    A column that several of them have must be equal in all. The prefixes `main.`, `friend.`, `friend2.` and so on
    select one of them instead.
    """

    def __init__(self, main: TableFile, friends: Sequence[TableFile]) -> None:
        super().__init__(main.info, main.csv)
        self.n_rows, self.friend_hint = main.n_rows, main.friend_hint
        self.tree, self.trees, self.histograms = main.tree, main.trees, main.histograms
        self._parts = main, *friends
        self._prefixes = "main", "friend", *(f"friend{number}" for number in range(2, len(friends) + 1))
        self.names = tuple(dict.fromkeys(name for part in self._parts for name in part.names))
        self.declares_types = all(part.declares_types for part in self._parts)
        self._event_columns: list[str] = []
        """The event numbers that are compared in every read, to detect a friend with other rows or another order."""
        for friend in friends:
            with add_path_to_errors(main.path):
                self._check_friend(main, friend)

    def match_columns(self, name: str) -> list[str]:
        if matches := max((part.match_columns(name) for part in self._parts), key=len):
            return [name] * len(matches) if name in self.names else matches
        prefix, _, column = name.partition(".")
        if prefix not in self._prefixes:
            return []
        return [f"{prefix}.{match}" for match in self._parts[self._prefixes.index(prefix)].match_columns(column)]

    def get_owner(self, column: str) -> TableFile:
        return self._parts[self._locate_column(column)[0][0]]

    def is_jagged(self, column: str) -> bool:
        return any(self._parts[index].is_jagged(name) for index, name in self._locate_column(column))

    def describe_state(self) -> object:
        return [part.describe_state() for part in self._parts]

    def infer_contents(self, columns: Collection[str]) -> dict[str, ColumnContent]:
        contents: dict[str, ColumnContent] = {}
        locations = {column: self._locate_column(column)[0] for column in columns}
        for index, part in enumerate(self._parts):
            if names := {column: name for column, (owner, name) in locations.items() if owner == index}:
                inferred = part.infer_contents(set(names.values()))
                contents |= {column: inferred[name] for column, name in names.items() if name in inferred}
        return contents

    def convert_column(
        self, name: str, stored: pa.ChunkedArray, content: ColumnContent, first_row: int
    ) -> pa.ChunkedArray:
        index, column = self._locate_column(name)[0]
        convert = partial(self._parts[index].convert_column, column, stored, content, first_row)
        if not index:
            return convert()
        with add_path_to_errors(self._parts[index].path):
            return convert()

    def read_batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.Table, pa.Array | None]]:
        locations = {column: self._locate_column(column) for column in [*columns, *self._event_columns]}
        names_by_part: dict[int, dict[str, None]] = {0: {}}
        for index, name in (location for each in locations.values() for location in each):
            names_by_part.setdefault(index, {})[name] = None
        for tables, empty_mask in self._read_parts(names_by_part, self._get_batch_row_count(columns)):
            for column, ((first, first_name), *others) in locations.items():
                for index, name in others:
                    if not _are_equal(tables[first][first_name], tables[index][name]):
                        raise ValueError(self._describe_conflict(column, first, index))
            rows = {column: tables[index][name] for column in columns for index, name in locations[column][:1]}
            yield pa.table(rows) if rows else make_columnless_table(len(tables[0])), empty_mask

    def _read_parts(
        self, names_by_part: dict[int, dict[str, None]], max_row_count: int
    ) -> Iterator[tuple[dict[int, pa.Table], pa.Array | None]]:
        """Yield the same rows of the main file and of each friend, by index, and the mask of the empty rows."""
        batches = {}
        for index, names in names_by_part.items():
            part = copy(self._parts[index])
            part.options = self.options
            batches[index] = _read_friend(part, list(names)) if index else part.read_batches(list(names))
        main_batches = batches.pop(0)
        buffers = {index: next(tables)[0] for index, tables in batches.items()}
        row_count = 0
        for rows, empty_mask in main_batches:
            for start in range(0, len(rows) or 1, max_row_count):
                length = min(max_row_count, len(rows) - start)
                tables = {0: rows.slice(start, length)}
                for index, buffer in buffers.items():
                    while len(buffer) < length and (batch := next(batches[index], None)):
                        buffer = pa.concat_tables([buffer, batch[0]])
                    if len(buffer) < length:
                        main_count = row_count + len(rows) + sum(len(table) for table, _ in main_batches)
                        _require_row_count(self._parts[index], row_count + start + len(buffer), main_count)
                    tables[index], buffers[index] = buffer.slice(0, length), buffer.slice(length)
                yield tables, None if empty_mask is None else empty_mask.slice(start, length)
            row_count += len(rows)
        for index, buffer in buffers.items():
            surplus = len(buffer) + sum(len(table) for table, _ in batches[index])
            _require_row_count(self._parts[index], row_count + surplus, row_count)

    def _locate_column(self, name: str) -> list[tuple[int, str]]:
        """Return the index of each part that has a column, and the column's name in that part."""
        locations = [(index, match) for index, part in enumerate(self._parts) for match in part.match_columns(name)]
        if not locations:
            prefix, _, column = name.partition(".")
            index = self._prefixes.index(prefix)
            return [(index, self._parts[index].find_column(column))]
        return [location for location in locations if location[1] == name] or locations

    def _check_friend(self, main: TableFile, friend: TableFile) -> None:
        if (friend.info.canonical_location, friend.tree) == (main.info.canonical_location, main.tree):
            raise OptionError("it is its own friend; to read another tree of the file, give ", Option("friend_tree"))
        if main.n_rows is not None and friend.n_rows is not None:
            _require_row_count(friend, friend.n_rows, main.n_rows)
        names = [name for name in friend.names if _EVENT_NUMBER.fullmatch(name) and name in main.names]
        if names and main.declares_types and friend.declares_types:
            self._event_columns += names
        elif friend.friend_hint:
            raise ValueError(
                f"its friend {friend.path} was written on several threads (kEntriesReshuffled), so its rows may be in "
                "another order; write it on one thread, or with the event number, which is then compared"
            )

    def _describe_conflict(self, column: str, first: int, second: int) -> str:
        problem = f"column {column!r} differs between {self._parts[first].path} and {self._parts[second].path}"
        if column in self._event_columns:
            return f"{problem}; a friend must have the same rows in the same order"
        choices = " or ".join(f"{self._prefixes[index]}.{column}" for index in (first, second))
        return f"{problem}, so it is ambiguous; write {choices}"


def _read_friend(friend: TableFile, columns: Sequence[str]) -> Iterator[tuple[pa.Table, pa.Array | None]]:
    with add_path_to_errors(friend.path):
        yield from friend.read_batches(columns)


def _require_row_count(friend: TableFile, actual: int, expected: int) -> None:
    if actual != expected:
        raise ValueError(
            f"the file has {expected:,} rows, and its friend {friend.path} has {actual:,}; "
            "a friend must have one for each row before any cut"
        )


def _are_equal(left: pa.ChunkedArray, right: pa.ChunkedArray) -> bool:
    """Compare two stored columns. Strings are parsed as the other column's type, and NaN equals null."""

    def nullify_nan(values: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.if_else(pc.is_nan(values), None, values) if pa.types.is_floating(values.type) else values

    if left.type == pa.string():
        left, right = right, left
    try:
        left, right = (
            to_arrow(apply_elementwise(nullify_nan, from_arrow(each))) for each in (left, right.cast(left.type))
        )
    except pa.ArrowException:
        return False
    return bool(left.equals(right))
