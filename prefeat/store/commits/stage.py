"""A stage as it lies in a store: its shards' newest commits, and the files that they name."""

from __future__ import annotations

import itertools
import os
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from math import prod
from typing import Any, NoReturn

import numpy as np

from prefeat.common.arrays import Array, Shape, ceil_div, groups, strides
from prefeat.common.errors import DamageError, LabelError, StorageError
from prefeat.common.fingerprints import FINGERPRINT_BYTES
from prefeat.store.commits.bundle import MIN_COMMITS, read_bundle, write_bundle
from prefeat.store.commits.consistency import Restart, attempt
from prefeat.store.commits.dimensions import Dimension
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.log import Commit, Log, list_commits, parsing
from prefeat.store.commits.open_files import OpenFiles
from prefeat.store.commits.schema_log import SchemaLog
from prefeat.store.format.layout import FieldLayout, Shard, StageLayout
from prefeat.store.format.shards import ShardIndex
from prefeat.store.schema.labels import Key, Label, describe
from prefeat.store.schema.status import Binding, RecordState, Status
from prefeat.store.storage.disk import Disk
from prefeat.store.storage.file import File

_MAX_LEDGERS = 1 << 17
_SCANNED_RECORDS = 1 << 20  # a ledger takes about 50 bytes a record, so a scan keeps only so many
_BUNDLED_RECORDS = 16
_MAX_LOAD_AHEAD = 64


