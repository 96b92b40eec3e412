"""Which samples each rank reads at each step, and where in an epoch a run has got to."""

from __future__ import annotations

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from prefeat.adapters.torch.dataset import Dataset
from prefeat.adapters.torch.steps import Recipe, Steps, StepSize
from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array
from prefeat.common.errors import ContractError, UsageError
from prefeat.common.fingerprints import fingerprint
from prefeat.store import Keys

Progress = list[tuple[int, StepSize]]
"""The steps taken in an epoch, in one stretch for each size of step that it was run with."""

GroupBy = str | Sequence[str] | Callable[[Mapping[str, Any]], Hashable]


@dataclass
class Pass(Iterator[Sequence[Any]]):
    """One pass. A reader that takes its `batches` ahead calls `advance` as it hands each one out."""

    batches: Iterator[Sequence[Any]]
    advance: Callable[[], None]

    def __next__(self) -> Sequence[Any]:
        batch = next(self.batches)
        self.advance()
        return batch


class Epochs(ABC):
    """Passes over batches. A pass that is broken off starts again; only a full one ends its epoch."""

    def __init__(self, data: Dataset, size: StepSize) -> None:
        self.data, self._size = data, size
        self.epoch = 0
        self._start: Progress = []
        self._progress: Progress = []

    @abstractmethod
    def _batches(self, earlier: Progress) -> tuple[int, Callable[[int], Sequence[Any]]]:
        """The number of steps that follow the `earlier` stretches, and this rank's batch for each."""

    @abstractmethod
    def _identity(self) -> str: ...

    @cached_property
    def _data_hash(self) -> str:
        """Of the store's id and the keys. As pairs, since a fingerprint forgets the order of a dict."""
        keys = self.data.keys
        listed = [(dim, list(x)) for dim, x in keys.labels.items()] if isinstance(keys, Keys) else list(keys)
        return hashlib.sha256(self.data.store.id.encode() + fingerprint(listed)).hexdigest()[:32]

    def __len__(self) -> int:
        """The batches in a whole pass of this epoch."""
        return self._batches([])[0]

    def set_epoch(self, epoch: int) -> None:
        if check_count(epoch, "an epoch", low=0) != self.epoch:
            self.epoch, self._start, self._progress = int(epoch), [], []

    def state_dict(self) -> dict[str, Any]:
        identity = self._identity()
        progress = [[steps, *astuple(size)] for steps, size in self._progress]
        return {"data": identity, "epoch": self.epoch, "progress": progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            identity, epoch = state["data"], check_count(state["epoch"], "an epoch", low=0)
            progress = [(int(steps), StepSize(*size)) for steps, *size in state["progress"]]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"this is not what `state_dict` returned: {error!r}") from error
        before, self.epoch = self.epoch, epoch
        if identity != self._identity():
            self.epoch = before
            raise ContractError(
                "this position was saved for other data: the store, keys, seed or grouping differ"
            )
        self._start = self._progress = progress

    def __iter__(self) -> Pass:
        epoch, earlier, first = self.epoch, self._start, 0
        if earlier and earlier[-1][1] == self._size:
            earlier, first = earlier[:-1], earlier[-1][0]
        count, batch = self._batches(earlier)
        if self._start and first >= count:  # too few samples were left for the new number of ranks
            self.set_epoch(epoch + 1)
            return iter(self)
        self._progress = self._start
        steps = iter(range(first + 1, count + 1))

        def advance() -> None:
            if (step := next(steps)) == count:
                self.set_epoch(epoch + 1)
            else:
                self._progress = [*earlier, (step, self._size)]

        return Pass(map(batch, range(first, count)), advance)


