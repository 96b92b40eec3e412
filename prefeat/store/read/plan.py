"""The first half of the one read path: stack cells into one array, and plan the reads of their tiles."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from prefeat.common.arrays import Array, Shape, strides
from prefeat.common.errors import UsageError
from prefeat.common.threads import default_threads
from prefeat.store.commits.stage import BAD_TILE, NOT_COMMITTED, damaged
from prefeat.store.format.shards import ShardIndex
from prefeat.store.read import native
from prefeat.store.read.cells import Cells, Selection
from prefeat.store.read.picks import Picks
from prefeat.store.read.rows import AXIS, IN_MEMORY, SHARD
from prefeat.store.read.run import Plan, run_plans
from prefeat.store.storage.file import BadSpan, File, HeldFile, Span, span_contents
from prefeat.store.storage.local import LocalFile

MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Stack:
    """Views that are read into one array, of shape [view, *kept dimensions, *tensor axes].

    Ragged axes are as long as their longest cell. Use it inside `consistently`.
    """

    def __init__(
        self, views: Picks | Sequence[Selection], *, allow_absent: bool = False, rows: int = -1
    ) -> None:
        """Along the tensor axis `rows`, which is for `plan_rows`, even fixed cells may differ in size."""
        picks = views if isinstance(views, Picks) else Picks.of(views)
        self._first = first = picks.first
        self.layout, self.kept, self.padded = first.field.layout, first.kept, first.sizes is not None
        self._rows, self._row_axis = [part.rows for part in picks.parts], rows
        self._found = [Cells(x.field, x.positions, x.slices, allow_absent) for x in picks.parts]
        shapes = {shape for cells in self._found for shape in cells.limits} or {first.empty_shape()}
        self.cell_shape = tuple(map(max, zip(*shapes, strict=True)))
        self.uneven = len(shapes) > 1
        if self.uneven:
            self._check_fixed_axes(shapes)
        if first.sizes:
            self.cell_shape = self._padded(first.sizes)
        self.shape = (picks.count, *self.kept, *self.cell_shape)

    def _check_fixed_axes(self, shapes: set[Shape]) -> None:
        field = self.layout.field
        for place, axis in enumerate(field.axes):
            fixed = axis not in field.ragged and place != self._row_axis
            if fixed and len(sizes := {shape[place] for shape in shapes}) > 1:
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

    def _by_view(self, values: Sequence[Array]) -> Array:
        """[view, *kept dimensions, ...], from [cell, ...] for each part."""
        shape = (*self.kept, *values[0].shape[1:])
        if len(values) == 1:
            return values[0].reshape(self.shape[0], *shape)
        joined = np.empty((self.shape[0], *shape), values[0].dtype)
        for rows, part in zip(self._rows, values, strict=True):
            joined[rows] = part.reshape(len(rows), *shape)
        return joined

    def boxes(self) -> Array:
        """BOX [view, *kept dimensions, tensor axis]: what is read of each cell."""
        return self._by_view([cells.boxes for cells in self._found])

    def lengths(self) -> Array:
        """int64 [view, *kept dimensions, ragged axis]: each cell's lengths, 0 where it is absent."""
        return self.boxes()["count"][..., self.layout.field.ragged_places]

    def mask_lengths(self) -> Array:
        """`lengths`, without the kept dimensions along which the schema lets none differ."""
        stage, field = self._first.field.stage.layout, self.layout.field
        varying = {dim for axis in field.ragged for dim in stage.lengths[axis].dims}
        kept = [field.dims[place] for place in self._first.kept_places]
        constant = tuple(place for place, dim in enumerate(kept, 1) if dim not in varying)
        return np.asarray(self.lengths().max(axis=constant, initial=0)) if constant else self.lengths()

    def present(self) -> Array:
        """bool [view, *kept dimensions]: whether each cell has data."""
        return self._by_view([cells.present for cells in self._found])

    def read(self, fill: object = 0, threads: int | None = None) -> Array:
        """A new array of the cells, padded with `fill`."""
        self.check_size()
        out = np.empty(self.shape, self.layout.dtype)
        run_plans(self.plan(out, fill), threads or default_threads())
        return out

    def values(self, content: Array | None = None) -> list[Any]:
        """The Python values of text, json or bytes cells, from the `content` that `read` gives."""
        content, parts = self.read() if content is None else content, []
        for rows, cells in zip(self._rows, self._found, strict=True):
            own = (content if len(self._found) == 1 else content[rows]).reshape(cells.count, *self.cell_shape)
            parts.append(values := np.empty(cells.count, object))
            sizes = cells.boxes["count"][:, 0].tolist()
            for cell in np.flatnonzero(cells.present).tolist():
                values[cell] = _decode(own[cell, : sizes[cell]].tobytes(), cells, cell)
        return list(self._by_view(parts).tolist())

    def plan(self, out: Array, fill: object = 0) -> list[Plan]:
        """The reads that fill the C-contiguous `out`, padded with `fill`."""
        if not out.size:
            return []
        pattern = int.from_bytes(np.array(fill, out.dtype).tobytes(), "little", signed=True) if fill else 0
        cells, steps = prod(self.kept), [step * out.itemsize for step in strides(self.cell_shape)]
        offsets = np.arange(0, out.nbytes, out.nbytes // (len(out) * cells)).reshape(len(out), cells)
        return self._plan(out, offsets, steps, pattern)

    def plan_rows(self, out: Array, counts: Array) -> list[Plan]:
        """The reads that fill `out`, [row, *kept dimensions, *other axes], with no padding.

        The rows are those along the tensor axis `rows`, of which each view's cells all have `counts`.
        """
        if not out.size:
            return []
        cells, steps = prod(self.kept), [x * out.itemsize for x in strides(out.shape[1 + len(self.kept) :])]
        steps.insert(self._row_axis, row_bytes := out.nbytes // len(out))
        if (self.boxes()["count"][..., self._row_axis].reshape(-1, cells) != counts[:, None]).any():
            raise ValueError("the cells are not as long as their rows")
        offsets = (counts.cumsum() - counts)[:, None] * row_bytes + np.arange(
            0, row_bytes, row_bytes // cells
        )
        return self._plan(out, offsets, steps, None)

    def stored_tiles(self) -> Iterator[tuple[int, memoryview]]:
        """Each checked tile of the only cell, by its number in the cell, without its checksum."""
        (cells,) = self._found
        (file,), _, (reads, _, _) = self._cut(cells, [0] * len(self.cell_shape), pad=False)
        spans = {Span(*span): tile for tile, *span in reads[["tile", "offset", "size", "crc"]].tolist()}
        try:
            yield from ((spans[span], content) for span, content in span_contents(file, spans))
        except BadSpan:
            cells.doubt(0, BAD_TILE)

    def _cut(
        self, cells: Cells, steps: Sequence[int], *, pad: bool
    ) -> tuple[Sequence[File], Array, tuple[Array, int, int]]:
        """The cells' files, their AXIS rows, and what `native.cut` gives."""
        layout = cells.field.layout
        axes = np.array(list(zip(layout.tile, layout.grid, self.cell_shape, steps, strict=True)), AXIS)
        files, indexes = _open_files(cells)
        shards = np.array(list(map(_shard_row, files, indexes)), SHARD)
        reads, stored, largest = native.cut(
            cells.boxes, axes, cells.present, cells.numbers, cells.which, shards, pad
        )
        if stored < 0:
            cells.doubt(int(reads["cell"][-1]), "lacks a tile that its commit promises")
        return files, axes, (reads, stored, largest)

    def _plan(self, out: Array, offsets: Array, steps: Sequence[int], fill: int | None) -> list[Plan]:
        """`offsets` is int64 [view, cell]: where each starts in `out`. A `fill` of None pads nothing."""
        plans, targets = [], offsets + out.ctypes.data
        for rows, cells in zip(self._rows, self._found, strict=True):
            files, axes, tiles = self._cut(cells, steps, pad=fill is not None)
            direct = all(type(file) is LocalFile or file is _UNUSED for file in files)
            own = (targets if len(self._rows) == 1 else targets[rows]).reshape(-1)
            plans.append(Plan(cells, files, out, axes, own, fill or 0, *tiles, direct))
        return plans


def _decode(content: bytes, cells: Cells, cell: int) -> Any:
    kind = cells.field.layout.field.dtype
    try:
        return content if kind == "bytes" else content.decode() if kind == "text" else json.loads(content)
    except (RecursionError, ValueError) as error:
        raise damaged(cells.describe(cell), f"it is not {kind} ({error})") from None


_UNUSED = HeldFile(lambda offset, size: None)
"""For a shard in which none of the cells has data."""


def _open_files(cells: Cells) -> tuple[Sequence[File], Sequence[ShardIndex | None]]:
    """The file and the index of each of the cells' ledgers."""

    def hold(cell: int) -> tuple[File, ShardIndex | None]:
        if cell < 0:
            return _UNUSED, None
        file, index = _open(cells, cell)
        return _Reopened(cells, cell) if file.scarce else file, index

    opened = list(cells.field.stage.storage.map(hold, cells.witnesses()))
    return [file for file, _ in opened], [index for _, index in opened]


def _open(cells: Cells, cell: int) -> tuple[File, ShardIndex]:
    field = cells.field
    try:
        return field.stage.open(field.layout, cells.ledger(cell)) or cells.doubt(cell, NOT_COMMITTED)
    except OSError as error:
        cells.doubt(cell, error)


def _shard_row(file: File, index: ShardIndex | None) -> tuple[int, int, int, int]:
    if index is None:
        return 0, 0, 0, IN_MEMORY
    descriptor = file.descriptor if isinstance(file, LocalFile) else IN_MEMORY
    return native.address(index.places), native.address(index.crcs), len(index.crcs), descriptor


class _Reopened(File):
    """Opens its file for each tile, so that a read may span more files than a process may have open."""

    def __init__(self, cells: Cells, cell: int) -> None:
        self._cells, self._cell = cells, cell

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return _open(self._cells, self._cell)[0].read_into(buffers, offset)
