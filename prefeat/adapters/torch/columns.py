"""The short form of a Dataset: views and table columns by name, gathered a batch at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.adapters.keys import AnyKeys, PlacedKeys, finished, own_view, place, table_columns, table_stage
from prefeat.adapters.torch.collate import Gathered
from prefeat.common.arrays import Array, ceil_div
from prefeat.common.errors import LabelError, MissingError, PrefeatError, UsageError
from prefeat.store import (
    Snapshot,
    Store,
    StoredStage,
    Template,
    View,
    addition_of,
    labels_of,
    stored_stage,
)
from prefeat.store.schema import describe

_RUN_KEYS = 1 << 18


@dataclass(frozen=True)
class Classes:
    """A table column of class names, which arrives as int64 ids. `Dataset.classes` has the names by id.

    Args:
        column: Its name.
        names: The classes by id, or the store whose whole column gives them, sorted. Classes that come with
            inputs added later follow, so that no id changes as that store grows. Datasets agree on the ids
            only if they are given the same, so there is no default.

    Example:
        label = pf.Classes("class", train)
        data, held_out = (pf.Dataset(x, {"x": x["pooled"], "y": label}) for x in (train, validation))
    """

    column: str
    names: Sequence[Any] | Store


@dataclass(frozen=True, eq=False)
class _Column:
    """A column of a stage's input table."""

    stage: str
    name: str
    numeric: bool
    has_gaps: bool
    """Whether some row could not be part of a tensor."""
    classes: list[Any] | None = None

    @property
    def is_tensor(self) -> bool:
        return self.numeric or self.classes is not None

    def take(self, keys: PlacedKeys) -> Array | list[Any]:
        table = keys.store.table(self.stage)
        if not self.is_tensor:
            return table.take(self.name, keys.positions)
        values = found = table.take_array(self.name, keys.positions)
        if self.classes is not None and values.null_count < len(values):  # nulls alone have no type
            found = pc.index_in(values, pa.array(self.classes, values.type)).cast(pa.int64())
        if found.null_count:
            row = pc.index(found.is_null(), True).as_py()
            where = f"the column {self.name!r} at {describe(keys[row])}"
            if (value := values[row].as_py()) is None:
                raise MissingError(f"{where} is empty. Fill it in, or leave that key out")
            raise LabelError(
                f"{where} has {value!r}, which is not among the {len(self.classes or ())} classes"
            )
        return np.array(found)


