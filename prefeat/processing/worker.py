"""A build's side on a Dask worker: the teacher, loaded once, and the task that runs it."""

from __future__ import annotations

import asyncio
import pickle
import signal
import threading
from functools import partial
from typing import Any

import cloudpickle
from distributed import WorkerPlugin, get_worker
from distributed.utils import sync

from prefeat.processing.devices import default_device
from prefeat.processing.extract import Extractor, Tally
from prefeat.processing.teacher import Teacher
from prefeat.store.errors import UsageError
from prefeat.store.store import Store


class Job(WorkerPlugin):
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
        self._handles_sigterm = False
        if self._own_cluster:
            # Ctrl-C and Slurm signal every process. The client then has its workers commit, and closes them.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: None)  # SIG_IGN would pass to the teacher's children
        elif threading.current_thread() is threading.main_thread():
            self._handles_sigterm = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            if self._handles_sigterm:
                signal.signal(signal.SIGTERM, self._terminate)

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
                self._extractor = Extractor(store, teacher, self._device or default_device())
            return self._extractor

    def teardown(self, worker: Any) -> None:
        if self._extractor:
            self._extractor.close()
        if self._handles_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def run_task(job: str, note: list[str], task: bytes) -> Tally | None:
    """None if Dask has started this task before, on a worker that died and came back at the same address."""
    worker = get_worker()
    if sync(worker.loop, worker.scheduler.get_metadata, keys=note, default=None) is not None:
        return None
    plugin = worker.plugins.get(job)
    if not isinstance(plugin, Job):
        raise UsageError("the build was taken off this cluster")
    extractor = plugin.extractor()
    return extractor.run(pickle.loads(task), partial(_announce, worker, extractor, note))


def _announce(worker: Any, extractor: Extractor, note: list[str], tally: Tally) -> None:
    """Waits for the scheduler's answer, so that the note outlives a crash that comes next."""
    value = [tally.settled, tally.reach, len(tally.failures), tally.raw_bytes]
    if not extractor.stopped.done():
        told = asyncio.run_coroutine_threadsafe(_tell(worker, note, value), worker.loop.asyncio_loop)
        extractor.wait_for(told)  # the event loop may itself be waiting for this task to stop


async def _tell(worker: Any, note: list[str], value: list[int]) -> None:
    await worker.scheduler.set_metadata(keys=note, value=value)
