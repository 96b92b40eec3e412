"""A column of JSON values as an Arrow array."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Column:
    """Strings, ints, floats or bools as such, with nulls. Anything else is the text of its JSON."""

    array: pa.Array
    is_json: bool = False

    @classmethod
    def of(cls, values: Any) -> Column:
        """From a sequence of JSON values, or an Arrow array."""
        import pyarrow as pa
        import pyarrow.compute as pc

        types = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
        if isinstance(values, pa.Array | pa.ChunkedArray):
            name = str(values.type)
            name = name.removeprefix("dictionary<values=").partition(",")[0]
            kind: Any = next(
                (kind for kind, names in _ARROW_NAMES.items() if re.fullmatch(names, name)), None
            )
            runs = (values.slice(start, _RUN_ROWS).to_pylist() for start in range(0, len(values), _RUN_ROWS))
            if kind is None:
                return cls._of_json(itertools.chain.from_iterable(runs))
            array = values.cast(types[kind])
            array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        else:
            values = values if isinstance(values, list) else list(values)
            kinds = set(map(type, values)) - {type(None)}
            if len(kinds) != 1 or (kind := kinds.pop()) not in types:
                return cls._of_json(values)
            try:
                array = pa.array(values, types[kind])
            except (OverflowError, ValueError):
                return cls._of_json(values)
        return cls(pc.if_else(pc.is_finite(array), array, None) if kind is float else array)

    @classmethod
    def _of_json(cls, values: Iterable[Any]) -> Column:
        import pyarrow as pa

        try:
            texts = [None if value is None else orjson.dumps(value) for value in values]
        except orjson.JSONEncodeError as error:
            raise UsageError(f"an input table must be plain JSON: {error}") from error
        return cls(pa.array(texts, pa.large_string()), is_json=True)

    def take(self, rows: Array) -> Column:
        return Column(self.array.take(rows), self.is_json)

    def value(self, row: int) -> Any:
        found = self.array[row].as_py()
        return orjson.loads(found) if self.is_json and found is not None else found

    def values(self) -> list[Any]:
        found: list[Any] = self.array.to_pylist()
        return [text and orjson.loads(text) for text in found] if self.is_json else found

    def as_json(self) -> Column:
        return self if self.is_json else self._of_json(self.values())

    def is_like(self, other: Column) -> bool:
        return self.is_json == other.is_json and bool(self.array.type == other.array.type)

    def is_null(self) -> Array:
        return np.asarray(self.array.is_null())

    def equals(self, other: Column) -> Array:
        """bool [row]"""
        import pyarrow.compute as pc

        ours, theirs = (self, other) if self.is_like(other) else (self.as_json(), other.as_json())
        same = np.asarray(pc.equal(ours.array, theirs.array).fill_null(False))
        return np.asarray(same | (self.is_null() & other.is_null()))


_ARROW_NAMES = {str: "(large_)?string", int: r"int\d+|uint(8|16|32)", float: "float|double", bool: "bool"}
_RUN_ROWS = 4096


def join_columns(parts: Sequence[tuple[Array, Column | None]], count: int) -> Column:
    """One column from parts, each with the rows that it fills. A part of None stands for nulls."""
    import pyarrow as pa

    given = [(rows, part) for rows, part in parts if part is not None and not part.is_null().all()]
    if not given:
        return Column(pa.nulls(count, pa.large_string()))
    if not all(part.is_like(given[0][1]) for _, part in given):
        given = [(rows, part.as_json()) for rows, part in given]
    places = np.full(count, -1)
    filled = np.concatenate([rows for rows, _ in given])
    places[filled] = np.arange(len(filled))
    joined = pa.concat_arrays([part.array for _, part in given])
    return Column(joined.take(pa.array(places, mask=places < 0)), given[0][1].is_json)