class Columns:
    """What each name of a sample is: a view, a table column, or the name of one of the keys' dimensions."""

    def __init__(self, store: Store, wanted: Mapping[str, Any] | None, keys: AnyKeys | None) -> None:
        wanted = {name: store[name] for name in store} if wanted is None else wanted
        if not wanted:
            raise UsageError("a Dataset needs at least one view or column")
        views = {name: view for name, value in wanted.items() if (view := _as_view(store, name, value))}
        stages = [view.field.stage.name for view in views.values()]
        others = {name: _find(store, wanted[name], stages) for name in wanted if name not in views}
        self._tables_only = sorted({x.stage for x in others.values() if isinstance(x, _Column)} - {*stages})
        read = stages + self._tables_only
        self.keys = finished(store, read or store.stages) if keys is None else place(store, keys)
        if keys is None and not len(self.keys):
            raise MissingError(f"{store.location} has no finished records yet. Build it first")
        templates = {name: Template.of(view, self.keys.positions) for name, view in views.items()}
        self._sources = {name: (templates | others)[name] for name in wanted}
        for dim in (source for source in others.values() if isinstance(source, str)):
            if len(self.keys) and dim not in self.keys.positions:
                raise LabelError(f"the keys have no {dim!r}; they have {list(self.keys.positions)}")
        self._ready: dict[_Column, tuple[Snapshot, Array]] = {}
        for column in {
            x for x in others.values() if isinstance(x, _Column) and x.is_tensor and len(self.keys)
        }:
            with suppress(PrefeatError):  # it is for the check, or the batch, to report
                snapshot = Snapshot(stored_stage(store, column.stage))
                runs = np.array_split(np.arange(len(self.keys)), ceil_div(len(self.keys), _RUN_KEYS))
                self._ready[column] = snapshot, np.concatenate([column.take(self.keys.take(x)) for x in runs])

    @property
    def classes(self) -> dict[str, list[Any]]:
        columns = ((name, x) for name, x in self._sources.items() if isinstance(x, _Column))
        return {name: list(column.classes) for name, column in columns if column.classes is not None}

    @property
    def has_gaps(self) -> bool:
        return any(isinstance(source, _Column) and source.has_gaps for source in self._sources.values())

    @property
    def cells_per_sample(self) -> int:
        views = (x for x in self._sources.values() if isinstance(x, Template))
        first, store = self.keys[:1].positions, self.keys.store
        return 1 + sum(prod(view.pick(store[view.name], first, 1).first.kept) for view in views)

    def tables_read(self, indices: Sequence[Any]) -> list[tuple[StoredStage, Mapping[str, Array]]]:
        """The stages of which only a table is read, with the positions of these samples."""
        store = self.keys.store
        return [
            (stored_stage(store, x), self.keys.take(np.asarray(indices)).positions) for x in self._tables_only
        ]

    def gather(self, indices: Sequence[Any]) -> Gathered:
        """Use it inside `consistently`."""
        rows = np.asarray(indices)
        if rows.dtype.kind not in "iu" or rows.ndim != 1:
            raise UsageError(f"expected the indices of a batch's samples, found {indices!r:.200}")
        keys = self.keys.take(rows)
        return {name: self._take(source, keys, rows) for name, source in self._sources.items()}

    def _take(self, source: Template | _Column | str, keys: PlacedKeys, rows: Array) -> Any:
        if isinstance(source, Template):
            return source.pick(keys.store[source.name], keys.positions, len(keys))
        if isinstance(source, str):
            return self.keys.labels(source, rows)
        if source in self._ready:
            snapshot, values = self._ready[source]
            if snapshot.holds(stored_stage(keys.store, source.stage), keys.positions):
                return values[rows]
        return source.take(keys)


def _as_view(store: Store, name: str, value: Any) -> View | None:
    if isinstance(value, str) and value in list(store) and not table_stage(store, value):
        value = store[value]
    return None if isinstance(value, str | Classes) else own_view(store, value, repr(name))


def _find(store: Store, wanted: str | Classes, stages: Sequence[str]) -> _Column | str:
    name = wanted if isinstance(wanted, str) else wanted.column
    if isinstance(wanted, str) and name in labels_of(store):
        return name
    if (stage := table_stage(store, name, stages)) is None:
        raise LabelError(
            f"{store.location} has no column or field {name!r}; its fields are {list(store)}, "
            f"and its input tables have {table_columns(store)}"
        )
    if isinstance(wanted, Classes):
        names = _classes(wanted, column := store.table(stage).column_array(name), stage)
        known = pc.is_in(column, pa.array(names, column.type))
        return _Column(stage, name, False, known.true_count < len(column), names)
    try:
        column = store.table(stage).column_array(name)
    except UsageError:  # lists, dicts or mixed types
        return _Column(stage, name, False, False)
    numeric = pa.types.is_primitive(column.type) and column.type != pa.null()
    return _Column(stage, name, numeric, numeric and column.null_count > 0)


def _classes(wanted: Classes, column: pa.Array, stage: str) -> list[Any]:
    given = wanted.names
    names = _classes_in(given, wanted.column, stage) if isinstance(given, Store) else list(given)
    kinds = {type(value) for value in column.drop_null()[:1].to_pylist() + names}
    if isinstance(given, str) or len(set(names)) < len(names) or len(kinds) > 1:
        raise UsageError(f"the classes of {wanted.column!r} must all differ, and have that column's type")
    return names


def _classes_in(store: Store, name: str, preferred: str) -> list[Any]:
    if (stage := table_stage(store, name, {preferred} & store.stages.keys())) is None:
        raise LabelError(f"{store.location} has no column {name!r} to take the classes from")
    table = store.table(stage)
    column = table.column_array(name)
    found = pc.unique(column).drop_null()
    firsts = table.column_array(table.dims[0]).take(pc.index_in(found, column)).to_pylist()
    dimension = next(dim for dim in stored_stage(store, stage).per if dim.name == table.dims[0])
    return [name for _, name in sorted(zip(addition_of(dimension, firsts), found.to_pylist(), strict=True))]