class StoredStage:
    """Commits are loaded when first needed, one shard at a time."""

    def __init__(
        self,
        schema: SchemaLog,
        folder: str,
        layout: StageLayout,
        dimensions: Mapping[str, Dimension],
        files: OpenFiles,
    ) -> None:
        self._schema, self.store_id, self.folder = schema, str(schema.store_id), folder
        self.layout, self.files, self.storage = layout, files, files.storage
        self.stage, self.name = layout.stage, layout.stage.name
        self.per = [dimensions[dim] for dim in self.stage.per]
        self.table: Mapping[str, Any] | None = None
        """What the newest schema says of its input table."""
        # With the store's id, since two servers may have one URL.
        self._identity = os.path.join(self.storage.location, self.store_id, folder)
        self._ledgers: OrderedDict[Shard, Ledger] = OrderedDict()
        self._listed: dict[Shard, int] | None = None
        self._unbundled = 0

    def check_present(self) -> None:
        """Raise if the stage has been dropped, or its store deleted or replaced."""
        self._schema.check_present(self.folder)

    @property
    def shape(self) -> Shape:
        """The number of labels of each `per` dimension."""
        return tuple(map(len, self.per))

    def key(self, positions: Sequence[int]) -> Key:
        return {dim.name: dim.labels[at] for dim, at in zip(self.per, positions, strict=True)}

    def positions(self, labels: Iterable[Label]) -> tuple[int, ...]:
        """The position of a key's label, given for each `per` dimension in turn."""
        key = dict(zip(self.stage.per, labels, strict=True))
        found = tuple(at for dim in self.per if (at := dim.find(key[dim.name])) is not None)
        if len(found) < len(key):
            raise LabelError(f"the store has no {describe(key)}")
        return found

    def keys(self, positions: Array) -> list[Key]:
        """The keys of an array of [record, per dimension] positions."""
        names, columns = self.stage.per, [dim.take(at) for dim, at in zip(self.per, positions.T, strict=True)]
        rows = zip(*columns, strict=True) if names else [()] * len(positions)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def slots(self, shard: Shard) -> range:
        """The slots of a shard that have a label."""
        size = self.layout.records_per_shard
        return range(min(size, self.shape[0] - shard[0] * size) if shard else 1)

    def log(self, shard: Shard) -> Log:
        return Log(self.storage, self.store_id, self.folder, "-".join(map(str, shard)) or "0")

    def committed(self) -> dict[Shard, int]:
        """The newest generation of each shard that has a commit, in order."""
        grid = [*(ceil_div(n, self.layout.records_per_shard) for n in self.shape[:1]), *self.shape[1:]] or [1]
        if not self.storage.can_list:
            return self._probe([*itertools.product(*map(range, grid))] if self.per else [()])
        found = {}
        for name, generation in list_commits(self.storage, self.folder).items():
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
        """The ledger of this generation, or a newer one."""
        ledger = self._ledgers.get(shard)
        if ledger is None or ledger.commit.generation < generation or ledger.is_bundled:
            try:
                ledger = self._keep(shard, self.log(shard).read_from(generation))
            except DamageError:
                self.check_present()
                raise
        ledger.checked_at = time.monotonic()
        return ledger

    def _keep(self, shard: Shard, commit: Commit, *, bundled: bool = False) -> Ledger:
        with parsing(f"the commit {self.storage.location}/{self.log(shard).path(commit.generation)}"):
            ledger = Ledger(self.layout, shard, commit, commit.body)
        ledger.is_bundled, self._ledgers[shard] = bundled, ledger
        if len(self._ledgers) > _MAX_LEDGERS:
            self._ledgers.popitem(last=False)
        return ledger

    def latest(self, shard: Shard, known: int = 0) -> Ledger:
        """The newest ledger. `known` is a generation that is known to exist."""
        self.check_present()
        if ledger := self._ledgers.get(shard):
            known = max(known, ledger.commit.generation)
        return self.load(shard, self.log(shard).newest(known))

    def scan(self, *, bundled: bool = True) -> Iterator[Ledger]:
        """The newest ledger of every shard that has one. Some come from the bundle, unless not `bundled`."""
        self.check_present()
        newest, known = self.committed(), self._ledgers
        unknown = sum(shard not in known for shard in newest)
        bundle = read_bundle(self.storage, self.folder) if bundled and unknown >= MIN_COMMITS else {}

        def load(item: tuple[Shard, int]) -> Ledger:
            shard, generation = item
            ledger = known.get(shard)
            if ledger and ledger.is_bundled and bundled and ledger.commit.generation == generation:
                return ledger
            if bundle and not ledger and (path := (log := self.log(shard)).path(generation)) in bundle:
                with suppress(DamageError):
                    return self._keep(shard, log.parse(bundle[path], path, generation), bundled=True)
            self._unbundled += ledger is None
            found = self.load(shard, generation)
            if ledger is None and len(known) * self.layout.records_per_shard > _SCANNED_RECORDS:
                known.pop(shard, None)
            return found

        yield from self.storage.map(load, newest.items())

    def renew_bundle(self, disk: Disk, new_commits: int) -> None:
        """Bundle the commits again once about one in 400 is not.

        A writer knows only of its own `new_commits`, so it draws lots.
        """
        per_shard = self.layout.records_per_shard
        if per_shard > _BUNDLED_RECORDS or (shards := prod(self.shape) // per_shard) < MIN_COMMITS:
            return
        period = max(MIN_COMMITS // 4, shards // 400)
        if self._unbundled >= period or secrets.randbelow(period) < new_commits:
            self._unbundled, newest = 0, self.committed()
            if len(newest) >= MIN_COMMITS:
                with suppress(OSError):  # it only saves time
                    write_bundle(disk, self.folder, (self.log(x).path(at) for x, at in newest.items()))

    def gather(
        self, values: Callable[[Ledger], Array], dtype: Any, inner: Shape = (), *, fill: int = 0
    ) -> Array:
        """Join something that each ledger has for its slots into one [*per, *inner] array."""
        result = np.full((*self.shape, *inner), fill, dtype)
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

    def status(self) -> Array:
        """uint8 [*per]: each record's `Status`."""
        return self.gather(lambda ledger: ledger.status, np.uint8)

    def fingerprints(self) -> Array:
        """uint8 [*per, byte]: that of the input which each record was made from, or failed on."""
        return self.gather(lambda ledger: ledger.inputs, np.uint8, (FINGERPRINT_BYTES,))

    def versions(self) -> Array:
        """uint32 [*per]: a number that changes whenever a record is replaced, and 0 if it is not done."""
        return self.gather(lambda ledger: ledger.versions * (ledger.status == Status.DONE), np.uint32)

    def state(self, positions: Sequence[int]) -> RecordState:
        """One record in the newest commit, whichever process made that."""
        shard, slot = self.layout.locate(positions)
        return self.latest(shard).state(slot)

    def states(self, records: Iterable[Sequence[int]]) -> Iterator[RecordState]:
        """The `state` of many records, with one look at each of their shards."""
        latest = cache(self.latest)
        return (latest(shard).state(slot) for shard, slot in map(self.layout.locate, records))

    def bindings(self, records: Iterable[Sequence[int]]) -> Iterator[Binding]:
        """What each of many records was made from."""
        latest = cache(self.latest)
        return (latest(shard).binding(slot) for shard, slot in map(self.layout.locate, records))

    def pinned_version(self, positions: Sequence[int]) -> int:
        """The version of a record that the running `consistently` call reads."""
        shard, slot = self.layout.locate(positions)
        return int(self.pinned(shard, slot).versions[slot])

    def dropped(self) -> Array:
        """bool [*per]: the records that were dropped on request, and are not wanted any more."""
        return self.gather(lambda ledger: ledger.dropped, bool)

    def pinned_values(self, positions: Array, values: Callable[[Ledger], Array], dtype: Any) -> Array:
        """For [record, per dimension] positions, something that each pinned ledger has for its slots."""
        size, found = self.layout.records_per_shard, np.zeros(len(positions), dtype)
        shards = positions // np.array(self.layout.record_shape(), np.int64)
        slots = positions[:, 0] % size if self.per else np.zeros(len(positions), np.int64)
        for _, rows in groups(shards @ np.array(strides(self.shape), np.int64)):
            ledger = self.pinned(tuple(shards[rows[0]].tolist()), slots.item(rows[0]))
            found[rows] = values(ledger)[slots[rows]]
        return found

    def is_complete(self, fields: Collection[str]) -> bool:
        """Whether every record is built, and none has skipped a cell of these fields."""
        done = 0
        for ledger in self.scan():
            if ledger.skipped.keys() & fields:
                return False
            done += ledger.done[: len(self.slots(ledger.shard))].count(1)
        return done == prod(self.shape)

    def pinned(self, shard: Shard, slot: int) -> Ledger:
        """The ledger that the running `consistently` call uses for this shard."""
        pins = attempt.ledgers
        if pins is None:
            raise RuntimeError("a read must run inside `consistently`")
        ledger = pins.get((self._identity, shard))
        if ledger is None:
            ledger = self._ledgers.get(shard) or (None if self.storage.is_local else self._load_ahead(shard))
            if ledger is None or ledger.is_bundled or not ledger.done[slot] or self._aged(ledger):
                ledger = self.latest(shard)
            pins[self._identity, shard] = ledger
        return ledger

    def _aged(self, ledger: Ledger) -> bool:
        return self.storage.is_local and time.monotonic() - ledger.checked_at >= attempt.max_age_s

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
