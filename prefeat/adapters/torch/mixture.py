"""Several Datasets as one, joined or mixed by weights."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from prefeat.adapters.torch.buffers import BufferPool
from prefeat.adapters.torch.collate import Gathered, Sample, check_not_empty, uneven_axes, value_shapes
from prefeat.adapters.torch.dataset import (
    Dataset,
    check_plain,
    first_sample,
    gather,
    keys_hash,
    parts_of,
    uneven_in,
)
from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.common.fingerprints import fingerprint
from prefeat.store import Picks

SOURCE = "source"


class Mixture(Dataset):
    """Datasets with the same names, one after the other. A batch may hold samples of several.

    Each key gets the label `source`: the number of its Dataset.

    Args:
        datasets: Usually of different stores.
        weights: Each one's share of an epoch. One that is larger than its share goes on in the next epoch,
            and one that is smaller is repeated evenly. By default every sample is read once.
        epoch_size: The samples in an epoch with weights. By default it is as many as there are.

    Example:
        data = pf.Mixture([pf.Dataset(web), pf.Dataset(books)], weights=[3, 1])
    """

    def __init__(
        self,
        datasets: Iterable[Dataset],
        weights: Sequence[float] | None = None,
        *,
        epoch_size: int | None = None,
    ) -> None:
        given = [datasets] if isinstance(datasets, Dataset) else datasets
        self.datasets = [check_plain(data, "a Mixture") for data in given]
        if not self.datasets or any(not len(x) or isinstance(x, Mixture) for x in self.datasets):
            raise UsageError("a Mixture takes one or more Datasets that have samples and are not Mixtures")
        self._starts = [0, *itertools.accumulate(map(len, self.datasets))]
        self.store = self.datasets[0].store
        self.keys = _JoinedKeys(self.datasets, self._starts)
        self._buffers, self._shares = BufferPool(), _shares(weights, epoch_size, self._starts)
        firsts = [first_sample(data) for data in self.datasets]
        for data, first in zip(self.datasets, firsts, strict=True):
            if first.keys() != firsts[0].keys():
                raise UsageError(
                    f"the Datasets of a Mixture have other names: {list(firsts[0])} and {list(first)}"
                )
            if data.classes != self.classes:
                raise UsageError(
                    "the Datasets of a Mixture number their classes differently. "
                    "Give each the same list, as `Classes(column, names)`"
                )
        known = [uneven_in(data) for data in self.datasets]
        self._uneven = {}
        for name in (name for name in firsts[0] if all(isinstance(x[name], list) for x in firsts)):
            between = uneven_axes(value_shapes([first[name][0] for first in firsts]))  # type: ignore[index]
            self._uneven[name] = max(between, *(axes.get(name, 0) for axes in known))

    @property
    def classes(self) -> dict[str, list[Any]]:
        """For each name that is a `Classes`, the classes by id."""
        return self.datasets[0].classes

    def views(self, index: int) -> Sample:
        """One sample, with nothing read."""
        source, inner = _locate(self._starts, index)
        return self.datasets[source].views(inner)

    def _gather(self, indices: Sequence[Any]) -> Gathered:
        check_not_empty(indices)
        wanted, count = np.asarray(indices), len(self)
        if wanted.dtype.kind not in "iu" or not -count <= wanted.min() <= wanted.max() < count:
            raise IndexError(f"a batch has indices that are not those of {count:,} samples")
        sources = np.searchsorted(self._starts, wanted := wanted % count, side="right") - 1
        shares = []
        for source in np.unique(sources).tolist():
            rows = np.flatnonzero(sources == source)
            shares.append((rows, gather(self.datasets[source], wanted[rows] - self._starts[source])))
        return {name: _join(name, [(rows, values[name]) for rows, values in shares]) for name in shares[0][1]}

    @property
    def _parts(self) -> Sequence[Dataset]:
        return [part for data in self.datasets for part in parts_of(data)]

    def _epoch_samples(self, seed: int | None, epoch: int) -> Array | None:
        if self._shares is None:
            return None
        drawn = []
        for source, (data, share) in enumerate(zip(self.datasets, self._shares, strict=True)):
            turns = (epoch * share + np.arange(share)) % len(data)
            if seed is not None:
                turns = np.random.default_rng([seed, source, len(data)]).permutation(len(data))[turns]
            drawn.append(self._starts[source] + turns)
        return np.concatenate(drawn)

    @cached_property
    def _listed_keys(self) -> bytes:
        return fingerprint([list(map(keys_hash, self.datasets)), self._shares])


class _JoinedKeys(Sequence[Mapping[str, Any]]):
    def __init__(self, datasets: Sequence[Dataset], starts: Sequence[int]) -> None:
        self._datasets, self._starts = datasets, starts

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        source, inner = _locate(self._starts, index)
        return {SOURCE: source, **self._datasets[source].keys[inner]}


def _locate(starts: Sequence[int], index: int) -> tuple[int, int]:
    index = range(starts[-1])[index]
    source = bisect.bisect_right(starts, index) - 1
    return source, index - starts[source]


def _shares(weights: Sequence[float] | None, size: int | None, starts: Sequence[int]) -> list[int] | None:
    """How many samples each Dataset gives to an epoch."""
    if weights is None:
        if size is not None:
            raise UsageError("epoch_size needs weights")
        return None
    numbers = np.asarray(weights)
    valid = numbers.dtype.kind in "iuf" and numbers.shape == (len(starts) - 1,)
    if not (valid and np.isfinite(numbers).all() and numbers.min() >= 0 and numbers.max() > 0):
        raise UsageError(
            f"weights are a number of at least 0 for each Dataset, not all 0, and not {weights!r}"
        )
    size = starts[-1] if size is None else check_count(size, "epoch_size")
    shares = np.diff(np.rint(numbers.cumsum() / numbers.sum() * size), prepend=0).astype(np.int64)
    if ((shares == 0) & (numbers > 0)).any():
        raise UsageError(f"a weight of {weights!r} gives no sample in an epoch of {size:,}. Raise epoch_size")
    return list(shares.tolist())


def _join(name: str, shares: Sequence[tuple[Array, Any]]) -> Any:
    """One name's values of several Datasets, each at its rows."""
    kinds = {type(values) for _, values in shares}
    if kinds == {Picks}:
        return Picks.join(shares)
    if Picks in kinds:
        raise UsageError(f"{name!r} is a view in only some Datasets of a Mixture")
    order = np.argsort(np.concatenate([rows for rows, _ in shares]))
    if kinds == {np.ndarray}:
        return np.concatenate([values for _, values in shares])[order]
    joined = [x for _, values in shares for x in (values if isinstance(values, list) else values.tolist())]
    return [joined[at] for at in order.tolist()]
