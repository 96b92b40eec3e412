"""Columns: Arrow arrays where those hold the values exactly, and lists where they do not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Any, TypeAlias

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.common.arrays import Array

Vector: TypeAlias = "pa.ChunkedArray"
Column: TypeAlias = "pa.ChunkedArray | list[Any]"

RUN_ROWS = 65_536
"""How many values are Python objects at a time."""

_SCALARS = {str, int, float, bool}


def vector(values: Any, kind: pa.DataType | None = None) -> Vector:
    array = pa.array(values, kind)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def to_column(values: list[Any], *, is_json: bool = False) -> Column:
    """Arrow if it gives back the same values with the same types. Only JSON's lists and dicts are tried."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 or not kinds <= (_SCALARS | {list, dict} if is_json else _SCALARS):
        return values
    try:
        column = vector(values)
        # Inside a list Arrow makes 1 into 1.0, and gives each dict the keys of all.
        is_doubtful = not kinds <= _SCALARS and any(word in str(column.type) for word in ("double", "struct"))
        return values if is_doubtful and orjson.dumps(column.to_pylist()) != orjson.dumps(values) else column
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return values


def transpose(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """A key that a row lacks is None."""
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}


def as_list(column: Column) -> list[Any]:
    return column if isinstance(column, list) else list(column.to_pylist())


def runs(column: Column) -> Iterator[list[Any]]:
    for start in range(0, len(column), RUN_ROWS):
        yield as_list(column[start : start + RUN_ROWS])


def joined(parts: Sequence[Column]) -> Column:
    """One after another. No value changes its type to suit another part."""
    vectors = [part for part in parts if not isinstance(part, list)]
    kinds = {part.type for part in vectors} - {pa.null()} or {pa.null()}
    if len(vectors) < len(parts) or len(kinds) > 1:
        return to_column(list(chain.from_iterable(map(as_list, parts))))
    kind = kinds.pop()
    chunks = (part.chunks if part.type == kind else [pa.nulls(len(part), kind)] for part in vectors)
    return pa.chunked_array(list(chain.from_iterable(chunks)), kind)


def stacked(tables: Sequence[Mapping[str, Column]], counts: Sequence[int]) -> dict[str, Column]:
    """Tables of `counts` rows, one after another. A column that one of them lacks is null there."""
    nulls = [pa.chunked_array([pa.nulls(count)]) for count in counts]
    return {
        name: joined([table.get(name, absent) for table, absent in zip(tables, nulls, strict=True)])
        for name in dict.fromkeys(chain.from_iterable(tables))
    }


def values_at(column: Column, indices: Sequence[int]) -> list[Any]:
    """Arrow's own `take` would first join all the chunks."""
    if isinstance(column, list):
        return [column[index] for index in indices]
    if len(indices) > 8:
        low, high = min(indices), max(indices)
        if low >= 0 and high - low < 32 * len(indices):
            return as_list(column.slice(low, high - low + 1).take(np.subtract(indices, low)))
    return [column[index].as_py() for index in indices]


def filtered(column: Column, mask: Array) -> Column:
    return list(compress(column, mask)) if isinstance(column, list) else column.filter(mask)


def without(column: Vector, mask: Array) -> Vector:
    """Null where the mask is true."""
    return pc.if_else(mask, pa.scalar(None, column.type), column) if mask.any() else column


def where(condition: Vector) -> Array:
    """bool [row], false for null."""
    return np.asarray(condition.fill_null(False).to_numpy(zero_copy_only=False))


def is_text(column: Column) -> bool:
    return not isinstance(column, list) and column.type in (pa.string(), pa.large_string())


def hashes(values: Iterable[Any], count: int = -1) -> Array:
    """int64 [value]. To compare these takes a fraction of the memory that a set of the values would."""
    return np.fromiter(map(hash, values), np.int64, count)


def repeats(keys: Sequence[Vector], among: Array) -> tuple[Array, Array]:
    """Those of the rows marked in `among` whose keys an earlier one has, and that earlier row for each."""

    def hashed() -> Array:
        return hashes(zip(*(chain.from_iterable(runs(key)) for key in keys), strict=True), len(among))

    # Hashing again where there are repeats spares a second array where there are none.
    ordered = hashed() if among.all() else hashed()[among]
    ordered.sort()
    doubled = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(doubled):
        return doubled, doubled
    suspect = among & np.isin(hashed(), doubled)
    rows = np.flatnonzero(suspect)
    group = np.zeros(len(rows), np.int64)
    for key in keys:
        codes = pc.rank(key.filter(suspect), tiebreaker="dense").to_numpy().astype(np.int64)
        _, first, group = np.unique(group * (len(rows) + 1) + codes, return_index=True, return_inverse=True)
    earlier = rows[first[group]]
    return rows[earlier != rows], earlier[earlier != rows]
