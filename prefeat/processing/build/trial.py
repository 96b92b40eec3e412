"""Running a teacher on a few records in a scratch store: to size a build, or to check a finished one."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import numpy as np
from tqdm import tqdm

from prefeat.common.arguments import check_count
from prefeat.common.arrays import ceil_div, is_float
from prefeat.common.errors import MissingError, UsageError
from prefeat.common.progress import format_bytes
from prefeat.common.results import Result
from prefeat.processing.build.devices import gpus_for, worker_environments
from prefeat.processing.build.extract import Extractor, Task
from prefeat.processing.build.plan import BuildPlan, Item, require_folder
from prefeat.processing.teacher import Teacher
from prefeat.store import Location, StageLayout, Store, View, add_stage, create, local_folder
from prefeat.store.schema import ENCODED, Key, Status, describe


@contextmanager
def _scratch(
    plan: BuildPlan, numbers: Sequence[int], device: str | None
) -> Iterator[tuple[Extractor, list[Item]]]:
    stage, keys = plan.stage, [plan.key(number) for number in numbers]
    labels = {dim: plan.labels(dim) for field in stage.fields.values() for dim in field.dims}
    labels |= {dim: list(dict.fromkeys(key[dim] for key in keys)) for dim in stage.per}
    with tempfile.TemporaryDirectory(prefix="prefeat-") as folder:
        store = create(folder, labels)
        stored = add_stage(store, stage.replace(records_per_shard=1))
        items = [Item(stored.positions(k.values()), plan.row(n)) for k, n in zip(keys, numbers, strict=True)]
        with closing(Extractor(store, plan.teacher, device)) as extractor:
            yield extractor, items


def _sample(numbers: Any, count: int) -> list[int]:
    return sorted(np.random.default_rng(0).choice(numbers, min(count, len(numbers)), replace=False).tolist())


@dataclass(frozen=True)
class Estimate(Result):
    """What the rest of a build would take, scaled up from a trial. Sizes are None if no record succeeded."""

    records: int
    tried: int
    failures: list[tuple[Key, str]]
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
        failures = [{"key": key, "reason": reason} for key, reason in self.failures]
        return {**vars(self), "failures": failures, "fits": self.fits, "ok": self.ok}

    def __str__(self) -> str:
        lines = [f"failed: {describe(key)}: {reason}" for key, reason in self.failures]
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
    refresh: bool = False,
) -> Estimate:
    """Estimate a build from a few of its records. The store is not created or changed."""
    require_folder(store)
    plan = BuildPlan(store, teacher, inputs)
    numbers = np.arange(plan.count)
    left = np.union1d(numbers[plan.status(numbers) != Status.DONE], plan.stale(numbers, allowed=refresh))
    gpus = gpus_for(device)
    count, free = (
        len(worker_environments(workers or None, gpus)),
        _free_bytes(os.path.abspath(os.path.expanduser(local_folder(plan.location) or "."))),
    )
    if not len(left):
        return Estimate(0, 0, [], 0, 0, 0, count, 0, free)
    chosen = _sample(left, max(4, 2 * teacher.batch_size))
    with _scratch(plan, chosen, device) as (extractor, items):
        started = time.monotonic()
        tally = extractor.run(Task(items))
        seconds, stored = time.monotonic() - started, extractor.store.info()["stages"][plan.stage.name]
    failures = [(plan.key(chosen[at]), reason) for at, reason in sorted(tally.failures.items())]
    if not tally.built:
        return Estimate(len(left), len(chosen), failures, None, None, None, count, 0, free)
    scale = len(left) / tally.built
    sizes = (round(tally.raw_bytes * scale), round(stored["stored_bytes"] * scale))
    # The trial had all CPUs to itself, so only more GPUs make the build faster than it was.
    seconds *= scale / max(1, min(count, len(gpus)))
    return Estimate(len(left), len(chosen), failures, *sizes, seconds, count, _files(plan, len(left)), free)


def _files(plan: BuildPlan, records: int) -> int:
    sizes = {dim: len(plan.labels(dim)) for field in plan.stage.fields.values() for dim in field.dims}
    stored = plan.stored
    layout = stored.layout if stored else StageLayout.choose(plan.stage, sizes)
    others = math.prod(sizes[dim] for dim in plan.stage.per[1:])
    shards = min(records, others * ceil_div(ceil_div(records, others), layout.records_per_shard))
    return shards * (len(layout.array_names) + 1)  # each has a commit too


def _free_bytes(path: str) -> int:
    return shutil.disk_usage(path).free if os.path.exists(path) else _free_bytes(os.path.dirname(path))


@dataclass(frozen=True)
class Difference:
    key: Key
    field: str | None
    """None if the teacher failed on the record."""
    error: float | None
    """The worst cell's: relative for floats, else the share of values that differ. None: no match at all."""
    detail: str


