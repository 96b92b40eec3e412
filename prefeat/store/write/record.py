"""One record being written: each cell is checked as it is put, and the whole when it ends."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from math import prod
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np

from prefeat.common.arrays import Array, Shape, from_torch, is_float
from prefeat.common.errors import LabelError, RefusedError, UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.format.layout import FieldLayout
from prefeat.store.schema.dtypes import ENCODED
from prefeat.store.schema.labels import Key, describe
from prefeat.store.schema.stage import Stage, plain_json
from prefeat.store.schema.status import MAX_REASON_CHARACTERS, Status
from prefeat.store.write import device
from prefeat.store.write.device import Coming
from prefeat.store.write.drafts import Draft, Drafts
from prefeat.store.write.encoder import CellTiles
from prefeat.store.write.rewrite import Change

_Lengths = dict[tuple[str, int], tuple[int, str]]
"""By a ragged axis and the place of a length in the record: the length, and the field that set it."""


class _GpuCell(NamedTuple):
    """A cell that is still on its way to the host."""

    layout: FieldLayout
    positions: Sequence[int]
    number: int
    tiles: Future[CellTiles]


class Record:
    """All cells of a stage at one key. Leaving its `with` block stores it, or nothing after an exception.

    Example:
        with writer.record(case="cat") as record:
            record.put("hidden", hidden, block=7)
            record.skip("hidden", block=3)
    """

    def __init__(
        self, catalog: Catalog, drafts: Drafts, draft: Draft, positions: Sequence[int], change: Change
    ) -> None:
        self._catalog, self._drafts, self._draft = catalog, drafts, draft
        self._positions, self._change = positions, change
        self._layout = layout = drafts.stored.layout
        self._cells: dict[str, set[int]] = {name: set() for name in layout.fields}
        self._lengths: _Lengths = {}
        self._copies: list[_GpuCell] = []
        self._open = True
        self._check_input: Callable[[], None] | None = None

    @property
    def key(self) -> Key:
        """The record's label on each `per` dimension."""
        return self._drafts.stored.key(self._positions)

    @property
    def stage(self) -> Stage:
        """The stage that it belongs to."""
        return self._layout.stage

    @property
    def raw_bytes(self) -> int:
        """The bytes of the cells put so far, before compression."""
        return self._change.raw_bytes

    def put(self, field: str, value: Any, /, **labels: Any) -> None:
        """Store one cell, at a label of each of the field's other dimensions.

        Args:
            field: The field's name.
            value: A torch tensor on any device or anything that NumPy takes, or a str, a JSON value or bytes
                for such a field. It may be changed as soon as this returns.
            labels: One of each of the field's dimensions that the record's key lacks.
        """
        layout, positions, cell = self._find(field, labels)
        file = self._draft.spool.files[field]
        try:
            array = sent(value, layout)
            array = array if isinstance(array, Coming) else _as_array(array, layout)
            lengths = self._check_shape(layout, positions, array.shape)
            if isinstance(array, Coming):
                tiles = self._drafts.store_from_gpu(layout, array, file)
                self._copies.append(_GpuCell(layout, positions, cell, tiles))
            else:
                self._keep(layout, cell, self._drafts.store(layout, array, file))
        except BaseException as error:
            self._draft.abandoned = True
            if isinstance(error, RefusedError):
                raise self._refusal(layout, positions, str(error)) from None
            raise
        self._count(layout, cell, array.shape, lengths)

    def _put_tiles(
        self,
        field: str,
        labels: Mapping[str, Any],
        shape: Shape,
        tiles: Iterable[tuple[int, bytes | memoryview]],
    ) -> None:
        """`put`, for a cell that is encoded already."""
        layout, positions, cell = self._find(field, labels)
        lengths, file = self._check_shape(layout, positions, shape), self._draft.spool.files[field]
        try:
            self._keep(layout, cell, [(number, file.append(content)) for number, content in tiles])
        except OSError:
            with self._drafts.writing():
                raise
        self._count(layout, cell, shape, lengths)

    def _count(self, layout: FieldLayout, cell: int, shape: Shape, lengths: _Lengths) -> None:
        self._lengths.update(lengths)
        self._cells[layout.name].add(cell)
        self._change.raw_bytes += prod(shape) * layout.dtype.itemsize

    def skip(self, field: str, /, **labels: Any) -> None:
        """Mark a cell, named as for `put`, as absent on purpose. Reading it raises."""
        _, _, cell = self._find(field, labels)
        self._cells[field].add(cell)
        self._change.skipped.setdefault(field, []).append(cell)

    def _keep(self, layout: FieldLayout, cell: int, tiles: CellTiles) -> None:
        first = cell * layout.tiles_per_cell
        self._change.tiles.setdefault(layout.name, []).extend([(first + at, tile) for at, tile in tiles])

    def _find(self, field: str, labels: Mapping[str, Any]) -> tuple[FieldLayout, Sequence[int], int]:
        if not self._open:
            raise UsageError(f"the record at {describe(self.key)} has ended, and takes no more cells")
        if (layout := self._layout.fields.get(field)) is None:
            known = list(self._layout.fields)
            raise LabelError(f"the record at {describe(self.key)} has no field {field!r}; it has {known}")
        positions = layout.positions(self._positions, self._inner_positions(layout, labels))
        cell = layout.locate(positions)[2]
        if cell in self._cells[field]:
            raise self._refusal(layout, positions, "that cell was already put or skipped")
        return layout, positions, cell

    def _inner_positions(self, layout: FieldLayout, labels: Mapping[str, Any]) -> list[int]:
        if not labels and not layout.inner:
            return []
        catalog = self._catalog
        try:
            if labels.keys() != set(layout.inner):
                raise LabelError(
                    f"a cell takes one label each of {list(layout.inner)}, not of {list(labels)}"
                )
            return [
                catalog.position(catalog.dimensions[dim], labels[dim], "the store") for dim in layout.inner
            ]
        except LabelError as error:
            raise LabelError(f"field {layout.name!r} at {describe(self.key)}: {error}") from None

    def _check_shape(self, layout: FieldLayout, positions: Sequence[int], shape: Shape) -> _Lengths:
        """The ragged lengths that this cell sets."""
        fitted = list(layout.sizes)
        if len(shape) == len(fitted):
            for place, *_ in layout.ragged:
                fitted[place] = shape[place]
        if shape != tuple(fitted):
            raise RefusedError(f"its shape is {shape}, and the field's axes are {layout.field.axes}")
        lengths = {}
        for place, axis, _, steps in layout.ragged:
            length, at = shape[place], sum(positions[dim] * step for dim, step in steps)
            if length > layout.sizes[place]:
                raise RefusedError(
                    f"its {axis!r} has length {length}, over the maximum of {layout.sizes[place]}"
                )
            agreed, other = lengths[axis, at] = self._lengths.get((axis, at), (length, layout.name))
            if length != agreed:
                raise RefusedError(f"its {axis!r} has length {length}, but {agreed} in a cell of {other!r}")
        return lengths

    def _refusal(self, layout: FieldLayout, positions: Sequence[int], why: str) -> RefusedError:
        return RefusedError(f"refused {self._catalog.describe(layout, positions)}: {why}")

    def _complete(self) -> None:
        for layout, positions, cell, copy in self._copies:
            try:
                self._keep(layout, cell, copy.result())
            except RefusedError as error:
                raise self._refusal(layout, positions, str(error)) from None
        for name, layout in self._layout.fields.items():
            if len(self._cells[name]) < prod(layout.inner_shape):
                inner = itertools.product(*map(range, layout.inner_shape))
                cells = (layout.positions(self._positions, at) for at in inner)
                absent = next(at for at in cells if layout.locate(at)[2] not in self._cells[name])
                raise self._refusal(layout, absent, "that cell is missing; put it, or skip it on purpose")
        lengths = {axis: np.zeros(x.per_record, np.int64) for axis, x in self._layout.lengths.items()}
        for (axis, at), (length, _) in self._lengths.items():
            lengths[axis][at] = length
        self._change.lengths = lengths

    def finish(self) -> None:
        """Hand the record to the writer, or refuse it if a cell is missing. `with` does this for you."""
        if self._open:
            self._complete()
            if self._check_input:
                self._check_input()
            self._end(self._change)

    def fail(self, reason: str) -> None:
        """Store why this record could not be made, and none of its cells."""
        change = self._change
        reason = reason[:MAX_REASON_CHARACTERS].encode(errors="backslashreplace").decode()
        self._end(Change(change.slot, change.seen, Status.FAILED, change.replace, change.binding, reason))

    def abandon(self) -> None:
        """Store nothing."""
        self._end(None)

    def _end(self, change: Change | None) -> None:
        if self._open:
            self._open = False
            self._drafts.end(self._draft, change)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self.finish()
        finally:
            self.abandon()


