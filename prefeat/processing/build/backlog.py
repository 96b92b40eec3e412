"""The records that a build has yet to hand out, and its account of those that came back."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from prefeat.common.arrays import ceil_div
from prefeat.common.errors import InputError, UsageError
from prefeat.processing.build.claims import Claims
from prefeat.processing.build.extraction.batches import is_sorted
from prefeat.processing.build.extraction.tasks import Check, Overdue, Tally, Task
from prefeat.processing.build.planning.items import Item
from prefeat.processing.build.planning.plan import BuildPlan
from prefeat.processing.build.planning.work import Todo, Work
from prefeat.processing.build.report import Notes
from prefeat.store import Store, stage_writer, stored_stage
from prefeat.store.schema import Status

_HOPELESS_FAILURES = 10
"""A build stops if this many records fail before any succeeds, or kill their workers one after another."""
_TASK_BATCHES, _SORTED_TASK_BATCHES, _SORTED_TASK_SHARDS = 16, 64, 32
_FATAL_DEATHS, _MAX_UNEXPLAINED_DEATHS = 2, 3
_NEW_TO_CHECK, _STORED_TO_CHECK = 64, 8
_RIVAL_IDLE_S = 30
_DIED = "its worker's process died twice on it: a crash, or no memory"


@dataclass(frozen=True)
class Assignment:
    numbers: Sequence[int]
    careful: bool = False
    failed_before: bool = False
    again: bool = False
    """Whether this build has handed them out before."""
    deaths: float = 0
    """How many workers in a row died with none of them in hand."""


class Loss(NamedTuple):
    """How a task's worker went away."""

    tally: Tally | None
    """The last that it announced, or None if it never had the teacher loaded."""
    blame: float
    """1 if its process died, 0 if it was told to stop, and in between if its machine may have been taken."""


class Queue(ABC):
    """Work for a build's workers."""

    store: Store | None
    """The one that their tasks use."""

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.suspects: deque[Assignment] = deque()
        """Each wants a worker to itself."""

    @property
    @abstractmethod
    def waiting(self) -> int:
        """About how many batches are to be handed out."""

    @abstractmethod
    def take(self, slots: int) -> Assignment | None:
        """A share for one of `slots`, or None if there is none just now."""

    @abstractmethod
    def task(self, assignment: Assignment) -> Task | Check: ...

    @abstractmethod
    def came_back(self, assignment: Assignment, tally: Tally) -> None: ...

    @abstractmethod
    def lost(self, assignment: Assignment, loss: Loss) -> None: ...

    def _deaths_after(self, assignment: Assignment, loss: Loss) -> float:
        """Raises if workers keep dying through no record's fault."""
        if loss.tally and loss.tally.in_hand:
            return 0
        if assignment.deaths + loss.blame < _MAX_UNEXPLAINED_DEATHS:
            return assignment.deaths + loss.blame
        if loss.tally and loss.tally.restart:
            raise UsageError(
                f"new workers fail as the old ones did, so the build stops: {loss.tally.restart}"
            )
        raise UsageError(
            f"{_MAX_UNEXPLAINED_DEATHS} workers died with no record in hand, most likely while loading "
            "the teacher. Check that it fits in memory, or run it in this process with --workers 0 "
            "(workers=0 in Python)"
        )


