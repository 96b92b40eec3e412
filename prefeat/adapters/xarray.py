"""A store as a lazy, labelled xarray Dataset: `xr.open_dataset(path, engine="prefeat", chunks={})`."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing

import prefeat
from prefeat.adapters.blocks import block_shape, corner, read_padded, stage_lengths
from prefeat.common.arrays import Array, ceil_div, is_float, spread
from prefeat.common.errors import StaleError, UsageError
from prefeat.store import (
    Store,
    StoredField,
    View,
    consistently,
    describe_cell,
    is_store,
    stored_stage,
    view_at,
)
from prefeat.store.schema import ENCODED, STATUS_FLAGS, Label, Status

# Chunks stay small enough for the allocator to reuse them, until the graph would cost more than that saves.
CHUNK_BYTES = 16 << 20
MAX_CHUNK_BYTES = 128 << 20
CHUNKS_PER_FIELD = 20_000
_EXACT_INTEGER = 1 << 53


class PrefeatBackend(BackendEntrypoint):
    description = "Open a prefeat store through its checked reader"

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if isinstance(filename_or_obj, str | os.PathLike):
            return is_store(os.fsdecode(filename_or_obj))
        return isinstance(filename_or_obj, Store)

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: bool | Mapping[str, bool] = True,
    ) -> xr.Dataset:
        """The records that are done now, from a path, a URL or a `Store`. Reads no tensor data.

        `mask_and_scale=False`, or `{field: False}`, keeps an integer field's type, with 0 in place of NaN.
        """
        store = filename_or_obj if isinstance(filename_or_obj, Store) else prefeat.open(filename_or_obj)
        dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
        stages = store.stages
        status = {name: store.status(name) for name in stages}
        coords = {name: xr.Variable(name, _label_array(labels)) for name, labels in store.dimensions.items()}
        sizes = {name: len(labels) for name, labels in coords.items()}
        for name in stages:
            coords |= _record_coordinates(store, name, status[name], sizes)
        arrays = {
            name: FieldArray(store, name, sizes, status[stage.name], _is_masked(name, mask_and_scale))
            for stage in stages.values()
            for name in stage.fields
        }
        for name in stages:
            coords |= _table_coordinates(store, name, coords, {*arrays, *sizes}, dropped)
        variables = {name: array.variable() for name, array in arrays.items()}
        contracts = {name: stage.contract for name, stage in stages.items()}
        return xr.Dataset(variables, coords, {"contracts": contracts}).drop_vars(dropped, errors="ignore")


def _is_masked(field: str, choice: bool | Mapping[str, bool]) -> bool:
    return choice.get(field, True) if isinstance(choice, Mapping) else bool(choice)


def _label_array(labels: Sequence[Label]) -> Array:
    if isinstance(labels, range):
        return np.arange(len(labels)) + labels.start
    return np.array(labels, object if labels and isinstance(labels[0], str) else np.int64)


def _record_coordinates(
    store: Store, name: str, status: Array, sizes: dict[str, int]
) -> dict[str, xr.Variable]:
    """A stage's status and lengths. Adds its tensor axes to `sizes`, ragged ones as long as they need be."""
    stored = stored_stage(store, name)
    per = stored.stage.per
    appended = [(0, sizes[dim] - size) for dim, size in zip(per, status.shape, strict=True)]
    whole = np.pad(status, appended) if per else status
    coords = {stored.layout.status_name: xr.Variable(per, whole, STATUS_FLAGS)}
    lengths = stage_lengths(store, name, whole)
    for axis, values in lengths.items():
        coords[stored.layout.lengths[axis].name] = xr.Variable(stored.layout.lengths[axis].dims, values)
    for field in stored.stage.fields.values():
        for axis, size in zip(field.axes, field.sizes, strict=True):
            needed = int(lengths[axis].max(initial=0)) if axis in field.ragged else size
            sizes[axis] = max(sizes.get(axis, 0), needed)
    return coords


