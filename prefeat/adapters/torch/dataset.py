"""A torch Dataset whose samples are described by lazy views."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
import torch

from prefeat.adapters.torch.buffers import Allocate, BufferPool
from prefeat.adapters.torch.collate import MASK, Batch, Sample, columns, pad_tensors, read_views, stack_plain
from prefeat.common.arrays import Array
from prefeat.common.errors import MissingError, UsageError
from prefeat.common.threads import default_threads
from prefeat.store import Store, View, consistently, stack_views, stage_of
from prefeat.store.schema import ENCODED, Field

COMMIT_MAX_AGE_S = 5.0
"""How long training may go on reading a record that another process has replaced."""

_PROBES = 1024


class Dataset(torch.utils.data.Dataset[Batch]):
    """Sample i is `sample(store, **keys[i])`, a dict of views and plain values, with its views read.

    `data[i]` is one sample, and `data[[i, j]]` a batch. Missing records are reported here, unless
    `check=False`. The sample function may run more than once for a key, and in several threads at a time.

    Args:
        store: From `open`.
        sample: Takes the store and a key's labels, and reads nothing itself.
        keys: Those of the samples, as `store.keys` or `store.done` gives them.
        check: Look for missing records now.

    Example:
        data = pf.Dataset(store, lambda store, case: {"x": store["hidden"].at(case=case)}, store.done())
    """

    def __init__(
        self,
        store: Store,
        sample: Callable[..., Sample],
        keys: Iterable[Mapping[str, Any]],
        *,
        check: bool = True,
    ) -> None:
        if not isinstance(store, Store):
            raise UsageError(f"a Dataset takes a store from `prefeat.open`, not {store!r}")
        self.store, self.sample = store, sample
        self.keys: Sequence[Mapping[str, Any]] = keys if isinstance(keys, Sequence) else list(keys)
        if len(self.keys) and not isinstance(first := self.keys[0], Mapping):
            raise UsageError(
                f"a key is a dict of labels, as `store.keys(case=...)` gives them, not {first!r}"
            )
        self._buffers = BufferPool()
        if check:
            self._check_present()

    def __len__(self) -> int:
        return len(self.keys)

    def views(self, index: int) -> Sample:
        """What the sample function gives for one index, with nothing read."""
        return self.sample(self.store, **self.keys[index])

    def __getitem__(self, index: Any) -> Any:
        if is_batch(index):
            return self.batch(index)

        def read() -> Batch:
            values = columns([self.views(operator.index(index))])
            tensors = read_views(values, self._buffers.for_batch(), _threads(), always_mask=False)
            return {name: rows[0] for name, rows in (values | tensors).items()}

        return consistently(read, max_age_s=COMMIT_MAX_AGE_S)

    def batch(
        self, indices: Sequence[Any], *, allocate: Allocate | None = None, threads: int | None = None
    ) -> Any:
        """Samples stacked along a new first axis. Ragged axes are padded with zeros, and get a mask.

        The Loader calls this, so a subclass that overrides it passes the options on.
        """

        def read() -> Batch:
            values = columns(list(map(self.views, indices)))
            tensors = read_views(values, allocate or self._buffers.for_batch(), threads or _threads())
            plain = {name: stack_plain(name, rows) for name, rows in values.items() if name not in tensors}
            return values | plain | tensors

        return consistently(read, max_age_s=COMMIT_MAX_AGE_S)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """A `collate_fn` for torch's DataLoader, which gives the batches that the Loader does."""
        values = columns(samples)
        batch: Batch = {}
        for name, rows in values.items():
            field = self._fields.get(name)
            if field and field.dtype in ENCODED:
                batch[name] = rows
            elif field and field.ragged:
                shapes = ([row.shape[place] for place in field.ragged_places] for row in rows)
                masks = values.get(MASK.format(name)) or [torch.ones(x, dtype=torch.bool) for x in shapes]
                batch[name], batch[MASK.format(name)] = pad_tensors(rows), pad_tensors(masks)
            elif name not in batch:
                batch[name] = stack_plain(name, rows)
        return batch

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return {name: view.field.declared for name, view in _views_of(self.views(0)).items()}

    def lengths(self, name: str | None = None) -> Array:
        """int64 [sample]: the ragged length of the view `name`, from commits alone.

        `name` may be left out if only one view is ragged. Ragged axes and kept labels multiply, padded.
        """
        if not len(self):
            return np.zeros(0, np.int64)
        ragged = [name for name, x in self._fields.items() if x.ragged and x.dtype not in ENCODED]
        if name not in ragged and (name is not None or len(ragged) != 1):
            raise UsageError(
                f"name the ragged view whose lengths count (by_length= of a Sampler), out of {ragged}"
            )
        chosen = name or ragged[0]

        def measure(indices: range) -> Array:
            views = [self.views(index)[chosen] for index in indices]
            if not any(view.kept for view in views):
                with suppress(UsageError):  # views that cannot be stacked are measured one by one
                    if not (stack := stack_views(views)).padded:
                        return np.asarray(stack.lengths().prod(axis=-1))
            places = [len(views[0].kept) + place for place in self._fields[chosen].ragged_places]
            return np.array([prod(view.kept) * np.take(view.shape, places).prod() for view in views])

        runs = (range(len(self))[start : start + 4096] for start in range(0, len(self), 4096))
        return np.concatenate([consistently(partial(measure, x), max_age_s=COMMIT_MAX_AGE_S) for x in runs])

    def _check_present(self) -> None:
        """Try evenly spread samples. If a stage that they read has any gap, try them all."""
        probes = np.unique(np.linspace(0, len(self) - 1, min(len(self), _PROBES)).astype(np.int64)).tolist()
        if len(probes) < len(self) or not self.store.is_local:
            try:
                fields = {view.field for index in probes for view in _views_of(self.views(index)).values()}
                names, stages = {x.name for x in fields}, set(map(stage_of, fields))
                if all(stage.is_complete(names) for stage in stages):
                    return
            except MissingError:
                pass
        problems = self._absences()
        if first := list(itertools.islice(problems, 1001)):
            count = "over 1,000" if len(first) > 1000 else f"{len(first):,}"
            lines = "".join(f"\n  {problem}" for problem in first[:5])
            raise MissingError(
                f"{count} of the {len(self):,} samples need records that are missing, such as:{lines}\n"
                "Finish the build, or take the keys from `store.done()`"
            )

    def _absences(self) -> Iterator[str]:
        def find(index: int) -> None:
            for view in _views_of(self.views(index)).values():
                stack_views([view])

        for index in range(len(self)):
            try:
                consistently(partial(find, index), max_age_s=COMMIT_MAX_AGE_S)
            except MissingError as error:
                yield f"sample {index}: {error}"


def is_batch(index: Any) -> bool:
    """Whether an index names several samples. A mask is refused, since it would pass for 0s and 1s."""
    if not isinstance(index, list) and not getattr(index, "ndim", 0):
        return False
    if len(index) and str(getattr(index[0], "dtype", type(index[0]).__name__)).endswith("bool"):
        raise UsageError("expected the indices of a batch, found a mask. Give `np.flatnonzero(mask)`")
    return True


def _views_of(sample: Sample) -> dict[str, View]:
    return {name: rows[0] for name, rows in columns([sample]).items() if isinstance(rows[0], View)}


def _threads() -> int:
    worker = torch.utils.data.get_worker_info()
    return max(1, default_threads() // (worker.num_workers if worker else 1))
