"""From a choice of labels and slices to the committed cells that it names."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn

from prefeat.common.arrays import Shape
from prefeat.common.errors import DamageError, LabelError, MissingError, UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.consistency import Restart
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.stage import StoredStage, damaged
from prefeat.store.format.tiles import Origin

MAX_VIEW_CELLS = 1 << 26
Index = int | Sequence[int]


class FieldReader:
    """One field of one store, with the ways in which a read of it can fail."""

    def __init__(self, catalog: Catalog, stage: StoredStage, name: str) -> None:
        self.catalog, self.stage, self.name = catalog, stage, name
        self.layout = stage.layout.fields[name]

    def select(self, index: Sequence[Index], slices: Mapping[str, Any] | None = None) -> Selection:
        """The cells at these positions along each dimension, which must be in range."""
        kept = tuple(len(part) for part in index if not isinstance(part, int))
        return Selection(self, index, kept, self.check_slices(slices) if slices else None)

    def check_slices(self, selection: Mapping[str, Any]) -> tuple[slice, ...]:
        dims, axes = self.layout.field.dims, self.layout.field.axes
        for name, part in selection.items():
            if name not in axes:
                raise LabelError(f"field {self.name!r} has no {name!r}; it has {[*dims, *axes]}")
            try:
                valid = isinstance(part, slice) and part.indices(1)[2] > 0
            except (TypeError, ValueError):
                valid = False
            if not valid:
                raise UsageError(
                    f"the tensor axis {name!r} takes a forward slice like slice(0, 8), not {part!r}"
                )
        return tuple(selection.get(axis, slice(None)) for axis in axes)

    def describe(self, positions: Sequence[int]) -> str:
        return self.catalog.describe(self.layout, positions)

    def doubt(self, cell: Cell, problem: str | OSError) -> NoReturn:
        self.stage.doubt(self.layout, cell.ledger, self.describe(cell.positions), problem)

    def confirm_absent(self, positions: Sequence[int], ledger: Ledger) -> None:
        """A deleted commit makes its records look unbuilt, but then the file in place is not the ledger's."""
        stage, layout = self.stage, self.layout
        explained = ledger.commit.files and stage.open(layout, ledger)
        if not explained and stage.storage.exists(layout.path(ledger.shard)):
            lost = stage.log(ledger.shard).path(ledger.commit.generation + 1)
            problem = f"is damaged, or has lost its commit {lost}"
            stage.doubt(layout, ledger, self.describe(positions), problem)

    def refuse_absent(self, positions: Sequence[int], ledger: Ledger, slot: int) -> NoReturn:
        what, stage = self.describe(positions), self.stage
        if ledger.done[slot]:
            raise MissingError(f"{what} was skipped on purpose when its record was written")
        why = f"its record failed: {ledger.failures[slot]}" if slot in ledger.failures else "it is not built"
        error = MissingError(f"{what} is missing from {stage.storage.location}: {why}")
        if stage.latest(ledger.shard).done[slot]:
            raise Restart(error, superseded=True)
        raise error


@dataclass(slots=True)
class Cell:
    """A cell that has data, and the box to read of it."""

    field: FieldReader
    positions: Sequence[int]
    ledger: Ledger
    number: int
    """Its row-major number in the field's shard file."""
    shape: Shape
    origin: Origin

    def doubt(self, problem: str | OSError) -> NoReturn:
        self.field.doubt(self, problem)

    def decode(self, content: bytes) -> Any:
        """The Python value of a text, json or bytes cell."""
        kind = self.field.layout.field.dtype
        try:
            return content if kind == "bytes" else content.decode() if kind == "text" else json.loads(content)
        except (RecursionError, ValueError) as error:
            raise damaged(self.field.describe(self.positions), f"it is not {kind} ({error})") from None


@dataclass(slots=True, repr=False)
class Selection:
    """Cells of one field, by position."""

    field: FieldReader
    index: Sequence[Any]
    """For each dimension a position, which drops it, or a sequence of positions, which keeps it."""
    kept: Shape
    slices: tuple[slice, ...] | None
    """One for each tensor axis."""
    sizes: Mapping[str, int] | None = None
    """What ragged axes are padded to, if padding was asked for."""

    def empty_shape(self) -> Shape:
        """A cell's shape with its ragged axes empty."""
        field = self.field.layout.field
        extent = tuple(size if isinstance(size, int) else 0 for size in field.axes.values())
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
                cells.append(Cell(field, positions, ledger, number, shape, origin))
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
