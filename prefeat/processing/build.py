"""`build`: run a teacher over its inputs, for the records that the store lacks."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from prefeat.processing.backlog import FIRST_FAILURES, Backlog
from prefeat.processing.devices import gpus_for, worker_environments
from prefeat.processing.extract import Extractor
from prefeat.processing.plan import Plan, require_folder
from prefeat.processing.teacher import Teacher
from prefeat.store.errors import UsageError
from prefeat.store.labels import Key, describe
from prefeat.store.ledger import Status
from prefeat.store.pending import in_part, shard_order
from prefeat.store.schema import check_count
from prefeat.store.signals import exit_on_sigterm
from prefeat.store.store import Location, Store
from prefeat.store.summary import format_bytes

if TYPE_CHECKING:
    from distributed import Client

_FAILURES_SHOWN = 20


@dataclass(frozen=True)
class BuildReport:
    """What one build did, of the records that its inputs and its part name."""

    store: Store
    stage: str
    already_done: int
    built: int
    failures: list[tuple[Key, str]]
    not_tried: int
    """Records left because the first ones all failed."""
    raw_bytes: int
    seconds: float

    @property
    def ok(self) -> bool:
        return not self.failures and not self.not_tried

    def to_json(self) -> dict[str, Any]:
        failures = [{"key": key, "reason": reason} for key, reason in self.failures]
        return {**vars(self), "store": self.store.location, "failures": failures, "ok": self.ok}

    def __str__(self) -> str:
        if self.ok and not self.built:
            return f"nothing to do: all {self.already_done:,} records of stage {self.stage!r} are built"
        lines = [f"failed: {describe(key)}: {reason}" for key, reason in self.failures[:_FAILURES_SHOWN]]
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

    `store` is created or extended as needed. `inputs` is a folder, a table, rows or an `Inputs`; without
    any, every key of the stage is built. The work runs on `client`, a Dask client or a scheduler's address,
    or on a local cluster of `workers` processes: by default one for each GPU, or one for the CPUs.
    `workers=0` runs in this process. `part=(i, n)` builds the i-th of n shares, counting from 0.
    `refresh` replaces records whose input has changed, which otherwise raise.
    """
    started = time.monotonic()
    if client is not None and workers is not None:
        raise UsageError("workers= sizes our own cluster, so it cannot be given with a client or scheduler")
    check_count(workers or 0, "workers", 0)
    in_part(0, 1, part)
    require_folder(store)
    plan = Plan(store, teacher, inputs)
    store, backlog, already_done = _prepare(plan, part, refresh=refresh, progress=progress)
    if backlog:
        with exit_on_sigterm(), _bar(backlog.total, shown=progress) as bar:
            _run(store, backlog, client, workers, device, partial(_show, bar, backlog))
    failures = [(plan.key(number), reason) for number, reason in sorted(backlog.failures.items())]
    left = backlog.total - backlog.built - len(failures)
    counts = (already_done, backlog.built, failures, left, backlog.raw_bytes)
    return BuildReport(store, plan.stage.name, *counts, time.monotonic() - started)


def _prepare(
    plan: Plan, part: tuple[int, int] | None, *, refresh: bool, progress: bool
) -> tuple[Store, Backlog, int]:
    """Stale records stop a build before it changes the store. A part must first know its place in it."""
    check = partial(plan.stale, allowed=refresh, progress=progress)
    stale = check(np.arange(plan.count)) if part is None else None
    store = plan.declare()
    per_shard = store.stored_stage(plan.stage.name).layout.records_per_shard
    numbers = shard_order(plan.positions, per_shard)[in_part(plan.count, per_shard, part)]
    stale = check(numbers) if stale is None else stale
    plan.keep_table(store)
    status = plan.status(numbers)
    fresh = numbers[(status == Status.MISSING) | np.isin(numbers, stale)]
    backlog = Backlog(plan, fresh, numbers[status == Status.FAILED], stale)
    return store, backlog, len(numbers) - backlog.total


def _run(
    store: Store,
    backlog: Backlog,
    client: Client | str | None,
    workers: int | None,
    device: str | None,
    show: Callable[[int, int, int], None],
) -> None:
    if workers == 0:
        with closing(Extractor(store, backlog.plan.teacher, device)) as extractor:
            while backlog and not backlog.hopeless:
                assignment = backlog.take(1)
                tally = extractor.run(
                    backlog.task(assignment), lambda t: show(t.settled, len(t.failures), t.raw_bytes)
                )
                backlog.came_back(assignment, tally)
    else:
        from prefeat.processing.cluster import connected, local_cluster
        from prefeat.processing.dispatch import Dispatcher

        cluster = (
            local_cluster(worker_environments(workers, gpus_for(device)))
            if client is None
            else connected(client)
        )
        with cluster as running:
            Dispatcher(running, store, backlog, own_cluster=client is None).run(device, show)
    show(0, 0, 0)


def _bar(total: int, *, shown: bool) -> tqdm[Any]:
    """In a log file, it adds a line every half minute."""
    every_s = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        total=total,
        desc="building",
        unit="record",
        disable=not shown,
        mininterval=every_s,
        miniters=0,
        smoothing=0.05,
    )


def _show(bar: tqdm[Any], backlog: Backlog, settled: int, failed: int, raw_bytes: int) -> None:
    failed += len(backlog.failures)
    size = format_bytes(backlog.raw_bytes + raw_bytes)
    bar.set_postfix_str(f"{size}, {failed:,} failed" if failed else size, refresh=False)
    bar.update(backlog.built + len(backlog.failures) + settled - bar.n)
