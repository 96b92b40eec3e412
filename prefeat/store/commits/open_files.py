"""The shard files that a store keeps open."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress

from prefeat.store.commits.ledger import Ledger
from prefeat.store.format.layout import FieldLayout, Shard
from prefeat.store.format.shards import ShardIndex
from prefeat.store.storage.base import Storage
from prefeat.store.storage.file import File
from prefeat.store.storage.local import descriptor_limit

_MAX_INDEX_BYTES = 512 << 20


class OpenFiles:
    """A store's open shard files and, for longer, their indexes. Takes no lock, so it survives a fork."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._open: OrderedDict[tuple[str, Shard], tuple[File, ShardIndex]] = OrderedDict()
        self._indexes: OrderedDict[tuple[str, Shard], ShardIndex] = OrderedDict()
        self._index_bytes = 0
        self._max_open = min(4096, descriptor_limit() // 4)
        if not storage.is_local:  # a file at a URL holds no descriptor, and opening it again costs a request
            self._max_open = _MAX_INDEX_BYTES

    def get(self, field: FieldLayout, ledger: Ledger) -> tuple[File, ShardIndex] | None:
        found = self._open.get((field.name, ledger.shard))
        return found if found and found[1].files == ledger.commit.files else None

    def open(self, field: FieldLayout, ledger: Ledger, path: str) -> tuple[File, ShardIndex] | None:
        """The file at `path`, if it is the commit's."""
        key, files, size = (field.name, ledger.shard), ledger.commit.files, ledger.file_bytes[field.name]
        if (file := self.storage.open(path, size)) is None:
            return None
        index = self._indexes.get(key)
        if index is None or index.files != files:
            index = file.load_index(
                files, lambda read: ShardIndex.load(read, files, size, field, ledger.shard)
            )
        elif not index.describes(file):
            return None
        if index is None:
            return None
        self._keep(key, file, index)
        return file, index

    def _keep(self, key: tuple[str, Shard], file: File, index: ShardIndex) -> None:
        self.forget(key)
        if not file.scarce:
            self._open[key] = file, index
        self._indexes[key] = index
        self._index_bytes += _held_bytes(index)
        with suppress(KeyError, RuntimeError, StopIteration):  # other threads evict too
            while len(self._open) > self._max_open:
                self._open.popitem(last=False)
            while self._index_bytes > _MAX_INDEX_BYTES:
                self.forget(next(iter(self._indexes)))

    def forget(self, key: tuple[str, Shard]) -> None:
        self._open.pop(key, None)
        if index := self._indexes.pop(key, None):
            self._index_bytes -= _held_bytes(index)


def _held_bytes(index: ShardIndex) -> int:
    return index.places.nbytes + index.crcs.nbytes + 1024
