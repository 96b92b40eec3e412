"""A build's side on a Dask worker: the teacher, loaded once, and the task that runs it."""

from __future__ import annotations

import asyncio
import faulthandler
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import cloudpickle
from distributed import WorkerPlugin, get_worker
from tornado.ioloop import PeriodicCallback

from prefeat.common.errors import UsageError
from prefeat.processing.build.extraction.extractor import Extractor
from prefeat.processing.build.extraction.tasks import Job, Restart, Tally

DEATHS = "deaths"
"""Where, beside the notes, the client counts the workers that it has lost."""

_LAST_WORDS_S = 5
_FROZEN_GRACE_S = 5


class Note(NamedTuple):
    """A task's progress. The scheduler keeps it, so that it outlives the worker."""

    task: str
    nanny: str | None
    tally: Tally | None


class TeacherPlugin(WorkerPlugin):
    """Dask gives it to every worker, also those that join late. It is unpacked when it is first needed."""

    def __init__(self, job: Job, *, own_cluster: bool) -> None:
        try:
            self._packed = cloudpickle.dumps(job)
        except Exception as error:
            raise UsageError(
                f"the teacher cannot be pickled for the workers ({error}). Make that part of it in `load`"
            ) from error
        self._own_cluster, self._has_timeout = own_cluster, job.timeout_s is not None

    def setup(self, worker: Any) -> None:
        self.unpack_store = lru_cache(1)(pickle.loads)
        self._lock, self._undo = threading.Lock(), ExitStack()
        self._extractor: Extractor | None = None
        self._withdrawn = False
        # Dask's workers may start no processes, and pause for good once a teacher fills their memory.
        self._undo.enter_context(_changed(multiprocessing.current_process(), "daemon", False))
        for limit in ("memory_pause_fraction", "memory_spill_fraction"):
            self._undo.enter_context(_changed(worker.memory_manager, limit, False))
        if self._own_cluster:
            # Ctrl-C and Slurm signal every process. The client then has its workers commit, and closes them.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: None)  # SIG_IGN would pass to the teacher's children
        elif threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        ):
            self._undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self._terminate))
        self._may_exit = self._has_timeout and worker.nanny
        if self._may_exit:
            (pulse := PeriodicCallback(self._postpone_exit, 500)).start()
            self._undo.callback(faulthandler.cancel_dump_traceback_later)
            self._undo.callback(pulse.stop)

    def _postpone_exit(self, *_: Any) -> None:
        """A teacher that hangs with the GIL stops every Python thread. This timer needs none."""
        if (extractor := self._extractor) and extractor.loaded.done() and not self._withdrawn:
            allowed = extractor.pace.allowed("extract", extractor.runner.teacher.batch_size)
            faulthandler.dump_traceback_later(allowed + _FROZEN_GRACE_S, exit=True, file=2)

    def _terminate(self, *_: Any) -> None:
        """In a thread, since the tasks need this one to say that they were stopped."""

        def leave() -> None:
            self._close()
            os.kill(os.getpid(), signal.SIGTERM)

        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=leave).start()

    def extractor(self) -> Extractor:
        with self._lock:
            if self._extractor is None:
                try:
                    job = pickle.loads(self._packed)
                except Exception as error:
                    raise UsageError(
                        f"a worker cannot import the teacher ({error!r}). Install it there"
                    ) from error
                self._extractor = Extractor(job, own_thread=True)
                if self._may_exit:  # the very first record may hang
                    self._extractor.loaded.add_done_callback(self._postpone_exit)
            if self._withdrawn:
                self._extractor.close()
            return self._extractor

    def _close(self) -> None:
        self._withdrawn = True
        if self._extractor:
            self._extractor.close()

    async def teardown(self, worker: Any) -> None:
        await asyncio.to_thread(self._close)
        self._undo.close()


@contextmanager
def _changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """A build that finds the value set by another one leaves it to that one."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before != value:
            setattr(owner, name, before)


def start_loading(job: str, dask_worker: Any) -> None:
    """Returns at once. The first task meets any error again."""

    def load() -> None:
        with suppress(Exception):
            dask_worker.plugins[job].extractor()

    threading.Thread(target=load, daemon=True).start()


def run_task(job: str, slot: str, store: bytes, packed: bytes) -> Tally | None:
    """None if the worker is closing, or if Dask has started this task before, on a worker that died."""
    worker: Any = get_worker()
    place, name, plugin = [job, slot], worker.get_current_task(), worker.plugins.get(job)

    def ask(call: Any, timeout_s: float | None = None) -> Any:
        return asyncio.run_coroutine_threadsafe(call, worker.loop.asyncio_loop).result(timeout_s)

    def announce(tally: Tally | None) -> None:
        """Waits for the scheduler's answer, since a crash may come next."""
        note = pickle.dumps(Note(name, worker.nanny, tally))
        with suppress(OSError):  # includes the timeout
            ask(worker.scheduler.set_metadata(keys=place, value=note), _LAST_WORDS_S)
            if tally:
                extractor.pace.deaths = ask(
                    worker.scheduler.get_metadata(keys=[job, DEATHS], default=0), _LAST_WORDS_S
                )

    saved = ask(worker.scheduler.get_metadata(keys=place, default=None))
    if plugin is None or (saved and pickle.loads(saved).task == name):
        return None
    announce(None)
    extractor: Extractor = plugin.extractor()
    try:
        return extractor.run(plugin.unpack_store(store)[1], pickle.loads(packed), announce)
    except Restart:
        if worker.nanny:  # it starts a new process, and the client reads the note
            extractor.close()
            os._exit(1)
        raise
