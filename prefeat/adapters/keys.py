"""Keys as arrays of positions, which stay small at millions of records."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from prefeat.common.arrays import Array, spread
from prefeat.common.errors import LabelError, UsageError
from prefeat.store import Keys, Store, StoredField, View, find_labels, labels_of, stage_of, stored_stage
from prefeat.store.schema import Key, Label, Status, as_label

AnyKeys = Sequence[Mapping[str, Any]]


class PlacedKeys(Sequence[Key]):
    """A sequence of keys of one store. `positions` has int64 [key] for each dimension."""

    def __init__(self, store: Store, positions: Mapping[str, Array], count: int) -> None:
        self.store, self.positions, self._count = store, positions, count

    def __reduce__(self) -> tuple[Any, ...]:
        return PlacedKeys, (self.store, self.positions, self._count)

    @cached_property
    def _labels(self) -> dict[str, Sequence[Label]]:
        return labels_of(self.store)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Key: ...
    @overload
    def __getitem__(self, index: slice) -> PlacedKeys: ...
    def __getitem__(self, index: int | slice) -> Key | PlacedKeys:
        if isinstance(index, slice):
            return self.take(np.arange(self._count)[index])
        row = range(self._count)[operator.index(index)]
        return {dim: self._labels[dim][at.item(row)] for dim, at in self.positions.items()}

    def take(self, rows: Array) -> PlacedKeys:
        return PlacedKeys(self.store, {dim: at[rows] for dim, at in self.positions.items()}, len(rows))

    def labels(self, dim: str, rows: Array | slice) -> Array | list[Label]:
        """Some keys' labels of one dimension: an array if they are counting ints."""
        known, at = self._labels[dim], self.positions[dim][rows]
        return known.start + at if isinstance(known, range) else list(map(known.__getitem__, at.tolist()))

    def __repr__(self) -> str:
        return f"<{self._count:,} keys of {list(self.positions)}>"


def finished(store: Store, stages: Iterable[str]) -> PlacedKeys:
    """The keys that each of these stages has finished, along all the dimensions that they run per."""
    stored = [stored_stage(store, name) for name in dict.fromkeys(stages)]
    widest = sorted(stored, key=lambda stage: -len(stage.per))
    dims = list(dict.fromkeys(dim for stage in widest for dim in stage.stage.per))
    while True:
        shapes = [stage.shape for stage in stored]
        masks = [np.asarray(stage.status() == Status.DONE) for stage in stored]
        if shapes == [stage.shape for stage in stored]:  # or labels were added meanwhile
            break
    done = np.ones((1,) * len(dims), bool)
    for stage, mask in zip(stored, masks, strict=True):
        done = done & spread(mask, stage.stage.per, dims)
    positions = map(np.ascontiguousarray, np.nonzero(done)) if dims else ()
    return PlacedKeys(store, dict(zip(dims, positions, strict=True)), int(np.count_nonzero(done)))


def check_keys(keys: Iterable[Mapping[str, Any]]) -> AnyKeys:
    listed = keys if isinstance(keys, Sequence) else list(keys)
    if len(listed) and not isinstance(first := listed[0], Mapping):
        raise UsageError(f"a key is a dict of labels, as `store.keys(case=...)` gives them, not {first!r}")
    return listed


def place(store: Store, keys: AnyKeys, dims: Iterable[str] | None = None) -> PlacedKeys:
    """Find keys in a store, along these dimensions or all that they have."""
    if isinstance(keys, PlacedKeys) and (keys.store.id, keys.store.location) == (store.id, store.location):
        return keys
    known, positions = labels_of(store), {}
    for dim in (keys[0] if len(keys) else ()) if dims is None else dims:
        if dim not in known:
            raise LabelError(f"the keys have {dim!r}, and the store has only the dimensions {list(known)}")
        labels = keys.along(dim) if isinstance(keys, Keys) else [key.get(dim) for key in keys]
        found = np.arange(len(labels)) if labels is known[dim] else _find(store, dim, labels)
        positions[dim] = found[keys.codes(dim)] if isinstance(keys, Keys) else found
    return PlacedKeys(store, positions, len(keys))


def _find(store: Store, dim: str, labels: Sequence[Any]) -> Array:
    plain = list(map(as_label, labels))
    found = np.array([-1]) if None in plain else find_labels(store, dim, plain)  # type: ignore[arg-type]
    if (found < 0).any():
        lacking = labels[plain.index(None) if None in plain else int(found.argmin())]
        raise LabelError(f"the store has no {dim}={lacking!r}")
    return found


def own_view(store: Store, value: Any, what: str) -> View:
    """A view or a field of this very store as a view. Another store's labels may lie at other positions."""
    view = value.at() if isinstance(value, StoredField) else value
    if not isinstance(view, View):
        raise UsageError(f"{what} must be a view, a field or a name, not {value!r:.200}")
    stage = stage_of(view.field)
    if (stage.store_id, stage.storage.location) != (store.id, store.location):
        raise UsageError(f"{what} is a view of another store. Read that through a sample function")
    return view


def table_stage(store: Store, column: str, preferred: Iterable[str] = ()) -> str | None:
    """The first stage, of the preferred ones and then of all, whose input table has this column."""
    return next((name for name in (*preferred, *store.stages) if column in store.table(name)), None)


def column_codes(store: Store, stage: str, column: str, keys: AnyKeys) -> tuple[Array, list[Any]]:
    """int64 [key]: the place of each key's value among the values, which are listed as they first come."""
    table = store.table(stage)
    positions = place(store, keys, table.dims).positions
    try:
        encoded = table.take_array(column, positions).dictionary_encode("encode")
    except UsageError:  # lists, dicts or mixed types
        texts = [json.dumps(value, sort_keys=True) for value in table.take(column, positions)]
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        return np.array([numbers[text] for text in texts], np.int64), list(map(json.loads, numbers))
    return np.array(encoded.indices, np.int64), encoded.dictionary.to_pylist()


def table_columns(store: Store) -> list[str]:
    return list(dict.fromkeys(column for name in store.stages for column in store.table(name)))
