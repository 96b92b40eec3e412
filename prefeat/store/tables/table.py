"""The input table of a stage, as readers see it: each row beside the record that was made from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prefeat.common.arrays import Array, shared
from prefeat.common.errors import LabelError, StaleError, UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.consistency import consistently
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.stage import StoredStage
from prefeat.store.schema.labels import Key, as_label, describe
from prefeat.store.schema.status import Status
from prefeat.store.tables.columns import Column
from prefeat.store.tables.history import NO_ROW, History, wanted

if TYPE_CHECKING:
    import pyarrow as pa

_DROPPED, _NOT_DONE = -2, -1


def _editions(ledger: Ledger) -> Array:
    """int64 [slot]: the edition of each finished record's row."""
    return np.where(
        ledger.status == Status.DONE,
        ledger.rows.astype(np.int64),
        np.where(ledger.dropped, _DROPPED, _NOT_DONE),
    )


class _Choice(NamedTuple):
    """A row for each key. Several records share a row, and while some are being replaced they have two."""

    keys: Array
    rows: Array
    rivals: Array


def _choose(history: History, keys: Array, editions: Array) -> _Choice:
    """From the int64 [key, record] editions of each key's records."""
    newest = editions.max(axis=1, initial=_DROPPED)
    oldest = np.where(editions < 0, newest[:, None], editions).min(axis=1, initial=1 << 32)
    unbuilt = np.where(newest == _DROPPED, NO_ROW, history.last(keys))
    rows, rivals = (
        np.where(newest < 0, unbuilt, history.last_of_edition(keys, x.clip(0))) for x in (newest, oldest)
    )
    return _Choice(keys, rows, np.where(rivals == NO_ROW, rows, rivals))


