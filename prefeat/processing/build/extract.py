"""Running a teacher over some records and storing them. It needs no scheduler."""

from __future__ import annotations

import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from prefeat.common.errors import (
    ContractError,
    DamageError,
    InputError,
    PrefeatError,
    StorageError,
    UsageError,
)
from prefeat.common.fingerprints import UNBOUND
from prefeat.common.threads import default_threads
from prefeat.processing.build.devices import DeviceLostError, chosen_device, is_device_lost, is_out_of_memory
from prefeat.processing.build.plan import Item, row_fingerprint
from prefeat.processing.teacher import Row, Teacher
from prefeat.store import Record, Store, Writer, begin_record, stage_writer, stored_stage
from prefeat.store.schema import MAX_REASON_CHARACTERS, Status, describe_some

_NO_FAULT_OF_THE_RECORD = (ContractError, DamageError, StorageError)
_ANNOUNCE_EVERY_S = 0.5
_ABANDONED = "the teacher abandoned it"


@dataclass(frozen=True)
class Task:
    items: Sequence[Item]
    careful: bool = False
    """Take one record at a time, and announce each, so that a crash shows which one it was."""
    patience: int | None = None
    """Give up after this many failures, if no record has been built."""


@dataclass
class Tally:
    """How far a task has got. The items from `settled` up to `reach` may be in the teacher's hands."""

    settled: int = 0
    reach: int = 0
    built: int = 0
    raw_bytes: int = 0
    failures: dict[int, str] = field(default_factory=dict)
    """Reasons, by the item's place in the task."""

    def note(self) -> Note:
        return Note(self.settled, self.reach, len(self.failures), self.raw_bytes)


class Note(NamedTuple):
    """A `Tally` in brief, while its task runs."""

    settled: int = 0
    reach: int = 0
    failed: int = 0
    raw_bytes: int = 0


class Prepared(NamedTuple):
    place: int
    fingerprint: bytes = UNBOUND
    file_status: Any = None
    value: Any = None
    failure: str | None = None


class Extractor:
    """One teacher and one store.

    The teacher runs in the caller's thread, where Ctrl-C and debuggers reach it. Given a `thread` for
    the teacher to stay on, several threads may call `run` and `close`.
    """

    def __init__(
        self, store: Store, teacher: Teacher, device: str | None, thread: Executor | None = None
    ) -> None:
        self.store, self.teacher = store, teacher
        self.stored = stored_stage(store, teacher.stage.name)
        self.batch_size = teacher.batch_size
        self.stopped: Future[None] = Future()
        self.threads = min(8, default_threads())
        self.preparers = ThreadPoolExecutor(self.threads, "prefeat-prepare")
        self._thread = thread
        self._loaded = self._on_teacher_thread(partial(self._load, chosen_device(device)))
        self._running, self._idle = 0, threading.Condition()

    def _on_teacher_thread(self, call: Callable[[], None]) -> Future[None]:
        if self._thread:
            return self._thread.submit(call)
        call()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _load(self, device: str) -> None:
        try:
            self.teacher.load(device)
        except PrefeatError:
            raise
        except Exception as error:
            raise UsageError(f"the teacher could not be loaded on {device}: {_reason(error)}") from error

    def wait_for(self, future: Future[None]) -> None:
        wait([future, self.stopped], return_when=FIRST_COMPLETED)
        if not self.stopped.done():
            future.result()

    def run(self, task: Task, announce: Callable[[Note], None] = lambda _: None) -> Tally:
        """Make and commit the task's records. `announce` is told of items before the teacher sees them."""
        with self._idle:
            self._running += 1
        try:
            self.wait_for(self._loaded)
            with stage_writer(self.store, self.teacher.stage.name) as writer:
                run = _Run(self, writer, task, announce)
                try:
                    if not self.stopped.done():
                        run.look_ahead()
                        self.wait_for(self._on_teacher_thread(run.extract_all))
                finally:
                    run.end()
            return run.account()
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify_all()

    def close(self) -> None:
        """Commit the finished records of all tasks, without waiting for a batch that is under way."""
        with self._idle:
            if not self.stopped.done():
                self.stopped.set_result(None)
            self._idle.wait_for(lambda: not self._running)
        self.preparers.shutdown(wait=False, cancel_futures=True)
        if self._thread:
            self._thread.shutdown(wait=False)


