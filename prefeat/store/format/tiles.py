"""Tile geometry: how a cell is cut, and which pieces of which tiles a read needs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import mul
from typing import NamedTuple

from prefeat.common.arrays import Shape, ceil_div, strides

Origin = tuple[tuple[int, int], ...] | None
"""Where a box starts in its cell, and its step, along each tensor axis. None is the corner, with step 1."""

FIXED_TILE_BYTES = 2 << 20
RAGGED_TILE_BYTES = 512 << 10
PATCH_TILE_BYTES = 256 << 10
SMALL_TILE_BYTES = 8 << 10
LARGE_TILE_BYTES = 4 << 20
TILES_PER_CELL = 256

_FEW_TILES = 16


def tile_grid(sizes: Shape, tile: Shape) -> Shape:
    """Tiles along each axis. An axis of size 0 still has one place, as Zarr allows no empty shard."""
    return tuple(max(1, ceil_div(size, step)) for size, step in zip(sizes, tile, strict=True))


def choose_tile(sizes: Shape, ragged: Sequence[bool], item_bytes: int) -> Shape:
    """Cut along one axis, at or after the last ragged one, so that a tile's data is one run in a batch."""
    whole = [max(1, size) for size in sizes]
    if not whole:
        return ()
    target = RAGGED_TILE_BYTES if any(ragged) else FIXED_TILE_BYTES
    if sum(ragged) > 1:
        return _grow(_patch(whole, ragged, item_bytes), tuple(whole), item_bytes)
    first = max((axis for axis, flag in enumerate(ragged) if flag), default=0)
    row_bytes = [stride * item_bytes for stride in strides(whole)]
    cut = next(axis for axis in range(first, len(whole)) if row_bytes[axis] <= target)
    rows = ceil_div(whole[cut], ceil_div(whole[cut], target // row_bytes[cut]))
    return _grow([1] * cut + [rows] + whole[cut + 1 :], tuple(whole), item_bytes)


def _patch(whole: Sequence[int], ragged: Sequence[bool], item_bytes: int) -> list[int]:
    """A tile for several ragged axes: about square in those, since a cell fills only their corner."""
    first = ragged.index(True)
    tile = [1] * first + list(whole[first:])
    while prod(tile) * item_bytes > PATCH_TILE_BYTES:
        axis = max(range(len(tile)), key=lambda at: (ragged[at] and tile[at] > 1, tile[at]))
        tile[axis] = ceil_div(tile[axis], 2)
    for axis in reversed(range(first)):
        tile[axis] = max(1, min(whole[axis], PATCH_TILE_BYTES // (prod(tile) * item_bytes)))
    return tile


def _grow(tile: list[int], whole: Shape, item_bytes: int) -> Shape:
    """Double tiles that are tiny or too many, from the inside out."""
    for axis in reversed(range(len(tile))):
        while tile[axis] < whole[axis]:
            size, count = prod(tile) * item_bytes, prod(tile_grid(whole, tuple(tile)))
            if 2 * size > (LARGE_TILE_BYTES if count > TILES_PER_CELL else SMALL_TILE_BYTES):
                return tuple(tile)
            tile[axis] = min(whole[axis], 2 * tile[axis])
    return tuple(tile)


class Piece(NamedTuple):
    """The part of a box that lies in one tile."""

    tile: int
    """The tile's row-major number in its cell."""
    items: int
    """How many of the tile's leading items hold the piece."""
    start: int
    """Where those items go in the flat output, or -1 if they are not one run in both tile and output."""
    source: tuple[slice, ...]
    target: tuple[slice, ...]


def _axis_pieces(wanted: range, step: int) -> Iterator[tuple[int, slice, slice]]:
    done = 0
    while done < len(wanted):
        number, first = divmod(wanted[done], step)
        count = min(len(wanted) - done, ceil_div(step - first, wanted.step))
        last = first + (count - 1) * wanted.step
        yield number, slice(first, last + 1, wanted.step), slice(done, done + count)
        done += count


def _span(slices: Sequence[slice], steps: Shape) -> tuple[int, int]:
    """The first flat position that the slices touch, and one past the last."""
    first = sum(part.start * step for part, step in zip(slices, steps, strict=True))
    return first, 1 + sum((part.stop - 1) * step for part, step in zip(slices, steps, strict=True))


def _cut(shape: Shape, origin: Origin, tile: Shape, grid: Shape, row_shape: Shape) -> tuple[Piece, ...]:
    corners = zip(shape, origin or [(0, 1)] * len(shape), strict=True)
    box = [range(start, start + size * step, step) for size, (start, step) in corners]
    grid_steps, tile_steps = strides(grid), strides(tile)
    out_steps = strides((1, *row_shape))[: len(box)]
    found = []
    for parts in itertools.product(*map(_axis_pieces, box, tile)):
        numbers, source, target = zip(*parts, strict=True) if parts else ((), (), ())
        count = prod(part.stop - part.start for part in target)
        (_, items), (start, stop) = _span(source, tile_steps), _span(target, out_steps)
        start = start if items == count == stop - start else -1
        found.append(Piece(sum(map(mul, numbers, grid_steps)), items, start, source, target))
    return tuple(found)


# A piece takes about 500 bytes, and ragged cells come in thousands of shapes.
_cut_in_few, _cut_in_many = lru_cache(8192)(_cut), lru_cache(256)(_cut)


def pieces(shape: Shape, origin: Origin, tile: Shape, grid: Shape, row_shape: Shape) -> tuple[Piece, ...]:
    """Cut a box of `shape` by tiles, for an output whose axes after the first have `row_shape`."""
    few = prod(grid) <= _FEW_TILES or prod(map(ceil_div, shape, tile)) <= _FEW_TILES
    return (_cut_in_few if few else _cut_in_many)(shape, origin, tile, grid, row_shape)
