"""A build's side on a Dask worker: the teacher, loaded once, and the task that runs it."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import cloudpickle
from distributed import WorkerPlugin, get_worker
from distributed.threadpoolexecutor import ThreadPoolExecutor
from distributed.utils import sync

from prefeat.common.errors import UsageError
from prefeat.processing.build.devices import DeviceLostError
from prefeat.processing.build.extract import Extractor, Note, Tally
from prefeat.processing.teacher import Teacher
from prefeat.store import Store


class TeacherPlugin(WorkerPlugin):
    """Dask gives it to every worker, also those that join late. It is unpacked by the first task there."""

    def __init__(self, store: Store, teacher: Teacher, device: str | None, *, own_cluster: bool) -> None:
        try:
            self._packed = pickle.dumps(store), cloudpickle.dumps(teacher)
        except Exception as error:
            raise UsageError(
                f"the teacher cannot be pickled for the workers ({error}). Make that part of it in `load`"
            ) from error
        self._device, self._own_cluster = device, own_cluster

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()
        self._extractor: Extractor | None = None
        self._undo = ExitStack()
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

    def _terminate(self, *_: Any) -> None:
        if self._extractor:
            self._extractor.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    def extractor(self) -> Extractor:
        with self._lock:
            if self._extractor is None:
                store = pickle.loads(self._packed[0])
                try:
                    teacher = pickle.loads(self._packed[1])
                except Exception as error:
                    raise UsageError(
                        f"a worker cannot import the teacher ({error!r}). Install it there"
                    ) from error
                # Unlike Python's own pool, Dask's lets the process exit in the middle of a batch.
                self._extractor = Extractor(store, teacher, self._device, ThreadPoolExecutor(1))
            return self._extractor

    def teardown(self, worker: Any) -> None:
        if self._extractor:
            self._extractor.close()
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


def run_task(job: str, slot: str, task: bytes) -> Tally | None:
    """None if Dask has started this task before, on a worker that died and came back at the same address.

    The scheduler keeps its note, as {name: note} in its slot, so that the note outlives the worker.
    """
    worker: Any = get_worker()
    place, name = [job, slot], worker.get_current_task()
    if name in sync(worker.loop, worker.scheduler.get_metadata, keys=place, default={}):
        return None
    plugin = worker.plugins.get(job)
    if not isinstance(plugin, TeacherPlugin):
        raise UsageError("the build was taken off this cluster")
    extractor = plugin.extractor()

    def announce(note: Note) -> None:
        """Waits for the scheduler's answer, since a crash may come next."""
        if not extractor.stopped.done():
            call = worker.scheduler.set_metadata(keys=place, value={name: list(note)})
            # The event loop may itself be waiting for this task to stop.
            extractor.wait_for(asyncio.run_coroutine_threadsafe(call, worker.loop.asyncio_loop))

    try:
        return extractor.run(pickle.loads(task), announce)
    except DeviceLostError:
        if worker.nanny:  # it starts a new process, and the client treats this as any other crash
            extractor.close()
            os._exit(1)
        raise
