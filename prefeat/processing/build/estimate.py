"""A dry run: the size and time of a build, from a few of its records."""

from __future__ import annotations

import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tqdm import tqdm

from prefeat.common.arrays import ceil_div
from prefeat.common.progress import format_bytes
from prefeat.common.results import Result
from prefeat.processing.build.devices import gpus_for, spread, worker_environments
from prefeat.processing.build.extraction.extractor import Extractor
from prefeat.processing.build.extraction.tasks import Job, Task
from prefeat.processing.build.planning.plan import BuildPlan, require_folder
from prefeat.processing.build.planning.work import Work
from prefeat.processing.build.recompute import sample
from prefeat.processing.build.report import Failure
from prefeat.processing.teacher import Teacher
from prefeat.store import Location, StageLayout, Store, local_folder, try_roundings

_SAMPLE_VALUES = 1 << 21


class Rounded(NamedTuple):
    """What one choice of `keep_bits` would make of one field."""

    field: str
    keep_bits: int | None
    stored_bytes: int
    error: float

    def __str__(self) -> str:
        size = format_bytes(self.stored_bytes)
        if self.keep_bits is None:
            return f"field    {self.field}: {size} exact"
        return f"         {size} with --keep-bits {self.keep_bits}, off by {self.error:.1%}"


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
    roundings: Sequence[Rounded] = ()
    notes: Sequence[str] = ()

    @property
    def fits(self) -> bool:
        return self.stored_bytes is not None and self.stored_bytes <= self.free_bytes

    @property
    def ok(self) -> bool:
        return self.fits and not self.failures

    def to_json(self) -> dict[str, Any]:
        listed = {name: [x._asdict() for x in getattr(self, name)] for name in ("failures", "roundings")}
        return super().to_json() | listed | {"fits": self.fits}

    def __str__(self) -> str:
        lines = [*(f"note: {note}" for note in self.notes), *map(str, self.failures)]
        lines.append(f"records  {self.records:,} to build, estimated from {self.tried - len(self.failures)}")
        if self.stored_bytes is not None:
            room = "enough" if self.fits else "NOT enough"
            lines += [
                f"size     {format_bytes(self.stored_bytes)} stored, {format_bytes(self.raw_bytes or 0)} raw",
                f"time     {tqdm.format_interval(self.seconds or 0)} with {self.workers} worker(s)",
                f"files    {self.files:,}",
                f"disk     {format_bytes(self.free_bytes)} free: {room} room",
                *map(str, self.roundings),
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
    notes = [*(plan.rows.notes if plan.rows else ()), *plan.notes]
    nothing = Estimate(len(left), 0, [], 0, 0, 0, count, 0, free, notes=notes)
    if not len(left):
        return nothing
    chosen = sample(left, max(4, 2 * teacher.batch_size))
    with (
        closing(Extractor(job := Job.of(plan, device))) as extractor,
        extractor.runner.scratch(plan.items(chosen)) as (scratch, items),
    ):
        started = time.monotonic()
        tally = extractor.run(scratch, Task(items))
        seconds = time.monotonic() - started
        failures = [Failure(plan.key(chosen[at]), reason) for at, reason in sorted(tally.failures.items())]
        tried = replace(nothing, tried=len(chosen), failures=failures)
        if not tally.built:
            return replace(tried, raw_bytes=None, stored_bytes=None, seconds=None)
        scale = len(left) / tally.built
        return replace(
            tried,
            raw_bytes=round(tally.raw_bytes * scale),
            stored_bytes=round(scratch.info()["stages"][plan.stage.name]["stored_bytes"] * scale),
            # The trial had all CPUs to itself, so only more GPUs make the build faster than it was.
            seconds=seconds * scale / max(1, min(count, len(gpus) // gpus_per_worker)),
            files=_files(plan, len(left), tally.raw_bytes / tally.built),
            roundings=list(_roundings(job, scratch, scale)),
        )


def _roundings(job: Job, scratch: Store, scale: float) -> Iterator[Rounded]:
    """For the float fields that are exact so far. Each cell gives an even share of the sample."""
    keys = list(scratch.done())
    for name, field in job.teacher.stage.fields.items():
        if "float" in field.dtype and field.keep_bits is None and job.teacher.stage.compress:
            views = [scratch[name].at(**key, **cell) for key in keys for cell in job.cells(name)]
            views = [view for view in views if view.present()]
            raw_bytes = sum(math.prod(view.shape) * view.dtype.itemsize for view in views)
            found = try_roundings(view.numpy().reshape(-1)[-_SAMPLE_VALUES // len(views) :] for view in views)
            yield from (Rounded(name, x.keep_bits, round(x.size * raw_bytes * scale), x.error) for x in found)


def _files(plan: BuildPlan, records: int, record_bytes: float) -> int:
    sizes = {dim: len(plan.labels(dim)) for field in plan.stage.fields.values() for dim in field.dims}
    stored = plan.stored
    layout = stored.layout if stored else StageLayout.choose(plan.stage, sizes, record_bytes)
    others = math.prod(sizes[dim] for dim in plan.stage.per[1:])
    shards = min(records, others * ceil_div(ceil_div(records, others), layout.records_per_shard))
    return shards * (len(layout.array_names) + 1)  # each has a commit too


def _free_bytes(path: str) -> int:
    return shutil.disk_usage(path).free if os.path.exists(path) else _free_bytes(os.path.dirname(path))
