"""Reading every cell of one field in one shard, a bounded amount at a time, and checking its values."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple, NoReturn

import numpy as np

from prefeat.common.arrays import Array, all_finite, ceil_div
from prefeat.common.errors import DamageError, UsageError
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.stage import NOT_COMMITTED
from prefeat.store.read.cells import Cell, FieldReader, Selection
from prefeat.store.read.plan import Stack
from prefeat.store.schema.status import Status

BATCH_BYTES = 8 << 20
_BATCH_CELLS = 8192


class Unsound(Exception):
    """What is wrong with a file. `passing` marks an I/O error, which says nothing about its bytes."""

    def __init__(self, reason: str, *, passing: bool = False) -> None:
        self.reason, self.passing = reason, passing


class _Box(NamedTuple):
    """Some records' cells, and a part of each."""

    slots: Sequence[int]
    inner: tuple[range, ...]
    """Positions along the field's other dimensions."""
    tiles: tuple[range, ...] | None = None
    """Tiles along each tensor axis, or None for whole cells."""


def _halves(parts: tuple[range, ...]) -> list[tuple[range, ...]]:
    """Cut the first part that can be cut."""
    for place, part in enumerate(parts):
        if middle := len(part) // 2:
            return [(*parts[:place], half, *parts[place + 1 :]) for half in (part[:middle], part[middle:])]
    return []


class CheckedField(FieldReader):
    """A field whose reads fail at once, where others would look for a newer commit first."""

    def doubt(self, cell: Cell, problem: str | OSError) -> NoReturn:
        if isinstance(problem, OSError):
            raise Unsound(f"cannot be read ({problem})", passing=True)
        raise Unsound(problem)

    def require_file(self, ledger: Ledger) -> None:
        try:
            found = self.stage.open(self.layout, ledger)
        except OSError as error:
            raise Unsound(f"cannot be read ({error})", passing=True) from error
        if not found:
            raise Unsound(NOT_COMMITTED)

    def bad_slots(self, ledger: Ledger) -> Iterator[tuple[int, Unsound]]:
        """The records that cannot be read in full, or hold what no writer would have taken."""
        slots = np.flatnonzero(ledger.status[: len(self.stage.slots(ledger.shard))] == Status.DONE)
        if len(slots):
            yield from self._narrow(ledger, _Box(slots.tolist(), tuple(map(range, self.layout.inner_shape))))

    def _narrow(self, ledger: Ledger, box: _Box) -> Iterator[tuple[int, Unsound]]:
        """Check many small records at once, and halve the batch while it is too large or fails."""
        middle = len(box.slots) // 2
        if not middle or self._fits(ledger, box):
            try:
                return self._check_records(ledger, box)
            except Unsound as problem:
                if not middle or problem.passing:
                    yield from ((slot, problem) for slot in box.slots)
                    return
        for half in (box.slots[:middle], box.slots[middle:]):
            yield from self._narrow(ledger, box._replace(slots=half))

    def _extent(self, ledger: Ledger, box: _Box) -> list[int]:
        """A shape that holds any of the box's cells."""
        extent = list(self.layout.sizes)
        for place, axis, *_ in self.layout.ragged:
            extent[place] = int(ledger.record_lengths(axis)[box.slots].max())
        return extent

    def _fits(self, ledger: Ledger, box: _Box) -> bool:
        cells = len(box.slots) * prod(map(len, box.inner))
        items = prod(self._extent(ledger, box))
        if box.tiles is not None:
            items = prod(map(len, box.tiles)) * prod(self.layout.tile)
        return cells <= _BATCH_CELLS and cells * items * self.layout.dtype.itemsize <= BATCH_BYTES

    def _pieces(self, ledger: Ledger, box: _Box) -> Iterator[_Box]:
        """The box in row-major pieces that fit, or are one tile: cut between cells, then between tiles."""
        if self._fits(ledger, box):
            yield box
            return
        halves = [box._replace(inner=half) for half in _halves(box.inner)]
        if not halves:
            grid = map(ceil_div, self._extent(ledger, box), self.layout.tile)
            halves = [box._replace(tiles=half) for half in _halves(box.tiles or tuple(map(range, grid)))]
        for half in halves:
            yield from self._pieces(ledger, half)
        if not halves:
            yield box

    def _view(self, ledger: Ledger, box: _Box) -> Selection:
        key: list[Sequence[int]] = [[at] for at in self.stage.layout.key_at(ledger.shard, 0)]
        if key:
            key[0] = [key[0][0] + slot for slot in box.slots]
        cuts = zip(self.layout.field.axes, box.tiles or (), self.layout.tile, strict=False)
        slices = {axis: slice(tiles.start * step, tiles.stop * step) for axis, tiles, step in cuts}
        return self.select(self.layout.positions(key, box.inner), slices)

    def _check_records(self, ledger: Ledger, box: _Box) -> None:
        field, text = self.layout.field, codecs.getincrementaldecoder("utf-8")()
        for piece in self._pieces(ledger, box):
            stack, values = _read(self._view(ledger, piece))
            if field.finite and not all_finite(values):
                raise Unsound("holds NaN or Inf")
            if field.dtype in ("text", "json") and piece.tiles is None:
                _check_decodes(stack, values)
            elif field.dtype in ("text", "json") and piece.tiles:
                last = piece.tiles[0].stop * self.layout.tile[0] >= self._extent(ledger, piece)[0]
                _check_utf8(text, values, last)
                if last and field.dtype == "json":  # only a whole document can be parsed
                    _check_decodes(*_read(self._view(ledger, piece._replace(tiles=None))))


def _read(view: Selection) -> tuple[Stack, Array]:
    stack = Stack([view], allow_absent=True)
    try:
        stack.check_size()
    except UsageError as error:
        raise Unsound(f"cannot be checked ({error})", passing=True) from error
    return stack, stack.read(threads=1)


def _check_utf8(decoder: codecs.IncrementalDecoder, values: Array, last: bool) -> None:
    try:
        decoder.decode(values.tobytes(), last)
    except UnicodeDecodeError as error:
        raise Unsound("holds a cell that is not text") from error


def _check_decodes(stack: Stack, values: Array) -> None:
    try:
        stack.values(values)
    except DamageError as error:
        raise Unsound(f"holds a cell that is not {stack.layout.field.dtype}") from error
