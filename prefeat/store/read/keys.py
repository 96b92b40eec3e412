"""A lazy product of labels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, overload

import numpy as np

from prefeat.common.arrays import Array, strides
from prefeat.store.commits.dimensions import Dimension
from prefeat.store.schema.labels import Key, Label


def _getter(labels: Sequence[Label] | Dimension) -> Callable[[int], Label]:
    if not isinstance(labels, Dimension):
        return labels.__getitem__
    return labels.labels.__getitem__ if isinstance(labels.labels, range) else labels.label


def addition_of(dimension: Dimension, labels: Sequence[Label]) -> list[int]:
    """For each label, a number that is higher the later it was added, and equal for those added together."""
    ends = np.cumsum([segment.count for segment in dimension._segments])
    return list(np.searchsorted(ends, dimension.find_all(labels), side="right").tolist())


class Keys(Sequence[Key]):
    """Every combination of the labels, in row-major order: the last dimension changes fastest."""

    def __init__(self, labels: Mapping[str, Sequence[Label] | Dimension]) -> None:
        """A dimension stands for all the labels that it has now."""
        self._labels = {name: x.labels if isinstance(x, Dimension) else x for name, x in labels.items()}
        shape = [len(values) for values in self._labels.values()]
        self._axes = list(zip(labels, map(_getter, labels.values()), strides(shape), shape, strict=True))
        self._count = prod(shape)

    @cached_property
    def labels(self) -> dict[str, Sequence[Label]]:
        """A copy of each dimension's labels. Sorting the store's own would make it read other records."""
        return {name: values[:] for name, values in self._labels.items()}

    def along(self, name: str) -> Sequence[Label]:
        """One dimension's labels. Not a copy."""
        return self._labels[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Keys, (self._labels,)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Key: ...
    @overload
    def __getitem__(self, index: slice) -> list[Key]: ...
    def __getitem__(self, index: int | slice) -> Key | list[Key]:
        if isinstance(index, slice):
            return [self[at] for at in range(self._count)[index]]
        index = operator.index(index)
        if not -self._count <= index < self._count:
            raise IndexError(f"key {index} is out of range for {self._count:,} keys")
        key = {}
        for name, label, step, size in self._axes:
            key[name] = label(index // step % size)
        return key

    def codes(self, name: str) -> Array:
        """int64 [key]: the place of each key's label in `labels[name]`."""
        _, _, step, size = self._axes[list(self._labels).index(name)]
        return np.arange(self._count) // max(1, step) % max(1, size)

    def __repr__(self) -> str:
        return f"<{self._count:,} keys: {' x '.join(f'{size:,} {name}' for name, *_, size in self._axes)}>"
