"""Sums over a field's values that can be taken in parts, anywhere, and added up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from prefeat.common.arrays import Array

BINS = 1 << 16
SKETCH = 24
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass
class _Groups:
    """Arrays with an entry for each of several groups. All add up, but for a `peak`."""

    @classmethod
    def zeros(cls, *shape: int) -> Self:
        return cls(*(np.zeros(shape) for _ in fields(cls)))

    def add(self, other: Self, at: object = ...) -> None:
        """Add `other` to the groups at the index `at`, which names none twice."""
        for name, values in vars(self).items():
            values[at] = (np.maximum if name == "peak" else np.add)(values[at], getattr(other, name))

    def along(self, axis: int | None) -> Self:
        """Join the groups along all other axes."""
        rest = tuple(place for place in range(next(iter(vars(self).values())).ndim) if place != axis)
        joined = ((np.max if name == "peak" else np.sum)(values, rest) for name, values in vars(self).items())
        return type(self)(*map(np.atleast_1d, joined))


@dataclass
class Sums(_Groups):
    """For each group of values: how many are finite, their squares' sum and the largest size."""

    count: Array
    squares: Array
    peak: Array
    nonfinite: Array

    @property
    def rms(self) -> Array:
        """The root mean square, or NaN for an empty group."""
        return np.asarray(np.sqrt(ratio(self.squares, self.count)))


def ratio(top: Array, bottom: Array) -> Array:
    """NaN wherever the quotient is not a finite number."""
    with np.errstate(all="ignore"):
        quotient = np.divide(top, bottom)
    return np.where(np.isfinite(quotient), quotient, np.nan)


@dataclass
class Moments:
    """The mean and the spread of some values, or of each of their columns."""

    count: int = 0
    mean: Any = 0.0
    deviations: Any = 0.0
    """The sum of squared differences from the mean, which unlike the sum of squares survives an offset."""

    @staticmethod
    def of(values: Array) -> Moments:
        centred = values - (mean := values.mean(axis=0, dtype=np.float64))
        return Moments(len(values), mean, np.einsum("i...,i...->...", centred, centred))

    def add(self, other: Moments) -> None:
        if other.count:
            share, gap = other.count / (self.count + other.count), other.mean - self.mean
            self.deviations += other.deviations + (gap * gap * share * self.count if self.count else 0)
            self.mean += gap * share
            self.count += other.count

    @property
    def deviation(self) -> Any:
        return np.sqrt(self.deviations / self.count)


@dataclass
class Values:
    """The distribution of finite values. A bin is the upper half of a float32, so no range need be known."""

    moments: Moments = field(default_factory=Moments)
    low: float = np.inf
    high: float = -np.inf
    bins: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))

    @classmethod
    def of(cls, values: Array) -> Values:
        """`values` are flat and finite."""
        if not values.size:
            return cls()
        single = (
            values if values.dtype == np.float32 else values.clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype("f4")
        )
        bins = np.bincount(single.view(np.uint32) >> 16, minlength=BINS)
        return cls(Moments.of(values), float(values.min()), float(values.max()), bins)

    def add(self, other: Values) -> None:
        self.moments.add(other.moments)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.bins += other.bins

    @property
    def count(self) -> int:
        return self.moments.count

    def occupied(self) -> tuple[Array, Array, Array]:
        """The lower ends, upper ends and counts of the bins that hold values, in rising order."""
        bits = np.flatnonzero(self.bins).astype(np.uint32) << 16
        ends = np.sort(np.stack([bits, bits | 0xFFFF]).view(np.float32).astype(np.float64), axis=0)
        order = np.argsort(ends[0])
        return ends[0, order], ends[1, order], self.bins[bits >> 16][order]


@dataclass
class Likeness(_Groups):
    """Sums over pairs of cells, for each of several groups of pairs."""

    pairs: Array
    cosines: Array
    changes: Array

    def means(self) -> tuple[Array, Array]:
        """Each group's mean cosine and mean relative change."""
        return ratio(self.cosines, self.pairs), ratio(self.changes, self.pairs)


class Tally:
    """All that the report knows of a field, or of some of its blocks."""

    def __init__(self, profiled: Mapping[str, int], channels: int) -> None:
        self.values = Values()
        self.channels = Sums.zeros(channels)
        self.by_label = {dim: Sums.zeros(size) for dim, size in profiled.items()}
        self.neighbours = {dim: Likeness.zeros(size) for dim, size in profiled.items()}
        """Each label against the one before it."""
        self.unrelated = Likeness.zeros(1)
        self.records: list[tuple[Array, Sums]] = []
        """Places in the sample with their sums. A record may be in several entries."""
        self.sketches: list[tuple[Array, Array]] = []
        """Likewise with the sums of their channel vectors, projected to [record, SKETCH]."""

    def add(self, other: Tally) -> None:
        self.values.add(other.values)
        self.channels.add(other.channels)
        self.unrelated.add(other.unrelated)
        self.records += other.records
        self.sketches += other.sketches
        for dim in self.by_label:
            self.by_label[dim].add(other.by_label[dim])
            self.neighbours[dim].add(other.neighbours[dim])

    def by_record(self, count: int) -> Sums:
        total = Sums.zeros(count)
        for places, sums in self.records:
            total.add(sums, places)
        return total

    def distances(self, records: Sums) -> Array:
        """How far each record's mean channel vector is from the median one, in no unit, or NaN."""
        means = np.zeros((len(records.count), SKETCH if self.sketches else 0), np.float32)
        for places, sums in self.sketches:
            means[places] += sums
        means /= records.count.clip(1)[:, None]
        known = (records.count > 0) & np.isfinite(means).all(axis=1)
        for column in means.T if known.any() else ():
            column -= np.median(column[known])
        return np.where(known, np.sqrt(np.einsum("ij,ij->i", means, means, dtype=np.float64)), np.nan)
