"""Checking one shard, and repairing it. Plain functions, which run without a scheduler."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from prefeat.common.errors import DamageError, StorageError
from prefeat.common.files import storage_errors
from prefeat.store.check import repair
from prefeat.store.check.cells import CheckedField, Unsound
from prefeat.store.check.verification import GAP, BadFile
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.consistency import consistently
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.log import Commit
from prefeat.store.commits.metadata import ledger_files
from prefeat.store.commits.open_files import OpenFiles
from prefeat.store.commits.stage import NOT_COMMITTED, StoredStage
from prefeat.store.format.layout import Shard
from prefeat.store.schema.status import Status
from prefeat.store.store import Store

_MAX_TRIES = 20


class ShardTask(NamedTuple):
    stage: str
    shard: Shard
    generations: Sequence[int] = ()
    """Those that a listing showed."""


class BadSlot(NamedTuple):
    slot: int
    field: str
    file: str
    reason: str


@dataclass
class Findings:
    """One shard at one generation."""

    task: ShardTask
    generation: int = 0
    done: int = 0
    failed: int = 0
    bad_slots: list[BadSlot] = field(default_factory=list)
    bad_files: list[BadFile] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)
    unreadable: list[BadFile] = field(default_factory=list)
    unsettled: bool = False
    dropped: list[BadSlot] = field(default_factory=list)
    repaired: list[BadFile] = field(default_factory=list)

    @property
    def damaged(self) -> bool:
        """Whether it takes a new commit to put right."""
        return bool(self.bad_slots or self.bad_files)


class _Check:
    """One look at a shard, through handles of its own: older ones could hide a file's loss."""

    def __init__(self, catalog: Catalog, task: ShardTask) -> None:
        self.catalog, self.shard, self.found = catalog, task.shard, Findings(task)
        known, files = catalog.stage(task.stage), OpenFiles(catalog.storage)
        layout = known.layout
        self.stage = StoredStage(catalog.log, known.folder, layout, catalog.dimensions, files)
        self.log = self.stage.log(task.shard)
        self.ledger = Ledger(layout, task.shard, Commit(0, "", {}), {})
        self.lost = False
        """Whether the newest commit cannot be read, so that `ledger` is an empty stand-in."""

    def run(self) -> None:
        found = self.found
        try:
            found.gaps = repair.find_gaps(self.log, found.task.generations)
            found.generation = self.log.newest(max(found.task.generations, default=0))
            self._load(found.generation)
            if self.ledger.commit.files:
                consistently(self._check_files, max_age_s=math.inf)
            elif not self.lost:
                self._find_orphans()
        except StorageError as error:
            found.unreadable.append(BadFile(self.log.path(max(1, found.generation)), str(error)))

    def _load(self, generation: int) -> None:
        try:
            self.ledger = self.stage.load(self.shard, generation)
            self.found.generation = self.ledger.commit.generation
        except DamageError as error:
            self.lost = True
            self.ledger = Ledger(self.stage.layout, self.shard, Commit(generation, "", {}), {})
            reason = f"is damaged ({error.__cause__ or error}), so the records of its shard are lost"
            self.found.bad_files.append(BadFile(self.log.path(generation), reason))
        status = self.ledger.status[: len(self.stage.slots(self.shard))]
        counts = np.bincount(status, minlength=len(Status))
        self.found.done, self.found.failed = int(counts[Status.DONE]), int(counts[Status.FAILED])

    def _find_orphans(self) -> None:
        fields = [layout.path(self.shard) for layout in self.stage.layout.fields.values()]
        for path in filter(self.stage.storage.exists, [*fields, *ledger_files(self.ledger)]):
            reason = "has no commit: that was deleted, or the file was written from outside prefeat"
            self.found.bad_files.append(BadFile(path, reason))

    def _check_files(self) -> None:
        ledger, found = self.ledger, self.found
        # Pinning a finished record keeps this ledger for the reads. With none, nothing is read.
        if any(ledger.done):
            self.stage.pinned(self.shard, ledger.done.index(1))
        fields = [CheckedField(self.catalog, self.stage, name) for name in self.stage.layout.fields]
        # All are opened first, so that a writer may replace them while they are read.
        opened = list(filter(self._open, fields))
        for path, content in ledger_files(ledger).items():
            if not self.log.holds(ledger.commit, path, content):
                found.bad_files.append(BadFile(path, NOT_COMMITTED))
        found.unsettled = not self.log.is_settled(ledger.commit)
        for checked in opened:
            for slot, problem in checked.bad_slots(ledger):
                self._note(checked, [slot], problem)

    def _open(self, checked: CheckedField) -> bool:
        try:
            checked.require_file(self.ledger)
        except StorageError as error:
            self._note(checked, [], Unsound(f"cannot be read ({error.__cause__ or error})", passing=True))
        except Unsound as problem:
            self._note(checked, [at for at in self.stage.slots(self.shard) if self.ledger.done[at]], problem)
        else:
            return True
        return False

    def _note(self, checked: CheckedField, slots: Sequence[int], problem: Unsound) -> None:
        found, file = self.found, BadFile(checked.layout.path(self.shard), problem.reason)
        if problem.passing:
            found.unreadable += [] if file in found.unreadable else [file]
        elif slots:
            found.bad_slots += [BadSlot(slot, checked.name, *file) for slot in slots]
        else:
            found.bad_files.append(file)

    def is_outdated(self) -> bool:
        """Whether a newer commit may explain what was found."""
        found = self.found
        troubled = found.damaged or found.unreadable or found.unsettled
        try:
            return bool(troubled) and self.log.newest(found.generation) > found.generation
        except StorageError:
            return False


