"""From a choice of labels and slices to the committed cells that it names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from prefeat.common.arrays import Array, Shape
from prefeat.common.errors import DamageError, LabelError, MissingError, UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.consistency import Restart
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.stage import StoredStage, damaged
from prefeat.store.read import native
from prefeat.store.schema.status import Status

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


class Cell(NamedTuple):
    """A cell that has data by its ledger."""

    positions: Sequence[int]
    ledger: Ledger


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

    @property
    def kept_places(self) -> Shape:
        return tuple([place for place, at in enumerate(self.index) if not isinstance(at, int)])

    def empty_shape(self) -> Shape:
        """A cell's shape with its ragged axes empty."""
        extent = [size if isinstance(size, int) else 0 for size in self.field.layout.field.axes.values()]
        slices = self.slices or [slice(None)] * len(extent)
        return tuple(len(range(size)[part]) for size, part in zip(extent, slices, strict=True))

    def __repr__(self) -> str:
        if self.kept:
            return f"<view of field {self.field.name!r}, {' x '.join(map(str, self.kept))} cells>"
        return f"<view of {self.field.describe(self.index)}>"


class Cells:
    """Cells of one field, found in the pinned ledgers. Python visits each shard, and no cell.

    Attributes:
        ledgers: Those of the cells' shards, and `which` int64 [cell] is each one's place among them.
        numbers: int64 [cell]: the row-major number of each in its shard's file.
        present: bool [cell]: whether it has data.
        boxes: BOX [cell, tensor axis]: what the slices leave of it.
        limits: The least and the most that they leave along each axis, if any cell has data.
    """

    def __init__(self, field: FieldReader, positions: Array, slices: Array, allow_absent: bool) -> None:
        """`positions` and `slices` are those of a `Part`."""
        self.field, self._positions, self.count = field, positions, positions.shape[1]
        layout = field.layout
        shard, slot, number = layout.locate(positions)  # type: ignore[arg-type]
        places = np.empty((2 + len(shard), self.count), np.int64)
        for row, values in enumerate((slot, number, *shard)):
            places[row] = values
        self._slots, self.numbers = places[0], places[1]
        self.which, self._firsts = native.distinct(places[2:])
        starts = zip(self._firsts.tolist(), places.T[self._firsts].tolist(), strict=True)
        self.ledgers = [self._pin(cell, tuple(at), first) for cell, (first, _, *at) in starts]
        self.present = self._gather([x.status for x in self.ledgers], self._slots) == int(Status.DONE)
        self._whole = np.count_nonzero(self.present) == self.count
        if not self._whole or any(ledger.skipped for ledger in self.ledgers):
            self._find_absent(allow_absent)
        self.boxes, limits = native.find_boxes(self._extents(), slices, self.present)
        some = self.count and (self._whole or self.present.any())
        self.limits: list[Shape] = list(map(tuple, limits.tolist())) if some else []

    def _pin(self, cell: int, shard: Shape, slot: int) -> Ledger:
        try:
            return self.field.stage.pinned(shard, slot)
        except DamageError as error:
            raise damaged(self.describe(cell), str(error)) from None

    def _gather(self, arrays: Sequence[Array], places: Array) -> Array:
        """Each cell's entry in an array of its own ledger."""
        addresses = np.array(list(map(native.address, arrays)), np.int64)
        length, item_bytes = (len(arrays[0]), arrays[0].itemsize) if arrays else (0, 1)
        return native.gather(addresses, length, item_bytes, self.which, places)

    def _extents(self) -> Array:
        layout = self.field.layout
        extents = np.empty((self.count, len(layout.sizes)), np.int64)
        extents[:] = layout.sizes
        for place, axis, per_record, steps in layout.ragged:
            at = sum((self._positions[dim] * step for dim, step in steps), self._slots * per_record)
            extents[:, place] = self._gather([ledger.lengths[axis] for ledger in self.ledgers], at)
        return extents

    def _find_absent(self, allowed: bool) -> None:
        field, unbuilt = self.field, np.flatnonzero(~self.present)
        for cell in unbuilt[np.unique(self.which[unbuilt], return_index=True)[1]].tolist():
            field.confirm_absent(self._positions[:, cell].tolist(), self.ledger(cell))
        for place, ledger in enumerate(self.ledgers):
            if skipped := ledger.skipped.get(field.name):
                own = np.flatnonzero(self.which == place)
                self.present[own] &= [number not in skipped for number in self.numbers[own].tolist()]
        self._whole = bool(self.present.all())
        if not self._whole and not allowed:
            cell = int(self.present.argmin())
            field.refuse_absent(self._positions[:, cell].tolist(), self.ledger(cell), int(self._slots[cell]))

    def witnesses(self) -> list[int]:
        """For each ledger its first cell with data, or -1."""
        found = self._firsts
        if not self._whole:
            found, cells = np.full(len(self.ledgers), -1), np.flatnonzero(self.present)
            places, firsts = np.unique(self.which[cells], return_index=True)
            found[places] = cells[firsts]
        return list(found.tolist())

    def ledger(self, cell: int) -> Ledger:
        return self.ledgers[int(self.which[cell])]

    def describe(self, cell: int) -> str:
        return self.field.describe(self._positions[:, cell].tolist())

    def doubt(self, cell: int, problem: str | OSError) -> NoReturn:
        self.field.doubt(Cell(self._positions[:, cell].tolist(), self.ledger(cell)), problem)
