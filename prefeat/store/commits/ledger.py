"""What a shard's commit says about each of its records."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import zstandard

from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array, Shape
from prefeat.common.fingerprints import FINGERPRINT_BYTES
from prefeat.store.commits.log import Commit
from prefeat.store.format.layout import FieldLayout, Shard, StageLayout
from prefeat.store.schema.status import Binding, RecordState, Status

_PACKED = "zstd:"
_PLAIN_BYTES = 256
_ARRAYS = ("status", "versions", "inputs", "raw_bytes", "rows", "dropped")


def _unpack(text: str | None, dtype: str, count: int) -> Array:
    if text is None:
        return np.zeros(count, dtype)
    content = base64.b64decode(text.removeprefix(_PACKED))
    if text.startswith(_PACKED):
        try:
            content = (
                zstandard.ZstdDecompressor().stream_reader(content).read(count * np.dtype(dtype).itemsize + 1)
            )
        except zstandard.ZstdError as error:
            raise ValueError(error) from error
    return np.frombuffer(bytearray(content), dtype).reshape(count)


def _pack(array: Array) -> str | None:
    if not array.any():
        return None
    if array.nbytes <= _PLAIN_BYTES:
        return base64.b64encode(array.tobytes()).decode()
    return _PACKED + base64.b64encode(zstandard.compress(array.tobytes(), 1)).decode()


class Ledger:
    """One commit's records, by slot. Readers share it; a writer changes its own copy to make the next."""

    __slots__ = (
        "checked_at",
        "commit",
        "done",
        "dropped",
        "failures",
        "file_bytes",
        "inputs",
        "is_bundled",
        "layout",
        "lengths",
        "raw_bytes",
        "rows",
        "shard",
        "skipped",
        "sources",
        "status",
        "versions",
    )

    def __init__(self, layout: StageLayout, shard: Shard, commit: Commit, body: Mapping[str, Any]) -> None:
        count = layout.records_per_shard
        self.layout, self.shard = layout, shard
        self.commit = dataclasses.replace(commit, body={})
        self.checked_at, self.is_bundled = 0.0, False
        self.status = _unpack(body.get("status"), "u1", count)
        self.done = (self.status == Status.DONE).tobytes()
        # A version is the generation that last wrote or dropped the record.
        self.versions = _unpack(body.get("versions"), "<u4", count)
        self.inputs = _unpack(body.get("inputs"), "u1", count * FINGERPRINT_BYTES).reshape(count, -1)
        self.raw_bytes = _unpack(body.get("raw_bytes"), "<u8", count)
        # What ties a record to its row of the table, and to the same input in other stages.
        self.rows = _unpack(body.get("rows"), "<u4", count)
        self.sources = {name: _unpack(text, "<u8", count) for name, text in body.get("sources", {}).items()}
        self.dropped = _unpack(body.get("dropped"), "?", count)
        self.lengths = {
            axis: _unpack(body.get("lengths", {}).get(axis), "<i8", count * lengths.per_record)
            for axis, lengths in layout.lengths.items()
        }
        self.skipped = {name: set(map(int, cells)) for name, cells in body.get("skipped", {}).items()}
        self.failures = {int(slot): str(reason) for slot, reason in body.get("failures", {}).items()}
        self.file_bytes: dict[str, int] = dict(body.get("file_bytes", {}))
        self._check()

    def _check(self) -> None:
        failed = set(np.flatnonzero(self.status == Status.FAILED).tolist())
        if self.status.max() > Status.FAILED or failed != set(self.failures):
            raise ValueError("a record's status is not valid")
        if any(self.done) and not self.commit.files:
            raise ValueError("it has records but no files")
        for axis, lengths in self.lengths.items():
            if lengths.min() < 0 or lengths.max() > self.layout.lengths[axis].maximum:
                raise ValueError(f"a length of {axis!r} is out of range")
        for name, cells in self.skipped.items():
            field = self.layout.fields[name]
            if cells and not 0 <= min(cells) <= max(cells) < field.tiles_per_file // field.tiles_per_cell:
                raise ValueError(f"a skipped cell of {name!r} is out of range")
        if self.file_bytes.keys() != (self.layout.fields.keys() if self.commit.files else set()):
            raise ValueError("it does not give the size of each of its files")
        for size in self.file_bytes.values():
            check_count(size, "a file's size", high=1 << 60)

    def to_json(self) -> dict[str, Any]:
        """Arrays are little-endian, perhaps compressed, and in base64. Those of all zeros are null."""
        return {
            **{name: _pack(getattr(self, name)) for name in _ARRAYS},
            "sources": {name: _pack(digests) for name, digests in self.sources.items()},
            "lengths": {axis: _pack(lengths) for axis, lengths in self.lengths.items()},
            "skipped": {name: sorted(cells) for name, cells in self.skipped.items() if cells},
            "failures": {str(slot): reason for slot, reason in self.failures.items()},
            "file_bytes": self.file_bytes,
        }

    def copy(self) -> Ledger:
        return Ledger(self.layout, self.shard, self.commit, self.to_json())

    def fingerprint(self, slot: int) -> bytes:
        return bytes(self.inputs[slot].tobytes())

    def state(self, slot: int) -> RecordState:
        return RecordState(Status(self.status.item(slot)), self.fingerprint(slot), self.failures.get(slot))

    def binding(self, slot: int) -> Binding:
        sources = {name: digests.item(slot) for name, digests in self.sources.items() if digests[slot]}
        return Binding(self.fingerprint(slot), self.rows.item(slot), sources)

    def bind(self, slot: int, binding: Binding) -> None:
        self.inputs[slot], self.rows[slot] = np.frombuffer(binding.fingerprint, np.uint8), binding.row
        for name, digest in binding.sources.items():
            if name not in self.sources:
                self.sources[name] = np.zeros(len(self.rows), "<u8")
            self.sources[name][slot] = digest

    def record_lengths(self, axis: str) -> Array:
        """A view of an axis's lengths, as [slot, length within the record]."""
        return self.lengths[axis].reshape(self.layout.records_per_shard, -1)

    def extent(self, field: FieldLayout, slot: int, positions: Sequence[int]) -> Shape:
        """The stored shape of a cell."""
        extent = list(field.sizes)
        for place, axis, per_record, steps in field.ragged:
            at = slot * per_record
            for dim, step in steps:
                at += positions[dim] * step
            extent[place] = self.lengths[axis].item(at)
        return tuple(extent)

    def clear(self, slots: Sequence[int], generation: int) -> None:
        """Forget these records. Noting or forgetting a failure makes no new version."""
        cleared, slots = set(slots), list(slots)
        self.versions[[slot for slot in slots if self.done[slot]]] = generation
        arrays = (getattr(self, name) for name in _ARRAYS if name != "versions")
        for array in (*arrays, *self.sources.values(), *map(self.record_lengths, self.lengths)):
            array[slots] = 0
        self.failures = {slot: reason for slot, reason in self.failures.items() if slot not in cleared}
        for name, cells in self.skipped.items():
            self.skipped[name] = {c for c in cells if self.layout.fields[name].slot_of(c) not in cleared}
