"""A build's teacher and threads in one process, from its first task to its last."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, cast

from prefeat.common.threads import default_threads, own_pool
from prefeat.processing.build.extraction.batches import Budget
from prefeat.processing.build.extraction.check import check_teacher
from prefeat.processing.build.extraction.records import Bench, RecordMaker
from prefeat.processing.build.extraction.runner import Runner
from prefeat.processing.build.extraction.tasks import Announce, Check, Job, Restart, Tally, Task
from prefeat.processing.build.extraction.watch import Pace, Watch
from prefeat.store import Store, stage_writer, stored_stage


class _Daemons(Executor):
    """Unlike Python's own pool, it lets the process exit during a call. With no threads, it just calls."""

    def __init__(self, name: str, threads: int) -> None:
        self._threads, self._calls = threads, SimpleQueue[Callable[[], None] | None]()
        for _ in range(threads):
            threading.Thread(target=self._serve, name=f"prefeat-{name}", daemon=True).start()

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # with its inputs
        self._calls.put(None)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def call() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                if not self._threads:
                    raise
                future.set_exception(error)

        self._calls.put(call) if self._threads else call()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        self._calls.put(None)


class Extractor:
    """The teacher runs in the caller's thread, where Ctrl-C and debuggers reach it.

    With `own_thread` it has one to itself. Several threads may then call `run` and `close`.
    """

    def __init__(self, job: Job, *, own_thread: bool = False) -> None:
        self.runner, self.pace = Runner(job), Pace(job.timeout_s)
        self.stopped: Future[None] = Future()
        share = os.environ.get("OMP_NUM_THREADS", "")
        threads = min(default_threads(), max(8, int(share) if share.isdecimal() else 0))
        self._bench = Bench(_Daemons("prepare", threads), threads, Budget(job.teacher.batch_size))
        self._thread = _Daemons("teacher", int(own_thread))
        self._running, self._idle = 0, threading.Condition()
        try:
            self.loaded = self._thread.submit(self.runner.load)
        except BaseException:
            self.close()
            raise

    def _stop(self) -> None:
        with suppress(InvalidStateError):
            self.stopped.set_result(None)

    def _wait_for(self, future: Future[Any]) -> None:
        wait([future, self.stopped], return_when=FIRST_COMPLETED)
        if not self.stopped.done():
            future.result()

    @contextmanager
    def _watched(self, task: Task | Check, announce: Announce) -> Iterator[Watch]:
        watch = Watch(self.runner, self.pace, task.items, announce, self._stop)
        with self._idle:
            self._running += 1
        try:
            self._wait_for(self.loaded)
            watch.announce([])
            watch.every_tick(watch.look_at_calls)
            yield watch
        finally:
            watch.ended.set()
            try:
                if self.stopped.done():  # the process may be about to end, and the task's result with it
                    watch.tally.stopped = not isinstance(watch.error, Restart)
                    announce(watch.tally)
            finally:
                with self._idle:
                    self._running -= 1
                    self._idle.notify_all()
        if isinstance(watch.error, Restart) and watch.tally.in_hand:
            names = self.runner.job.name([task.items[place] for place in watch.tally.in_hand])
            raise Restart(f"{watch.error}, at or before:{names}") from watch.error
        if watch.error:
            raise watch.error

    def _take_turn(self, watch: Watch, threads: Executor, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                if not self.stopped.done():
                    work()
            except Exception as error:
                watch.abort(error)

        self._wait_for(threads.submit(guarded))

    def run(self, store: Store | None, task: Task | Check, announce: Announce = lambda _: None) -> Tally:
        """Make and commit records, or check the teacher. `announce` hears of items before it does."""
        if isinstance(task, Check):
            with self._watched(task, announce) as watch:
                self._take_turn(watch, self._thread, partial(check_teacher, store, task, watch))
            return watch.tally
        store = cast(Store, store)
        stored = stored_stage(store, self.runner.teacher.stage.name)
        with self._watched(task, announce) as watch, stage_writer(store, stored.name) as writer:
            with own_pool("finish", 1) as finisher, _Daemons("start", 1) as starter:
                maker = RecordMaker(task, watch, self._bench, stored, writer, finisher)
                watch.commit_on_time(task, writer.flush)
                try:
                    self._take_turn(watch, starter, maker.start)
                    self._take_turn(watch, self._thread, maker.extract_all)
                finally:
                    watch.ended.set()
                    finisher.shutdown()
            if not watch.error:
                maker.raise_late_error()
        return maker.account()

    def close(self) -> None:
        """Commit the finished records of all tasks, without waiting for a batch that is under way."""
        with self._idle:
            self._stop()
            self._idle.wait_for(lambda: not self._running)
        self._thread.submit(self.runner.close)
        self._thread.shutdown()
        self._bench.preparers.shutdown()
