"""The first half of the one read path: stack cells into one array, and plan the reads of their tiles."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from prefeat.common.arrays import Array, Shape, as_bytes
from prefeat.common.errors import UsageError
from prefeat.common.threads import default_threads
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.stage import NOT_COMMITTED
from prefeat.store.format.shards import NO_TILE, ShardIndex
from prefeat.store.format.tiles import Piece, pieces
from prefeat.store.read.cells import Cell, FieldReader, Selection
from prefeat.store.read.run import TileRead, run_reads
from prefeat.store.storage.file import File

MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

_ZEROS = np.zeros(1 << 20, np.uint8).data
"""For short padding. NumPy would release the GIL to fill it, and waiting to go on takes longer."""


class Stack:
    """Views that are read into one array, of shape [view, *kept dimensions, *tensor axes].

    Ragged axes are as long as their longest cell. Use it inside `consistently`.
    """

    def __init__(self, views: Sequence[Selection], *, allow_absent: bool = False) -> None:
        first = views[0]
        self._first, self.layout, self.kept = first, first.field.layout, first.kept
        self.padded = first.sizes is not None
        self.cells: list[Cell | None] = []
        for view in views:
            if view.field is not first.field or view.kept != self.kept or view.sizes != first.sizes:
                _check_alike(first, view)
            view.find_cells(self.cells, allow_absent)
        shapes = {cell.shape for cell in self.cells if cell} or {first.empty_shape()}
        self.cell_shape = tuple(map(max, zip(*shapes, strict=True)))
        self.uneven = len(shapes) > 1
        if self.uneven:
            self._check_fixed_axes(shapes)
        if first.sizes:
            self.cell_shape = self._padded(first.sizes)
        self.shape = (len(views), *self.kept, *self.cell_shape)

    def _check_fixed_axes(self, shapes: set[Shape]) -> None:
        field = self.layout.field
        for place, axis in enumerate(field.axes):
            if axis not in field.ragged and len(sizes := {shape[place] for shape in shapes}) > 1:
                raise UsageError(
                    f"cannot stack views of {self.layout.name!r} with {axis} sizes {sorted(sizes)}"
                )

    def _padded(self, sizes: Mapping[str, int]) -> Shape:
        shape = dict(zip(self.layout.field.axes, self.cell_shape, strict=True))
        for axis, size in sizes.items():
            if shape[axis] > size:
                raise UsageError(
                    f"cannot pad {axis!r} of {self.layout.name!r} to {size}: a cell has {shape[axis]}"
                )
        return tuple((shape | dict(sizes)).values())

    def check_size(self) -> None:
        if (size := prod(self.shape) * self.layout.dtype.itemsize) > MEMORY_BYTES:
            raise UsageError(
                f"reading {self.shape} of {self.layout.name!r} takes {size:,} bytes, "
                "more than this machine's memory. Read fewer cells, or a slice"
            )

    def lengths(self) -> Array:
        """int64 [view, *kept dimensions, ragged axis]: each cell's lengths, 0 where it is absent."""
        absent = (0,) * len(self.cell_shape)
        shapes = np.array([cell.shape if cell else absent for cell in self.cells], np.int64)
        shapes = shapes.reshape(*self.shape[: 1 + len(self.kept)], len(absent))
        return shapes[..., self.layout.field.ragged_places]

    def mask_lengths(self) -> Array:
        """`lengths`, without the kept dimensions along which the schema lets none differ."""
        stage, field = self._first.field.stage.layout, self.layout.field
        varying = {dim for axis in field.ragged for dim in stage.lengths[axis].dims}
        kept = [dim for dim, at in zip(field.dims, self._first.index, strict=True) if not isinstance(at, int)]
        constant = tuple(place for place, dim in enumerate(kept, 1) if dim not in varying)
        return np.asarray(self.lengths().max(axis=constant, initial=0)) if constant else self.lengths()

    def present(self) -> Array:
        """bool [view, *kept dimensions]: whether each cell has data."""
        found = np.array([cell is not None for cell in self.cells], bool)
        return found.reshape(self.shape[: 1 + len(self.kept)])

    def read(self, fill: object = 0, threads: int | None = None) -> Array:
        """A new array of the cells, padded with `fill`."""
        self.check_size()
        out = np.empty(self.shape, self.layout.dtype)
        run_reads(self.plan(out, fill), threads or default_threads())
        return out

    def values(self, content: Array | None = None) -> list[Any]:
        """The Python values of text, json or bytes cells, from the `content` that `read` gives."""
        rows = (self.read() if content is None else content).reshape(len(self.cells), *self.cell_shape)
        values = np.empty(len(rows), object)
        for at, cell in enumerate(self.cells):
            values[at] = cell and cell.decode(rows[at, : cell.shape[0]].tobytes())
        return list(values.reshape(self.shape[:-1]).tolist())

    def plan(self, out: Array, fill: object = 0) -> list[TileRead]:
        """Pad the C-contiguous `out` with `fill`, and list the tiles that belong in the rest."""
        reads: list[TileRead] = []
        if not out.size:
            return reads
        rows, flat = out.reshape(-1, *self.cell_shape), as_bytes(out).data
        item, row_shape, cell_bytes = out.itemsize, self.cell_shape[1:], out.nbytes // len(rows)
        files = self._open_files()
        parts: Sequence[Piece] = ()
        last: tuple[Any, ...] = ()
        for row, cell in enumerate(self.cells):
            if cell is None:
                rows[row] = fill
                continue
            field, shape, origin = cell.field, cell.shape, cell.origin
            layout = field.layout
            if (shape, origin, layout) != last:
                last = shape, origin, layout
                parts = pieces(shape, origin, layout.tile, layout.grid, row_shape)
            base = row * cell_bytes
            if shape != self.cell_shape:
                rest = flat[base + prod(shape) * item : base + cell_bytes]
                if not fill and shape[1:] == row_shape and len(rest) <= len(_ZEROS):
                    rest[:] = _ZEROS[: len(rest)]
                else:
                    _pad(rows[row], shape, fill)
            file, index = files[field, cell.ledger]
            places, crcs, number = index.places, index.crcs, cell.number * layout.tiles_per_cell
            for piece in parts:
                at = number + piece.tile
                if (offset := places[2 * at]) == NO_TILE:
                    cell.doubt("lacks a tile that its commit promises")
                start = base + piece.start * item
                target = rows[row] if piece.start < 0 else flat[start : start + piece.items * item]
                scatter = piece if piece.start < 0 else None
                reads.append(TileRead(file, offset, places[2 * at + 1], crcs[at], cell, target, scatter))
        return reads

    def _open_files(self) -> dict[tuple[FieldReader, Ledger], tuple[File, ShardIndex]]:
        wanted = {(cell.field, cell.ledger): cell for cell in self.cells if cell}
        storage = self._first.field.stage.storage
        return dict(zip(wanted, storage.map(_hold, wanted.values()), strict=True))


