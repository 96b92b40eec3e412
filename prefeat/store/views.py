"""Fields, and lazy views of their cells."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from prefeat.store.catalog import Catalog
from prefeat.store.decoder import run
from prefeat.store.dtypes import ENCODED, Array, cast, to_torch
from prefeat.store.errors import DamageError, LabelError, MissingError, RefusedError, UsageError
from prefeat.store.ledger import Ledger
from prefeat.store.reader import Cell, Stack
from prefeat.store.schema import check_count
from prefeat.store.stages import Restart, StoredStage, consistently, damaged
from prefeat.store.threads import default_threads
from prefeat.store.tiles import Origin, Shape

if TYPE_CHECKING:
    import torch

MAX_VIEW_CELLS = 1 << 26

Index = int | Sequence[int]


class StoredField:
    """One array of a store, as `store["name"]` gives it."""

    def __init__(self, catalog: Catalog, stage: StoredStage, name: str) -> None:
        self.name, self.stage, self._catalog = name, stage, catalog
        self.layout = stage.layout.fields[name]
        self.dims, self.axes, self.dtype = self.layout.field.dims, self.layout.field.axes, self.layout.dtype
        self._dimensions = [catalog.dimensions[dim] for dim in self.dims]

    @property
    def shape(self) -> Shape:
        """The number of labels of each dimension, then the tensor axes, ragged ones at their maximum."""
        return (*map(len, self._dimensions), *self.layout.sizes)

    def at(self, /, **selection: Any) -> View:
        """A lazy view. One label drops a dimension, a list or range keeps it, and so does leaving it out.

        A tensor axis takes a slice.
        """
        index: list[Any] = []
        kept: Shape = ()
        for dimension in self._dimensions:
            wanted = selection.pop(dimension.name, ...)
            found = dimension.find(wanted) if type(wanted) is int or type(wanted) is str else None
            if found is None:
                chosen = self._catalog.select(dimension, wanted, f"field {self.name!r}")
                kept = kept if isinstance(chosen, int) else (*kept, len(chosen))
                index.append(chosen)
            else:
                index.append(found)
        return View(self, index, kept, self._slices(selection) if selection else None)

    def at_positions(self, index: Sequence[Index], slices: Mapping[str, slice] | None = None) -> View:
        """Like `at`, by position along every dimension. For adapters: positions must be in range."""
        kept = tuple(len(part) for part in index if not isinstance(part, int))
        return View(self, index, kept, self._slices(slices) if slices else None)

    def _slices(self, selection: Mapping[str, Any]) -> tuple[slice, ...]:
        for name, part in selection.items():
            if name not in self.axes:
                raise LabelError(f"field {self.name!r} has no {name!r}; it has {[*self.dims, *self.axes]}")
            try:
                valid = isinstance(part, slice) and part.indices(1)[2] > 0
            except (TypeError, ValueError):
                valid = False
            if not valid:
                raise UsageError(
                    f"the tensor axis {name!r} takes a forward slice like slice(0, 8), not {part!r}"
                )
        return tuple(selection.get(axis, slice(None)) for axis in self.axes)

    def lengths(self, axis: str | None = None) -> Array:
        """A ragged axis's length in every cell, as int64 [*dims], with 0 for records that are not built.

        Reads no tensor data. `axis` may be left out if there is only one.
        """
        ragged = self.layout.field.ragged
        name = ragged[0] if axis is None and len(ragged) == 1 else axis
        if name is None or name not in ragged:
            raise LabelError(f"field {self.name!r} has the ragged axes {list(ragged)}; name one of them")
        layout = self.stage.layout.lengths[name]
        stored = self.stage.gather(lambda ledger: ledger.lengths[name], np.int64, layout.inner_shape)
        ordered = stored.transpose([layout.dims.index(dim) for dim in self.dims if dim in layout.dims])
        lacking = [place for place, dim in enumerate(self.dims) if dim not in layout.dims]
        return np.broadcast_to(np.expand_dims(ordered, lacking), self.shape[: len(self.dims)])

    def describe(self, positions: Sequence[int]) -> str:
        return self._catalog.describe(self.layout, positions)

    def doubt(self, cell: Cell, problem: str | OSError) -> NoReturn:
        self.stage.doubt(self.layout, cell[2], self.describe(cell[1]), problem)

    def confirm_absent(self, positions: Sequence[int], ledger: Ledger) -> None:
        """A deleted commit makes its records look unbuilt, but then the file in place is not the ledger's."""
        stage, layout = self.stage, self.layout
        explained = ledger.commit.files and stage.open(layout, ledger)
        if not explained and stage.storage.exists(layout.path(ledger.shard)):
            lost = stage.log(ledger.shard).path(ledger.commit.generation + 1)
            stage.doubt(
                layout, ledger, self.describe(positions), f"is damaged, or has lost its commit {lost}"
            )

    def refuse_absent(self, positions: Sequence[int], ledger: Ledger, slot: int) -> NoReturn:
        what, stage = self.describe(positions), self.stage
        if ledger.done[slot]:
            raise MissingError(f"{what} was skipped on purpose when its record was written")
        why = f"its record failed: {ledger.failures[slot]}" if slot in ledger.failures else "it is not built"
        error = MissingError(f"{what} is missing from {stage.storage.location}: {why}")
        if stage.latest(ledger.shard).done[slot]:
            raise Restart(error, superseded=True)
        raise error

    def __repr__(self) -> str:
        sizes = dict(zip((*self.dims, *self.axes), self.shape, strict=True))
        return f"<field {self.name!r} {self.layout.field.dtype} {sizes}>"