class _Run:
    """One task: inputs are prepared ahead of the teacher, and records are finished behind it."""

    def __init__(
        self, owner: Extractor, writer: Writer, task: Task, announce: Callable[[Note], None]
    ) -> None:
        self.tally = Tally()
        self._owner, self._teacher, self._writer, self._task = owner, owner.teacher, writer, task
        self._announce, self._announced = announce, (time.monotonic(), 0)
        self._ahead: deque[Future[Prepared | None]] = deque()
        self._submitted, self._ended = 0, False
        self._refreshed: dict[int, bytes] = {}
        """The new fingerprints of stale records, by place."""
        self._finisher = ThreadPoolExecutor(1, "prefeat-finish")
        self._finishing: Future[None] = self._finisher.submit(lambda: None)

    def look_ahead(self) -> None:
        """Announce about half a second of records at once, since each announcement is a round trip."""
        depth = 1 if self._task.careful else max(2 * self._owner.batch_size, self._owner.threads + 1)
        end = min(len(self._task.items), self.tally.settled + depth)
        if end > self.tally.reach:
            (since, settled), now = self._announced, time.monotonic()
            rate = 0 if self._task.careful else (self.tally.settled - settled) / max(now - since, 1e-6)
            self.tally.reach, self._announced = end + int(rate * _ANNOUNCE_EVERY_S), (now, self.tally.settled)
            self._announce(self.tally.note())
        self._ahead.extend(
            self._owner.preparers.submit(self._prepare, at) for at in range(self._submitted, end)
        )
        self._submitted = max(self._submitted, end)

    def _prepare(self, place: int) -> Prepared | None:
        """None if the record is there already, as when a task is run again."""
        item, found = self._task.items[place], UNBOUND
        earlier = self._owner.stored.state(item.positions)
        try:
            status = _file_status(item.row)
            found = row_fingerprint(item.row, self._teacher.columns)
            if earlier.is_current(found):
                return None
            return Prepared(place, found, status, self._teacher.prepare(dict(item.row)))
        except _NO_FAULT_OF_THE_RECORD:
            raise
        except Exception as error:
            return Prepared(place, found, failure=_reason(error))

    def extract_all(self) -> None:
        while self._ahead and not self._ended and not self._gave_up():
            count = min(len(self._ahead), 1 if self._task.careful else self._owner.batch_size)
            self._extract([self._ahead.popleft().result() for _ in range(count)])
            if self._ended:  # the batch may have been cut short
                return
            self.tally.settled += count
            self.look_ahead()
        self._announce(self.tally.note())

    def _gave_up(self) -> bool:
        if self._task.patience is None or self.tally.built:
            return False
        self._finishing.result()
        return not self.tally.built and len(self.tally.failures) >= self._task.patience

    def _begin(self, prepared: Prepared) -> Record:
        item = self._task.items[prepared.place]
        if item.replace:
            self._refreshed[prepared.place] = prepared.fingerprint
        return begin_record(self._writer, item.positions, prepared.fingerprint, replace=item.replace)

    def _extract(self, batch: Sequence[Prepared | None]) -> None:
        usable = [prepared for prepared in batch if prepared and prepared.failure is None]
        for prepared in batch:
            if prepared and prepared.failure is not None:
                self._fail(prepared, self._begin(prepared), prepared.failure)
        if not usable:
            return
        records = [self._begin(prepared) for prepared in usable]
        try:
            self._teacher.extract([prepared.value for prepared in usable], records)
        except _NO_FAULT_OF_THE_RECORD:
            raise
        except Exception as error:
            _raise_if_device_lost(error, records)
            reason, no_memory = _reason(error), is_out_of_memory(error)
        else:
            self._finishing.result()
            self._finishing = self._finisher.submit(self._finish, usable, records)
            return
        # Out here the traceback is gone, and with it the tensors of the failed pass.
        if len(usable) == 1:
            self._fail(usable[0], records[0], reason)
            return
        for record in records:
            record.abandon()
        if no_memory:
            self._owner.batch_size = min(self._owner.batch_size, len(usable) // 2)
        for smaller in self._again([prepared.place for prepared in usable], halved=no_memory):
            self._extract(smaller)

    def _again(self, places: list[int], *, halved: bool) -> Iterator[list[Prepared | None]]:
        """Prepared anew, since the failed pass may have changed its inputs in place."""
        while places and not self._ended:
            size = self._owner.batch_size if halved else 1
            yield list(map(self._prepare, places[:size]))
            places = places[size:]

    def _finish(self, batch: Sequence[Prepared], records: Sequence[Record]) -> None:
        for prepared, record in zip(batch, records, strict=True):
            try:
                if _file_status(self._task.items[prepared.place].row) != prepared.file_status:
                    raise InputError("its input file changed while the teacher ran")
                record.finish()
            except _NO_FAULT_OF_THE_RECORD:
                raise
            except Exception as error:
                _raise_if_device_lost(error, records)  # a GPU reports its errors late
                self._fail(prepared, record, _reason(error))
            else:
                self.tally.built += 1
                self.tally.raw_bytes += record.raw_bytes

    def _fail(self, prepared: Prepared, record: Record, reason: str) -> None:
        record.fail(reason)
        self.tally.failures[prepared.place] = reason[:MAX_REASON_CHARACTERS]

    def end(self) -> None:
        self._ended = True
        self._finisher.shutdown()
        self._finishing.result()

    def account(self) -> Tally:
        """Once the writer has closed, what the commits say: a teacher may have ended records itself."""
        tally = replace(self.tally, failures={})
        positions = (item.positions for item in self._task.items[: tally.settled])
        for place, state in enumerate(self._owner.stored.states(positions)):
            if place in self.tally.failures:
                tally.failures[place] = self.tally.failures[place]
            elif state.status != Status.DONE:
                tally.failures[place] = _ABANDONED if state.reason is None else state.reason
            elif place in self._refreshed and state.is_stale(self._refreshed[place]):
                tally.failures[place] = f"{_ABANDONED}, so its stale record is still there"
        tally.built = tally.settled - len(tally.failures)
        return tally


def _file_status(row: Row) -> list[tuple[int, int, int]]:
    found = [os.stat(value) for value in row.values() if isinstance(value, os.PathLike)]
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in found]


def _reason(error: BaseException) -> str:
    """With the last line of the user's teacher that ran, since a worker's traceback is not kept."""
    if isinstance(error, PrefeatError):
        return str(error)
    called = list(traceback.walk_tb(error.__traceback__))[1:]
    place = ""
    if called and not called[0][0].f_globals.get("__name__", "").startswith("prefeat."):
        file = called[0][0].f_code.co_filename
        line = [line for frame, line in called if frame.f_code.co_filename == file][-1]
        place = f" ({os.path.basename(file)}, line {line})"
    return f"{type(error).__name__}: {error}{place}"


def _raise_if_device_lost(error: Exception, records: Sequence[Record]) -> None:
    if is_device_lost(error):
        keys = describe_some([record.key for record in records[:10]], len(records))
        raise DeviceLostError(
            f"the GPU failed for good in this process ({error}), at or before:{keys}"
        ) from error