class Examination(Queue):
    """The teacher's check, as one task. If a worker dies on it, it runs again without the records in hand."""

    def __init__(self, plan: BuildPlan, work: Work, notes: Notes) -> None:
        super().__init__(notes)
        self.sound: Item | None = None
        self.record_bytes: int | None = None
        """The mean size of the new records that it made."""
        self.store, self._deaths = None, 0.0
        if len(work.left) and plan.teacher.repeatable:
            failed_last = np.argsort(plan.status(work.left) == Status.FAILED, kind="stable")
            stored, new = work.finished(_STORED_TO_CHECK), plan.items(work.left[failed_last[:_NEW_TO_CHECK]])
            self.store, self._check = plan.store if stored else None, Check([*stored, *new], len(stored))
            self.suspects.append(Assignment(range(len(self._check.items))))

    @property
    def waiting(self) -> int:
        return len(self.suspects)

    def take(self, slots: int) -> Assignment:
        return self.suspects.popleft()

    def task(self, assignment: Assignment) -> Check:
        items, stored = [self._check.items[at] for at in assignment.numbers], self._check.stored
        return Check(items, sum(at < stored for at in assignment.numbers))

    def came_back(self, assignment: Assignment, tally: Tally) -> None:
        if tally.stopped:
            self.suspects.append(assignment)
        elif tally.sound is not None:
            self.sound = self._check.items[assignment.numbers[tally.sound]]
            self.record_bytes = tally.raw_bytes // tally.built if tally.built else None

    def lost(self, assignment: Assignment, loss: Loss) -> None:
        in_hand = loss.tally.in_hand if loss.tally and loss.blame else ()
        self._deaths += loss.blame * bool(in_hand)
        if self._deaths < _HOPELESS_FAILURES:
            others = [number for place, number in enumerate(assignment.numbers) if place not in in_hand]
            self.suspects.append(Assignment(others, deaths=self._deaths_after(assignment, loss)))


