"""A stage as it lies in a store: its shards' newest commits, and the files that they name."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import numpy as np

from prefeat.store.commits import Log, list_commits, parsing
from prefeat.store.dtypes import Array
from prefeat.store.errors import DamageError, StorageError
from prefeat.store.labels import Dimension, Key
from prefeat.store.layout import FieldLayout, Shard, StageLayout
from prefeat.store.ledger import Ledger
from prefeat.store.shards import ShardIndex
from prefeat.store.storage import File, Storage, descriptor_limit
from prefeat.store.tiles import Shape, ceil_div

T = TypeVar("T")

_MAX_LEDGERS = 1 << 16
_MAX_INDEX_BYTES = 512 << 20
_MAX_RESTARTS = 1000
_MAX_LOAD_AHEAD = 64


class Restart(Exception):
    """A read met files that are not its commit's. `error` is raised if no newer commit explains that."""

    def __init__(self, error: Exception, *, superseded: bool) -> None:
        self.error, self.superseded = error, superseded


class _Attempt(threading.local):
    ledgers: dict[tuple[str, Shard], Ledger] | None = None
    max_age_s = 0.0


_attempt = _Attempt()


def consistently(read: Callable[[], T], *, max_age_s: float = 0.0) -> T:
    """Run `read` so that all it reads of a record comes from one version, starting over if that one goes.

    A shard's commit is trusted for `max_age_s` before the reader looks for a newer one.
    """
    if _attempt.ledgers is not None:
        return read()
    unexplained = 0
    for _ in range(_MAX_RESTARTS):
        _attempt.ledgers, _attempt.max_age_s = {}, max_age_s
        try:
            return read()
        except Restart as restart:
            unexplained += not restart.superseded
            if unexplained > 1:  # the second try opened the file anew
                raise restart.error from None
        finally:
            _attempt.ledgers = None
    raise StorageError(f"a shard was rewritten during each of {_MAX_RESTARTS} tries to read it")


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


