"""Adding to a stage's table the rows that it lacks, and never beside another input's record."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.schema import Body
from prefeat.store.commits.stage import StoredStage
from prefeat.store.schema.status import Status
from prefeat.store.storage.disk import Disk
from prefeat.store.tables.columns import Column
from prefeat.store.tables.history import NO_ROW, History
from prefeat.store.tables.segments import EDITION, POSITION, is_reserved, saved_segments, write_segment

_SEGMENT_ROWS = 1 << 18
_SEGMENT_BYTES = 64 << 20

IsCurrent = Callable[[Array, Array], Array]
"""From rows and their records' [record, per dimension] positions, whether each was made from its row."""


class _Given:
    """A column that was given. Arrow's is converted a part at a time, since a copy would double it."""

    def __init__(self, values: Any) -> None:
        self._values = values if hasattr(values, "nbytes") and hasattr(values, "slice") else Column.of(values)
        self.nbytes: int = (self._values.array if isinstance(self._values, Column) else values).nbytes

    def take(self, rows: Array) -> Column:
        if isinstance(self._values, Column):
            return self._values.take(rows)
        first = int(rows.min())
        return Column.of(self._values.slice(first, int(rows.max()) + 1 - first).take(rows - first))


class _Update:
    """Some rows, compared with one generation of the table."""

    def __init__(
        self, stage: StoredStage, columns: Mapping[str, _Given], positions: Mapping[str, Array]
    ) -> None:
        self._stage, self._columns, self._positions = stage, columns, positions
        self.history = History(stage)
        if self.history.dims != tuple(positions):  # a table with other key columns takes the old one's place
            self.history = History(stage, saved={"dims": list(positions), "segments": []})
        self._keys = self.history.keys(list(positions.values()))

    def _equal(self, rows: Array, stored: Array) -> Array:
        """Whether each given row has the values of a stored one."""
        equal = np.zeros(len(rows), bool)
        for segment, places, inner in self.history.parts(stored):
            equal[places] = True
            for name in {*self._columns, *segment.names}:
                given, kept = self._columns.get(name), segment.column(name, keep=False)
                ours, theirs = given and given.take(rows[places]), kept and kept.take(inner)
                if ours and theirs:
                    equal[places] &= ours.equals(theirs)
                elif one := ours or theirs:
                    equal[places] &= one.is_null()
        return equal

    def _finished(self) -> tuple[Array, Array]:
        """The row of each finished record that has one among those given, and the record's positions."""
        stage, dims = self._stage, list(self._positions)
        records = np.argwhere(stage.status() == Status.DONE).astype(np.int32)
        row_of = np.full(prod(self.history.shape) + 1, NO_ROW, np.int32)
        row_of[self._keys] = np.arange(len(self._keys), dtype=np.int32)
        rows = row_of[self.history.keys([records[:, stage.stage.per.index(dim)] for dim in dims])]
        return rows[rows != NO_ROW], records[rows != NO_ROW]

    def plan(self, is_current: IsCurrent | None, new_edition: int) -> tuple[Array, Array]:
        """The edition for each given row's future records, and the [(row, edition), ...] to add."""
        history, editions = self.history, np.full(len(self._keys), -1, np.int32)
        # Records are looked at before their editions, and those before `is_current`: if one is replaced in
        # between, its new edition is either left alone, or checked.
        rows, records = self._finished()
        held = self._stage.gather(lambda ledger: ledger.rows, np.uint32)[tuple(records.T)]
        fits = self._equal(rows, history.last_of_edition(self._keys[rows], held))
        changed = np.flatnonzero(~fits)
        if is_current and len(changed):
            # The records of one edition share its row, so one stale record holds it back for all.
            shared = rows[changed].astype(np.int64) << 32 | held[changed]
            changed = changed[~np.isin(shared, shared[~is_current(rows[changed], records[changed])])]
        fits[changed] = True
        editions[rows[fits]] = held[fits]
        corrections = np.unique(np.stack([rows[changed], held[changed]], axis=1).astype(np.int64), axis=0)
        waiting = np.flatnonzero(editions < 0)
        last = history.last(self._keys[waiting])
        there = self._equal(waiting, last)
        editions[waiting] = np.where(there, history.editions(last), new_edition)
        new = np.stack([waiting[~there], editions[waiting[~there]]], axis=1)
        return editions.astype(np.uint32), np.concatenate([corrections, new])

    def write(self, disk: Disk, added: Array) -> Iterator[dict[str, Any]]:
        import pyarrow as pa

        row_bytes = sum(column.nbytes for column in self._columns.values()) // len(self._keys)
        step = max(1, min(_SEGMENT_ROWS, _SEGMENT_BYTES // max(1, row_bytes)))
        for start in range(0, len(added), step):
            rows, editions = added[start : start + step].T
            columns = {name: column.take(rows) for name, column in self._columns.items()}
            numbers = {
                POSITION.format(dim): at[rows].astype(np.int64) for dim, at in self._positions.items()
            } | {EDITION: editions}
            columns |= {
                name: Column(pa.array(np.ascontiguousarray(values))) for name, values in numbers.items()
            }
            yield write_segment(disk, self._stage, columns)

    def key_count(self) -> int:
        listed = self.history.last() != NO_ROW
        listed[self._keys] = True
        return int(listed.sum())


def write_table(
    catalog: Catalog,
    name: str,
    columns: Mapping[str, Any],
    positions: Mapping[str, Array] | None,
    is_current: IsCurrent | None,
    origin: str | None,
) -> Array:
    """See `keep_table`."""
    stage = catalog.stage(name)
    dims = [dim for dim in stage.per if dim.name in columns]
    if not dims or len(set(map(len, columns.values()))) != 1:
        raise UsageError(
            f"a table needs columns of one length, one named after a dimension of stage {name!r}"
        )
    if reserved := list(filter(is_reserved, columns)):
        raise UsageError(f"the column name {reserved[0]!r} is prefeat's own. Rename the column")
    given = {column: _Given(values) for column, values in columns.items()}
    places = {
        dim.name: positions[dim.name]
        if positions
        else np.array(catalog.positions(dim, Column.of(columns[dim.name]).values(), "the store"), np.int64)
        for dim in dims
    }
    editions = np.zeros(0, np.uint32)

    def edit(body: Body) -> None:
        nonlocal editions
        stage.check_present()
        update = _Update(stage, given, places)
        editions, added = update.plan(is_current, catalog.schema.commit.generation + 1)
        saved = update.history.saved or {}
        if len(added) or origin not in (None, saved.get("origin")):
            body["tables"][name] = {
                "dims": list(places),
                "origin": saved.get("origin") if origin is None else origin,
                "keys": update.key_count(),
                "segments": [*saved_segments(saved), *update.write(catalog.disk, added)],
            }

    if len(places[dims[0].name]):
        catalog.change(edit)
    return editions