def _table_coordinates(
    store: Store, stage: str, coords: Mapping[str, xr.Variable], taken: Collection[str], dropped: set[str]
) -> dict[str, xr.Variable]:
    """A column keeps its name unless something else has that, and then gets its stage's in front."""
    table, found = store.table(stage), dict[str, xr.Variable]()
    columns = [name for name in table if name not in table.dims and name not in dropped]
    if not columns:
        return found
    shape = tuple(len(coords[dim]) for dim in table.dims)
    rows = np.array([coords[dim].to_index().get_indexer(np.array(table[dim], object)) for dim in table.dims])
    known = (rows >= 0).all(axis=0)  # rows may have been appended since the labels were read
    for name in columns:
        values = np.full(shape, None, object)
        values[tuple(rows[:, known])] = np.fromiter(table[name], np.dtype(object), rows.shape[1])[known]
        variable = xr.Variable(table.dims, _narrowed(values))
        if name in coords and name not in taken and coords[name].equals(variable):  # type: ignore[no-untyped-call]
            continue
        while name in taken or name in coords or name in found:
            name = f"{stage}_{name}"
        found[name] = variable
    return found


def _narrowed(values: Array) -> Array:
    """JSON values in a numeric type where one holds them all exactly, with NaN for null."""
    kinds = set(map(type, values.flat))
    if kinds == {bool}:
        return values.astype(bool)
    if not kinds & {int, float} or not kinds <= {int, float, type(None)}:
        return values
    largest = max((abs(value) for value in values.flat if type(value) is int), default=0)
    if kinds == {int}:
        return values.astype(np.int64) if largest < 1 << 63 else values
    return values.astype(np.float64) if largest <= _EXACT_INTEGER else values


