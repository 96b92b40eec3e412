"""Rows, columns and data frames from Python."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.inputs.formats.columnar import from_arrow, held_files
from prefeat.processing.inputs.raw import HEAD_ROWS, Columns, Part, RawTable, Reading, loose, named_table
from prefeat.processing.inputs.vectors import Column, to_column, transpose, vector

_NAME = "inputs"


def read_python(source: Any, reading: Reading) -> RawTable:
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        names, lists = _from_pandas(source)
    elif isinstance(source, Mapping):
        names, lists = list(source), _from_columns(source)
    elif hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema"):
        return from_arrow(_NAME, pa.table(source), reading)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        columns = from_rows(_NAME, list(islice(source, HEAD_ROWS if reading.head else None)), reading.bare)
        names, lists = list(columns), list(columns.values())
    else:
        raise UsageError(f"Expected the inputs as a path, rows or columns, found {type(source).__name__}.")
    arrays = [_column(str(name), values, reading) for name, values in zip(names, lists, strict=True)]
    return named_table(_NAME, names, arrays, Part(len(lists[0]) if lists else 0))


def _from_pandas(frame: Any) -> tuple[list[Any], list[list[Any]]]:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(level=levels) if levels else frame
    values = [column.astype(object).where(column.notna(), None).tolist() for _, column in frame.items()]
    return list(frame.columns), values


def _from_columns(columns: Mapping[Any, Any]) -> list[list[Any]]:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
            raise InputError(
                f"inputs: expected a list of values for the column {name!r}, found {type(column).__name__}. "
                "Put a single row in a list."
            )
    lists = [list(column) for column in columns.values()]
    if len(set(map(len, lists))) > 1:
        lengths = dict(zip(columns, map(len, lists), strict=True))
        raise InputError(f"inputs: expected columns of one length, found {lengths}.")
    return lists


def from_rows(source: str, rows: list[Any], bare: str) -> Columns:
    """Dicts, or the values of the column `bare`. Paths are never taken for texts."""
    if rows and isinstance(rows[0], str | os.PathLike | None):
        return {"media" if bare == "text" and isinstance(rows[0], os.PathLike) else bare: rows}
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        index = next(i for i, row in enumerate(rows) if not isinstance(row, Mapping))
        raise InputError(
            f"{source}, row {index + 1}: expected rows that are all dicts, all strings or all paths, "
            f"found {type(rows[index]).__name__}."
        )
    return transpose(rows)


def _column(name: str, values: list[Any], reading: Reading) -> Column:
    kinds = set(map(type, values)) - {type(None)}
    if any(issubclass(kind, np.generic) for kind in kinds):
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if kinds & {bytes, dict} and loose(name) not in reading.whole and all(map(_is_file, values)):
        pairs = [value if isinstance(value, dict) else {"bytes": value, "path": None} for value in values]
        names = vector([pair["path"] for pair in pairs], pa.string())
        return held_files([pair["bytes"] for pair in pairs], names, "", reading)
    return to_column(values)


def _is_file(value: Any) -> bool:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return isinstance(value["bytes"], bytes | None) and isinstance(value["path"], str | None)
    return isinstance(value, bytes | None)
