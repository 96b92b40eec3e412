"""Parquet and Arrow tables. Columns of bytes stay in their files until a row's are asked for."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefeat.common.arrays import Array
from prefeat.common.errors import InputError
from prefeat.processing.inputs.archives import NO_BYTES, Archive, Stamp, Stream
from prefeat.processing.inputs.raw import HEAD_ROWS, Part, RawTable, Reading, loose, named_table
from prefeat.processing.inputs.vectors import RUN_ROWS, Column, Vector, as_list, is_text, where

_BYTES = (pa.binary(), pa.large_binary())
_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 256


def _holds_files(kind: pa.DataType) -> bool:
    """Bytes, or the Hub's pair of bytes and a path, either of which may be null."""
    if pa.types.is_struct(kind) and sorted(kind.names) == ["bytes", "path"]:
        texts = (pa.string(), pa.large_string(), pa.null())
        return kind.field("bytes").type in (*_BYTES, pa.null()) and kind.field("path").type in texts
    return kind in _BYTES


def _leaves(kind: pa.DataType) -> list[pa.DataType]:
    """The types of the columns that Parquet keeps a value in."""
    kind = getattr(kind, "storage_type", kind)
    return [leaf for i in range(kind.num_fields) for leaf in _leaves(kind.field(i).type)] or [kind]


def _is_read(field: pa.Field, reading: Reading) -> bool:
    is_heavy = _holds_files(field.type) or any(leaf in _BYTES for leaf in _leaves(field.type))
    return not is_heavy or loose(field.name) in reading.whole


def _unread(count: int) -> Vector:
    """Stands for a column with bytes inside lists or structs, which are no files and are never loaded."""
    return pa.chunked_array([pa.repeat(b"", count)])


def _checked(column: Vector) -> Column:
    """Arrow's readers take text on trust. Bytes that are not UTF-8 become lone surrogates."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    try:
        column.validate(full=is_text(column))
    except pa.ArrowInvalid:
        values = as_list(column.cast(pa.large_binary()))
        return [None if value is None else value.decode(errors="surrogateescape") for value in values]
    return column


@contextmanager
def _errors(path: str | Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read as {kind} ({error}). Copy or write it again.") from error


# Parquet


@contextmanager
def _parquet(path: str | Path) -> Iterator[pq.ParquetFile]:
    # With a buffer it reads a page at a time, and not a row group's whole column.
    with _errors(path, "Parquet"), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield file


def _batches(file: pq.ParquetFile, leaves: Iterable[int], groups: Iterable[int], rows: int) -> Iterator[Any]:
    """By the leaves' numbers, since a name may hold dots or be used twice."""
    yield from (file.reader.iter_batches(rows, list(groups), column_indices=list(leaves), use_threads=False))


def _leaf(file: pq.ParquetFile, leaf: int, groups: Iterable[int], rows: int) -> Iterator[pa.Array]:
    for batch in _batches(file, [leaf], groups, rows):
        array = batch.column(0)
        yield array.flatten()[0] if pa.types.is_struct(array.type) else array


def _contents(file: pq.ParquetFile, leaf: int, group: int) -> Iterator[pa.Array]:
    chunk = file.metadata.row_group(group).column(leaf)
    rows = _BATCH_BYTES * chunk.num_values // max(1, chunk.total_uncompressed_size)
    return _leaf(file, leaf, [group], max(1, min(rows, _MAX_BATCH_ROWS)))


@dataclass(frozen=True)
class _ParquetColumn(Stream):
    def batches(self, block: int) -> Iterator[list[bytes | None]]:
        with _parquet(self.path) as file:
            yield from (array.to_pylist() for array in _contents(file, self.column, block))


def _present(file: pq.ParquetFile, leaf: int, group: int) -> Array:
    """bool [row]. The bytes are read only if the file's statistics do not tell."""
    chunk = file.metadata.row_group(group).column(leaf)
    nulls = chunk.statistics.null_count if chunk.is_stats_set else None
    if nulls in (0, chunk.num_values) or not chunk.num_values:
        return np.full(chunk.num_values, not nulls)
    return np.concatenate([where(array.is_valid()) for array in _contents(file, leaf, group)])


