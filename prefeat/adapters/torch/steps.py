"""Cutting one epoch into steps. A step is the samples that all ranks take together, from one group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from prefeat.common.arrays import Array

_SORTED_STEPS = 50
"""How many steps' samples are sorted by length together: more pad less, and shuffle less."""

BatchSize = int | tuple[int, ...] | None
"""One for all groups, or one for each."""


@dataclass(frozen=True)
class StepSize:
    """What each rank takes in a step: at most `batch_size` samples, and `max_tokens` with padding."""

    world_size: int
    batch_size: BatchSize
    max_tokens: int | None

    @classmethod
    def from_json(cls, world_size: int, batch_size: Any, max_tokens: int | None) -> StepSize:
        return cls(world_size, tuple(batch_size) if isinstance(batch_size, list) else batch_size, max_tokens)


@dataclass(frozen=True)
class _GroupSize:
    """A `StepSize` within one group."""

    world_size: int
    batch_size: int | None
    max_tokens: int | None


@dataclass(frozen=True)
class Steps:
    order: Array
    bounds: Array
    """int64 [step, 2]: where each step starts and stops in `order`."""

    def __len__(self) -> int:
        return len(self.bounds)

    def samples(self, step: int) -> Array:
        start, stop = self.bounds[step]
        return self.order[start:stop]


@dataclass(frozen=True)
class Recipe:
    """What is known of each sample, as int64 [sample], and how an epoch is drawn from it."""

    groups: Array
    lengths: Array | None
    """Or [sample, factor], where a batch is padded along several axes."""
    records: Array | None
    locality: int | None
    shuffle: bool
    drop_last: bool

    def of(self, samples: Array) -> Recipe:
        """For these samples, which may repeat."""
        lengths, records = (None if x is None else x[samples] for x in (self.lengths, self.records))
        return replace(self, groups=self.groups[samples], lengths=lengths, records=records)

    def draw(self, samples: Array, size: StepSize, seed: list[int]) -> Steps:
        random = np.random.default_rng(seed)
        order = random.permutation(samples) if self.shuffle else samples
        windows = self._windows(random)
        if windows is not None:
            order = order[np.argsort(windows[order], kind="stable")]
        order = order[np.argsort(self.groups[order], kind="stable")]
        starts = np.flatnonzero(np.diff(self.groups[order], prepend=-1)).tolist()
        cuts = [np.zeros((0, 2), np.int64)]
        for start, stop in zip(starts, [*starts[1:], len(order)], strict=False):
            most = size.batch_size
            most = most[self.groups[order[start]]] if isinstance(most, tuple) else most
            own = _GroupSize(size.world_size, most, size.max_tokens)
            cuts.append(start + self._cut(order[start:stop], own, windows))
        bounds = np.concatenate(cuts)
        bounds = bounds[random.permutation(len(bounds)) if self.shuffle else np.argsort(order[bounds[:, 0]])]
        if windows is not None:
            bounds = bounds[np.argsort(windows[order[bounds[:, 0]]], kind="stable")]
        return Steps(order, bounds)

    def _windows(self, random: np.random.Generator) -> Array | None:
        """For each sample, the stretch of the epoch in which its record is read."""
        if self.records is None or self.locality is None:
            return None
        count = int(self.records.max(initial=-1)) + 1
        places = random.permutation(count) if self.shuffle else np.arange(count)
        return np.asarray(places[self.records] // self.locality)

    def _cut(self, members: Array, size: _GroupSize, windows: Array | None) -> Array:
        """The bounds of one group's steps. Sorts `members` by length, in place, if lengths count."""
        ranks = size.world_size
        # What cannot be shared out goes before sorting, or the same extreme lengths would go in every epoch.
        unit = ranks * (size.batch_size or 1) if self.drop_last or size.batch_size == 1 else 1
        members = members[: len(members) // unit * unit]
        if self.lengths is not None and len(members):
            members[:] = members[
                _by_length(self.lengths[members], size, None if windows is None else windows[members])
            ]
        if self.lengths is not None and size.max_tokens:
            edges = _fill(self.lengths[members], size, size.max_tokens)
        else:
            edges = [*range(0, len(members), ranks * (size.batch_size or 1)), len(members)]
        if len(edges) > 1 and edges[-1] - edges[-2] < ranks:  # the last step would leave a rank idle
            if len(edges) > 2 and edges[-1] - edges[-3] >= 2 * ranks:
                edges[-2] = edges[-1] - ranks
            else:
                edges.pop()
        return np.array([edges[:-1], edges[1:]], np.int64).T


def _by_length(sizes: Array, size: _GroupSize, windows: Array | None) -> Array:
    """Sort within pools, upwards and downwards in turn, so that a step across two pools is even too."""
    sizes = sizes.reshape(len(sizes), -1)
    lengths = sizes.prod(axis=1)
    batch = size.batch_size or max(1, int((size.max_tokens or 0) / max(1, lengths.mean())))
    pools = (
        np.arange(len(lengths)) // (_SORTED_STEPS * size.world_size * batch) if windows is None else windows
    )
    # The last pool runs downwards, so that the final step has short samples to borrow.
    return np.lexsort([*np.where((pools[-1] - pools) % 2, sizes.T, -sizes.T)[::-1], pools])


def _fill(sizes: Array, size: _GroupSize, max_tokens: int) -> list[int]:
    """Edges of steps in which each rank's rows, padded to the step's longest, fit the budget."""
    edges, ranks, sizes = [0], size.world_size, sizes.reshape(len(sizes), prod(sizes.shape[1:]))
    lengths = sizes.prod(axis=1)
    while (start := edges[-1]) < len(lengths):
        most = min(size.batch_size or max_tokens, max_tokens // max(1, int(lengths[start])))
        longest = np.maximum.accumulate(sizes[start : start + most * ranks]).prod(axis=1)
        rows = np.arange(len(longest)) // ranks + 1
        fitting = int(np.searchsorted(rows * longest, max_tokens, side="right"))
        fitting = max(fitting, min(ranks, len(longest)))  # a rank's only row is not padded
        edges.append(start + (fitting if start + fitting == len(lengths) else fitting // ranks * ranks))
    return edges