class FieldArray(BackendArray):
    """One field's records as of the opening. It pickles as the store's address and a bit for each record."""

    def __init__(
        self, store: Store, name: str, sizes: Mapping[str, int], status: Array, masked: bool
    ) -> None:
        self.store, self.name = store, name
        field = self.field
        self.sizes = {axis: sizes[axis] for axis in (*field.dims, *field.axes)}
        self.encoded = field.declared.dtype in ENCODED
        self.dims = field.dims if self.encoded else tuple(self.sizes)
        self.shape = tuple(self.sizes[dim] for dim in self.dims)
        self.dtype = np.dtype(object) if self.encoded else _shown_dtype(field.dtype, masked)
        self._records = tuple(self.sizes[dim] for dim in field.stage.per)
        done = np.zeros(self._records, bool)
        corner(done, status.shape)[...] = status == Status.DONE
        self._done_bits = None if done.all() else np.packbits(done)

    @property
    def field(self) -> StoredField:
        return self.store[self.name]

    def variable(self) -> xr.Variable:
        field, stage = self.field, self.field.stage
        attributes = {
            "stage": stage.name,
            "contract_hash": stage.contract_hash,
            "stored_dtype": field.declared.dtype,
        }
        item_bytes = 1 if self.encoded else self.dtype.itemsize
        share = ceil_div(int(np.prod(list(self.sizes.values()), dtype=float)) * item_bytes, CHUNKS_PER_FIELD)
        block = block_shape(field, self.sizes, min(max(share, CHUNK_BYTES), MAX_CHUNK_BYTES) // item_bytes)
        encoding = {"preferred_chunks": {dim: block[dim] for dim in self.dims}}
        return xr.Variable(self.dims, indexing.LazilyIndexedArray(self), attributes, encoding)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        wanted = [_positions(part, size) for part, size in zip(key, self.shape, strict=True)]
        shape = tuple(map(len, wanted))
        index, axes = wanted[: len(self.field.dims)], wanted[len(self.field.dims) :]
        if not all(shape) or not (done := self._done(index)).any():
            values = np.full(shape, self._blank, self.dtype)
        elif self.encoded:
            values = consistently(lambda: self._read_values(index, done))
        else:
            values = consistently(lambda: self._read_tensors(index, axes, done))
        return values.reshape([n for n, part in zip(shape, key, strict=True) if not np.isscalar(part)])

    @property
    def _blank(self) -> float | None:
        return None if self.encoded else np.nan if self.dtype.kind == "f" else 0

    def _done(self, index: Sequence[Sequence[int]]) -> Array:
        """bool [*index]: whether each cell's record was done at the opening."""
        shape, field = tuple(map(len, index)), self.field
        if self._done_bits is None:
            return np.ones(shape, bool)
        keys = np.ix_(*[index[axis] for axis in map(field.dims.index, field.stage.per)])
        numbers = np.ravel_multi_index(keys, self._records) if keys else np.array(0)
        done = (self._done_bits[numbers >> 3] >> (7 - (numbers & 7)) & 1).astype(bool)
        return np.broadcast_to(spread(done, field.stage.per, field.dims), shape)

    def _read_values(self, index: Sequence[Sequence[int]], done: Array) -> Array:
        values = np.full(done.shape, None, object)
        for place in np.argwhere(done & view_at(self.field, index).present()).tolist():
            cell = [part[at] for part, at in zip(index, place, strict=True)]
            values[tuple(place)] = view_at(self.field, cell).value()
        return values

    def _read_tensors(
        self, index: Sequence[Sequence[int]], axes: Sequence[Sequence[int]], done: Array
    ) -> Array:
        field = self.field
        spans = [part if isinstance(part, range) else range(min(part), max(part) + 1) for part in axes]
        self._refuse_longer(index, done)
        slices = {axis: slice(s.start, s.stop, s.step) for axis, s in zip(field.axes, spans, strict=True)}
        view = view_at(field, index, slices)
        values = read_padded(view, tuple(map(len, spans)), self.dtype)
        values[~done] = self._blank
        if self.dtype.kind == "f" and field.dtype in (np.int64, np.uint64):
            self._refuse_rounded(view, index, values, done)
        for axis, (part, span) in enumerate(zip(axes, spans, strict=True), len(index)):
            if part is not span:
                values = values.take(np.subtract(part, span.start), axis)
        return values

    def _refuse_longer(self, index: Sequence[Sequence[int]], done: Array) -> None:
        """A ragged axis ends where the longest cell did, which a replaced record may have outgrown."""
        field = self.field
        limits = [self.sizes[axis] for axis in field.declared.ragged]
        if limits and (longer := (view_at(field, index).lengths() > limits).any(axis=-1) & done).any():
            raise StaleError(
                f"{self._first(index, longer)} was replaced by a longer cell after {self.store.location} "
                "was opened in xarray. Open it again"
            )

    def _refuse_rounded(self, view: View, index: Sequence[Sequence[int]], values: Array, done: Array) -> None:
        if not (np.abs(values) >= _EXACT_INTEGER).any():
            return
        exact = view.numpy(fill=0)
        rounded = (exact.astype(np.float64).astype(object) != exact.astype(object)).reshape(*done.shape, -1)
        if (cells := rounded.any(axis=-1) & done).any():
            raise UsageError(
                f"{self._first(index, cells)} holds an integer that float64, which xarray needs for "
                f"NaN, would round. Open the store with mask_and_scale={{{self.name!r}: False}} to keep "
                f"{self.field.dtype}"
            )

    def _first(self, index: Sequence[Sequence[int]], cells: Array) -> str:
        return describe_cell(
            self.field, [part[at] for part, at in zip(index, np.argwhere(cells)[0], strict=True)]
        )


def _shown_dtype(stored: np.dtype[Any], masked: bool) -> np.dtype[Any]:
    if is_float(stored):
        return np.dtype(np.float32) if stored.itemsize == 2 else stored
    return np.dtype(np.float64) if masked else stored


def _positions(part: Any, size: int) -> Sequence[int]:
    if isinstance(part, slice):
        return range(size)[part]
    positions: list[int] = np.atleast_1d(part).tolist()
    return [range(size)[at] for at in positions]
