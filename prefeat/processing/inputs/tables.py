"""Read a file, a folder or Python rows as a table."""

import os
import sys
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.inputs.delimited import read_delimited
from prefeat.processing.inputs.folders import list_files
from prefeat.processing.inputs.lines import filled_lines, input_errors, json_lines, refuse
from prefeat.processing.inputs.raw import Columns, RawTable, loose, named, transpose


@input_errors()
def read_path(path: Path, *, known: Collection[str], bare: str, suffixes: Sequence[str]) -> RawTable:
    """Read a table or list a folder.

    `known` holds column names by which a header is told from a title above it. `bare` names the one
    column of a source that has no header.
    """
    known, suffixes = set(map(loose, known)), tuple(map(str.lower, suffixes))
    if path.is_dir():
        return RawTable(str(path), {bare: list_files(path, suffixes)}, is_folder=True)
    path.stat()  # A mistyped folder is reported as missing, not as an unknown format.
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return read_delimited(path, "," if suffix == ".csv" else "\t", known)
    if suffix in (".jsonl", ".ndjson"):
        return _read_jsonl(path)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path)
    if suffix == ".txt":
        return _read_lines(path, bare, known)
    if suffix in suffixes:
        return RawTable(str(path.parent), {bare: [path.name]}, is_folder=True)
    raise InputError(
        f"{path}: expected a folder, or a .csv, .tsv, .jsonl, .parquet or .txt file. "
        "Save the table in one of these formats, under that ending."
    )


def _read_lines(path: Path, bare: str, known: set[str]) -> RawTable:
    texts = dict(filled_lines(path, refuse(path)))
    # Spreadsheets save tab-separated tables as .txt. A prompt may hold commas, but hardly a tab.
    number, first = next(iter(texts.items()), (0, ""))
    if "\t" in first and known & set(map(loose, first.split("\t"))):
        refuse(path)(number, "expected an input, found a header. Rename it to .tsv")
    return RawTable(str(path), {bare: list(texts.values())}, array("q", texts))


def _read_jsonl(path: Path) -> RawTable:
    lines = array("q")

    def rows() -> Iterator[dict[str, Any]]:
        for number, row in json_lines(path, refuse(path)):
            lines.append(number)
            yield row

    return RawTable(str(path), transpose(str(path), rows()), lines)


def _read_parquet(path: Path) -> RawTable:
    try:
        return _from_arrow(str(path), pq.ParquetFile(path).read())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as Parquet ({error}). Write it again.") from error


def _from_arrow(name: str, table: Any) -> RawTable:
    return RawTable(name, named(name, table.column_names, (column.to_pylist() for column in table.columns)))


def read_python(source: Any, *, bare: str, bare_paths: str) -> RawTable:
    """Read rows, columns or a data frame. `bare` and `bare_paths` name a list of strings and one of paths."""
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        columns = _from_pandas(source)
    elif isinstance(source, Mapping):
        columns = _from_columns(source)
    elif hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema"):
        return _from_arrow("inputs", pa.table(source))
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        columns = _from_rows(list(source), bare, bare_paths)
    else:
        raise UsageError(f"Expected the inputs as a path, rows or columns, found {type(source).__name__}.")
    return RawTable("inputs", {name: _plain(values) for name, values in columns.items()})


def _from_pandas(frame: Any) -> Columns:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(level=levels) if levels else frame
    values = [column.astype(object).where(column.notna(), None).tolist() for _, column in frame.items()]
    return named("inputs", frame.columns, values)


def _from_columns(columns: Mapping[Any, Any]) -> Columns:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
            raise InputError(
                f"inputs: expected a list of values for the column {name!r}, found {type(column).__name__}. "
                "Put a single row in a list."
            )
    lists = named("inputs", columns, map(list, columns.values()))
    lengths = {name: len(values) for name, values in lists.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"inputs: expected columns of one length, found {lengths}.")
    return lists


def _from_rows(rows: list[Any], bare: str, bare_paths: str) -> Columns:
    if rows and isinstance(rows[0], str | os.PathLike | None):
        return named("inputs", [bare_paths if isinstance(rows[0], os.PathLike) else bare], [rows])
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        index = next(i for i, row in enumerate(rows) if not isinstance(row, Mapping))
        raise InputError(
            f"inputs, row {index + 1}: expected rows that are all dicts, all strings or all paths, "
            f"found {type(rows[index]).__name__}."
        )
    return transpose("inputs", iter(rows))


def _plain(values: list[Any]) -> list[Any]:
    """NumPy's scalars as Python's own."""
    if not any(issubclass(kind, np.generic) for kind in set(map(type, values))):
        return values
    return [value.item() if isinstance(value, np.generic) else value for value in values]