@dataclass(frozen=True)
class Recomputation(Result):
    records: int
    tolerance: float
    largest_error: float
    differences: list[Difference]
    """Those over the tolerance."""

    @property
    def ok(self) -> bool:
        return not self.differences

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "ok": self.ok}

    def __str__(self) -> str:
        lines = [f"differs: {describe(x.key)}: {x.detail}" for x in self.differences]
        count = len({describe(x.key) for x in self.differences})
        errors = f"largest error {self.largest_error:.2g}, tolerance {self.tolerance:g}"
        return "\n".join([*lines, f"recomputed {self.records} records singly: {count} differ ({errors})"])


def recompute(
    store: Store | Location,
    teacher: Teacher,
    inputs: Any = None,
    *,
    count: int,
    tolerance: float = 0.02,
    device: str | None = None,
) -> Recomputation:
    """Run the teacher on `count` finished records, one at a time, and compare with what is stored."""
    if not tolerance >= 0:
        raise UsageError(f"the tolerance is a relative error of 0 or more, not {tolerance!r}")
    plan = BuildPlan(store, teacher, inputs)
    numbers = np.arange(plan.count)
    chosen = _sample(
        numbers[plan.status(numbers) == Status.DONE], check_count(count, "the number to recompute")
    )
    if plan.store is None or not chosen:
        raise MissingError(
            f"{plan.location} has no finished record of stage {plan.stage.name!r} for these inputs"
        )
    plan.stale(np.array(chosen), allowed=False)
    found: list[Difference] = []
    with _scratch(plan, chosen, device) as (extractor, items):
        for number, item in zip(chosen, items, strict=True):
            key = plan.key(number)
            if failures := extractor.run(Task([item])).failures:
                found.append(Difference(key, None, None, f"the teacher failed: {failures[0]}"))
            else:
                found += [_compare(plan.store, extractor.store, name, key) for name in plan.stage.fields]
    over = [x for x in found if x.error is None or x.error > tolerance]
    return Recomputation(len(chosen), tolerance, max(x.error or 0 for x in found), over)


def _compare(store: Store, again: Store, name: str, key: Key) -> Difference:
    inner, labels = again[name].inner_dims, again.dimensions
    cells = [dict(zip(inner, at, strict=True)) for at in product(*(labels[dim] for dim in inner))]
    errors = [_error(store[name].at(**key, **cell), again[name].at(**key, **cell)) for cell in cells]
    error, cell = max(zip(errors, cells, strict=True), key=lambda pair: pair[0])
    where = f"field {name!r}" + (f" at {describe(cell)}" if cell else "")
    if math.isinf(error):
        return Difference(key, name, None, f"{where} has another shape, text or pattern of NaN and Inf")
    return Difference(key, name, error, f"{where} is off by {error:.2g}")


def _error(stored: View, fresh: View) -> float:
    if not (stored.present() and fresh.present()):
        return 0 if stored.present() == fresh.present() else math.inf
    old, new = stored.numpy(), fresh.numpy()
    if old.shape == new.shape and old.tobytes() == new.tobytes():
        return 0
    if old.shape != new.shape or stored.field.declared.dtype in ENCODED:
        return math.inf
    if not is_float(old.dtype):
        return float(np.mean(old != new))
    old, new = old.astype(np.float64), new.astype(np.float64)
    finite = np.isfinite(old) & np.isfinite(new)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return math.inf
    scale = max(np.linalg.norm(old[finite]), np.linalg.norm(new[finite]))
    return float(np.linalg.norm(old[finite] - new[finite]) / scale) if scale else 0
