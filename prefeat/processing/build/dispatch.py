"""Handing a backlog to a Dask cluster, a couple of tasks per worker, and taking over from dead workers.

Tasks are pinned to their workers. Left to itself, Dask would queue many behind one teacher, and would pass
a task that crashes its worker on to three more.
"""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
from distributed import Client, Future, KilledWorker, SchedulerPlugin
from distributed.comm.core import CommClosedError

from prefeat.common.errors import StorageError, UsageError
from prefeat.processing.build.backlog import Assignment, Backlog
from prefeat.processing.build.extract import Note
from prefeat.processing.build.worker import TeacherPlugin, run_task
from prefeat.processing.cluster.clients import TASKS_PER_WORKER, require_visible
from prefeat.store import Store

_POLL_S = 0.25
_RESTART_TIMEOUT_S = 120


class _Running(NamedTuple):
    assignment: Assignment
    worker: str
    slot: str
    """Where its note is. Slots are used again, since a scheduler's metadata cannot be deleted."""
    name: str


class _Watch(SchedulerPlugin):
    """Takes the teacher off the workers if the client dies, or it would fill their GPUs for ever."""

    def __init__(self, client: str, job: str) -> None:
        self._client, self._job = client, job

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.remove_plugin(self._job)
            scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self._job)


class Dispatcher:
    def __init__(self, client: Client, store: Store, backlog: Backlog, *, own_cluster: bool) -> None:
        self._client, self._store, self._backlog, self._own_cluster = client, store, backlog, own_cluster
        self._name = f"prefeat-{secrets.token_hex(8)}"
        self._running: dict[Future[Any], _Running] = {}
        self._checked: set[str] = set()
        self._woken = threading.Event()
        self._staffed_at = time.monotonic()

    def run(self, device: str | None, show: Callable[..., None]) -> None:
        """However this ends, the workers have committed their finished records and let go of the teacher."""
        job = TeacherPlugin(self._store, self._backlog.plan.teacher, device, own_cluster=self._own_cluster)
        self._workers()
        try:
            self._client.register_plugin(_Watch(self._client.id, self._name), name=self._name)
            self._client.register_plugin(job, name=self._name)
            self._loop(show)
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, CommClosedError | CancelledError):
                raise
            raise StorageError(
                f"lost the Dask scheduler ({error!r}). Committed records are safe: run the build again"
            ) from error
        finally:
            if self._client.status == "running":
                self._withdraw()

    def _withdraw(self) -> None:
        with suppress(OSError, ValueError):
            self._client.unregister_scheduler_plugin(self._name)
            self._client.unregister_worker_plugin(self._name)
            self._client.cancel(list(self._running))
            self._client.set_metadata(self._name, {})

    def _loop(self, show: Callable[..., None]) -> None:
        backlog = self._backlog
        while backlog or self._running:
            self._woken.clear()
            workers = self._workers()
            self._collect(workers)
            show(*self._notes(*self._running.values()))
            if backlog.hopeless and not self._running:
                return
            if not backlog.hopeless:
                self._hand_out(workers)
            if backlog or self._running:
                self._woken.wait(_POLL_S)

    def _notes(self, *tasks: _Running) -> list[Note]:
        saved = self._client.get_metadata(self._name, {})
        return [Note(*saved.get(task.slot, {}).get(task.name, ())) for task in tasks]

    def _workers(self) -> dict[str, int]:
        """How many tasks each worker takes at once."""
        threads: dict[str, int] = self._client.nthreads()
        if new := threads.keys() - self._checked:
            require_visible(self._client, self._store, sorted(new))
            self._checked |= new
        if threads:
            self._staffed_at = time.monotonic()
        elif self._own_cluster and time.monotonic() - self._staffed_at > _RESTART_TIMEOUT_S:
            raise UsageError("the build's workers died and did not restart")
        return {address: min(count, TASKS_PER_WORKER) for address, count in threads.items()}

    def _collect(self, workers: dict[str, int]) -> None:
        for future, running in list(self._running.items()):
            if running.worker in workers and not future.done():
                continue
            tally = self._outcome(future, running) if future.done() else None
            del self._running[future]
            if tally is None:
                (note,) = self._notes(running)
                self._backlog.lost(running.assignment, note.settled, note.reach)
            else:
                self._backlog.came_back(running.assignment, tally)
            future.release()

    def _outcome(self, future: Future[Any], running: _Running) -> Any:
        """None if the worker died. Dask would wait for ever to recompute a result that went with it."""
        while True:
            try:
                return future.result(timeout=5)
            except KilledWorker:
                return None
            except TimeoutError:
                if future.status == "error":
                    raise
                if running.worker not in self._client.nthreads():
                    return None

    def _hand_out(self, workers: dict[str, int]) -> None:
        backlog, slots = self._backlog, sum(workers.values())
        load = Counter(running.worker for running in self._running.values())
        alone = {running.worker for running in self._running.values() if running.assignment.careful}
        for depth in range(TASKS_PER_WORKER):
            for worker, most in workers.items():
                free = load[worker] == depth < most and worker not in alone
                if not free or not backlog or (backlog.suspects and depth):
                    continue
                assignment = backlog.take(slots)
                self._submit(assignment, worker)
                load[worker] += 1
                alone |= {worker} if assignment.careful else set()

    def _submit(self, assignment: Assignment, worker: str) -> None:
        name, taken = f"extract-{secrets.token_hex(8)}", {x.slot for x in self._running.values()}
        slot = next(slot for slot in map(str, itertools.count()) if slot not in taken)
        task = cloudpickle.dumps(self._backlog.task(assignment))  # or Dask would search every row for keys
        future = self._client.submit(run_task, self._name, slot, task, key=name, workers=[worker])
        future.add_done_callback(lambda _: self._woken.set())
        self._running[future] = _Running(assignment, worker, slot, name)
