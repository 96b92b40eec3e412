"""`build`: run a teacher over its inputs, for the records that the store lacks."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from prefeat.common.arguments import check_count, check_part
from prefeat.common.errors import UsageError
from prefeat.common.progress import format_bytes, progress_bar
from prefeat.common.results import Result
from prefeat.common.signals import exit_on_sigterm
from prefeat.processing.build.backlog import FIRST_FAILURES, Backlog, Failure
from prefeat.processing.build.devices import gpus_for, worker_environments
from prefeat.processing.build.extract import Extractor, Note
from prefeat.processing.build.plan import BuildPlan, require_folder
from prefeat.processing.teacher import Teacher
from prefeat.store import Location, Store, in_part, shard_order, stored_stage
from prefeat.store.schema import Status

if TYPE_CHECKING:
    from distributed import Client

_FAILURES_SHOWN = 20


@dataclass(frozen=True)
class BuildReport(Result):
    """What one build did, of the records that its inputs and its part name."""

    store: Store
    stage: str
    already_done: int
    built: int
    failures: list[Failure]
    not_tried: int
    """Records left because the first ones all failed."""
    raw_bytes: int
    seconds: float

    @property
    def ok(self) -> bool:
        return not self.failures and not self.not_tried

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "store": self.store.location,
            "failures": [x._asdict() for x in self.failures],
        }

    def __str__(self) -> str:
        if self.ok and not self.built:
            return f"nothing to do: all {self.already_done:,} records of stage {self.stage!r} are built"
        lines = list(map(str, self.failures[:_FAILURES_SHOWN]))
        if len(self.failures) > len(lines):
            lines.append(f"and {len(self.failures) - len(lines):,} more; `prefeat info --failures` lists all")
        if self.not_tried:
            lines.append(
                f"stopped early: the first {FIRST_FAILURES} records failed; {self.not_tried:,} are left"
            )
        work = f"built {self.built:,} records ({format_bytes(self.raw_bytes)} raw) in {self.seconds:.1f} s"
        return "\n".join(
            [*lines, f"{work}; {self.already_done:,} already done, {len(self.failures):,} failed"]
        )


def build(
    store: Store | Location,
    teacher: Teacher,
    inputs: Any = None,
    *,
    client: Client | str | None = None,
    workers: int | None = None,
    device: str | None = None,
    part: tuple[int, int] | None = None,
    refresh: bool = False,
    progress: bool = True,
) -> BuildReport:
    """Make the missing records of the teacher's stage. A record that fails is reported, and not raised.

    Args:
        store: A `Store` or a folder, which is created or extended as needed.
        teacher: What makes the records.
        inputs: A folder, a table, rows or an `Inputs`. Without any, every key of the stage is built.
        client: A Dask client or a scheduler's address. Without one, a local cluster is started.
        workers: Its processes: by default one for each GPU, or one for the CPUs. 0 runs in this process.
        device: Where the teacher runs, such as "cpu". By default it is a GPU, if there is one.
        part: `(i, n)` builds the i-th of n shares, counting from 0.
        refresh: Replace records whose input has changed, which otherwise raise.
        progress: Show a progress bar.

    Example:
        report = pf.build("features.zarr", pf.ImageTeacher("facebook/dinov2-small"), "photos")
        assert report.ok, str(report)
    """
    started = time.monotonic()
    if client is not None and workers is not None:
        raise UsageError("workers= sizes our own cluster, so it cannot be given with a client or scheduler")
    check_count(workers or 0, "workers", 0)
    part = None if part is None else check_part(part)
    require_folder(store)
    plan = BuildPlan(store, teacher, inputs)
    store, backlog, already_done = _prepare(plan, part, refresh=refresh, progress=progress)
    if backlog:
        with (
            exit_on_sigterm(),
            progress_bar("building", backlog.total, "record", shown=progress, at_once=True) as bar,
        ):
            _run(store, backlog, client, workers, device, partial(_show, bar, backlog))
    failures = [Failure(plan.key(number), reason) for number, reason in sorted(backlog.failures.items())]
    left = backlog.total - backlog.built - len(failures)
    counts = (already_done, backlog.built, failures, left, backlog.raw_bytes)
    return BuildReport(store, plan.stage.name, *counts, time.monotonic() - started)


def _prepare(
    plan: BuildPlan, part: tuple[int, int] | None, *, refresh: bool, progress: bool
) -> tuple[Store, Backlog, int]:
    """Stale records stop a build before it changes the store. A part must first know its place in it."""
    check = partial(plan.stale, allowed=refresh, progress=progress)
    stale = check(np.arange(plan.count)) if part is None else None
    store = plan.declare()
    per_shard = stored_stage(store, plan.stage.name).layout.records_per_shard
    numbers = shard_order(plan.positions, per_shard)[in_part(plan.count, per_shard, part)]
    stale = check(numbers) if stale is None else stale
    plan.keep_table(store)
    status = plan.status(numbers)
    fresh = numbers[(status == Status.MISSING) | np.isin(numbers, stale)]
    backlog = Backlog(store, plan, fresh, numbers[status == Status.FAILED], stale)
    return store, backlog, len(numbers) - backlog.total


def _run(
    store: Store,
    backlog: Backlog,
    client: Client | str | None,
    workers: int | None,
    device: str | None,
    show: Callable[..., None],
) -> None:
    if workers == 0:
        with closing(Extractor(store, backlog.plan.teacher, device)) as extractor:
            while backlog and not backlog.hopeless:
                assignment = backlog.take(1)
                backlog.came_back(assignment, extractor.run(backlog.task(assignment), show))
    else:
        from prefeat.processing.build.dispatch import Dispatcher
        from prefeat.processing.cluster.clients import connected, local_cluster

        cluster = (
            local_cluster(worker_environments(workers, gpus_for(device)))
            if client is None
            else connected(client)
        )
        with cluster as running:
            Dispatcher(running, store, backlog, own_cluster=client is None).run(device, show)
    show()


def _show(bar: tqdm[Any], backlog: Backlog, *running: Note) -> None:
    failed = len(backlog.failures) + sum(note.failed for note in running)
    size = format_bytes(backlog.raw_bytes + sum(note.raw_bytes for note in running))
    bar.set_postfix_str(f"{size}, {failed:,} failed" if failed else size, refresh=False)
    bar.update(backlog.built + len(backlog.failures) + sum(note.settled for note in running) - bar.n)