class View:
    """Cells of one field, not read yet. Its axes are the kept dimensions, then the tensor axes."""

    __slots__ = ("field", "index", "kept", "sizes", "slices")

    def __init__(
        self,
        field: StoredField,
        index: Sequence[Any],
        kept: Shape,
        slices: tuple[slice, ...] | None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.field, self.index, self.kept, self.slices, self.sizes = field, index, kept, slices, sizes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.field.dtype

    @property
    def shape(self) -> Shape:
        """Ragged axes have the length of the longest cell. Reads no tensor data."""
        if not self.field.layout.ragged:
            return (*self.kept, *self.empty_shape())
        return consistently(lambda: Stack([self]).shape[1:])

    def pad(self, /, **sizes: int) -> View:
        """The same cells with zeros after their ends, to these sizes of ragged axes or to the longest."""
        for axis, size in sizes.items():
            if axis not in self.field.layout.field.ragged:
                raise LabelError(f"field {self.field.name!r} has no ragged axis {axis!r}")
            check_count(size, f"the padded size of {axis!r}", low=0)
        return View(self.field, self.index, self.kept, self.slices, sizes)

    def numpy(self, *, fill: float | None = None) -> Array:
        """Read into a new array. `fill` stands in for padding and for absent cells, which otherwise raise."""
        if fill is not None:
            try:
                cast(np.array([fill]), self.dtype, rounding=True)
            except RefusedError as error:
                raise UsageError(f"cannot fill {self} with {fill}: {error}") from None
        return consistently(lambda: self._read(fill))

    def _read(self, fill: float | None) -> Array:
        stack = Stack([self], allow_absent=fill is not None)
        if stack.uneven and fill is None and self.sizes is None:
            raise UsageError(
                f"the cells of {self} differ in length. Read them one by one, or call .pad() first"
            )
        stack.check_size()
        out = np.empty(stack.shape[1:], self.dtype)
        run(stack.plan(out, fill or 0), default_threads())
        return out

    def torch(self, device: torch.device | str | None = None) -> torch.Tensor:
        """Read into a new tensor."""
        return to_torch(self.numpy()).to(device=device)

    def value(self) -> Any:
        """Read a text, json or bytes cell as its Python value, or several as nested lists."""
        if self.field.layout.field.dtype not in ENCODED or self.slices:
            raise UsageError(f"{self} is not whole cells of text, json or bytes; use .numpy() or .torch()")
        return consistently(lambda: read_values([self])[0])

    def present(self) -> Array:
        """bool [*kept dimensions]: whether each cell is built and was not skipped."""
        cells = consistently(lambda: Stack([self], allow_absent=True)).cells
        return np.array([cell is not None for cell in cells], bool).reshape(self.kept)

    def lengths(self) -> Array:
        """int64 [*kept dimensions, ragged axis]: each cell's lengths after slicing, 0 where it is absent."""
        return np.asarray(consistently(lambda: Stack([self], allow_absent=True)).lengths()[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def empty_shape(self) -> Shape:
        """A cell's shape with its ragged axes empty."""
        field = self.field.layout.field
        extent = tuple(
            0 if axis in field.ragged else size for axis, size in zip(field.axes, field.sizes, strict=True)
        )
        return self._box(extent)[0]

    def _box(self, extent: Shape) -> tuple[Shape, Origin]:
        if self.slices is None:
            return extent, None
        box = [range(size)[part] for size, part in zip(extent, self.slices, strict=True)]
        return tuple(map(len, box)), tuple((part.start, part.step) for part in box)

    def _positions(self) -> Iterable[Sequence[int]]:
        if (count := prod(self.kept)) > MAX_VIEW_CELLS:
            raise UsageError(f"{self} has {count:,} cells, over the limit of {MAX_VIEW_CELLS:,} for one read")
        return itertools.product(*([part] if isinstance(part, int) else part for part in self.index))

    def find_cells(self, cells: list[Cell | None], allow_absent: bool) -> None:
        """Append this view's cells in row-major order, with None for absent ones if those are allowed."""
        field = self.field
        layout, pinned = field.layout, field.stage.pinned
        confirmed: set[Ledger] = set()
        for positions in self._positions() if self.kept else (self.index,):
            shard, slot, number = layout.locate(positions)
            try:
                ledger = pinned(shard, slot)
            except DamageError as error:
                raise damaged(field.describe(positions), str(error)) from None
            if ledger.done[slot] and not (ledger.skipped and number in ledger.skipped.get(layout.name, ())):
                extent = ledger.extent(layout, slot, positions) if layout.ragged else layout.sizes
                shape, origin = self._box(extent) if self.slices else (extent, None)
                cells.append((field, positions, ledger, number, shape, origin))
                continue
            if not ledger.done[slot] and ledger not in confirmed:
                field.confirm_absent(positions, ledger)
                confirmed.add(ledger)
            if not allow_absent:
                field.refuse_absent(positions, ledger, slot)
            cells.append(None)

    def __repr__(self) -> str:
        if self.kept:
            return f"<view of field {self.field.name!r}, {' x '.join(map(str, self.kept))} cells>"
        return f"<view of {self.field.describe(self.index)}>"


def read_values(views: Sequence[View]) -> list[Any]:
    """The Python values of text, json or bytes views. Use it inside `consistently`."""
    stack = Stack(views)
    stack.check_size()
    out = np.empty(stack.shape, np.uint8)
    run(stack.plan(out), default_threads())
    values = np.empty(len(stack.cells), object)
    rows = out.reshape(len(values), *stack.cell_shape)
    for at, cell in enumerate(filter(None, stack.cells)):
        values[at] = decode_value(rows[at, : cell[4][0]].tobytes(), cell)
    return list(values.reshape(stack.shape[:-1]).tolist())


def decode_value(content: bytes, cell: Cell) -> Any:
    kind = cell[0].layout.field.dtype
    try:
        return content if kind == "bytes" else content.decode() if kind == "text" else json.loads(content)
    except (RecursionError, ValueError) as error:
        raise damaged(cell[0].describe(cell[1]), f"it is not {kind} ({error})") from None
