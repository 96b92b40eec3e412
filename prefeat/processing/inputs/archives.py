"""Files inside tables and tars: where each lies, and how it is read again, in any process."""

from __future__ import annotations

import hashlib
import os
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.common.errors import InputError
from prefeat.common.files import opened
from prefeat.common.fingerprints import cache_folder, file_version
from prefeat.common.packed import HeldFile, PackedFile
from prefeat.processing.inputs.lines import input_errors
from prefeat.processing.inputs.vectors import Column, Vector, values_at, where, without

WINDOW_BYTES = 256 << 20
_OPEN_BLOCKS = 8
_BYTES_PER_VALUE = 300
_SLOT_BYTES = 40

NO_BYTES = -1
"""The size of an entry that holds nothing. Its name, if it has one, is that of a file on its own."""
ENTRY = pa.struct(
    {
        "name": pa.string(),
        "archive": pa.int32(),
        "number": pa.int32(),
        "offset": pa.int64(),
        "size": pa.int64(),
    }
)
"""The type of a column of packed files."""


class Stamp(NamedTuple):
    """What tells versions of a file apart on every machine that shares it."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Archive:
    """A tar, or a column of a table, in which each file is one range of bytes."""

    path: str
    stamp: Stamp
    column: int = 0

    def read(self, member: Member) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(member.offset)
            return file.read(member.size)

    def version(self) -> tuple[str, bool]:
        """As `file_version`. Raises if this is no longer the file whose rows were read."""
        with input_errors(self.path):
            status = os.stat(self.path)
        if Stamp.of(status) != self.stamp:
            raise InputError(f"{self.path} has changed since its rows were read. Start again.")
        return file_version(status)


@dataclass(frozen=True)
class Stream(Archive, ABC):
    """One that is made of blocks which can only be read from their start."""

    starts: tuple[int, ...] = field(default=(0,), compare=False)
    """The number of each block's first file."""

    @abstractmethod
    def batches(self, block: int) -> Iterator[list[bytes | None]]:
        """The block's files in order, a few at a time."""

    def read(self, member: Member) -> bytes:
        return _window.read(self, member.number)


class _Window:
    """The files that were decoded last, and the readers that gave them, which go on where they stopped."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._files: OrderedDict[tuple[Any, int], bytes] = OrderedDict()
        self._readers: OrderedDict[Any, tuple[int, Iterator[list[bytes | None]]]] = OrderedDict()
        self._bytes = 0

    def read(self, stream: Stream, number: int) -> bytes:
        block = bisect_right(stream.starts, number) - 1
        key = (stream.path, stream.version()[0], stream.column, block)
        with self._lock:
            if (key, number) in self._files:
                return self._files[key, number]
            at, reader = self._readers.pop(key, (number + 1, iter(())))
            if at > number:
                at, reader = stream.starts[block], stream.batches(block)
            for batch in reader:
                for place, content in enumerate(batch, at):
                    self._keep((key, place), content or b"")
                start, at = at, at + len(batch)
                if at > number:
                    self._hold(key, at, reader, is_over=at in stream.starts[block + 1 : block + 2])
                    return batch[number - start] or b""
        raise InputError(f"{stream.path} ends before its file number {number}. Copy or download it again.")

    def _keep(self, key: tuple[Any, int], content: bytes) -> None:
        if key not in self._files:
            self._files[key] = content
            self._bytes += len(content) + _BYTES_PER_VALUE
        while self._bytes > WINDOW_BYTES:
            self._bytes -= len(self._files.popitem(last=False)[1]) + _BYTES_PER_VALUE

    def _hold(self, key: Any, at: int, reader: Iterator[list[bytes | None]], *, is_over: bool) -> None:
        if not is_over:
            self._readers[key] = (at, reader)
        if len(self._readers) > _OPEN_BLOCKS:
            self._readers.popitem(last=False)


_window = _Window()
os.register_at_fork(after_in_child=_window.clear)


@dataclass(frozen=True)
class Member(PackedFile):
    """A file in an archive. `offset` and `size` mean nothing in a `Stream`."""

    archive: Archive
    number: int
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.name} (in {self.archive.path})"

    def read_bytes(self) -> bytes:
        try:
            with input_errors(self.archive.path):
                return self.archive.read(self)
        finally:
            self.archive.version()

    def content_sha256(self) -> str:
        """Remembered in one file for each archive, so that a rerun does not read the media again."""
        version, settled = self.archive.version()
        name = hashlib.sha256(os.fsencode(f"{self.archive.path} {self.archive.column} {version}")).hexdigest()
        path, place = f"{cache_folder()}/packed/{name[:32]}", self.number * _SLOT_BYTES

        def slot(digest: bytes) -> bytes:
            """Checks itself, since a write to a shared file can tear."""
            return digest + hashlib.sha256(f"{name} {place}".encode() + digest).digest()[:8]

        with suppress(OSError), opened(path, os.O_RDONLY) as descriptor:
            if (found := os.pread(descriptor, _SLOT_BYTES, place)) == slot(found[:32]):
                return found[:32].hex()
        digest = super().content_sha256()
        if settled and self.archive.version()[0] == version:
            with suppress(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
                    os.pwrite(descriptor, slot(bytes.fromhex(digest)), place)
        return digest


class Archives:
    """Those of one source, which its entries refer to by number. A column in memory is one too."""

    def __init__(self) -> None:
        self._archives: list[Archive | Column] = []
        self._shards: list[str] = []

    def add(self, archive: Archive | Column, shard: str) -> int:
        self._archives.append(archive)
        self._shards.append(shard)
        return len(self._shards) - 1

    def entries(self, archive: Archive | Column, shard: str, names: Any, offsets: Any, sizes: Any) -> Vector:
        """Add a table's column, and give an entry for each of its rows."""
        count = len(sizes)
        fields = [names, np.full(count, self.add(archive, shard)), np.arange(count), offsets, sizes]
        return pa.table(fields, names=ENTRY.names).cast(pa.schema(ENTRY)).to_struct_array()

    def places(self, entries: Vector) -> Vector:
        """Such as "train-0.parquet#12", for the row that is 12th, counting from 0."""
        shards = pa.array([name.encode(errors="backslashreplace").decode() for name in self._shards])
        numbers = pc.struct_field(entries, "number").cast(pa.string())
        return pc.binary_join_element_wise(pc.take(shards, pc.struct_field(entries, "archive")), numbers, "#")

    def names(self, entries: Vector) -> Vector:
        """A file that has no name goes by its place."""
        names = pc.struct_field(entries, "name")
        names = without(names, where(pc.equal(names, "")))
        if not names.null_count:
            return names
        return pc.coalesce(names, without(self.places(entries), ~has_bytes(entries)))

    def file(self, entry: Mapping[str, Any], name: str, root: Path) -> Path | PackedFile:
        if entry["size"] == NO_BYTES:
            return root / name
        archive = self._archives[entry["archive"]]
        if isinstance(archive, Archive):
            return Member(name, archive, entry["number"], entry["offset"], entry["size"])
        return HeldFile(name, bytes(values_at(archive, [entry["number"]])[0]))


def has_bytes(entries: Vector) -> Any:
    return where(pc.not_equal(pc.struct_field(entries, "size"), NO_BYTES))
