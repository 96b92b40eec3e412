"""A column's values as plain names, or in the form that a store keeps."""

from __future__ import annotations

import datetime
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.common.arrays import from_torch, is_float
from prefeat.processing.inputs.lines import is_unicode
from prefeat.processing.inputs.raw import RawTable
from prefeat.processing.inputs.vectors import (
    Column,
    Vector,
    as_list,
    is_text,
    joined,
    runs,
    to_column,
    where,
    without,
)

_FLOATS = (pa.float32(), pa.float64())


def has_paths(column: Column) -> bool:
    return isinstance(column, list) and any(issubclass(kind, os.PathLike) for kind in set(map(type, column)))


def has_lists(column: Column) -> bool:
    """Whether its first value is a list, an array, or the JSON of one."""
    if not isinstance(column, list) and not is_text(column):
        return bool(column.type.num_fields)
    first = next((value for run in runs(column) for value in run if value is not None), None)
    if isinstance(first, str):
        return first.lstrip().startswith("[")
    return isinstance(first, list | tuple) or bool(getattr(first, "ndim", 0))


def tidy_names(table: RawTable, source: str) -> None:
    """Make a column of labels or file names plain text, without the spaces that pad a CSV cell."""
    column = table.arrays[source]
    if table.header_line is not None and not isinstance(column, list):
        table.arrays[source] = pc.utf8_trim_whitespace(column.cast(pa.string()))
    elif has_paths(column):
        table.arrays[source] = to_column([_path_text(x) if isinstance(x, os.PathLike) else x for x in column])


def _path_text(path: os.PathLike[str]) -> str:
    return os.fspath(path).replace(os.sep, "/")


def kept_column(column: Column) -> Column:
    """In types that JSON has. Nothing that a column holds makes this fail."""
    if isinstance(column, list):
        stack = _from_arrays(column)
        return to_column(list(map(_json_value, column)), is_json=True) if stack is None else stack
    if column.type in _FLOATS:
        return without(column, where(pc.invert(pc.is_finite(column))))
    if pa.types.is_fixed_size_list(column.type):
        column = column.cast(pa.large_list(column.type.value_type))
    with suppress(pa.ArrowException, OverflowError, ValueError):
        if _is_json(column.type):
            column.validate(full=column.type.num_fields > 0)
            return column
        return joined([to_column(list(map(_json_value, run)), is_json=True) for run in runs(column)])
    with suppress(pa.ArrowException):  # A date beyond the year 9999, say.
        return column.cast(pa.string())
    return pa.chunked_array([pa.repeat(f"<{column.type}>", len(column))])


def json_list(kept: Column) -> list[Any]:
    """A kept column as a list. Arrow's lists and dicts may still hold NaN."""
    is_nested = not isinstance(kept, list) and kept.type.num_fields
    return list(map(_json_value, as_list(kept))) if is_nested else as_list(kept)


def _is_json(kind: pa.DataType) -> bool:
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_dictionary(kind):
        return _is_json(kind.value_type)
    if types.is_struct(kind):
        return 0 < len(set(kind.names)) == kind.num_fields and all(_is_json(field.type) for field in kind)
    return types.is_integer(kind) or kind in (*_FLOATS, pa.string(), pa.large_string(), pa.bool_(), pa.null())


def _from_arrays(values: list[Any]) -> Vector | None:
    """Nested lists that are no larger than the arrays, if all values are arrays of one type and rank."""
    if not all(isinstance(value, np.ndarray) or hasattr(value, "detach") for value in values):
        return None
    arrays = [value if isinstance(value, np.ndarray) else from_torch(value) for value in values]
    dtype, rank = arrays[0].dtype, arrays[0].ndim
    is_number = dtype.isnative and dtype.itemsize <= 8 and (dtype.kind in "biu" or is_float(dtype))
    if not rank or not is_number or any((array.dtype, array.ndim) != (dtype, rank) for array in arrays):
        return None
    flat = np.concatenate([array.ravel() for array in arrays])
    nested = pa.array(flat.astype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else flat)
    shapes = np.array([array.shape for array in arrays])
    for axis in reversed(range(rank)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), nested)
    return pa.chunked_array([nested])


def _json_value(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        return value if is_unicode(value) else value.encode(errors="backslashreplace").decode()
    if isinstance(value, list | tuple):
        return list(map(_json_value, value))
    if isinstance(value, Mapping):
        return {_json_value(str(key)): _json_value(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return _json_value(_path_text(value))
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return str(value)
    if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, np.longdouble):
        return _json_value(value.tolist())
    return f"<{type(value).__name__}>"  # Bytes or an object, which JSON has no form for.
