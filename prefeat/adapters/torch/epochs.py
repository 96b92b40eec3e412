"""Passes over batches, and where in an epoch a run has got to."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

from prefeat.adapters.torch.dataset import Dataset, identity, keys_hash
from prefeat.adapters.torch.ranks import Ranks
from prefeat.adapters.torch.steps import BatchSize, StepSize
from prefeat.common.arguments import check_count
from prefeat.common.errors import ContractError, UsageError
from prefeat.common.fingerprints import fingerprint

Progress = list[tuple[int, StepSize]]
"""The steps taken in an epoch, in one stretch for each size of step that it was run with."""


@dataclass(eq=False)
class Pass(Iterator[Any]):
    """One pass. A reader that takes its `batches` ahead calls `advance` as it hands each one out."""

    batches: Iterator[Any]
    _handed_out: Callable[[Pass], None]
    taken: int = 0

    def advance(self) -> None:
        self.taken += 1
        self._handed_out(self)

    def __next__(self) -> Any:
        batch = next(self.batches)
        self.advance()
        return batch


class Epochs(ABC):
    """A shuffled pass that is broken off goes on in the next, and an unshuffled one starts again.

    A pass of one batch is a look. The first in a row costs no batch, and none moves the position back.
    """

    def __init__(self, data: Dataset, ranks: Ranks, batch_size: BatchSize, max_tokens: int | None) -> None:
        self.data, self._ranks, self._limits = data, ranks, (batch_size, max_tokens)
        self._move_to(0, [])

    def _move_to(self, epoch: int, progress: Progress) -> None:
        self.epoch, self._looked = epoch, False
        self._start = self._reached = self._saved = progress
        self._passes: list[weakref.ref[Pass]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": []}

    @abstractmethod
    def _batches(self, earlier: Progress) -> tuple[int, Callable[[int], Any]]:
        """The number of steps that follow the `earlier` stretches, and this rank's batch for each."""

    @abstractmethod
    def _options(self) -> list[Any]:
        """All that decides the order of an epoch, beside the data and the size of a step."""

    @abstractmethod
    def _is_shuffled(self) -> bool: ...

    @property
    def rank(self) -> int:
        """This process's number."""
        return self._ranks.find()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._ranks.find()[1]

    @property
    def _size(self) -> StepSize:
        return StepSize(self.world_size, *self._limits)

    @cached_property
    def _hash(self) -> str:
        return fingerprint([identity(self.data), *self._options()]).hex()

    def _identity(self) -> str:
        return self._hash

    def __len__(self) -> int:
        """The batches in a whole pass of this epoch."""
        return self._batches([])[0]

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass begin that epoch, at the position that was loaded for it if one was."""
        if check_count(epoch, "an epoch", low=0) != self.epoch:
            self._move_to(int(epoch), [])
        self._reached, self._looked = self._start, False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as JSON. It is the same on every rank."""
        found = self._identity()
        progress = [[steps, *astuple(size)] for steps, size in self._saved]
        return {"data": found, "epoch": self.epoch, "progress": progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass begin at the first batch that had not been handed out."""
        try:
            saved_for, epoch = state["data"], check_count(state["epoch"], "an epoch", low=0)
            progress = [(int(steps), StepSize.from_json(*size)) for steps, *size in state["progress"]]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"this is not what `state_dict` returned: {error!r}") from error
        before, self.epoch = self.epoch, epoch
        if saved_for != self._identity():
            self.epoch = before
            raise ContractError(
                "this position was saved for other data: the store, keys, seed or grouping differ"
            )
        self._move_to(epoch, progress)

    def __iter__(self) -> Pass:
        self._ranks.begin_pass(
            lambda: fingerprint([keys_hash(self.data), self._options(), self._limits]).hex()
        )
        goes_on = self._reached == self._start or self._is_shuffled()
        epoch, size, earlier, first = self.epoch, self._size, self._reached if goes_on else self._start, 0
        if earlier and earlier[-1][1] == size:
            earlier, first = earlier[:-1], earlier[-1][0]
        count, batch = self._batches(earlier)
        if (earlier or first) and first >= count:  # too few samples were left for the new number of ranks
            self.set_epoch(epoch + 1)
            return iter(self)

        def handed_out(current: Pass) -> None:
            if first + current.taken == count:
                self._move_to(epoch + 1, [])
            elif epoch == self.epoch:
                self._note(current, [*earlier, (first + current.taken, size)])

        return Pass(map(batch, range(first, count)), handed_out)

    def _note(self, current: Pass, progress: Progress) -> None:
        if current.taken > 1:
            self._reached, self._saved, self._looked = progress, progress, False
            return
        # While an earlier pass is under way, the position is that one's.
        self._passes = [*(other for other in self._passes if other()), weakref.ref(current)]
        if len(self._passes) == 1 and _steps(progress) > _steps(self._saved):
            self._saved = progress
        self._reached, self._looked = progress if self._looked else self._reached, True


def _steps(progress: Progress) -> int:
    return sum(steps for steps, _ in progress)


def skip_to(epochs: Epochs, step: int) -> None:
    """Make the next pass begin at this step of its epoch."""
    epochs._move_to(epochs.epoch, [(step, epochs._size)] if step else [])  # noqa: SLF001


class FixedBatches(Epochs):
    """The user's own index lists, which are taken anew from them in each epoch."""

    def __init__(self, data: Dataset, batches: Iterable[Sequence[Any]]) -> None:
        super().__init__(data, Ranks(0, 1), None, None)
        self._given = list(batches) if isinstance(batches, Iterator) else batches
        self._listed: tuple[int, list[list[Any]]] | None = None
        self._told = 0
        sources = (batches, getattr(batches, "sampler", None))
        self._sources: list[Any] = [source for source in sources if hasattr(source, "set_epoch")]

    def __iter__(self) -> Pass:
        self._options()
        return super().__iter__()

    def _draw(self) -> list[list[Any]]:
        try:
            return [list(batch) for batch in self._given]
        except TypeError as error:
            raise UsageError(f"a Loader takes lists of indices, such as [[0, 1], [2, 3]]: {error}") from error

    def _options(self) -> list[Any]:
        for source in self._sources:  # loops written for torch call `set_epoch` on their own sampler
            if (epoch := getattr(source, "epoch", self._told)) != self._told:
                self.set_epoch(epoch)
        if self._listed is None or self._listed[0] != self.epoch:
            self._told = self.epoch
            for source in self._sources:
                source.set_epoch(self.epoch)
            self._listed = self.epoch, self._draw()
            vars(self).pop("_hash", None)
        return [self._listed[1]]

    def _is_shuffled(self) -> bool:
        told = [getattr(source, "shuffle", True) for source in self._sources]
        return any(told) if told else fingerprint(self._options()) != fingerprint([self._draw()])

    def _batches(self, earlier: Progress) -> tuple[int, Callable[[int], Any]]:
        (batches,) = self._options()
        return len(batches), batches.__getitem__

    def _identity(self) -> str:
        self._options()
        return self._hash
