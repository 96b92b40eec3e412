"""Handing a backlog to a Dask cluster, a couple of tasks per worker, and taking over from dead workers.

Tasks are pinned to their workers. Left to itself, Dask would queue many behind one teacher, and would pass
a task that crashes its worker on to three more.
"""

from __future__ import annotations

import asyncio
import itertools
import pickle
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import cloudpickle
from distributed import Client, Future, KilledWorker, SchedulerPlugin
from distributed.comm.core import CommClosedError

from prefeat.common.errors import StorageError, UsageError
from prefeat.processing.build.backlog import Assignment, Loss, Queue
from prefeat.processing.build.extraction.tasks import Check, Job, Tally, Task
from prefeat.processing.build.worker import DEATHS, Note, TeacherPlugin, run_task, start_loading
from prefeat.processing.cluster.clients import TASKS_PER_WORKER, require_visible

_POLL_S = 0.25
_ANSWER_S, _SILENCE_S = 2, 30
_RESTART_TIMEOUT_S = 120
_MOST_STAND_INS = 100
_BLAME_IF_VANISHED = 0.125
"""For a worker that went with its nanny. That is pre-emption, unless a record kills whole containers."""


class _Running(NamedTuple):
    assignment: Assignment
    worker: str
    slot: str
    """Where its note is. Slots are used again, since a scheduler's metadata cannot be deleted."""
    name: str


class _Cleaner(SchedulerPlugin):
    """Takes the teacher off the workers if the client dies, or it would fill their GPUs for ever."""

    def __init__(self, client: str, job: str) -> None:
        self._client, self._job = client, job

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.remove_plugin(self._job)
            scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self._job)


async def _answers(address: str, dask_scheduler: Any) -> bool:
    with suppress(OSError):
        return bool(await asyncio.wait_for(dask_scheduler.rpc(address).identity(), _ANSWER_S))
    return False


def _task_name() -> str:
    """Dask expects tasks whose names begin alike to take equally long."""
    return f"extract-{secrets.randbits(64)}"


