"""A column's values as plain names, or as the JSON that a store keeps."""

from __future__ import annotations

import datetime
import math
import os
from collections.abc import Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

from prefeat.processing.inputs.lines import is_unicode
from prefeat.processing.inputs.raw import RawTable


def has_paths(values: list[Any]) -> bool:
    return any(issubclass(kind, os.PathLike) for kind in set(map(type, values)))


def tidy_names(table: RawTable, source: str) -> None:
    """Make a column of labels or file names plain text in place, without the spaces that pad a CSV cell."""
    values = table.columns[source]
    if table.header_line is not None:
        values[:] = map(str.strip, values)
    elif has_paths(values):
        values[:] = [_path_text(value) if isinstance(value, os.PathLike) else value for value in values]


def _path_text(path: os.PathLike[str]) -> str:
    return os.fspath(path).replace(os.sep, "/")


def json_column(values: list[Any]) -> list[Any]:
    if set(map(type, values)) == {str} and all(map(is_unicode, values)):
        return values
    return list(map(_json_value, values))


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
    if hasattr(value, "tolist") and hasattr(value, "shape") and math.prod(value.shape) <= 1024:
        return _json_value(value.tolist())
    return f"<{type(value).__name__}>"  # An image's bytes or pixels would swamp a table meant for reading.
