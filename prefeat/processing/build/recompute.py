"""Running a teacher again on finished records, and comparing with what is stored."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array
from prefeat.common.errors import MissingError, UsageError
from prefeat.common.results import Result
from prefeat.processing.build.extraction.compare import TOLERANCE, Comparer, Difference
from prefeat.processing.build.extraction.runner import Mishap, Runner
from prefeat.processing.build.extraction.tasks import Job
from prefeat.processing.build.planning.plan import BuildPlan
from prefeat.processing.teacher import Teacher
from prefeat.store import Location, Store
from prefeat.store.schema import Status, describe


def sample(numbers: Array, count: int) -> list[int]:
    """The same on each run."""
    return sorted(np.random.default_rng(0).choice(numbers, min(count, len(numbers)), replace=False).tolist())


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
    tolerance: float | None = None,
    device: str | None = None,
) -> Recomputation:
    """Run the teacher on `count` finished records, one at a time, and compare with what is stored."""
    if tolerance is not None and not tolerance >= 0:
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
    with closing(Runner(Job.of(plan, device))) as runner:
        runner.load()
        comparer = Comparer(runner, tolerance)
        for item in plan.items(chosen):
            with ExitStack() as lifetime:
                made = runner.trial([item], lifetime)
                if isinstance(made, Mishap):
                    found.append(
                        Difference(runner.job.key(item.row), None, None, f"the teacher failed: {made.reason}")
                    )
                else:
                    found += comparer.differences(plan.store, made, item)
    allowed = max((x.tolerance for x in found if x.error is not None), default=tolerance or TOLERANCE)
    over = [difference for difference in found if difference.excess > 0]
    return Recomputation(len(chosen), allowed, max(x.error or 0 for x in found), over)