class Sampler(Epochs):
    """Shuffled batches of indices. Ranks get disjoint samples, as many batches, and one group at a time.

    Args:
        data: A `Dataset`.
        batch_size: The most samples in one rank's batch.
        group_by: Dimensions of the keys, or a function of a key. A batch never mixes groups.
        seed: Of the order, together with the epoch.
        rank: This process's number. By default it is that of torch.distributed.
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
        batch_size: int | None = None,
        group_by: GroupBy = (),
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        by_length: bool | str | Sequence[int] | Array = False,
        max_tokens: int | None = None,
        locality: int | None = None,
    ) -> None:
        self.rank, self.world_size = _rank_and_world(rank, world_size)
        if batch_size is not None or max_tokens is None:
            batch_size = check_count(1 if batch_size is None else batch_size, "batch_size")
        max_tokens = None if max_tokens is None else check_count(max_tokens, "max_tokens")
        super().__init__(data, StepSize(self.world_size, batch_size, max_tokens))
        self.seed = check_count(seed, "seed", 0, 1 << 64)
        lengths = None if by_length is False and max_tokens is None else _lengths(data, by_length, max_tokens)
        records = None if locality is None else _codes(data, _record_dims(data))
        locality = None if locality is None else check_count(locality, "locality")
        self._recipe = Recipe(_codes(data, group_by), lengths, records, locality, shuffle, drop_last)
        self._drawn: tuple[Any, Steps] | None = None
        self._check_groups(self.world_size * ((batch_size or 1) if drop_last else 1))

    def _check_groups(self, least: int) -> None:
        sizes = np.bincount(self._recipe.groups)
        if never := int(sizes[sizes < least].sum()):
            problem = f"{never:,} sample(s) are in groups too small for one step, which needs {least}"
            if never == len(self.data):
                raise UsageError(f"all {problem}")
            logging.getLogger("prefeat").warning("%s; they will never be read", problem)

    def _draw(self, earlier: Progress) -> Steps:
        if self._drawn is None or self._drawn[0] != (self.epoch, earlier):
            left = np.ones(len(self.data), bool)
            for stretch, (taken, size) in enumerate([*earlier, (0, self._size)]):
                steps = self._recipe.draw(np.flatnonzero(left), size, [self.seed, self.epoch, stretch])
                for step in range(taken):
                    left[steps.samples(step)] = False
            self._drawn = (self.epoch, earlier), steps
        return self._drawn[1]

    def _batches(self, earlier: Progress) -> tuple[int, Callable[[int], Sequence[Any]]]:
        steps = self._draw(earlier)
        return len(steps), lambda step: steps.samples(step)[self.rank :: self.world_size].tolist()

    @cached_property
    def _hash(self) -> str:
        return fingerprint([self._data_hash, self.seed, vars(self._recipe)]).hex()

    def _identity(self) -> str:
        return self._hash


class FixedBatches(Epochs):
    """The user's own index lists, which are taken anew from them in each epoch."""

    def __init__(self, data: Dataset, batches: Iterable[Sequence[Any]]) -> None:
        super().__init__(data, StepSize(1, None, None))
        self._given = list(batches) if isinstance(batches, Iterator) else batches
        self._listed: tuple[int, list[list[Any]]] | None = None
        self._hash, self._told = "", 0
        sources = (batches, getattr(batches, "sampler", None))
        self._sources: list[Any] = [source for source in sources if hasattr(source, "set_epoch")]

    def __iter__(self) -> Pass:
        self._list()
        return super().__iter__()

    def _list(self) -> list[list[Any]]:
        for source in self._sources:  # loops written for torch call `set_epoch` on their own sampler
            if (epoch := getattr(source, "epoch", self._told)) != self._told:
                self.set_epoch(epoch)
        if self._listed is None or self._listed[0] != self.epoch:
            self._told = self.epoch
            for source in self._sources:
                source.set_epoch(self.epoch)
            try:
                self._listed, self._hash = (self.epoch, [list(batch) for batch in self._given]), ""
            except TypeError as error:
                raise UsageError(
                    f"a Loader takes lists of indices, such as [[0, 1], [2, 3]]: {error}"
                ) from error
        return self._listed[1]

    def _batches(self, earlier: Progress) -> tuple[int, Callable[[int], Sequence[Any]]]:
        batches = self._list()
        return len(batches), batches.__getitem__

    def _identity(self) -> str:
        batches = self._list()
        self._hash = self._hash or fingerprint([self._data_hash, batches]).hex()
        return self._hash


def _rank_and_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    started = torch.distributed.is_available() and torch.distributed.is_initialized()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if started else 1
    if rank is None and world_size != 1 and not started:
        raise UsageError("give rank= with world_size=, or start torch.distributed first")
    if rank is None:
        rank = torch.distributed.get_rank() if world_size != 1 else 0
    world_size = check_count(world_size, "world_size")
    return check_count(rank, f"the rank in a world of {world_size}", 0, world_size - 1), world_size


def _codes(data: Dataset, by: GroupBy) -> Array:
    """int64 [sample]: equal for samples of one group, and counting up from 0."""
    names = [] if callable(by) else [by] if isinstance(by, str) else list(by)
    if len(data) and (unknown := [name for name in names if name not in data.keys[0]]):
        raise UsageError(f"cannot group by {unknown}: the keys have {list(data.keys[0])}")
    codes = np.zeros(len(data), np.int64)
    if names and isinstance(data.keys, Keys):
        for name in names:
            codes = codes * len(data.keys.labels[name]) + data.keys.codes(name)
        return codes
    if not names and not callable(by):
        return codes
    numbers: dict[Hashable, int] = {}
    groups = map(by, data.keys) if callable(by) else (tuple(key[name] for name in names) for key in data.keys)
    return np.array([numbers.setdefault(_by_value(group), len(numbers)) for group in groups], np.int64)


def _by_value(group: Hashable) -> Hashable:
    """Tensors hash by identity, which would make each sample a group of its own."""
    if isinstance(group, tuple):
        return tuple(map(_by_value, group))
    return tuple(group.flatten().tolist()) if isinstance(group, torch.Tensor) else group


def _record_dims(data: Dataset) -> list[str]:
    per = {dim for stage in data.store.stages.values() for dim in stage.per}
    dims = [name for name in data.keys[0] if name in per] if len(data) else []
    if len(data) and not dims:
        raise UsageError(f"locality needs keys that name a record by one of {sorted(per)}")
    return dims


def _lengths(data: Dataset, by: bool | str | Sequence[int] | Array, max_tokens: int | None) -> Array:
    if isinstance(by, bool | str):
        lengths = data.lengths(by if isinstance(by, str) else None)
    elif (lengths := np.asarray(by, np.int64)).shape != (len(data),):
        raise UsageError(f"by_length has shape {lengths.shape}, and there are {len(data):,} samples")
    if max_tokens is not None and lengths.max(initial=0) > max_tokens:
        key = data.keys[int(lengths.argmax())]
        raise UsageError(f"the sample {dict(key)} has length {lengths.max()}, over max_tokens={max_tokens}")
    return lengths
