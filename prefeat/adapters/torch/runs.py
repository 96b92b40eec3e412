"""An epoch of tokens: runs in a shuffled order, cut into each rank's windows, and those into batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from prefeat.adapters.torch.dataset import Dataset, epoch_samples
from prefeat.adapters.torch.epochs import Epochs, Progress
from prefeat.adapters.torch.ranks import Ranks
from prefeat.common.arrays import Array, ceil_div
from prefeat.common.errors import ContractError, UsageError


class Runs(NamedTuple):
    """int64 [run]: its sample, and the first and the number of its tokens there."""

    samples: Array
    starts: Array
    counts: Array


@dataclass(frozen=True)
class Tokens:
    """What is known of a Dataset's tokens."""

    lengths: Array
    """int64 [sample]."""
    skipped: Array
    """int64 [sample]: by how many tokens a slice shortens its first run."""
    run_tokens: int
    row_bytes: int
    run_bytes: int
    """Of the values that a sample has once."""

    def run_counts(self) -> Array:
        return np.asarray(-(-(self.lengths + self.skipped) // self.run_tokens) * (self.lengths > 0))

    def shuffled(self, samples: Array, random: np.random.Generator) -> Runs:
        counts = self.run_counts()[samples]
        order = random.permutation(int(counts.sum()))
        owners = np.repeat(samples, counts)[order]
        edges = (order - np.repeat(counts.cumsum() - counts, counts)[order]) * self.run_tokens
        edges -= self.skipped[owners]
        starts = np.maximum(edges, 0)
        return Runs(owners, starts, np.minimum(edges + self.run_tokens, self.lengths[owners]) - starts)


@dataclass(eq=False)
class Window:
    """The tokens that a rank holds at one time: a range of those in all the runs, which `end` where given."""

    epoch: Runs
    ends: Array
    tokens: range
    seed: list[int]
    next: Window | None

    def runs(self) -> Runs:
        """In the order of the store, which is the one that reads fastest."""
        start, stop = self.tokens.start, self.tokens.stop
        first, last = np.searchsorted(self.ends, [start, stop - 1], side="right")
        samples, starts, counts = (values[first : last + 1].copy() for values in self.epoch)
        before = start - (self.ends[first] - counts[0])
        starts[0] += before
        counts[0] -= before
        counts[-1] -= self.ends[last] - stop
        order = np.lexsort([starts, samples])
        return Runs(samples[order], starts[order], counts[order])

    def order(self) -> Array:
        return np.random.default_rng(self.seed).permutation(len(self.tokens))


class Deal(NamedTuple):
    """One batch: these of a window's shuffled rows."""

    window: Window
    rows: slice


class TokenSteps(Epochs):
    """Each rank takes an even share of the epoch's tokens, in equally many steps."""

    def __init__(
        self,
        data: Dataset,
        ranks: Ranks,
        tokens: Tokens,
        *,
        batch_size: int,
        buffer_bytes: int,
        seed: int,
        drop_last: bool,
    ) -> None:
        super().__init__(data, ranks, batch_size, buffer_bytes)  # the buffer is a step's budget
        self._tokens, self._batch_size, self._seed, self._drop_last = tokens, batch_size, seed, drop_last
        once = tokens.run_bytes * int(tokens.run_counts().sum())
        row_bytes = tokens.row_bytes + ceil_div(once, max(1, int(tokens.lengths.sum())))
        self._buffer_steps = buffer_bytes // (batch_size * row_bytes)
        if self._buffer_steps < 2:
            raise UsageError(
                f"buffer_bytes={buffer_bytes:,} must hold two batches of {batch_size * row_bytes:,} bytes"
            )

    def _samples(self) -> Array:
        chosen = epoch_samples(self.data, self._seed, self.epoch)
        return np.arange(len(self.data)) if chosen is None else chosen

    def _edges(self) -> Array:
        """Where this rank's batches start and stop among all the tokens."""
        total, rank, size = int(self._tokens.lengths[self._samples()].sum()), self.rank, self._batch_size
        share, extra = divmod(total, self.world_size)
        full = self._drop_last or size == 1
        steps = share // size if full else ceil_div(share + bool(extra), size)
        if not share or not steps:
            raise UsageError(f"{total:,} tokens are too few for one step of {self.world_size} rank(s)")
        own = steps * size if full else share + (rank < extra)
        edges = np.minimum(np.arange(steps + 1) * size, own)
        edges[-2] = min(edges[-2], own - 1)  # a rank with a token fewer than others still has a last batch
        return np.asarray(rank * share + min(rank, extra) + edges)

    def __len__(self) -> int:
        return len(self._edges()) - 1

    def _batches(self, earlier: Progress) -> tuple[int, Callable[[int], Any]]:
        if earlier:
            size = earlier[-1][1]
            raise ContractError(
                f"this position is in an epoch of {size.world_size} rank(s), batch_size={size.batch_size} "
                f"and buffer_bytes={size.max_tokens}. Resume with those, or begin the next epoch with "
                "`set_epoch(loader.epoch + 1)`"
            )
        runs = self._tokens.shuffled(self._samples(), np.random.default_rng([self._seed, self.epoch]))
        edges, ends = self._edges().tolist(), runs.counts.cumsum()
        steps = len(edges) - 1
        count = 1 if steps <= self._buffer_steps else ceil_div(steps, self._buffer_steps // 2)
        windows: list[Window] = []
        later = None
        for first, stop in reversed(list(itertools.pairwise(n * steps // count for n in range(count + 1)))):
            seed = [self._seed, self.epoch, self.rank, first + 1]
            later = Window(runs, ends, range(edges[first], edges[stop]), seed, later)
            windows += [later] * (stop - first)

        def deal(step: int) -> Deal:
            start = (window := windows[~step]).tokens.start
            return Deal(window, slice(edges[step] - start, edges[step + 1] - start))

        return steps, deal

    def _options(self) -> list[Any]:
        return [self._seed, vars(self._tokens), self._drop_last]

    def _is_shuffled(self) -> bool:
        return True