def _check(catalog: Catalog, task: ShardTask) -> _Check:
    for _ in range(_MAX_TRIES):
        check = _Check(catalog, task)
        check.run()
        if not check.is_outdated():
            return check
    check = _Check(catalog, task)
    check.found.unreadable.append(
        BadFile(check.log.path(1), f"was rewritten during each of {_MAX_TRIES} checks")
    )
    return check


def check_shard(store: Store, task: ShardTask) -> Findings:
    """Read all that the shard's newest commit promises. Changes nothing."""
    return _check(store._catalog, task).found


def repair_shard(store: Store, task: ShardTask) -> Findings:
    """Check the shard, drop its damaged records, and return what a new check finds.

    Damage must show in two checks of one generation, and an I/O error in either leaves the shard as it is.
    """
    catalog = store._catalog
    dropped: list[BadSlot] = []
    repaired: list[BadFile] = []
    check = _check(catalog, task)
    for _ in range(_MAX_TRIES):
        before = check.found
        if before.unreadable or not (before.damaged or before.gaps or before.unsettled):
            break
        check = _check(catalog, task)
        if check.found == before:
            _mend(check)
            check = _check(catalog, task)
            if check.found.generation > before.generation:
                dropped += [bad for bad in before.bad_slots if not check.ledger.done[bad.slot]]
                repaired += before.bad_files
            repaired += gap_files(catalog, before)
    check.found.dropped, check.found.repaired = dropped, repaired
    return check.found


def _mend(check: _Check) -> None:
    disk, found, log = check.catalog.disk, check.found, check.log
    with storage_errors(f"repair stage {log.stage!r} of {disk.location}"):
        repair.fill_gaps(disk, log, found.gaps)
        if check.lost:
            repair.remove_unsettled(disk, log, found.generation)
        if found.damaged:
            repair.drop_damaged(disk, check.stage, check.ledger, {bad.slot for bad in found.bad_slots})
        else:
            log.settle(disk, check.ledger.commit)


def gap_files(catalog: Catalog, found: Findings) -> list[BadFile]:
    log = catalog.stage(found.task.stage).log(found.task.shard)
    return [BadFile(log.path(generation), GAP) for generation in found.gaps]
