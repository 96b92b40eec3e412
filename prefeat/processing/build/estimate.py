"""A dry run: the size and time of a build, from a few of its records."""

from __future__ import annotations

import math
import os
import shutil
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from prefeat.common.arrays import ceil_div
from prefeat.common.progress import format_bytes
from prefeat.common.results import Result
from prefeat.processing.build.devices import gpus_for, spread, worker_environments
from prefeat.processing.build.extraction.extractor import Extractor
from prefeat.processing.build.extraction.tasks import Job, Task
from prefeat.processing.build.plan import BuildPlan, require_folder
from prefeat.processing.build.recompute import sample
from prefeat.processing.build.report import Failure
from prefeat.processing.build.work import Work
from prefeat.processing.teacher import Teacher
from prefeat.store import Location, StageLayout, Store, local_folder


@dataclass(frozen=True)
class Estimate(Result):
    """What the rest of a build would take, scaled up from a trial. Sizes are None if no record succeeded."""

    records: int
    tried: int
    failures: list[Failure]
    raw_bytes: int | None
    stored_bytes: int | None
    seconds: float | None
    workers: int
    files: int
    free_bytes: int

    @property
    def fits(self) -> bool:
        return self.stored_bytes is not None and self.stored_bytes <= self.free_bytes

    @property
    def ok(self) -> bool:
        return self.fits and not self.failures

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"failures": [x._asdict() for x in self.failures], "fits": self.fits}

    def __str__(self) -> str:
        lines = list(map(str, self.failures))
        lines.append(f"records  {self.records:,} to build, estimated from {self.tried - len(self.failures)}")
        if self.stored_bytes is not None:
            room = "enough" if self.fits else "NOT enough"
            lines += [
                f"size     {format_bytes(self.stored_bytes)} stored, {format_bytes(self.raw_bytes or 0)} raw",
                f"time     {tqdm.format_interval(self.seconds or 0)} with {self.workers} worker(s)",
                f"files    {self.files:,}",
                f"disk     {format_bytes(self.free_bytes)} free: {room} room",
            ]
        return "\n".join(lines)


def dry_run(
    store: Store | Location,
    teacher: Teacher,
    inputs: Any = None,
    *,
    workers: int | None = None,
    device: str | None = None,
    gpus_per_worker: int = 1,
    refresh: bool = False,
    prune: bool = False,
    append: bool = False,
) -> Estimate:
    """Estimate a build from a few of its records. The store is not created or changed."""
    require_folder(store)
    plan = BuildPlan(store, teacher, inputs)
    left = Work(plan, refresh=refresh, prune=prune, append=append).left
    device = spread(device, gpus_per_worker)
    gpus = gpus_for(device)
    count = len(worker_environments(workers or None, gpus, gpus_per_worker))
    free = _free_bytes(os.path.abspath(os.path.expanduser(local_folder(plan.location) or ".")))
    if not len(left):
        return Estimate(0, 0, [], 0, 0, 0, count, 0, free)
    chosen = sample(left, max(4, 2 * teacher.batch_size))
    with (
        closing(Extractor(Job.of(plan, device))) as extractor,
        extractor.runner.scratch(plan.items(chosen)) as (scratch, items),
    ):
        started = time.monotonic()
        tally = extractor.run(scratch, Task(items))
        seconds, stored = time.monotonic() - started, scratch.info()["stages"][plan.stage.name]
    failures = [Failure(plan.key(chosen[at]), reason) for at, reason in sorted(tally.failures.items())]
    if not tally.built:
        return Estimate(len(left), len(chosen), failures, None, None, None, count, 0, free)
    scale = len(left) / tally.built
    sizes = (round(tally.raw_bytes * scale), round(stored["stored_bytes"] * scale))
    # The trial had all CPUs to itself, so only more GPUs make the build faster than it was.
    seconds *= scale / max(1, min(count, len(gpus) // gpus_per_worker))
    return Estimate(
        len(left),
        len(chosen),
        failures,
        *sizes,
        seconds,
        count,
        _files(plan, len(left), tally.raw_bytes / tally.built),
        free,
    )


def _files(plan: BuildPlan, records: int, record_bytes: float) -> int:
    sizes = {dim: len(plan.labels(dim)) for field in plan.stage.fields.values() for dim in field.dims}
    stored = plan.stored
    layout = stored.layout if stored else StageLayout.choose(plan.stage, sizes, record_bytes)
    others = math.prod(sizes[dim] for dim in plan.stage.per[1:])
    shards = min(records, others * ceil_div(ceil_div(records, others), layout.records_per_shard))
    return shards * (len(layout.array_names) + 1)  # each has a commit too


def _free_bytes(path: str) -> int:
    return shutil.disk_usage(path).free if os.path.exists(path) else _free_bytes(os.path.dirname(path))
