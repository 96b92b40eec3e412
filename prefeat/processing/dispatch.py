"""Handing a backlog to a Dask cluster, a couple of tasks per worker, and taking over from dead workers.

Tasks are pinned to their workers. Left to itself, Dask would queue many behind one teacher, and would pass
a task that crashes its worker on to three more.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
from distributed import Client, Future, KilledWorker

from prefeat.processing.backlog import Assignment, Backlog
from prefeat.processing.cluster import TASKS_PER_WORKER, require_visible
from prefeat.processing.worker import Job, run_task
from prefeat.store.errors import UsageError
from prefeat.store.store import Store

_POLL_S = 0.25
_RESTART_TIMEOUT_S = 120

Show = Callable[[int, int, int], None]
"""Takes the records settled, those of them that failed, and the raw bytes, of the tasks under way."""


class _Running(NamedTuple):
    assignment: Assignment
    worker: str
    note: str


class Dispatcher:
    def __init__(self, client: Client, store: Store, backlog: Backlog, *, own_cluster: bool) -> None:
        self._client, self._store, self._backlog, self._own_cluster = client, store, backlog, own_cluster
        self._name = f"prefeat-{secrets.token_hex(8)}"
        self._running: dict[Future[Any], _Running] = {}
        self._checked: set[str] = set()
        self._woken = threading.Event()
        self._staffed_at = time.monotonic()

    def run(self, device: str | None, show: Show) -> None:
        """However this ends, the workers have committed their finished records and let go of the teacher."""
        job = Job(self._store, self._backlog.plan.teacher, device, own_cluster=self._own_cluster)
        self._workers()
        try:
            self._client.register_plugin(job, name=self._name)
            self._loop(show)
        finally:
            with suppress(OSError, ValueError):
                self._client.unregister_worker_plugin(self._name)
                self._client.cancel(list(self._running))
                self._client.set_metadata(self._name, None)

    def _loop(self, show: Show) -> None:
        backlog = self._backlog
        while backlog or self._running:
            self._woken.clear()
            workers = self._workers()
            notes = self._client.get_metadata(self._name, {}) or {}
            self._collect(workers)
            live = [notes.get(running.note) or [0] * 4 for running in self._running.values()]
            settled, _, failed, raw_bytes = (sum(note[at] for note in live) for at in range(4))
            show(settled, failed, raw_bytes)
            if backlog.hopeless and not self._running:
                return
            if not backlog.hopeless:
                self._hand_out(workers)
            if backlog or self._running:
                self._woken.wait(_POLL_S)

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
                settled, reach, *_ = self._client.get_metadata([self._name, running.note], None) or (0, 0)
                self._backlog.lost(running.assignment, settled, reach)
            else:
                self._backlog.came_back(running.assignment, tally)
            future.release()
            self._client.set_metadata([self._name, running.note], None)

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
        note = secrets.token_hex(8)
        task = cloudpickle.dumps(self._backlog.task(assignment))  # or Dask would search every row for keys
        key, place = f"extract-{note}", [self._name, note]
        future = self._client.submit(run_task, self._name, place, task, key=key, workers=[worker])
        future.add_done_callback(lambda _: self._woken.set())
        self._running[future] = _Running(assignment, worker, note)
