"""Batches read ahead in threads, and moved to the device before they are needed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from prefeat.adapters.torch.buffers import Allocate, BufferPool
from prefeat.adapters.torch.dataset import Dataset, parts_of
from prefeat.adapters.torch.epochs import Epochs, FixedBatches, skip_to
from prefeat.adapters.torch.memory import exceeds_memory
from prefeat.adapters.torch.sampler import Sampler
from prefeat.adapters.torch.transfer import Device, Transfer
from prefeat.common.arguments import check_count
from prefeat.common.arrays import ceil_div
from prefeat.common.errors import UsageError
from prefeat.common.threads import default_threads, map_ahead, own_pool
from prefeat.store import reading_past_cache


class Loader:
    """Iterates over the batches that `sampler` names, in its order. Each full pass is a new epoch.

    A batch's memory is used again only when none of its tensors is held any more.

    Args:
        data: A `Dataset`.
        sampler: A `Sampler`, or any sequence of index lists.
        device: Where batches are moved, ahead of their use.
        collate: Finishes each batch, in the loader's threads.
        prefetch: How many batches are read ahead.
        threads: How many threads read them. By default it is this rank's share of the CPUs.

    Example:
        for batch in pf.Loader(data, pf.Sampler(data, batch_size=8), device="cuda"):
            loss = student(batch["x"])
    """

    def __init__(
        self,
        data: Dataset,
        sampler: Iterable[Sequence[Any]],
        *,
        device: Device | None = None,
        collate: Callable[[Any], Any] | None = None,
        prefetch: int | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(data, Dataset):
            raise UsageError(f"a Loader reads a prefeat Dataset, not a {type(data).__name__}")
        if isinstance(sampler, Epochs) and len(sampler.data) != len(data):
            raise UsageError(
                f"the Dataset has {len(data):,} samples, and the Sampler was made for another, of "
                f"{len(sampler.data):,}. Make the Sampler from this Dataset"
            )
        if isinstance(sampler, int):
            raise UsageError(f"a Loader takes a sampler, such as `Sampler(data, batch_size={sampler})`")
        self.data, self.collate = data, collate
        self.sampler = sampler if isinstance(sampler, Epochs) else FixedBatches(data, sampler)
        self.threads = default_threads() if threads is None else check_count(threads, "threads")
        ahead = 2 if all(part.store.is_local for part in parts_of(data)) else 8
        self.prefetch = ahead if prefetch is None else check_count(prefetch, "prefetch")
        self._transfer = Transfer(device)
        self._buffers = BufferPool()
        repeats_soon = isinstance(sampler, Sampler) and sampler.locality is not None
        self._past_cache = not repeats_soon and exceeds_memory(data)

    def __len__(self) -> int:
        return len(self.sampler)

    @property
    def epoch(self) -> int:
        """The epoch under way."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass begin that epoch, at the position that was loaded for it if one was."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as JSON. It is the same on every rank."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass begin at the first batch that had not been handed out."""
        self.sampler.load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        """What Accelerate's `skip_first_batches`, and so a Trainer that resumes, takes from a DataLoader."""
        if name == "dataset":
            return _BatchesByStep(self)
        if name == "batch_sampler":
            return _StepNumbers(self)
        if name == "prefetch_factor":
            return None
        if name == "collate_fn":
            return operator.itemgetter(0)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _jobs(self, batches: Iterator[Any]) -> Iterator[Any]:
        """What `_make` takes for each of a pass's batches."""
        return batches

    def _make(self, job: Any, allocate: Allocate) -> Any:
        return self.data.batch(job, allocate=allocate, threads=ceil_div(self.threads, self.prefetch))

    def _read(self, job: Any) -> Callable[[], Any]:
        with reading_past_cache(self._past_cache):
            batch = self._make(job, self._transfer.allocate or self._buffers.for_batch())
        return self._transfer.start(self.collate(batch) if self.collate else batch)

    def __iter__(self) -> Iterator[Any]:
        current = iter(self.sampler)

        def hand_out(finish: Callable[[], Any]) -> Any:
            current.advance()
            return finish()

        with own_pool("load", self.prefetch, wait=False) as pool:
            yield from map(hand_out, map_ahead(pool, self._read, self._jobs(current.batches), self.prefetch))


class _StepNumbers:
    def __init__(self, loader: Loader) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        return ([step] for step in range(len(self)))


class _BatchesByStep:
    """The steps that are skipped are never read, and the rest are read ahead as in any pass."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._step = loader, -1

    def __len__(self) -> int:
        return len(self._loader.data)

    def __getitem__(self, step: int) -> Any:
        if step != self._step:
            skip_to(self._loader.sampler, step)
            self._batches = iter(self._loader)
        self._step = step + 1
        return next(self._batches)
