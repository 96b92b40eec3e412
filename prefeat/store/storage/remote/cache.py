"""Where bytes from a URL are kept: a ring in one file on local disk, or a little memory.

Neither vouches for what it returns. Readers check every tile and index anyway, so an entry that is torn,
damaged or overwritten while it is read is only a miss, and nothing here needs a sync or a recovery.

The ring serves a tile of 130 KB in 17 µs of CPU, where diskcache takes 35. It also serves part of an entry,
which small tiles need, and is one file of a fixed size, where diskcache makes a file for each entry.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from prefeat.common.arguments import check_count
from prefeat.common.files import storage_errors, write_all
from prefeat.store.storage.local import LocalFile

MIN_CACHE_BYTES = 1 << 20

_MAGIC = b"prefeat1"
_PAGE = 4096
_HEADER = struct.Struct("<8sQQ")  # the magic, the file's size limit, and the bytes ever put into the ring
_SLOT = struct.Struct("<12sIQ")  # a key's hash, and its entry's size and position
_BUCKET_BYTES = 32 * _SLOT.size
_PAGES_PER_BUCKET = 12  # an entry takes at least a page, so that a bucket all but never overflows

_writing = threading.Lock()  # a file lock keeps out other processes only


class MemoryCache:
    """Keeps what comes first. In shuffled epochs no other rule gives more hits."""

    def __init__(self, limit_bytes: int) -> None:
        self.room_bytes, self._used_bytes = limit_bytes, 0
        self._entries: dict[str, memoryview] = {}

    def get(self, key: str, start: int, size: int) -> memoryview | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[start : start + size]

    def put(self, key: str, content: memoryview) -> None:
        used_bytes = self._used_bytes + len(content) - len(self._entries.get(key, b""))
        if used_bytes <= self.room_bytes:
            self._entries[key], self._used_bytes = content, used_bytes


class TileCache:
    """One file that never outgrows its limit: a header, a hash table, and a ring that overwrites its oldest.

    Any processes may share it. Reads take no lock, and a writer's lock ends with its process.
    """

    def __init__(self, folder: str, limit_bytes: int | None) -> None:
        """Without a limit, a cache keeps the one it has, and a new one takes half of the free space."""
        if limit_bytes is not None:
            check_count(limit_bytes, "cache_bytes", MIN_CACHE_BYTES, 1 << 60)
        self.path, self._warned = os.path.join(folder, f"prefeat-{os.getuid()}.tiles"), False
        with storage_errors(f"use {folder} as a cache"):
            os.makedirs(folder, exist_ok=True)
            self._file = LocalFile(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
            with self._locked() as descriptor:
                found = self._header()[0]
                self._limit = (
                    limit_bytes or found or max(MIN_CACHE_BYTES, shutil.disk_usage(folder).free // 2)
                )
                if self._limit != found:
                    os.ftruncate(descriptor, 0)
                    os.pwrite(descriptor, _HEADER.pack(_MAGIC, self._limit, 0), 0)
        self.room_bytes = _geometry(self._limit)[2]

    @contextmanager
    def _locked(self) -> Iterator[int]:
        with _writing:
            fcntl.lockf(self._file.descriptor, fcntl.LOCK_EX)
            try:
                yield self._file.descriptor
            finally:
                fcntl.lockf(self._file.descriptor, fcntl.LOCK_UN)

    def _read(self, size: int, offset: int) -> bytes:
        return os.pread(self._file.descriptor, size, offset).ljust(size, b"\0")

    def _header(self) -> tuple[int, int]:
        """The limit, which a later process may have changed, and the ring's head. Zeros if it is damaged."""
        magic, limit, head = _HEADER.unpack(self._read(_HEADER.size, 0))
        return (limit, head) if magic == _MAGIC and MIN_CACHE_BYTES <= limit <= 1 << 60 > head else (0, 0)

    def _bucket(self, key: str, buckets: int) -> tuple[bytes, int, bytes]:
        """The key's tag, and its bucket's offset and content."""
        digest = hashlib.blake2b(key.encode(), digest_size=20).digest()
        offset = _PAGE + int.from_bytes(digest[12:]) % buckets * _BUCKET_BYTES
        return digest[:12], offset, self._read(_BUCKET_BYTES, offset)

    def get(self, key: str, start: int, size: int) -> memoryview | None:
        """Part of an entry, unchecked."""
        try:
            limit, head = self._header()
            buckets, ring, ring_bytes = _geometry(limit or self._limit)
            tag, _, bucket = self._bucket(key, buckets)
            if (at := bucket.find(tag)) % _SLOT.size:
                return None
            _, stored, position = _SLOT.unpack_from(bucket, at)
            if start + size > stored or not head - ring_bytes <= position < head:
                return None
            return memoryview(self._read(size, ring + position % ring_bytes + start))
        except OSError:
            return None

    def put(self, key: str, content: memoryview) -> None:
        """Add or replace an entry. A full or failing disk costs hits, never the read."""
        try:
            with self._locked() as descriptor:
                held = self.get(key, 0, len(content))  # ranks often fetch the same bytes at once
                if held is None or held.obj != content.tobytes():
                    self._append(descriptor, key, content)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(f"cannot add to the cache {self.path}: {error}", stacklevel=1)

    def _append(self, descriptor: int, key: str, content: memoryview) -> None:
        limit, head = self._header()
        limit = limit or self._limit
        buckets, ring, ring_bytes = _geometry(limit)
        if len(content) > ring_bytes:
            return
        if head % ring_bytes + len(content) > ring_bytes:
            head += -head % ring_bytes
        os.pwrite(descriptor, _HEADER.pack(_MAGIC, limit, head + len(content) + -len(content) % _PAGE), 0)
        write_all(descriptor, [content], ring + head % ring_bytes)
        tag, offset, bucket = self._bucket(key, buckets)
        # The key's own slot, else an empty or damaged one, else the oldest.
        slots = _SLOT.iter_unpack(bucket)
        ranks = [(other != tag, size > 0 and position < head, position) for other, size, position in slots]
        os.pwrite(
            descriptor, _SLOT.pack(tag, len(content), head), offset + ranks.index(min(ranks)) * _SLOT.size
        )


def _geometry(limit: int) -> tuple[int, int, int]:
    """The number of buckets, and the ring's offset and size."""
    buckets = limit // (_PAGES_PER_BUCKET * _PAGE)
    ring = (2 + buckets * _BUCKET_BYTES // _PAGE) * _PAGE
    return buckets, ring, limit // _PAGE * _PAGE - ring


def _after_fork() -> None:
    global _writing
    _writing = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