class Table(Mapping[str, Sequence[Any]]):
    """Columns by name, each read on first use. Rows are in the order of the store's labels.

    Attributes:
        dims: The columns that hold a row's key.

    Example:
        store.table()["prompt"]  # a column
        store.table().row(case="cat")  # a dict
    """

    def __init__(self, catalog: Catalog, stages: Sequence[StoredStage], earlier: Table | None = None) -> None:
        """The table is the first stage's. Its columns hold only the rows that the others have too."""
        self._catalog, self._stage, self._others = catalog, stages[0], stages[1:]
        known = earlier._history if earlier and earlier._stage is self._stage else None
        unchanged = (
            known and known.saved == self._stage.table and known.shape == tuple(map(len, known.dimensions))
        )
        self._history: History = known if known and unchanged else History(self._stage, known)
        self._listing, self.dims = self._history, self._history.dims
        self._columns: dict[str, list[Any]] = {}

    @cached_property
    def _all(self) -> _Choice:
        """The rows of whole columns, as of their first use."""
        stage, editions = self._stage, self._stage.gather(_editions, np.int64, fill=_NOT_DONE)
        history = self._listing = self._newest_history(reload=True)
        editions = np.moveaxis(
            editions, [stage.stage.per.index(dim) for dim in self.dims], range(len(self.dims))
        )
        keys = history.keys(np.indices(editions.shape[: len(self.dims)]).reshape(len(self.dims), -1))
        choice = _choose(history, keys, editions.reshape(len(keys), -1 if len(keys) else 1))
        kept = (choice.rows != NO_ROW).reshape(editions.shape[: len(self.dims)])
        for other in self._others:
            kept = kept & shared(wanted(other), other.stage.per, self.dims, kept.shape, np.any)
        return _Choice(*(values[kept.reshape(-1)] for values in choice))

    def _newest_history(self, *, reload: bool) -> History:
        if reload:
            self._catalog.reload()
        if (
            self._stage.table != self._history.saved
            and (history := History(self._stage, self._history)).dims == self.dims
        ):
            self._history = history
        return self._history

    def _column(self, history: History, name: str, choice: _Choice) -> Column:
        column, shared_by = history.column(name, choice.rows), np.flatnonzero(choice.rows != choice.rivals)
        if len(shared_by):
            same = column.take(shared_by).equals(history.column(name, choice.rivals[shared_by]))
            if not same.all():
                key = self._key(np.unravel_index(choice.keys[shared_by[~same][0]], history.shape))
                raise StaleError(
                    f"the records at {describe(key)} were made from different values of {name!r}. Finish the "
                    "refresh, or ask for the row of one record's whole key"
                )
        return column

    def _key(self, positions: Sequence[Any]) -> Key:
        return {
            dim.name: dim.labels[int(at)] for dim, at in zip(self._history.dimensions, positions, strict=True)
        }

    def _whole(self, name: str) -> Column:
        if name not in self:
            raise KeyError(name)
        choice = self._all
        return self._column(self._listing, name, choice)

    def __getitem__(self, name: str) -> Sequence[Any]:
        if name not in self._columns:
            self._columns[name] = self._whole(name).values()
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._history.names)

    def __len__(self) -> int:
        return len(self._history.names)

    def __contains__(self, name: object) -> bool:
        return name in self._history.names

    def to_arrow(self) -> pa.Table:
        """The whole table, for pandas or DuckDB. A column of lists, dicts or mixed types holds JSON text."""
        import pyarrow as pa

        return pa.table({name: self._whole(name).array for name in self})

    def row(self, /, **key: Any) -> dict[str, Any]:
        """The row of a key. In a sample function, it is that of the very record which the sample reads.

        Args:
            key: A label for each of `dims`. Those of dimensions that the stage does not run per are ignored.
        """
        return consistently(partial(self._row, key))

    def _row(self, key: Mapping[str, Any]) -> dict[str, Any]:
        stage, found = self._stage, {}
        for dim in stage.per:
            if dim.name in self.dims or as_label(key.get(dim.name)) is not None:
                try:
                    found[dim.name] = self._catalog.position(dim, key.get(dim.name), "the store")
                except LabelError:
                    raise self._lacks(key) from None
        if not self.dims:
            raise self._lacks(key)
        history = self._newest_history(reload=False)
        if len(found) == len(stage.per):
            shard, slot = stage.layout.locate(list(found.values()))
            ledger = stage.pinned(shard, slot)
            row = history.last_if_of([found[dim] for dim in self.dims], ledger.rows.item(slot))
            if ledger.done[slot] and row != NO_ROW:
                return history.row(row)
        history, choice = self._at({dim: np.array([at]) for dim, at in found.items()})
        for name in history.names if choice.rows != choice.rivals else ():
            self._column(history, name, choice)
        return history.row(choice.rows.item())

    def _lacks(self, key: Mapping[str, Any]) -> LabelError:
        return LabelError(f"the input table, keyed by {list(self.dims)}, has no row for {describe(key)}")

    def _at(self, positions: Mapping[str, Array]) -> tuple[History, _Choice]:
        """The rows of the pinned records. A dimension without positions stands for all of its labels."""
        stage, count = self._stage, len(positions[self.dims[0]])
        others = {dim.name: len(dim) for dim in stage.per if dim.name not in positions}
        crossed = dict(
            zip(
                others,
                np.indices(tuple(others.values())).reshape(len(others), prod(others.values())),
                strict=True,
            )
        )
        along = [positions[dim][:, None] if dim in positions else crossed[dim] for dim in stage.stage.per]
        records = np.stack(np.broadcast_arrays(*along), axis=-1).reshape(-1, len(along))
        editions = stage.pinned_values(records, _editions, np.int64).reshape(count, -1)
        for reload in (False, True):  # a record may be newer than the schema that was seen last
            history = self._newest_history(reload=reload)
            choice = _choose(history, history.keys([positions[dim] for dim in self.dims]), editions)
            if not len(lacking := np.flatnonzero(choice.rows == NO_ROW)):
                return history, choice
        raise self._lacks(self._key([positions[dim][lacking[0]] for dim in self.dims]))

    # For the layers above the store.

    def _taken(self, name: str, positions: Mapping[str, Array]) -> Column:
        if name not in self:
            raise LabelError(f"the input table has no column {name!r}; it has {list(self)}")
        if lacking := [dim for dim in self.dims if dim not in positions]:
            raise LabelError(f"the input table is keyed by {list(self.dims)}, and the keys lack {lacking}")
        history, choice = consistently(lambda: self._at(positions))
        return self._column(history, name, choice)

    def take(self, name: str, positions: Mapping[str, Array]) -> list[Any]:
        """A column's values for the keys at these positions along each dimension."""
        return self._taken(name, positions).values()

    def take_array(self, name: str, positions: Mapping[str, Array]) -> pa.Array:
        """`take`, for a column of strings, ints, floats or bools."""
        return _plain(name, self._taken(name, positions))

    def column_array(self, name: str) -> pa.Array:
        """A whole column of strings, ints, floats or bools."""
        return _plain(name, self._whole(name))


def _plain(name: str, column: Column) -> pa.Array:
    if column.is_json:
        raise UsageError(f"the column {name!r} holds lists, dicts or values of several types")
    return column.array