class StoredStage:
    """Commits are loaded when first needed, one shard at a time."""

    def __init__(
        self, store_id: str, layout: StageLayout, dimensions: Mapping[str, Dimension], files: OpenFiles
    ) -> None:
        self.store_id, self.layout, self.files, self.storage = store_id, layout, files, files.storage
        self.stage, self.name = layout.stage, layout.stage.name
        self.per = [dimensions[dim] for dim in self.stage.per]
        # With the store's id, since two servers may have one URL.
        self._identity = os.path.join(self.storage.location, store_id, self.name)
        self._ledgers: OrderedDict[Shard, Ledger] = OrderedDict()
        self._listed: dict[Shard, int] | None = None

    @property
    def shape(self) -> Shape:
        """The number of labels of each `per` dimension."""
        return tuple(map(len, self.per))

    def key(self, positions: Sequence[int]) -> Key:
        return {dim.name: dim.labels[at] for dim, at in zip(self.per, positions, strict=True)}

    def keys(self, positions: Array) -> list[Key]:
        """The keys of an array of [record, per dimension] positions."""
        names, labels = self.stage.per, [dim.labels for dim in self.per]
        columns = [
            [values[at] for at in row] for values, row in zip(labels, positions.T.tolist(), strict=True)
        ]
        rows = zip(*columns, strict=True) if names else [()] * len(positions)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def slots(self, shard: Shard) -> range:
        """The slots of a shard that have a label."""
        size = self.layout.records_per_shard
        return range(min(size, self.shape[0] - shard[0] * size) if shard else 1)

    def log(self, shard: Shard) -> Log:
        return Log(self.storage, self.store_id, self.name, "-".join(map(str, shard)) or "0")

    def committed(self) -> dict[Shard, int]:
        """The newest generation of each shard that has a commit, in order."""
        grid = [*(ceil_div(n, self.layout.records_per_shard) for n in self.shape[:1]), *self.shape[1:]] or [1]
        if not self.storage.can_list:
            return self._probe([*itertools.product(*map(range, grid))] if self.per else [()])
        found = {}
        for name, generation in list_commits(self.storage, self.name).items():
            shard = tuple(map(int, name.split("-")))
            # A shard beyond the labels that we know was appended since, and is not ours to see yet.
            if len(shard) == len(grid) and all(map(int.__lt__, shard, grid)):
                found[shard if self.per else ()] = generation
        return dict(sorted(found.items()))

    def _probe(self, shards: Sequence[Shard]) -> dict[Shard, int]:
        newest = self.storage.map(lambda shard: self.log(shard).newest(), shards)
        return {shard: generation for shard, generation in zip(shards, newest, strict=True) if generation}

    def _load_ahead(self, shard: Shard) -> Ledger | None:
        """At a URL one listing spares probing, and the more shards were needed, the more come along."""
        if self._listed is None:
            self._listed = self.committed() if self.storage.can_list else {}
        if (generation := self._listed.get(shard)) is None:
            return None

        def load(item: tuple[Shard, int]) -> None:
            with suppress(DamageError):  # it is for a read that needs this shard to report
                self.load(*item)

        others = (item for item in self._listed.items() if item[0] != shard and item[0] not in self._ledgers)
        ahead = min(_MAX_LOAD_AHEAD, 4 * len(self._ledgers)) * (len(self._listed) <= _MAX_LEDGERS)
        list(self.storage.map(load, [(shard, generation), *itertools.islice(others, ahead)]))
        return self._ledgers.get(shard)

    def load(self, shard: Shard, generation: int) -> Ledger:
        """The ledger of this generation, or a newer one that is already known."""
        ledger = self._ledgers.get(shard)
        if ledger is None or ledger.commit.generation < generation:
            log = self.log(shard)
            commit = log.read(generation)
            with parsing(f"the commit {self.storage.location}/{log.path(generation)}"):
                ledger = self._ledgers[shard] = Ledger(self.layout, shard, commit, commit.body)
            if len(self._ledgers) > _MAX_LEDGERS:
                self._ledgers.popitem(last=False)
        ledger.checked_at = time.monotonic()
        return ledger

    def latest(self, shard: Shard, known: int = 0) -> Ledger:
        """The newest ledger. `known` is a generation that is known to exist."""
        if ledger := self._ledgers.get(shard):
            known = max(known, ledger.commit.generation)
        return self.load(shard, self.log(shard).newest(known))

    def scan(self) -> Iterator[Ledger]:
        """The newest ledger of every shard that has one."""
        yield from self.storage.map(lambda item: self.load(*item), self.committed().items())

    def gather(self, values: Callable[[Ledger], Array], dtype: Any, inner: Shape = ()) -> Array:
        """Join something that each ledger has for its slots into one [*per, *inner] array."""
        result = np.zeros((*self.shape, *inner), dtype)
        for ledger in self.scan():
            part = values(ledger).reshape(-1, *inner)
            if ledger.shard:
                start, *others = self.layout.key_at(ledger.shard, 0)
                index: tuple[Any, ...] = (slice(start, start + len(part)), *others)
                target = result[index]
                target[...] = part[: len(target)]
            else:
                result[...] = part[0]
        return result

    def pinned(self, shard: Shard, slot: int) -> Ledger:
        """The ledger that the running `consistently` call uses for this shard."""
        pins = _attempt.ledgers
        if pins is None:
            raise RuntimeError("a read must run inside `consistently`")
        ledger = pins.get((self._identity, shard))
        if ledger is None:
            ledger = self._ledgers.get(shard) or (None if self.storage.is_local else self._load_ahead(shard))
            if ledger is None or not ledger.done[slot] or self._aged(ledger):
                ledger = self.latest(shard)
            pins[self._identity, shard] = ledger
        return ledger

    def _aged(self, ledger: Ledger) -> bool:
        return self.storage.is_local and time.monotonic() - ledger.checked_at >= _attempt.max_age_s

    def open(self, field: FieldLayout, ledger: Ledger) -> tuple[File, ShardIndex] | None:
        """The commit's file of a field: in place, still staged, or just moved into place."""
        if found := self.files.get(field, ledger):
            return found
        placed = field.path(ledger.shard)
        for path in (placed, self.log(ledger.shard).staged(ledger.commit.files, placed), placed):
            if found := self.files.open(field, ledger, path):
                return found
        return None

    def doubt(self, field: FieldLayout, ledger: Ledger, what: str, problem: str | OSError) -> NoReturn:
        """Start the read over, or report `problem` with `what` if the commit is still the newest."""
        self.files.forget((field.name, ledger.shard))
        generation = ledger.commit.generation
        try:
            newer = self.latest(ledger.shard).commit.generation > generation
            # Looking for the next commit stops at a deleted one, where a listing sees past it.
            listed = generation if newer else self.committed().get(ledger.shard, 0)
            newer = self.load(ledger.shard, listed).commit.generation > generation
        except DamageError as error:
            raise damaged(what, str(error)) from None
        file = f"{self.storage.location}/{field.path(ledger.shard)}"
        if isinstance(problem, OSError):
            raise Restart(StorageError(f"cannot read {what} from {file}: {problem}"), superseded=newer)
        raise Restart(damaged(what, f"{file} {problem}"), superseded=newer)


NOT_COMMITTED = "is gone, cut, damaged, or was changed from outside prefeat"
BAD_TILE = "has a tile that fails its checksum"


def damaged(what: str, problem: str) -> DamageError:
    return DamageError(f"cannot read {what}: {problem}. Run `prefeat verify --repair`, then build again")