def read_parquet(path: Path, shard: str, reading: Reading) -> RawTable:
    stamp = Stamp.of(path.stat())
    with _parquet(path) as file:
        fields, groups = list(file.schema_arrow), range(file.num_row_groups)
        starts = (0, *accumulate(file.metadata.row_group(group).num_rows for group in groups))
        count = min(starts[-1], HEAD_ROWS) if reading.head else starts[-1]
        if not count:
            return named_table(path, [], [], Part(0))
        groups = range(np.searchsorted(starts, count))

        def gather(arrays: Iterator[Any]) -> list[Any]:
            return [array[:count] for array in islice(arrays, 1)] if reading.head else list(arrays)

        def read(field: pa.Field, leaves: Sequence[int]) -> Column:
            if _is_read(field, reading):
                batches = gather(_batches(file, leaves, groups, min(count, RUN_ROWS)))
                return _checked(pa.chunked_array([batch.column(0) for batch in batches]))
            if not _holds_files(field.type):
                return _unread(count)
            numbers = dict(zip(getattr(field.type, "names", ["bytes"]), leaves, strict=True))
            names = pa.nulls(count)
            if "path" in numbers:
                names = pa.chunked_array(gather(_leaf(file, numbers["path"], groups, min(count, RUN_ROWS))))
            present = np.concatenate([_present(file, numbers["bytes"], group) for group in groups])[:count]
            archive = _ParquetColumn(str(path.absolute()), stamp, numbers["bytes"], starts)
            sizes = np.where(present, 0, NO_BYTES)
            return reading.archives.entries(archive, shard, names, np.zeros(count, np.int64), sizes)

        firsts = [0, *accumulate(len(_leaves(field.type)) for field in fields)]
        columns = [read(field, range(firsts[i], firsts[i + 1])) for i, field in enumerate(fields)]
    return named_table(path, [field.name for field in fields], columns, Part(count))


# Arrow


def read_arrow(path: Path, shard: str, reading: Reading) -> RawTable:
    """A stream, as `save_to_disk` writes, or a file. It is mapped, so that no page of media is touched."""
    stamp = Stamp.of(path.stat())
    with _errors(path, "Arrow"), pa.memory_map(os.fspath(path)) as file:
        mapped = file.read_buffer()
        table = (pa.ipc.open_file if mapped[:6] == b"ARROW1" else pa.ipc.open_stream)(mapped).read_all()
        table.validate()
    table = table[:HEAD_ROWS] if reading.head else table

    def read(number: int, field: pa.Field, column: Vector) -> Column:
        if _is_read(field, reading):
            return _checked(_copied(column))
        if not _holds_files(field.type):
            return _unread(len(column))
        contents, names = _contents_and_names(column)
        if (offsets := _offsets(contents, mapped)) is None:
            return held_files(contents, _copied(names), shard, reading)
        archive = Archive(str(path.absolute()), stamp, number)
        sizes = pc.binary_length(contents).fill_null(NO_BYTES)
        return reading.archives.entries(archive, shard, _copied(names), offsets, sizes)

    pairs = zip(table.schema, table.columns, strict=True) if len(table) else ()
    columns = [read(number, *pair) for number, pair in enumerate(pairs)]
    return named_table(path, table.column_names[: len(columns)], columns, Part(len(table)))


def _copied(column: Vector) -> Vector:
    """In memory of its own, since the file may be written again while a build runs."""
    return pa.chunked_array([chunk.copy_to(pa.default_cpu_memory_manager()) for chunk in column.chunks])


def _contents_and_names(column: Vector) -> tuple[Vector, Vector]:
    if column.type in _BYTES:
        return column, pa.chunked_array([pa.nulls(len(column))])
    contents = pc.struct_field(column, "bytes")
    return contents.cast(pa.binary()) if contents.type == pa.null() else contents, pc.struct_field(
        column, "path"
    )


def _offsets(contents: Vector, mapped: pa.Buffer) -> Array | None:
    """Where each value starts in the file. None if they were compressed there."""
    found = []
    for chunk in filter(len, contents.chunks):
        _, starts, values = chunk.buffers()
        base = values.address - mapped.address if values and values.size else 0
        if not 0 <= base < mapped.size:
            return None
        starts = np.frombuffer(starts, np.int32 if chunk.type == pa.binary() else np.int64)
        found.append(base + starts[chunk.offset : chunk.offset + len(chunk)].astype(np.int64))
    return np.concatenate(found)


def held_files(contents: Column, names: Any, shard: str, reading: Reading) -> Vector:
    """Entries for bytes that are in memory."""
    absent = [x is None for x in contents] if isinstance(contents, list) else where(contents.is_null())
    sizes = np.where(absent, NO_BYTES, 0)
    return reading.archives.entries(contents, shard, names, np.zeros(len(sizes), np.int64), sizes)


def from_arrow(name: str, table: pa.Table, reading: Reading) -> RawTable:
    def read(field: pa.Field, column: Vector) -> Column:
        if _is_read(field, reading):
            return _checked(column)
        is_files = _holds_files(field.type) and len(column)
        return held_files(*_contents_and_names(column), "", reading) if is_files else _unread(len(column))

    return named_table(name, table.column_names, map(read, table.schema, table.columns), Part(len(table)))
