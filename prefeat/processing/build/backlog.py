"""The records that a build has yet to hand out, and its account of those that came back."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.processing.build.extract import Tally, Task
from prefeat.processing.build.plan import BuildPlan, Item, row_fingerprint
from prefeat.store import Store, begin_record, stage_writer, stored_stage
from prefeat.store.schema import Key, describe

FIRST_FAILURES = 10
"""A build stops if this many records fail before any succeeds."""

_MIN_TASK_BATCHES = 16
_MAX_UNEXPLAINED_DEATHS = 3
_DIED_TWICE = "its worker's process died twice on it: a crash, a GPU fault or no memory"


class Failure(NamedTuple):
    key: Key
    reason: str

    def __str__(self) -> str:
        return f"failed: {describe(self.key)}: {self.reason}"


@dataclass(frozen=True)
class Assignment:
    numbers: Sequence[int]
    careful: bool = False
    failed_before: bool = False
    deaths: int = 0


class Backlog:
    """`fresh` and `failed_before` are record numbers in shard order. The latter go last."""

    def __init__(
        self, store: Store, plan: BuildPlan, fresh: Array, failed_before: Array, stale: Array
    ) -> None:
        self.plan, self.total = plan, len(fresh) + len(failed_before)
        self.built = self.raw_bytes = 0
        self.failures: dict[int, str] = {}
        self.suspects: deque[Assignment] = deque()
        self._returned: deque[Assignment] = deque()
        self._left, self._stale = [fresh, failed_before], set(stale.tolist())
        self._store, self._stored = store, stored_stage(store, plan.stage.name)
        self._fresh_failures = 0

    def __bool__(self) -> bool:
        return bool(self.suspects or self._returned or any(map(len, self._left)))

    @property
    def hopeless(self) -> bool:
        return not self.built and self._fresh_failures >= FIRST_FAILURES

    def take(self, slots: int) -> Assignment:
        """Whole shards at first. Towards the end tasks shrink, so that `slots` of them finish together."""
        if queue := self.suspects or self._returned:
            return queue.popleft()
        kind = 0 if len(self._left[0]) else 1
        left, batch = self._left[kind], self.plan.teacher.batch_size
        per_shard = self._stored.layout.records_per_shard
        share = -(-len(left) // (slots * batch)) * batch
        size = min(share, max(per_shard, _MIN_TASK_BATCHES * batch))
        if size < len(left) and self.plan.stage.per:
            shards = self.plan.positions[left[: size + 1]] // self._stored.layout.record_shape()
            ends = np.flatnonzero(np.diff(shards, axis=0).any(axis=1)) + 1
            size = int(ends[-1]) if len(ends) and ends[-1] >= max(batch, size // 2) else size
        self._left[kind] = left[size:]
        return Assignment(sorted(left[:size].tolist(), key=self._length), failed_before=bool(kind))

    def _length(self, number: int) -> int:
        try:
            return self.plan.teacher.length(self.plan.row(number))
        except Exception:  # a bad row must fail alone, and does so in `prepare` or `extract`
            return 0

    def _item(self, number: int) -> Item:
        return Item(tuple(self.plan.positions[number].tolist()), self.plan.row(number), number in self._stale)

    def task(self, assignment: Assignment) -> Task:
        patient = self.built or assignment.failed_before
        patience = None if patient else max(1, FIRST_FAILURES - self._fresh_failures)
        return Task(list(map(self._item, assignment.numbers)), assignment.careful, patience)

    def came_back(self, assignment: Assignment, tally: Tally) -> None:
        self._count(assignment, {assignment.numbers[at]: reason for at, reason in tally.failures.items()})
        self.built += tally.built
        self.raw_bytes += tally.raw_bytes
        self._return(assignment, assignment.numbers[tally.settled :])

    def _count(self, assignment: Assignment, failures: dict[int, str]) -> None:
        self.failures |= failures
        self._fresh_failures += 0 if assignment.failed_before else len(failures)

    def _return(self, assignment: Assignment, numbers: Sequence[int]) -> None:
        if numbers:
            queue = self.suspects if assignment.careful else self._returned
            queue.append(replace(assignment, numbers=numbers))

    def lost(self, assignment: Assignment, settled: int, reach: int) -> None:
        """A worker died with this range in its hands. A record fails only if it then kills one alone."""
        numbers = list(assignment.numbers)
        in_hand, others = numbers[settled:reach], numbers[:settled] + numbers[max(settled, reach) :]
        if not in_hand and assignment.deaths + 1 >= _MAX_UNEXPLAINED_DEATHS:
            raise UsageError(
                f"{_MAX_UNEXPLAINED_DEATHS} workers died with no record in hand, most likely while loading "
                "the teacher. Check that it fits in memory, or run it in this process with --workers 0 "
                "(workers=0 in Python)"
            )
        self._return(replace(assignment, deaths=0 if in_hand else assignment.deaths + 1), others)
        if not assignment.careful:
            self._return(replace(assignment, careful=True), in_hand)
        elif in_hand:
            self._fail(assignment, in_hand[0], _DIED_TWICE)

    def _fail(self, assignment: Assignment, number: int, reason: str) -> None:
        item = self._item(number)
        with stage_writer(self._store, self._stored.name) as writer:
            found = row_fingerprint(item.row, self.plan.teacher.columns)
            begin_record(writer, item.positions, found, replace=item.replace).fail(reason)
        self._count(assignment, {number: reason})
