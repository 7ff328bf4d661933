"""The reader and the writer of Parquet files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from steelyard.data.csv_options import CsvOptions
from steelyard.data.jagged import apply_elementwise, from_arrow, is_list_type, to_arrow
from steelyard.io.base import ColumnContent, Leaf, TableFile, WriteTable
from steelyard.io.locations import FileInfo

# Without a buffer, Arrow loads a complete row group of each column, whatever its size.
_BUFFER_BYTES = 1 << 16
_LIST_LEVELS = re.compile(r"\.list\.(element|item)\b")  # Parquet stores the pt of a list jets as jets.list.element.pt


class ParquetFile(TableFile):
    """A Parquet file. Its columns include the members of structs, such as `muon.pt`, and its Hive partition's keys."""

    def __init__(self, info: FileInfo, csv: CsvOptions) -> None:
        super().__init__(info, csv)
        with info.open_stream() as stream:
            file = pq.ParquetFile(stream, pre_buffer=False)
            self._schema = file.schema_arrow
            self.n_rows = file.metadata.num_rows
            self._physical_paths = {_LIST_LEVELS.sub("", column.path): column.path for column in file.schema}
        # pandas stores an unnamed index under this prefix, and it is not a feature.
        fields = [field for field in self._schema if not field.name.startswith("__index_level_")]
        leaves = [leaf for field in fields for leaf in _list_leaves((field.name,), field.type)]
        self.leaves = dict(leaves)
        partition = {**info.parent_partition, **info.partition}
        self._partition = {key: value for key, value in partition.items() if key not in self.leaves}
        self.names = (*(name for name, _ in leaves), *(key for key in info.partition if key in self._partition))

    def match_columns(self, name: str) -> list[str]:
        return [name] if name in self._partition else super().match_columns(name)

    def read_batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.Table, None]]:
        if not self.n_rows:
            yield self._extract_columns(self._schema.empty_table(), columns), None
            return
        paths = [self._physical_paths.get(name, self.leaves[name].key) for name in columns if name in self.leaves]
        with self.info.open_stream() as stream:
            file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=_BUFFER_BYTES, page_checksum_verification=True)
            for batch in file.iter_batches(self._get_batch_row_count(columns), columns=list(dict.fromkeys(paths))):
                yield self._extract_columns(pa.Table.from_batches([batch]), columns), None

    def convert_column(
        self, name: str, stored: pa.ChunkedArray, content: ColumnContent, first_row: int
    ) -> pa.ChunkedArray:
        if name in self._partition and content == "declared text":
            return stored.cast(pa.string())
        return super().convert_column(name, stored, content, first_row)

    def _extract_columns(self, table: pa.Table, names: Sequence[str]) -> pa.Table:
        columns = {}
        for name in names:
            if leaf := self.leaves.get(name):
                columns[name] = _extract_member(table[leaf.key], leaf.members)
            else:
                columns[name] = pa.repeat(self._partition[name], table.num_rows)
        return pa.table(columns) if columns else table.select([])


def _list_leaves(path: tuple[str, ...], dtype: pa.DataType, is_jagged: bool = False) -> list[tuple[str, Leaf]]:
    """Return the name and the position of each column within the field at `path`."""
    dtype = getattr(dtype, "storage_type", dtype)
    if is_list_type(dtype):
        return _list_leaves(path, dtype.value_type, True)
    if pa.types.is_struct(dtype):
        return [leaf for field in dtype for leaf in _list_leaves((*path, field.name), field.type, is_jagged)]
    return [(".".join(path), Leaf(path[0], path[1:], is_jagged))]


def _extract_member(column: pa.ChunkedArray, members: Sequence[str]) -> pa.ChunkedArray:
    """Return a member of nested structs, within any lists that contain them."""
    if getattr(column.type, "extension_name", None) == "awkward":  # Awkward wraps each level in an extension type
        column = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    if is_list_type(column.type):
        return to_arrow(apply_elementwise(partial(_extract_member, members=members), from_arrow(column)))
    return _extract_member(pc.struct_field(column, [members[0]]), members[1:]) if members else column


@contextmanager
def open_parquet_writer(path: Path, schema: pa.Schema, metadata: Mapping[str, str]) -> Iterator[WriteTable]:
    """Open a Parquet file. Each key of `metadata` gets the prefix `steelyard.`."""
    # Weights hardly compress, and compressing them takes longer than computing them.
    compressed = [field.name for field in schema if not (pa.types.is_floating(field.type) or is_list_type(field.type))]
    with (
        pa.OSFile(str(path), "wb") as stream,
        pq.ParquetWriter(
            stream,
            schema.with_metadata({f"steelyard.{key}": value for key, value in metadata.items()}),
            compression={name: "snappy" if name in compressed else "none" for name in schema.names},
            use_dictionary=[field.name for field in schema if pa.types.is_string(field.type)],
            write_statistics=compressed,
        ) as writer,
    ):
        yield writer.write_table