class Dispatcher:
    def __init__(self, client: Client, job: Job, *, own_cluster: bool) -> None:
        self._client, self._job, self._own_cluster = client, job, own_cluster
        self._name = f"prefeat-{secrets.token_hex(8)}"
        self._running: dict[Future[Any], _Running] = {}
        self._stand_ins: list[Future[Any]] = []
        self._checked: set[str] = set()
        self._lost: set[str] = set()
        self._woken = threading.Event()
        self._staffed_at = self._heard_at = time.monotonic()
        self._heard: dict[str, Tally] = {}

    @contextmanager
    def engaged(self, batches: int) -> Iterator[None]:
        """However this ends, the workers have committed their finished records and let go of the teacher."""
        client, plugin = self._client, TeacherPlugin(self._job, own_cluster=self._own_cluster)
        try:
            client.register_plugin(_Cleaner(client.id, self._name), name=self._name)
            client.register_plugin(plugin, name=self._name)
            if needed := list(client.nthreads())[:batches]:  # they load while one of them checks the teacher
                client.run(start_loading, self._name, workers=needed, on_error="ignore")
            yield
        except Exception as error:
            if client.status == "running" and not isinstance(error, CommClosedError | CancelledError):
                raise
            raise StorageError(
                f"lost the Dask scheduler ({error!r}). Committed records are safe: run the build again"
            ) from error
        finally:
            if client.status == "running":
                self._withdraw()

    def _withdraw(self) -> None:
        """Waits for workers that are committing, but not for one whose teacher hangs with the GIL."""
        client: Any = self._client
        with suppress(OSError, ValueError):
            client.unregister_scheduler_plugin(self._name)
            call = client.scheduler.unregister_worker_plugin(name=self._name)
            withdrawn = asyncio.run_coroutine_threadsafe(call, client.loop.asyncio_loop)
            while wait([withdrawn], 1).not_done and all(map(self._answers, client.nthreads())):
                pass
            client.cancel([*self._running, *self._stand_ins])
            client.set_metadata(self._name, {})

    def _answers(self, address: str) -> bool:
        return bool(self._client.run_on_scheduler(_answers, address))

    def work(self, queue: Queue, show: Callable[[list[Tally]], object]) -> None:
        store = pickle.dumps((secrets.token_hex(8), queue.store))  # a worker opens it once for each queue
        while queue.waiting or self._running:
            self._woken.clear()
            workers = self._workers(queue)
            self._collect(queue, workers)
            self._hand_out(queue, workers, store)
            self._ask_for_workers(queue.waiting * (not self._own_cluster))
            notes = zip(self._running.values(), self._notes(*self._running.values()), strict=True)
            tallies = [(running, note.tally) for running, note in notes if note and note.tally]
            show([tally for _, tally in tallies])
            self._name_frozen(queue, tallies)
            if queue.waiting or self._running:
                self._woken.wait(_POLL_S)

    def _name_frozen(self, queue: Queue, tallies: list[tuple[_Running, Tally]]) -> None:
        """A worker names its own slow records, unless its teacher holds the GIL."""
        if time.monotonic() - self._heard_at < _SILENCE_S:
            return
        for running, tally in tallies:
            silent = tally.in_hand and not tally.slow and self._heard.get(running.name) == tally
            if silent and not self._answers(running.worker):
                items = queue.task(running.assignment).items
                names = self._job.name([items[place] for place in tally.in_hand])
                queue.notes.say(f"a worker has long been silent, with these in hand:{names}", urgent=True)
        self._heard, self._heard_at = {running.name: tally for running, tally in tallies}, time.monotonic()

    def _ask_for_workers(self, waiting: int) -> None:
        """An adaptive cluster grows by its tasks, so some that can never run stand for those held back."""
        wanted = min(waiting, _MOST_STAND_INS)
        while len(self._stand_ins) < wanted:
            self._stand_ins.append(self._client.submit(int, key=_task_name(), resources={self._name: 1}))
        while len(self._stand_ins) > wanted:
            self._stand_ins.pop().release()

    def _notes(self, *tasks: _Running) -> list[Note | None]:
        saved = self._client.get_metadata(self._name, {})
        notes = [pickle.loads(saved[task.slot]) if task.slot in saved else None for task in tasks]
        return [x if x and x.task == task.name else None for x, task in zip(notes, tasks, strict=True)]

    def _workers(self, queue: Queue) -> dict[str, int]:
        """How many tasks each worker takes at once."""
        threads: dict[str, int] = self._client.nthreads()
        if queue.store and not self._own_cluster and (new := threads.keys() - self._checked):
            require_visible(self._client, queue.store, sorted(new))
            self._checked |= new
        if threads:
            self._staffed_at = time.monotonic()
        elif self._own_cluster and time.monotonic() - self._staffed_at > _RESTART_TIMEOUT_S:
            raise UsageError("the build's workers died and did not restart")
        return {address: min(count, TASKS_PER_WORKER) for address, count in threads.items()}

    def _collect(self, queue: Queue, workers: dict[str, int]) -> None:
        """Also takes the workers that are going out of `workers`."""
        going = set()
        for future, running in list(self._running.items()):
            if running.worker in workers and not future.done():
                continue
            tally = self._outcome(future, running) if future.done() else None
            del self._running[future]
            if tally is None:
                queue.lost(running.assignment, self._loss(queue, running))
            else:
                queue.came_back(running.assignment, tally)
            if tally is None or tally.stopped:
                going.add(running.worker)
            future.release()
        for worker in going:
            workers.pop(worker, None)

    def _loss(self, queue: Queue, running: _Running) -> Loss:
        (note,) = self._notes(running)
        tally = note.tally if note else None
        if tally and tally.stopped:
            return Loss(tally, 0)
        if running.worker not in self._lost:
            self._lost.add(running.worker)
            self._client.set_metadata([self._name, DEATHS], len(self._lost))
            queue.notes.lost_worker(str(tally.restart) if tally and tally.restart else "its process ended")
        vanished = note is None or (note.nanny and not self._answers(note.nanny))
        return Loss(tally, _BLAME_IF_VANISHED if vanished else 1)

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

    def _hand_out(self, queue: Queue, workers: dict[str, int], store: bytes) -> None:
        # The last tasks shrink so that all workers end together. One that will stay alone has no such need.
        slots = 1 if self._own_cluster and len(workers) == 1 and not self._lost else sum(workers.values())
        load = Counter(running.worker for running in self._running.values())
        alone = {running.worker for running in self._running.values() if running.assignment.careful}
        for depth in range(TASKS_PER_WORKER):
            for worker, most in workers.items():
                free = load[worker] == depth < most and worker not in alone
                if not free or not queue.waiting or (queue.suspects and depth):
                    continue
                if assignment := queue.take(slots):
                    self._submit(assignment, worker, store, queue.task(assignment))
                    load[worker] += 1
                    alone |= {worker} if assignment.careful else set()

    def _submit(self, assignment: Assignment, worker: str, store: bytes, task: Task | Check) -> None:
        packed = cloudpickle.dumps(task)  # or Dask would search every row for keys
        name, taken = _task_name(), {running.slot for running in self._running.values()}
        slot = next(slot for slot in map(str, itertools.count()) if slot not in taken)
        future = self._client.submit(run_task, self._name, slot, store, packed, key=name, workers=[worker])
        future.add_done_callback(lambda _: self._woken.set())
        self._running[future] = _Running(assignment, worker, slot, name)
