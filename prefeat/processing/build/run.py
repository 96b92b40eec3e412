"""`build`: run a teacher over its inputs, for the records that the store lacks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from prefeat.common.arguments import check_count, check_part
from prefeat.common.arrays import ceil_div
from prefeat.common.errors import UsageError
from prefeat.common.progress import format_bytes, progress_bar
from prefeat.common.signals import exit_on_sigterm
from prefeat.processing.build.backlog import Backlog, Examination, Queue
from prefeat.processing.build.devices import gpus_for, spread, worker_environments
from prefeat.processing.build.extraction.extractor import Extractor
from prefeat.processing.build.extraction.tasks import Job, Tally
from prefeat.processing.build.planning.plan import BuildPlan, require_folder
from prefeat.processing.build.planning.work import Work
from prefeat.processing.build.report import BuildReport, Failure, Notes
from prefeat.processing.teacher import Teacher
from prefeat.store import Location, Store, create

if TYPE_CHECKING:
    from distributed import Client

Show = Callable[[list[Tally]], object]
"""Takes the tallies of the tasks under way."""

_RIVAL_POLL_S = 0.25


def build(
    store: Store | Location,
    teacher: Teacher,
    inputs: Any = None,
    *,
    client: Client | str | None = None,
    workers: int | None = None,
    device: str | None = None,
    gpus_per_worker: int = 1,
    timeout: float | None = None,
    part: tuple[int, int] | None = None,
    refresh: bool = False,
    prune: bool = False,
    append: bool = False,
    progress: bool = True,
) -> BuildReport:
    """Make the missing records of the teacher's stage. A record that fails is reported, and not raised.

    Args:
        store: A `Store` or a folder, which is created or extended as needed.
        teacher: What makes the records.
        inputs: A folder, a table, rows or an `Inputs`. Without any, every key of the stage is built.
        client: A Dask client or a scheduler's address. Without one, a local cluster is started.
        workers: Its processes: by default one for each GPU, or one for the CPUs. 0 runs in this process.
        device: Where the teacher runs, such as "cpu". The default is all GPUs, and "cuda" the current one.
        gpus_per_worker: With more than one, a worker sees that many, and its teacher is loaded on "auto".
        timeout: Seconds after which a record fails and its worker restarts. Loading does not count.
        part: `(i, n)` builds the i-th of n shares, counting from 0.
        refresh: Replace records whose input has changed, which otherwise raise.
        prune: Drop the records that the inputs lack. One whose files only moved is kept under its new key.
        append: Keep them. Without either, inputs that overlap the store but lack some of its records raise.
        progress: Show a progress bar, and notes as they come up.

    Example:
        report = pf.build("features.zarr", pf.ImageTeacher("facebook/dinov2-small"), "photos")
        assert report.ok, str(report)
    """
    started, notes = time.monotonic(), Notes(shown=progress)
    _check_options(client, workers, timeout)
    device, part = spread(device, gpus_per_worker), None if part is None else check_part(part)
    require_folder(store)
    plan = BuildPlan(store, teacher, inputs)
    if not teacher.repeatable and not plan.stage.contract:
        raise UsageError(
            "a teacher with `repeatable = False` cannot be checked, so its stage needs a contract"
        )
    work = Work(plan, part=part, refresh=refresh, prune=prune, append=append, progress=progress)
    _say(notes, plan)
    with ExitStack() as stack:
        examination = Examination(plan, work, notes)
        if len(work.left):
            stack.enter_context(exit_on_sigterm())
            job, batches = Job.of(plan, device, timeout), ceil_div(len(work.left), teacher.batch_size)
            run = stack.enter_context(_crew(job, plan, batches, client, workers, gpus_per_worker))
            run(examination, notes.update)
        todo = work.commit(examination.record_bytes)
        _say(notes, plan)
        backlog = Backlog(plan, todo, examination.sound, notes)
        if backlog.total:
            with (
                backlog.claims,
                progress_bar("building", backlog.total, "record", shown=progress, at_once=True) as bar,
            ):
                run(backlog, partial(_show, bar, backlog))
    return BuildReport(
        store=todo.store,
        stage=plan.stage.name,
        already_done=todo.already_done + backlog.built_by_others,
        built=backlog.built,
        failures=[Failure(plan.key(number), reason) for number, reason in sorted(backlog.failures.items())],
        not_tried=backlog.total - backlog.settled,
        raw_bytes=backlog.raw_bytes,
        seconds=time.monotonic() - started,
        notes=list(notes.by_topic.values()),
        invalid=plan.rows.invalid if plan.rows else [],
    )


def _check_options(client: Client | str | None, workers: int | None, timeout: float | None) -> None:
    if client is not None and workers is not None:
        raise UsageError("workers= sizes our own cluster, so it cannot be given with a client or scheduler")
    check_count(workers or 0, "workers", 0)
    if timeout is not None and not (isinstance(timeout, Real) and 0 < timeout < 1e6):
        raise UsageError(f"the timeout is a number of seconds above 0 and under a million, not {timeout!r}")
    if timeout is not None and workers == 0:
        raise UsageError("a timeout needs a worker's process to restart, so workers cannot be 0")


def _say(notes: Notes, plan: BuildPlan) -> None:
    for note in (*(plan.rows.notes if plan.rows else ()), *plan.notes):
        notes.say(note)


@contextmanager
def _crew(
    job: Job, plan: BuildPlan, batches: int, client: Client | str | None, workers: int | None, gpus: int
) -> Iterator[Callable[[Queue, Show], None]]:
    """What works off a queue. The teacher is loaded once for all queues."""
    if workers == 0:
        with closing(Extractor(job)) as extractor:
            yield partial(_work_here, extractor)
        return
    from prefeat.processing.build.dispatch import Dispatcher
    from prefeat.processing.cluster.clients import connected, local_cluster, require_visible

    if client is None:
        visible = gpus_for(job.device)
        job = replace(job, device=job.device or ("cuda" if visible else None))
    with (
        local_cluster(worker_environments(workers, visible, gpus))
        if client is None
        else connected(client) as running
    ):
        if client is not None:  # before the teacher takes minutes to load
            require_visible(running, plan.store or create(plan.location, {}))
        dispatcher = Dispatcher(running, job, own_cluster=client is None)
        with dispatcher.engaged(batches):
            yield dispatcher.work


def _work_here(extractor: Extractor, queue: Queue, show: Show) -> None:
    while queue.waiting:
        if assignment := queue.take(1):
            tally = extractor.run(queue.store, queue.task(assignment), lambda tally: show([tally]))
            queue.came_back(assignment, tally)
            show([])
        else:
            time.sleep(_RIVAL_POLL_S)


def _show(bar: tqdm[Any], backlog: Backlog, running: list[Tally]) -> None:
    backlog.notes.update(running)
    failed = len(backlog.failures) + sum(len(tally.failures) for tally in running)
    size = format_bytes(backlog.raw_bytes + sum(tally.raw_bytes for tally in running))
    bar.set_postfix_str(f"{size}, {failed:,} failed" if failed else size, refresh=False)
    bar.update(backlog.settled + sum(x.built + x.skipped + len(x.failures) for x in running) - bar.n)