def sent(value: Any, layout: FieldLayout) -> Any:
    """A tensor on a GPU starts for the host. Text, JSON and bytes are made here from whatever is given."""
    is_tensor = layout.field.dtype not in ENCODED and device.is_on_gpu(value)
    return device.send_to_host(value, layout.field) if is_tensor else value


def _as_array(value: Any, layout: FieldLayout) -> Array:
    kind = layout.field.dtype
    try:
        if kind == "json":
            value = json.dumps(value, separators=(",", ":"), default=plain_json).encode()
        elif kind == "text":
            value = str.encode(value)
        elif kind == "bytes":
            value = memoryview(value).tobytes()
        if isinstance(value, bytes | bytearray) or (isinstance(value, memoryview) and value.format == "B"):
            if layout.dtype != np.uint8:
                raise TypeError("bytes are not numbers; give an array, as from np.frombuffer")
            return np.asarray(memoryview(value))
        array = from_torch(value) if hasattr(value, "detach") else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise RefusedError(f"a {type(value).__name__} cannot be stored as {kind} ({error})") from None
    if np.ma.is_masked(value) or not (array.dtype.kind in "biu" or is_float(array.dtype)):
        raise RefusedError(f"a {type(value).__name__} of {array.dtype} cannot be stored as {kind}")
    return array
