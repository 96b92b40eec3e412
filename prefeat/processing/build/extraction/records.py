"""One task: inputs are prepared ahead of the teacher, and records are finished behind it."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from prefeat.common.arrays import ceil_div
from prefeat.common.errors import InputError
from prefeat.processing.build.extraction.batches import Budget, Entry, by_group, cost, is_sorted, measure
from prefeat.processing.build.extraction.runner import ABANDONED, Mishap
from prefeat.processing.build.extraction.tasks import Restart, Tally, Task
from prefeat.processing.build.extraction.watch import Watch
from prefeat.processing.build.planning.items import Item
from prefeat.processing.teacher import Row
from prefeat.store import Record, StoredStage, Writer, at_once
from prefeat.store.schema import MAX_REASON_CHARACTERS, Binding, RecordState, Status

_ANNOUNCE_EVERY_S = 0.25
_FAILURES_IN_A_ROW = 10


@dataclass
class Bench:
    """What the tasks of one process share."""

    preparers: Executor
    threads: int
    budget: Budget
    sound: Item | None = None
    """The first record that was built here. The last may be the very one that broke the process."""
    heaviest: Sequence[Item] = ()
    heaviest_cost: int = 0
    """The costliest batch that has fitted here."""


class Prepared(NamedTuple):
    entry: Entry
    binding: Binding
    file_status: Any = None
    value: Any = None
    mishap: Mishap | None = None


class _Ahead(NamedTuple):
    records: int
    parts: list[Future[list[Prepared]]]


class RecordMaker:
    """A failure is in doubt, and not stored, until the process has shown that it can still make a record."""

    def __init__(
        self, task: Task, watch: Watch, bench: Bench, stored: StoredStage, writer: Writer, finisher: Executor
    ) -> None:
        self._task, self._watch, self._bench, self._stored, self._writer = task, watch, bench, stored, writer
        self._runner, self._tally, self._finisher = watch.runner, watch.tally, finisher
        self._order = [Entry(place) for place in range(len(task.items))]
        self._ahead: deque[_Ahead] = deque()
        self._passed = self._submitted = self._announced = 0
        """How far along `_order` each of these has got."""
        self._last_announcement = (time.monotonic(), 0)
        self._finishing: Future[list[Prepared]] | None = None
        self._doubted: list[Prepared] = []
        self._settled: dict[int, bytes] = {}
        """The fingerprint of each record that has ended, by place."""
        self._skipped: list[int] = []

    def start(self) -> None:
        """All that comes before the teacher's turn."""
        if is_sorted(self._runner.teacher) and not self._task.careful:
            parts = self._spread(lambda part: [measure(self._watch, x.place) for x in part], self._order)
            groups = by_group(entry for part in parts for entry in part.result())
            self._order = [entry for group in groups for entry in group]
        if not self._task.careful:
            self._look_ahead()

    def _spread(self, work: Any, entries: Sequence[Entry]) -> list[Future[Any]]:
        size = ceil_div(len(entries), self._bench.threads)
        return [
            self._bench.preparers.submit(work, entries[at : at + size]) for at in range(0, len(entries), size)
        ]

    def _look_ahead(self) -> None:
        """Announce a moment's worth of records at once, since each announcement is a round trip."""
        careful, batches, end = self._task.careful, [], self._submitted
        depth = 1 if careful else max(2 * self._bench.budget.most_records, self._bench.threads + 1)
        while end < min(len(self._order), self._passed + depth):
            batches.append(
                self._order[end : end + (1 if careful else self._bench.budget.room(self._order, end))]
            )
            end += len(batches[-1])
        if end > self._announced:
            (since, passed), now = self._last_announcement, time.monotonic()
            rate = 0 if careful else (self._passed - passed) / max(now - since, 1e-6)
            self._announced, self._last_announcement = (
                end + int(rate * _ANNOUNCE_EVERY_S),
                (now, self._passed),
            )
            self._watch.announce([entry.place for entry in self._order[self._passed : self._announced]])
        self._ahead.extend(_Ahead(len(batch), self._spread(self._prepare, batch)) for batch in batches)
        self._submitted = end

    def _prepare(self, entries: Sequence[Entry]) -> list[Prepared]:
        """Leaves out the records that are there already, as when a task is run again."""
        states = self._stored.states(self._task.items[entry.place].positions for entry in entries)
        found = (self._prepare_one(*pair) for pair in zip(entries, states, strict=True))
        return [] if self._watch.ended.is_set() else list(filter(None, found))

    def _prepare_one(self, entry: Entry, earlier: RecordState) -> Prepared | None:
        item, teacher, found = self._task.items[entry.place], self._runner.teacher, Binding()
        with self._watch.timing("prepare", [entry.place]):
            try:
                status = _file_status(item.row)
                found = item.binding(teacher)
                if earlier.is_current(found.fingerprint):
                    self._skipped.append(entry.place)
                    return None
                return Prepared(entry, found, status, teacher.prepare(dict(item.row)))
            except Exception as error:
                return Prepared(entry, found, mishap=self._runner.mishap(error))

    def extract_all(self) -> None:
        """The teacher's turn, on its thread."""
        if self._task.careful:
            self._require_health([], self._sound())
            self._look_ahead()
        while self._ahead and not self._watch.ended.is_set() and not self._gave_up():
            count, parts = self._ahead.popleft()
            batch = self._usable([prepared for part in parts for prepared in part.result()])
            while batch:  # the budget may have shrunk since they were chosen
                size = self._bench.budget.room([prepared.entry for prepared in batch])
                self._extract(batch[:size])
                batch = batch[size:]
            self._resolve_doubts(1 if self._task.careful else _FAILURES_IN_A_ROW)
            self._passed, self._tally.skipped = self._passed + count, len(self._skipped)
            self._look_ahead()
        self._resolve_doubts(1)
        self._watch.announce([])

    def _gave_up(self) -> bool:
        if self._task.patience is None or self._tally.built:
            return False
        self._resolve_doubts(1)
        return not self._tally.built and len(self._tally.failures) >= self._task.patience

    def _usable(self, batch: Sequence[Prepared]) -> list[Prepared]:
        self._doubted += [prepared for prepared in batch if prepared.mishap]
        return [prepared for prepared in batch if not prepared.mishap]

    def _extract(self, batch: Sequence[Prepared]) -> None:
        bench, tally, entries = self._bench, self._tally, [prepared.entry for prepared in batch]
        if (mishap := self._attempt(batch)) is None:
            if bench.budget.fails < cost(entries) * 2:
                tally.batch_records = len(batch)
            return
        if len(batch) == 1:
            self._doubt(batch[0], mishap)
            return
        before = copy(bench.budget)
        if mishap.no_memory:
            tally.overflows += 1
            bench.budget.overflowed(entries)
        culprits = list(self._again(entries, mishap))
        if any(culprit.no_memory for culprit in culprits):
            bench.budget = before
        elif not culprits and not mishap.no_memory:
            tally.batch_errors += 1
            tally.first_batch_error = tally.first_batch_error or mishap.reason

    def _again(self, entries: Sequence[Entry], mishap: Mishap) -> Iterator[Mishap]:
        """Run a failed batch in smaller ones, and yield what befalls records alone.

        They are prepared anew, since the failed pass may have changed its inputs in place.
        """
        size = len(entries) // 2 if mishap.no_memory else 1
        while entries and not self._watch.ended.is_set():
            batch = self._usable(self._prepare(entries[:size]))
            again = self._attempt(batch) if batch else None
            if again and len(batch) > 1:
                size = len(batch) // 2 if again.no_memory else 1
                continue
            if again:
                self._doubt(batch[0], again)
                yield again
            entries = entries[size:]

    def _attempt(self, batch: Sequence[Prepared]) -> Mishap | None:
        entries, bench = [prepared.entry for prepared in batch], self._bench
        with at_once(self._writer):
            records = [self._begin(prepared) for prepared in batch]
        with self._watch.timing("extract", [entry.place for entry in entries]):
            mishap = self._runner.extract([prepared.value for prepared in batch], records)
        if mishap:
            for record in records:
                record.abandon()
            return mishap
        bench.budget.passed(entries)
        if cost(entries) > bench.heaviest_cost:
            bench.heaviest, bench.heaviest_cost = [self._task.items[x.place] for x in entries], cost(entries)
        self._wait_for_finisher()
        self._finishing = self._finisher.submit(self._finish, batch, records, self._doubted)
        self._doubted = []
        return None

    def _begin(self, prepared: Prepared) -> Record:
        return self._task.items[prepared.entry.place].begin(self._writer, prepared.binding)

    def _finish(
        self, batch: Sequence[Prepared], records: Sequence[Record], doubted: list[Prepared]
    ) -> list[Prepared]:
        """Returns the failures that are still in doubt."""
        tally, built = self._tally, self._tally.built
        for prepared, record in zip(batch, records, strict=True):
            place = prepared.entry.place
            try:
                if prepared.file_status and _file_status(self._task.items[place].row) != prepared.file_status:
                    raise InputError("its input file changed while the teacher ran")
                record.finish()
            except Exception as error:
                record.abandon()
                doubted.append(prepared._replace(value=None, mishap=self._runner.mishap(error)))
            else:
                self._settled[place] = prepared.binding.fingerprint
                tally.built, tally.raw_bytes = tally.built + 1, tally.raw_bytes + record.raw_bytes
                if record.raw_bytes:  # else the teacher may have ended it itself
                    tally.sound = place if tally.sound is None else tally.sound
                    self._bench.sound = self._bench.sound or self._task.items[place]
        if tally.built == built:
            return doubted
        self._fail(doubted)
        return []

    def _wait_for_finisher(self) -> None:
        if self._finishing:
            self._doubted[:0], self._finishing = self._finishing.result(), None

    def _doubt(self, prepared: Prepared, mishap: Mishap) -> None:
        """A small record's success proves nothing about memory, of which a leak may have left little."""
        self._doubted.append(prepared._replace(value=None, mishap=mishap))
        if mishap.no_memory:
            heaviest = self._bench.heaviest
            self._resolve_doubts(1, heaviest[len(heaviest) // 2 :])
        self._resolve_doubts(_FAILURES_IN_A_ROW)

    def _resolve_doubts(self, least: int, proof: Sequence[Item] = ()) -> None:
        """Store the failures that are in doubt, if there are that many, and if they are the records' own."""
        if least == 1:
            self._wait_for_finisher()
        if len(self._doubted) >= least:
            self._wait_for_finisher()
            places, proof = [prepared.entry.place for prepared in self._doubted], proof or self._sound()
            self._require_health(places, proof)
            self._tally.unproven += [] if proof else places
            self._fail(self._doubted)
            self._doubted = []

    def _sound(self) -> list[Item]:
        sound = self._task.sound or self._bench.sound
        return [sound] if sound else []

    def _require_health(self, suspects: Sequence[int], proof: Sequence[Item]) -> None:
        if not proof or self._watch.ended.is_set():
            return
        with ExitStack() as lifetime, self._watch.timing(f"a trial of {len(proof)}", [], len(proof)):
            outcome = self._runner.trial(proof, lifetime)
        if isinstance(outcome, Mishap):
            error = Restart(f"the teacher now fails on a record that it has made before ({outcome.reason})")
            self._watch.abort(error, suspects)
            raise error

    def _fail(self, failures: Sequence[Prepared]) -> None:
        for prepared in failures:
            reason = prepared.mishap.reason if prepared.mishap else ABANDONED
            self._begin(prepared).fail(reason)
            self._settled[prepared.entry.place] = prepared.binding.fingerprint
            self._tally.failures[prepared.entry.place] = reason[:MAX_REASON_CHARACTERS]

    def raise_late_error(self) -> None:
        """That of the finisher, once it has stopped."""
        if self._finishing:
            self._finishing.result()

    def account(self) -> Tally:
        """Once the writer has closed, what the commits say: a teacher may have ended records itself."""
        items, settled, skipped = self._task.items, dict(self._settled), set(self._skipped)
        failures = dict(self._tally.failures)
        states = self._stored.states(items[place].positions for place in settled)
        for (place, found), state in zip(settled.items(), states, strict=True):
            if state.status != Status.DONE:
                failures.setdefault(place, ABANDONED if state.reason is None else state.reason)
            elif items[place].replace and state.is_stale(found):
                failures.setdefault(place, f"{ABANDONED}, so its stale record is still there")
        left = [place for place in range(len(items)) if place not in settled and place not in skipped]
        built = len(settled) - len(failures)
        return replace(self._tally, failures=failures, left=left, built=built, skipped=len(skipped))


def _file_status(row: Row) -> list[tuple[int, int, int]]:
    found = [os.stat(value) for value in row.values() if isinstance(value, os.PathLike)]
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in found]