def _open(cell: Cell) -> tuple[File, ShardIndex]:
    field = cell.field
    try:
        return field.stage.open(field.layout, cell.ledger) or cell.doubt(NOT_COMMITTED)
    except OSError as error:
        cell.doubt(error)


class _Reopened(File):
    """Opens its file for each tile, so that a read may span more files than a process may have open."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return _open(self._cell)[0].read_into(buffers, offset)


def _hold(cell: Cell) -> tuple[File, ShardIndex]:
    opened = _open(cell)
    return (_Reopened(cell), opened[1]) if opened[0].scarce else opened


def _check_alike(first: Selection, other: Selection) -> None:
    def kind(view: Selection) -> tuple[Any, ...]:
        field = view.field.layout.field
        return field.dtype, view.kept, [axis in field.ragged for axis in field.axes], view.sizes

    if kind(first) != kind(other):
        raise UsageError(
            f"cannot stack {first} and {other}: they differ in type, axes, padding or the number of labels. "
            "Batch samples of one shape, as `Sampler(group_by=...)` does"
        )


def _pad(cell: Array, shape: Shape, fill: object) -> None:
    inside: tuple[slice, ...] = ()
    for size, whole in zip(shape, cell.shape, strict=True):
        if size < whole:
            rest = cell[(*inside, slice(size, None))]
            if fill:
                rest[...] = fill
            else:
                rest.view(np.uint8).fill(0)
        inside = (*inside, slice(size))
