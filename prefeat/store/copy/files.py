"""The files that make up a store, each with a way to read it that checks it, wherever it lies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from prefeat.common.errors import DamageError
from prefeat.common.files import storage_errors
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.log import MAX_COMMIT_BYTES, SCHEMA_COPY, Commit, Log, parsing, unseal
from prefeat.store.commits.metadata import ledger_files
from prefeat.store.commits.stage import BAD_TILE, NOT_COMMITTED, StoredStage
from prefeat.store.commits.twins import Twins
from prefeat.store.format.layout import FieldLayout
from prefeat.store.format.shards import ShardIndex
from prefeat.store.storage.base import Storage
from prefeat.store.storage.file import BadSpan, File, HeldFile, read_spans
from prefeat.store.tables.segments import table_twins

CHUNK_BYTES = 16 << 20

Chunks = Iterator[bytes | memoryview]


class StoreFile(NamedTuple):
    """`read()` streams the source's file, and `check(storage)` a copy. A wrong one raises DamageError."""

    path: str
    size: int | None
    """None for small files, which are read whole."""
    read: Callable[[], Chunks]
    check: Callable[[Storage], object]


def _damage(storage: Storage, path: str, problem: str = NOT_COMMITTED) -> DamageError:
    return DamageError(f"{storage.location}/{path} {problem}")


def _read(storage: Storage, path: str, file: File | None, start: int, end: int) -> memoryview:
    content = np.empty(end - start, np.uint8).data
    with storage_errors(f"read {storage.location}/{path}"):
        if file is None or file.read_into([content], start) != len(content):
            raise _damage(storage, path)
    return content


def _small(path: str, content: Callable[[], bytes]) -> StoreFile:
    def check(storage: Storage) -> None:
        if not storage.holds(path, content()):
            raise _damage(storage, path)

    return StoreFile(path, None, lambda: iter([content()]), check)


def _commit(log: Log, generation: int, newest: int) -> StoreFile:
    path = log.path(generation)

    def load() -> bytes:
        if (content := log.storage.read(path, MAX_COMMIT_BYTES)) is None:
            raise _damage(log.storage, path)
        if generation == newest:  # of the others, only that they exist matters
            with parsing(f"the commit {log.storage.location}/{path}"):
                unseal(content)
        return content

    return _small(path, load)


def _derived(log: Log, commit: Commit, path: str, content: bytes) -> StoreFile:
    """A file that follows from a commit. A writer that was killed may have left it staged."""

    def read() -> Chunks:
        if not log.holds(commit, path, content):
            raise _damage(log.storage, path)
        yield content

    return _small(path, lambda: content)._replace(read=read)


def _twin(storage: Storage, path: str, twins: Twins) -> StoreFile:
    def load() -> bytes:
        if (content := twins.sound(storage, path)) is None:
            raise _damage(storage, path)
        return content

    return _small(path, load)


def _shard_chunks(storage: Storage, field: FieldLayout, ledger: Ledger, *paths: str) -> Chunks:
    """Each byte is checked in the very buffer that is passed on."""
    size = ledger.file_bytes[field.name]
    load = partial(ShardIndex.load, files=ledger.commit.files, size=size, layout=field, shard=ledger.shard)
    with storage_errors(f"read {storage.location}/{paths[0]}"):
        for path in paths:
            if (file := storage.open(path, size)) and (index := load(file)):
                break
        else:
            raise _damage(storage, paths[0])
        end = 0
        try:
            for run, content in read_spans(file, map(index.tile, index.present().tolist())):
                if run[0].offset > end:  # the format allows bytes that no tile owns
                    yield _read(storage, path, file, end, run[0].offset)
                yield content
                end = run[0].offset + len(content)
        except BadSpan:
            raise _damage(storage, path, BAD_TILE) from None
    tail = _read(storage, path, file, end, size)
    if not load(HeldFile(lambda offset, _: tail[offset - end :])):
        raise _damage(storage, path)
    yield tail


def _shard(log: Log, field: FieldLayout, ledger: Ledger) -> StoreFile:
    path = field.path(ledger.shard)
    read = partial(_shard_chunks, log.storage, field, ledger, path, log.staged(ledger.commit.files, path))

    def check(storage: Storage) -> None:
        for _ in _shard_chunks(storage, field, ledger, path):
            pass

    return StoreFile(path, ledger.file_bytes[field.name], read, check)


def other_file(source: Storage, path: str, size: int) -> StoreFile:
    """A file that no commit names, such as a user's notes. Its copy is compared with it."""

    def read(storage: Storage) -> Chunks:
        file = storage.open(path, size)
        for start in range(0, size, CHUNK_BYTES):
            yield _read(storage, path, file, start, min(size, start + CHUNK_BYTES))

    def check(storage: Storage) -> None:
        if not all(bytes(a) == bytes(b) for a, b in zip(read(source), read(storage), strict=True)):
            raise _damage(storage, path)

    return StoreFile(path, size, partial(read, source), check) if size else _small(path, bytes)


def _stage_files(stage: StoredStage) -> Iterator[StoreFile]:
    for ledger in stage.scan(bundled=False):
        log, commit = stage.log(ledger.shard), ledger.commit
        if commit.files:
            yield from (_shard(log, field, ledger) for field in stage.layout.fields.values())
            yield from (_derived(log, commit, *file) for file in ledger_files(ledger).items())
        yield from (_commit(log, at + 1, commit.generation) for at in range(commit.generation))


def committed_files(catalog: Catalog) -> Mapping[str, StoreFile]:
    """Every file that the newest commits name, and all commits, by path."""
    schema, log = catalog.schema, catalog.log
    commit = schema.commit
    items = [item for stage in catalog.stages.values() for item in _stage_files(stage)]
    with parsing(f"the schema of {log.storage.location}"):
        kept = [twins for dimension in catalog.dimensions.values() for twins in dimension.twins()]
        kept += [twins for stage in catalog.stages.values() for twins in table_twins(stage)]
        items += [_twin(log.storage, path, twins) for twins in kept for path in twins.paths()]
        items += [_derived(log, commit, *file) for file in schema.files()]
    items += [_commit(log, at + 1, commit.generation) for at in range(commit.generation)]
    items.append(_derived(log, commit, SCHEMA_COPY, b"".join(items[-1].read())))
    return {item.path: item for item in items}