class Backlog(Queue):
    """The records to build, in shard order. Those that have failed before go last."""

    store: Store

    def __init__(self, plan: BuildPlan, todo: Todo, sound: Item | None, notes: Notes) -> None:
        super().__init__(notes)
        self.store, self.plan, self.total = todo.store, plan, len(todo.fresh) + len(todo.failed_before)
        self.built = self.built_by_others = self.raw_bytes = 0
        self.failures: dict[int, str] = {}
        self._sound, self._stored = sound, stored_stage(todo.store, plan.stage.name)
        self.claims = Claims(self._stored)
        self._returned: deque[Assignment] = deque()
        self._rivals: deque[Assignment] = deque()
        self._left = [todo.fresh, todo.failed_before]
        self._unproven: list[int] = []
        self._strikes: defaultdict[int, float] = defaultdict(float)
        self._fresh_failures = self._killers_in_a_row = 0
        self._started = self._looked_at = time.monotonic()
        self._commits: object = None

    @property
    def waiting(self) -> int:
        failing = not self.built and self._fresh_failures >= _HOPELESS_FAILURES
        if failing or self._killers_in_a_row >= _HOPELESS_FAILURES:
            return 0
        queued = sum(len(x.numbers) for x in (*self.suspects, *self._returned, *self._rivals))
        return ceil_div(queued + sum(map(len, self._left)), self.plan.teacher.batch_size)

    @property
    def settled(self) -> int:
        return self.built + self.built_by_others + len(self.failures)

    def take(self, slots: int) -> Assignment | None:
        if queue := self.suspects or self._returned:
            return queue.popleft()
        while any(map(len, self._left)):
            if self._claim(assignment := self._cut(slots)):
                return assignment
            self._rivals.append(assignment)
            self.notes.say("another build of this stage is running, so the two share the work")
        for assignment in self._rivals:
            if self._claim(assignment) or self._rivals_are_idle():
                self._rivals.remove(assignment)
                return assignment
        return None

    def _claim(self, assignment: Assignment) -> bool:
        return self.claims.take(self.plan.positions[assignment.numbers])

    def _rivals_are_idle(self) -> bool:
        """A build that hangs, or is suspended, must not hold up this one for long."""
        if self._commits is not None and time.monotonic() - self._looked_at < _RIVAL_IDLE_S:
            return False
        if (commits := self._stored.committed()) == self._commits:
            return True
        self._commits, self._looked_at = commits, time.monotonic()
        return False

    def _cut(self, slots: int) -> Assignment:
        """Whole shards at first. Towards the end tasks shrink, so that `slots` of them finish together."""
        kind = 0 if len(self._left[0]) else 1
        left, teacher, layout = self._left[kind], self.plan.teacher, self._stored.layout
        batch, per_shard = teacher.batch_size, layout.records_per_shard
        # Sorting needs a choice of records, but each shard that they are in holds files open.
        choice = min(_SORTED_TASK_BATCHES * batch, _SORTED_TASK_SHARDS * per_shard) * is_sorted(teacher)
        size = min(ceil_div(len(left), slots * batch) * batch, max(per_shard, _TASK_BATCHES * batch, choice))
        if size < len(left) and self.plan.stage.per:
            shards = self.plan.positions[left[: size + 1]] // layout.record_shape()
            ends = np.flatnonzero(np.diff(shards, axis=0).any(axis=1)) + 1
            size = int(ends[-1]) if len(ends) and ends[-1] >= max(batch, size // 2) else size
        self._left[kind] = left[size:]
        return Assignment(left[:size].tolist(), failed_before=bool(kind))

    def task(self, assignment: Assignment) -> Task:
        patient = self.built or assignment.failed_before
        patience = None if patient else max(1, _HOPELESS_FAILURES - self._fresh_failures)
        items, seconds = self.plan.items(assignment.numbers), time.monotonic() - self._started
        return Task(items, assignment.careful, patience, self._sound, seconds)

    def came_back(self, assignment: Assignment, tally: Tally) -> None:
        numbers = assignment.numbers
        self.claims.release(self.plan.positions[numbers])
        self._learn(assignment, tally)
        self._unproven += [numbers[place] for place in tally.unproven]
        self._count(assignment, {numbers[place]: reason for place, reason in tally.failures.items()})
        self.built += tally.built + tally.skipped * assignment.again
        self.built_by_others += tally.skipped * (not assignment.again)
        self._return(assignment, [numbers[place] for place in tally.left])
        if self._sound and self._unproven:
            self._return(Assignment((), failed_before=True), self._unproven)
            for number in self._unproven:
                self.failures.pop(number, None)
            self._unproven = []

    def _learn(self, assignment: Assignment, tally: Tally) -> None:
        self.notes.ended(tally)
        self.raw_bytes += tally.raw_bytes
        if tally.sound is not None:
            self._sound = self._sound or self.plan.items([assignment.numbers[tally.sound]])[0]
            self._killers_in_a_row = 0

    def _count(self, assignment: Assignment, failures: dict[int, str]) -> None:
        self.failures |= failures
        self._fresh_failures += 0 if assignment.failed_before else len(failures)

    def _return(self, assignment: Assignment, numbers: Sequence[int]) -> None:
        if numbers:
            queue = self.suspects if assignment.careful else self._returned
            queue.append(replace(assignment, numbers=numbers, again=True))

    def lost(self, assignment: Assignment, loss: Loss) -> None:
        """The records in hand are tried alone. One fails if it then kills two workers: one may be chance."""
        tally, deaths = loss.tally or Tally(), self._deaths_after(assignment, loss)
        self._learn(assignment, tally)
        in_hand = dict.fromkeys(assignment.numbers[place] for place in tally.in_hand if loss.blame)
        # With no record in hand, a teacher can still crash in `length` or `group`, which care leaves out.
        careful = assignment.careful or (deaths > 1 and loss.tally is not None)
        others = [number for number in assignment.numbers if number not in in_hand]
        self._return(replace(assignment, deaths=deaths, careful=careful), others)
        if len(in_hand) == 1:
            (number,) = in_hand
            self._strikes[number] += loss.blame * assignment.careful
            if isinstance(tally.restart, Overdue) or self._strikes[number] >= _FATAL_DEATHS:
                self._fail(assignment, number, str(tally.restart or _DIED))
                return
        self._return(replace(assignment, deaths=0, careful=True), list(in_hand))

    def _fail(self, assignment: Assignment, number: int, reason: str) -> None:
        (item,) = self.plan.items([number])
        with stage_writer(self.store, self._stored.name) as writer:
            binding = None
            with suppress(InputError):
                binding = item.binding(self.plan.teacher)
            item.begin(writer, binding).fail(reason)
        self._count(assignment, {number: reason})
        self._killers_in_a_row += not assignment.failed_before
