"""Which samples each rank reads at each step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from prefeat.adapters.torch.dataset import Dataset, epoch_samples, ragged_sizes
from prefeat.adapters.torch.epochs import Epochs, Progress
from prefeat.adapters.torch.groups import GroupBy, Groups, find_groups, record_codes
from prefeat.adapters.torch.ranks import Ranks
from prefeat.adapters.torch.steps import BatchSize, Recipe, Steps, StepSize
from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError

ByLength = bool | str | Sequence[int] | Array


class Sampler(Epochs):
    """Shuffled batches of indices. Ranks get disjoint samples, as many batches, and one group at a time.

    Args:
        data: A `Dataset`.
        batch_size: The most samples in one rank's batch, or a dict or function that gives that for a group.
        group_by: Dimensions of the keys, table columns or names in a sample, where a view counts by its
            shape. Or a function of a key. A batch never mixes groups.
        seed: Of the order, together with the epoch.
        rank: This process's number. By default it is found when a pass begins.
        world_size: The number of ranks, likewise.
        shuffle: False keeps the order of the keys.
        drop_last: Leave out batches that are not full.
        by_length: Put samples of similar stored length together: True, the name of the view that counts,
            or the lengths.
        max_tokens: Do so too, and fill each batch to that many padded tokens.
        locality: Read the samples of that many records before going on to others.

    Example:
        pf.Sampler(data, batch_size=8, group_by="chunk", seed=0)
    """

    def __init__(
        self,
        data: Dataset,
        *,
        batch_size: int | Mapping[Any, int] | Callable[[Any], int] | None = None,
        group_by: GroupBy = (),
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        by_length: ByLength = False,
        max_tokens: int | None = None,
        locality: int | None = None,
    ) -> None:
        if not isinstance(data, Dataset):
            raise UsageError(f"a Sampler takes a prefeat Dataset, not a {type(data).__name__}")
        self.seed, groups = check_count(seed, "seed", 0, 1 << 64), find_groups(data, group_by)
        max_tokens = None if max_tokens is None else check_count(max_tokens, "max_tokens")
        sizes = _batch_size(1 if batch_size is max_tokens is None else batch_size, groups, bool(group_by))
        super().__init__(data, Ranks(rank, world_size), sizes, max_tokens)
        lengths = None if by_length is False and max_tokens is None else _lengths(data, by_length, max_tokens)
        records = None if locality is None else record_codes(data)
        self.locality = None if locality is None else check_count(locality, "locality")
        self._recipe = Recipe(groups.codes, lengths, records, self.locality, shuffle, drop_last)
        self._drawn: tuple[Any, Steps] | None = None
        self._checked: StepSize | None = None
        size = StepSize(1, sizes, max_tokens)
        with suppress(UsageError):  # the ranks may be told later
            size = self._size
        self._check_groups(size)

    def _check_groups(self, size: StepSize) -> None:
        if size == self._checked:
            return
        counts = np.bincount(self._recipe.groups)
        least = size.world_size * np.array((size.batch_size or 1) if self._recipe.drop_last else 1)
        if never := int(counts[counts < least].sum()):
            problem = f"{never:,} sample(s) are in groups too small for one step, which needs {least.min()}"
            if never == len(self.data):
                raise UsageError(f"all {problem}")
            logging.getLogger("prefeat").warning("%s; they will never be read", problem)
        self._checked = size

    def _draw(self, earlier: Progress, now: StepSize) -> Steps:
        if self._drawn is None or self._drawn[0] != (self.epoch, earlier, now):
            self._check_groups(now)
            chosen = epoch_samples(self.data, self.seed if self._recipe.shuffle else None, self.epoch)
            recipe = self._recipe if chosen is None else self._recipe.of(chosen)
            left = np.ones(len(recipe.groups), bool)
            for stretch, (taken, size) in enumerate([*earlier, (0, now)]):
                steps = recipe.draw(np.flatnonzero(left), size, [self.seed, self.epoch, stretch])
                for step in range(taken):
                    left[steps.samples(step)] = False
            steps = steps if chosen is None else Steps(chosen[steps.order], steps.bounds)
            self._drawn = (self.epoch, earlier, now), steps
        return self._drawn[1]

    def _batches(self, earlier: Progress) -> tuple[int, Callable[[int], Any]]:
        steps, share = self._draw(earlier, self._size), slice(self.rank, None, self.world_size)
        return len(steps), lambda step: steps.samples(step)[share].tolist()

    def _options(self) -> list[Any]:
        return [self.seed, vars(self._recipe)]

    def _is_shuffled(self) -> bool:
        return self._recipe.shuffle


def _batch_size(given: Any, groups: Groups, grouped: bool) -> BatchSize:
    if not callable(given) and not isinstance(given, Mapping):
        return None if given is None else check_count(given, "batch_size")
    if not grouped:
        raise UsageError("a batch_size for each group needs group_by")
    values = [groups.value(code) for code in range(groups.codes.max(initial=-1) + 1)]
    if lacking := [value for value in values if not callable(given) and value not in given]:
        raise UsageError(
            f"batch_size has no entry for the group {lacking[0]!r}; the groups are {values[:10]}"
        )
    return tuple(
        check_count(given(x) if callable(given) else given[x], f"the batch_size of {x!r}") for x in values
    )


def _lengths(data: Dataset, by: ByLength, max_tokens: int | None) -> Array:
    """int64 [sample], or [sample, factor] where a batch is padded along several axes."""
    if isinstance(by, bool | str):
        sizes = ragged_sizes(data, by if isinstance(by, str) else None)
        lengths = sizes.prod(axis=1)
    elif (sizes := (lengths := np.asarray(by, np.int64))).shape != (len(data),):
        raise UsageError(f"by_length has shape {lengths.shape}, and there are {len(data):,} samples")
    if max_tokens is not None and lengths.max(initial=0) > max_tokens:
        key = data.keys[int(lengths.argmax())]
        raise UsageError(f"the sample {dict(key)} has length {lengths.max()}, over max_tokens={max_tokens}")
    return sizes if sizes.ndim > 1 and sizes.shape[1] > 2 else lengths
