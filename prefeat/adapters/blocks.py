"""Fields in rectangular blocks with NaN where there is no value, as xarray and the report read them."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from prefeat.common.arrays import BFLOAT16, Array, Shape, ceil_div, is_float, spread
from prefeat.store import Store, StoredField, View, stored_stage
from prefeat.store.schema import Status

MAX_BLOCK_CELLS = 1 << 14
"""Planning a cell costs time and memory, however small it is."""


def block_shape(field: StoredField, sizes: Mapping[str, int], items: int) -> dict[str, int]:
    """The size along each dimension and axis of a block of about `items` values, out of `sizes`.

    A large cell is cut between tiles. Small cells are joined across records first, so that choosing one step
    or block of a store reads no other.
    """
    cell = {axis: max(1, sizes[axis]) for axis in field.axes}
    for axis, tile in zip(field.axes, field.tile_shape, strict=True):
        if (total := prod(cell.values())) > items:
            tiles = _even_part(ceil_div(cell[axis], tile), items * cell[axis] // total // tile)
            cell[axis] = min(cell[axis], tiles * tile)
    room, cells = min(MAX_BLOCK_CELLS, items // prod(cell.values())), {}
    for dim in (*field.stage.per, *field.inner_dims):
        cells[dim] = _even_part(sizes[dim], room)
        room //= cells[dim]
    return cells | cell


def _even_part(count: int, most: int) -> int:
    """The size, at least 1, of the fewest nearly equal parts of at most `most`."""
    return ceil_div(count, ceil_div(count, max(1, most))) if count else 1


def read_padded(view: View, cell_shape: Shape, dtype: np.dtype[Any]) -> Array:
    """A new [*kept dimensions, *cell_shape] array. Use it inside `consistently`.

    Padding and absent cells are NaN, or 0 if `dtype` is not a float.
    """
    stored = view.numpy(fill=np.nan if is_float(view.dtype) else 0)
    shape, blank = (*view.kept, *cell_shape), np.nan if dtype.kind == "f" else 0
    if stored.shape == shape and stored.dtype == dtype:
        return stored
    values = np.empty(shape, dtype) if stored.shape == shape else np.full(shape, blank, dtype)
    filled = corner(values, stored.shape)
    if stored.dtype == BFLOAT16 and dtype == np.float32:  # the same bits as a cast gives, but vectorised
        np.left_shift(stored.view(np.uint16), 16, out=filled.view(np.uint32), dtype=np.uint32)
    else:
        filled[...] = stored
    if dtype.kind == "f" and not is_float(stored.dtype):
        _mask(view, values)
    return values


def corner(values: Array, shape: Shape) -> Array:
    """A view of the first `shape` values along the leading axes."""
    index: tuple[Any, ...] = (*map(slice, shape), ...)
    return np.asarray(values[index])


def _mask(view: View, values: Array) -> None:
    values[~view.present()] = np.nan
    field = view.field.declared
    lengths = view.lengths() if field.ragged else np.empty(0)
    for place, axis in enumerate(field.ragged):
        along = np.moveaxis(values, len(view.kept) + list(field.axes).index(axis), len(view.kept))
        along[np.arange(along.shape[len(view.kept)]) >= lengths[..., place, None]] = np.nan


def stage_lengths(store: Store, stage: str, status: Array) -> dict[str, Array]:
    """Each ragged axis's lengths as int64 [*per, *the dimensions that its fields share].

    They are 0 for the records that `status` does not have as done, which may have been built since.
    """
    stored, found = stored_stage(store, stage), {}
    for axis, layout in stored.layout.lengths.items():
        field = store[next(name for name, field in stored.stage.fields.items() if axis in field.ragged)]
        lengths = field.lengths(axis)[
            (*(slice(None) if dim in layout.dims else 0 for dim in field.dims), ...)
        ]
        lengths = spread(lengths, [dim for dim in field.dims if dim in layout.dims], layout.dims)
        done = spread(status == Status.DONE, stored.stage.per, layout.dims)
        found[axis] = np.asarray(corner(lengths, status.shape) * done)
    return found
