"""All rows that a table has had, and which of them belongs to a record.

Rows are only ever added. A row that waits for a new record begins an **edition** of its key, and the record
names that edition when it is committed. A later row joins an edition only after a check that the edition's
records were made from the same input, as when a column that the teacher does not read was corrected. So a
finished record's row is the last of its edition, and any other key's is the last of all.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from prefeat.common.arrays import Array, groups, shared
from prefeat.store.commits.log import parsing
from prefeat.store.commits.stage import StoredStage
from prefeat.store.tables.columns import Column, join_columns
from prefeat.store.tables.segments import Segment, segments_of

NO_ROW = -1

_ROWS_AT_ONCE = 1 << 21


class History:
    """Rows are numbered through all segments. A key is the row-major number of its positions."""

    def __init__(
        self, stage: StoredStage, earlier: History | None = None, *, saved: Mapping[str, Any] | None = None
    ) -> None:
        self.stage, self.saved = stage, saved or stage.table
        self.segments: list[Segment] = segments_of(stage, self.saved, earlier.segments if earlier else ())
        self._what = f"an input table of {stage.storage.location}"
        with parsing(self._what):
            self.dims: tuple[str, ...] = tuple(self.saved["dims"]) if self.saved else ()
            self.dimensions = [stage.per[stage.stage.per.index(dim)] for dim in self.dims]
            if list(self.dims) != [dim for dim in stage.stage.per if dim in self.dims]:
                raise ValueError("its key columns are out of order")
        self.shape = tuple(map(len, self.dimensions))
        self._starts = [0, *itertools.accumulate(segment.rows for segment in self.segments)]

    def keys(self, positions: Sequence[Array] | Array) -> Array:
        """The key of each column of [table dimension, row] positions. -1 for labels newer than the table."""
        keys = np.ravel_multi_index(tuple(positions), self.shape, mode="clip").astype(np.int32)
        for at, size in zip(positions, self.shape, strict=True):
            keys[at >= size] = -1
        return np.asarray(keys)

    @cached_property
    def _index(self) -> _Index:
        last, replaced = np.full(prod(self.shape) + 1, NO_ROW, np.int32), [np.zeros((2, 0), np.int64)]
        with parsing(self._what):
            for start, segment in zip(self._starts, self.segments, strict=False):
                keys = np.ravel_multi_index(tuple(map(segment.positions, self.dimensions)), self.shape)
                rows = np.arange(start, start + segment.rows)
                before = np.unique(keys[last[keys] != NO_ROW])
                replaced.append(np.stack([before, last[before]]))
                np.maximum.at(last, keys, rows.astype(np.int32))
                replaced.append(np.stack([keys, rows])[:, last[keys] != rows])
            editions = np.concatenate(
                [*(segment.editions() for segment in self.segments), np.zeros(1, np.uint32)]
            )
        keys, rows = np.concatenate(replaced, axis=1)
        codes = keys << 32 | editions[rows]
        order = np.lexsort([rows, codes])
        return _Index(last, editions, codes[order], rows[order])

    def last(self, keys: Array | slice = slice(-1)) -> Array:
        """The last row of each key, or of every key."""
        return self._index.last[keys]

    def editions(self, rows: Array) -> Array:
        return np.asarray(self._index.editions[rows])

    def last_of_edition(self, keys: Array, editions: Array) -> Array:
        index = self._index
        rows = index.last[keys]
        older = np.flatnonzero(index.editions[rows] != editions)
        if len(older):
            codes = keys[older].astype(np.int64) << 32 | editions[older]
            places = np.searchsorted(index.older_codes, codes, side="right") - 1
            found = places >= 0
            found[found] = index.older_codes[places[found]] == codes[found]
            rows[older] = NO_ROW
            rows[older[found]] = index.older_rows[places[found]]
        return np.asarray(rows)

    def last_if_of(self, positions: Sequence[int], edition: int) -> int:
        """The last row of one key, if it is of this edition. It is quick, for one row at a time."""
        key = 0
        for at, size in zip(positions, self.shape, strict=True):
            if at >= size:
                return NO_ROW
            key = key * size + at
        row: int = self._index.last.item(key)
        return row if self._index.editions.item(row) == edition else NO_ROW

    def parts(self, rows: Array) -> Iterator[tuple[Segment, Array, Array]]:
        """Each segment that has some of these rows, with their places among them and in the segment."""
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            run = rows[first : first + _ROWS_AT_ONCE]
            for number, places in groups(np.searchsorted(self._starts, run, side="right") - 1):
                if number >= 0:  # else they are NO_ROW
                    yield self.segments[number], first + places, run[places] - self._starts[number]

    def column(self, name: str, rows: Array) -> Column:
        parts = [
            (places, (found := segment.column(name)) and found.take(inner))
            for segment, places, inner in self.parts(rows)
        ]
        return join_columns(parts, len(rows))

    def row(self, row: int) -> dict[str, Any]:
        number = bisect.bisect_right(self._starts, row) - 1
        segment, inner = self.segments[number], row - self._starts[number]
        return {
            name: (found := segment.column(name)) and found.value(inner)
            for name in (*self.names, *segment.names)
        }

    @cached_property
    def names(self) -> list[str]:
        """The columns of the rows that have not been replaced, those of the newest first."""
        segments = self.segments
        if len({tuple(segment.names) for segment in segments}) > 1:
            segments = [segment for segment, *_ in self.parts(self.last()[self.last() != NO_ROW])]
        return list(dict.fromkeys(name for segment in reversed(segments) for name in segment.names))

    def listed(self) -> Array:
        """bool, broadcast to [*per]: whether each record has a row. Without a table, all count as listed."""
        per, shape = self.stage.stage.per, self.stage.shape
        listed = np.zeros(
            [size if dim in self.dims else 1 for dim, size in zip(per, shape, strict=True)], bool
        )
        known = [self.shape[self.dims.index(dim)] if dim in self.dims else 1 for dim in per]
        if not self.saved or self.saved.get("keys", self.saved.get("rows")) == prod(self.shape):
            listed[tuple(map(slice, known))] = True
        else:
            listed[tuple(map(slice, known))] = (self.last() != NO_ROW).reshape(known)
        return np.broadcast_to(listed, shape)


class _Index(NamedTuple):
    last: Array
    """By key. One more entry stands at the end, so that the key -1 has no row."""
    editions: Array
    """By row, with one more entry likewise."""
    older_codes: Array
    """The key and edition of each row that is not its key's last, as one sorted number."""
    older_rows: Array


def wanted(stage: StoredStage) -> Array:
    """bool [*per]: the records that a complete stage has: those that its inputs named, less dropped ones."""
    return np.asarray(History(stage).listed() & ~stage.dropped())


def missing_count(stage: StoredStage) -> int:
    """How many wanted records have not been tried."""
    settled = stage.gather(lambda ledger: ledger.status.astype(bool) | ledger.dropped, bool)
    return int(
        (
            shared(History(stage).listed(), stage.stage.per, stage.stage.per, settled.shape, np.all)
            & ~settled
        ).sum()
    )
