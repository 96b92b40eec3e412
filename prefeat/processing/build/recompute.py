"""Running a teacher again on finished records, and comparing with what is stored."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import numpy as np

from prefeat.common.arguments import check_count
from prefeat.common.arrays import is_float
from prefeat.common.errors import MissingError, UsageError
from prefeat.common.results import Result
from prefeat.processing.build.extract import Task
from prefeat.processing.build.plan import BuildPlan
from prefeat.processing.build.scratch import sample, scratch
from prefeat.processing.teacher import Teacher
from prefeat.store import Location, Store, View
from prefeat.store.schema import ENCODED, Key, Status, describe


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
    done = np.flatnonzero(plan.status(np.arange(plan.count)) == Status.DONE)
    chosen = sample(done, check_count(count, "the number to recompute"))
    if plan.store is None or not chosen:
        raise MissingError(
            f"{plan.location} has no finished record of stage {plan.stage.name!r} for these inputs"
        )
    plan.stale(np.array(chosen), allowed=False)
    found: list[Difference] = []
    with scratch(plan, chosen, device) as (extractor, items):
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
