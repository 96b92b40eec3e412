"""Which records share a batch: those of one group and like length, as many as memory allows."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefeat.common.errors import UsageError
from prefeat.processing.build.extraction.watch import Watch
from prefeat.processing.teacher import Teacher

_FIRST_CALM_BATCHES = 8
_MOST_PADDING, _PASS_COST = 0.1, 128
"""A batch ends before this share of it is padding, unless that is fewer tokens than another pass costs."""


class Entry(NamedTuple):
    """A record as batching sees it."""

    place: int
    length: int = 0
    group: Hashable = None


def is_sorted(teacher: Teacher) -> bool:
    """Whether it has a `length` or a `group` of its own."""
    methods = [(teacher.length, Teacher.length), (teacher.group, Teacher.group)]
    return teacher.batch_size > 1 and any(getattr(own, "__func__", None) is not x for own, x in methods)


def measure(watch: Watch, place: int) -> Entry:
    """A row that cannot be measured gets a batch to itself. If it is bad, it fails there."""
    teacher, row = watch.runner.teacher, watch.items[place].row
    try:
        with watch.timing("length or group", [place]):
            entry = Entry(place, int(teacher.length(row)), teacher.group(row))
    except Exception:
        return Entry(place, 0, object())
    try:
        hash(entry.group)
    except TypeError:
        raise UsageError(f"the teacher's `group` must give a hashable value, not {entry.group!r}") from None
    return entry


def by_group(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Each group's entries, the shortest first."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.group, []).append(entry)
    return [sorted(group, key=lambda entry: entry.length) for group in groups.values()]


def cost(batch: Sequence[Entry]) -> int:
    """The size of a sorted batch once it is padded."""
    return len(batch) * max(1, batch[-1].length)


@dataclass
class Budget:
    """The search for the costliest batch that fits in memory: by halves, and upwards again after a calm."""

    most_records: int
    fits: int = 0
    fails: float = math.inf
    calm: int = 0
    patience: int = _FIRST_CALM_BATCHES

    def room(self, entries: Sequence[Entry], start: int = 0) -> int:
        """How many of the sorted entries from `start` make the next batch."""
        limit = self.fits if self._is_settled() else (self.fits + self.fails) / 2
        group, count, unpadded = entries[start].group, 1, entries[start].length
        for entry in entries[start + 1 : start + self.most_records]:
            padded, unpadded = (count + 1) * entry.length, unpadded + entry.length
            wasteful = padded - unpadded > max(_PASS_COST, _MOST_PADDING * padded)
            if entry.group != group or wasteful or max(padded, count + 1) > limit:
                break
            count += 1
        return count

    def _is_settled(self) -> bool:
        return self.fails - self.fits <= self.fits / 16

    def passed(self, batch: Sequence[Entry]) -> None:
        self.calm += 1
        if len(batch) > 1:  # one long record says little of what a batch may hold
            self.fits = max(self.fits, cost(batch))
        if self.calm > self.patience and self.fails < 64 * cost(batch):
            self.fails += max(1, self.fails / 8)

    def overflowed(self, batch: Sequence[Entry]) -> None:
        if cost(batch) <= self.fits:  # that much has fitted, so the cause may well pass
            self.fits, self.patience = 0, _FIRST_CALM_BATCHES
        else:
            self.patience *= 2
        self.fails, self.calm = cost(batch), 0
