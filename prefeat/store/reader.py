"""The first half of the one read path: find the cells, and plan their tiles. The decoder runs the plan."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from prefeat.store.dtypes import Array, as_bytes
from prefeat.store.errors import UsageError
from prefeat.store.ledger import Ledger
from prefeat.store.shards import NO_TILE, ShardIndex
from prefeat.store.stages import NOT_COMMITTED
from prefeat.store.storage import File
from prefeat.store.tiles import Origin, Piece, Shape, pieces

if TYPE_CHECKING:
    from prefeat.store.views import StoredField, View

Cell = tuple["StoredField", Sequence[int], Ledger, int, Shape, Origin]
"""A field, the cell's positions, its ledger, its number in the file, and the box to read of it."""

Job = tuple[File, int, int, int, Any, Piece | None, Cell]
"""A tile's file, offset, size and checksum; its bytes in the output, or an array and the piece for it."""

MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

_ZEROS = np.zeros(1 << 20, np.uint8).data
"""For short padding. NumPy would let go of the interpreter to fill it, and waiting to go on takes longer."""


class Stack:
    """Views that are read into one array, of shape [view, *kept dimensions, *tensor axes].

    Ragged axes are as long as their longest cell. Use it inside `consistently`.
    """

    def __init__(self, views: Sequence[View], *, allow_absent: bool = False) -> None:
        first = views[0]
        self.layout, self.kept = first.field.layout, first.kept
        self.cells: list[Cell | None] = []
        for view in views:
            if view.field is not first.field or view.kept != self.kept or view.sizes != first.sizes:
                _check_alike(first, view)
            view.find_cells(self.cells, allow_absent)
        shapes = {cell[4] for cell in self.cells if cell} or {first.empty_shape()}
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
        shapes = np.array([cell[4] if cell else absent for cell in self.cells], np.int64)
        shapes = shapes.reshape(*self.shape[: 1 + len(self.kept)], len(absent))
        return shapes[..., [place for place, *_ in self.layout.ragged]]

    def plan(self, out: Array, fill: object = 0) -> list[Job]:
        """Pad the C-contiguous `out` with `fill`, and list the tiles that belong in the rest."""
        jobs: list[Job] = []
        if not out.size:
            return jobs
        rows, flat = out.reshape(-1, *self.cell_shape), as_bytes(out).data
        item, row_shape, cell_bytes = out.itemsize, self.cell_shape[1:], out.nbytes // len(rows)
        files = self._open_files()
        parts: Sequence[Piece] = ()
        last: tuple[Any, ...] = ()
        for row, cell in enumerate(self.cells):
            if cell is None:
                rows[row] = fill
                continue
            field, _, ledger, number, shape, origin = cell
            layout = field.layout
            if (shape, origin, layout) != last:
                last, parts = (
                    (shape, origin, layout),
                    pieces(shape, origin, layout.tile, layout.grid, row_shape),
                )
            base = row * cell_bytes
            if shape != self.cell_shape:
                rest = flat[base + prod(shape) * item : base + cell_bytes]
                if not fill and shape[1:] == row_shape and len(rest) <= len(_ZEROS):
                    rest[:] = _ZEROS[: len(rest)]
                else:
                    _pad(rows[row], shape, fill)
            file, index = files[field, ledger]
            places, crcs, number = index.places, index.crcs, number * layout.tiles_per_cell
            for piece in parts:
                at = number + piece.tile
                if (offset := places[2 * at]) == NO_TILE:
                    field.doubt(cell, "lacks a tile that its commit promises")
                if piece.start < 0:
                    jobs.append((file, offset, places[2 * at + 1], crcs[at], rows[row], piece, cell))
                else:
                    start = base + piece.start * item
                    target = flat[start : start + piece.items * item]
                    jobs.append((file, offset, places[2 * at + 1], crcs[at], target, None, cell))
        return jobs

    def _open_files(self) -> dict[tuple[StoredField, Ledger], tuple[File, ShardIndex]]:
        wanted = {(cell[0], cell[2]): cell for cell in self.cells if cell}
        if not wanted:
            return {}
        storage = next(iter(wanted))[0].stage.storage
        return dict(zip(wanted, storage.map(_hold, wanted.values()), strict=True))


def _open(cell: Cell) -> tuple[File, ShardIndex]:
    field = cell[0]
    try:
        return field.stage.open(field.layout, cell[2]) or field.doubt(cell, NOT_COMMITTED)
    except OSError as error:
        field.doubt(cell, error)


class _Reopened(File):
    """Opens its file for each tile, so that a read may span more files than a process may have open."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return _open(self._cell)[0].read_into(buffers, offset)


def _hold(cell: Cell) -> tuple[File, ShardIndex]:
    opened = _open(cell)
    return (_Reopened(cell), opened[1]) if opened[0].scarce else opened


def _check_alike(first: View, other: View) -> None:
    def kind(view: View) -> tuple[Any, ...]:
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
