"""What a build asks of a worker, and what the worker tells it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from prefeat.common.errors import PrefeatError
from prefeat.processing.build.planning.items import Item
from prefeat.processing.build.planning.plan import BuildPlan
from prefeat.processing.teacher import Row, Teacher
from prefeat.store.schema import Key, Label, describe_some


@dataclass(frozen=True)
class Job:
    """What all tasks of a build share."""

    teacher: Teacher
    labels: Mapping[str, Sequence[Label]]
    """Those of the fields' dimensions that a record's key lacks."""
    device: str | None = None
    timeout_s: float | None = None

    @classmethod
    def of(cls, plan: BuildPlan, device: str | None, timeout_s: float | None = None) -> Job:
        inner = {dim for field in plan.stage.fields.values() for dim in field.dims} - set(plan.stage.per)
        return cls(plan.teacher, {dim: plan.labels(dim) for dim in sorted(inner)}, device, timeout_s)

    def key(self, row: Row) -> Key:
        return {dim: row[dim] for dim in self.teacher.stage.per}

    def cells(self, field: str) -> list[Key]:
        """The labels of each of a field's cells in one record."""
        inner = [dim for dim in self.teacher.stage.fields[field].dims if dim in self.labels]
        return [dict(zip(inner, at, strict=True)) for at in product(*(self.labels[dim] for dim in inner))]

    def name(self, items: Sequence[Item]) -> str:
        """Their keys, for the end of a message."""
        return describe_some([self.key(item.row) for item in items[:10]], len(items))


@dataclass(frozen=True)
class Task:
    """Records to make."""

    items: Sequence[Item]
    careful: bool = False
    """Take one record at a time, and announce each, so that a crash shows which one it was."""
    patience: int | None = None
    """Give up after this many failures, if no record has been built."""
    sound: Item | None = None
    """A record that the teacher is known to make. A process that fails on it is at fault itself."""
    seconds: float = 0
    """How long the build has run."""


@dataclass(frozen=True)
class Check:
    """Records to try the teacher on. The first `stored` of them are in the store."""

    items: Sequence[Item]
    stored: int


@dataclass
class Tally:
    """How far a task has got. A place is an index into its items."""

    built: int = 0
    skipped: int = 0
    """Records that were there already."""
    raw_bytes: int = 0
    failures: dict[int, str] = field(default_factory=dict)
    """Reasons, by place."""
    unproven: list[int] = field(default_factory=list)
    """Those of them that came with no sound record at hand, so that the process may have been at fault."""
    in_hand: Sequence[int] = ()
    """The places that the teacher may be working on."""
    left: Sequence[int] = ()
    """Once it has ended, the places that it did not get to."""
    sound: int | None = None
    """The place of a record that was built."""
    overflows: int = 0
    """Batches that ran out of memory."""
    batch_records: int = 0
    """The size of the last batch that memory limited."""
    batch_errors: int = 0
    """Batches that raised, though each of their records then succeeded alone."""
    first_batch_error: str = ""
    slow: list[str] = field(default_factory=list)
    """A sentence on each call that is taking far longer than the others."""
    stopped: bool = False
    """Whether the worker was told to stop, which is no record's fault."""
    restart: Restart | None = None


class Restart(PrefeatError):
    """This process can make no more records, though a new one may."""


class Overdue(Restart):
    """A call of the teacher has passed the timeout."""


Announce = Callable[[Tally], object]
