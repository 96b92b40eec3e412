"""Sorting a Dataset's samples into groups, by their keys, their views' shapes or their table columns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from prefeat.adapters.keys import PlacedKeys, column_codes, table_columns, table_stage
from prefeat.adapters.torch.collate import Gathered, views_in
from prefeat.adapters.torch.dataset import Dataset, first_sample, parts_of, scan, shapes
from prefeat.adapters.torch.mixture import SOURCE, Mixture
from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store import Keys

GroupBy = str | Sequence[str] | Callable[[Mapping[str, Any]], Hashable]


class Groups(NamedTuple):
    codes: Array
    """int64 [sample]: equal for samples of one group, and counting up from 0."""
    value: Callable[[int], Hashable]
    """What the samples with a code share."""


def find_groups(data: Dataset, by: GroupBy) -> Groups:
    if callable(by):
        return _numbered(map(by, data.keys))
    names = [] if not len(data) else [by] if isinstance(by, str) else list(by)
    codes, parts = np.zeros(len(data), np.int64), [_by_name(data, name) for name in names]
    product = isinstance(data.keys, Keys) and all(name in data.keys[0] for name in names)
    for part in parts:
        codes = codes * (part.codes.max() + 1) + part.codes
        codes = codes if product else _in_order(codes)[0]

    def value(code: int) -> Hashable:
        sample = firsts[code]
        values = tuple(part.value(part.codes[sample]) for part in parts)
        return values[0] if isinstance(by, str) else values

    firsts = np.unique(codes, return_index=True)[1] if names else [0]
    return Groups(codes, value)


def record_codes(data: Dataset) -> Array:
    """int64 [sample]: equal for the samples of one record."""
    found, count = [np.zeros(0, np.int64)], 0
    for part in filter(len, parts_of(data)):
        per = {dim for stage in part.store.stages.values() for dim in stage.per}
        if not (dims := [name for name in part.keys[0] if name in per]):
            raise UsageError(f"locality needs keys that name a record by one of {sorted(per)}")
        found.append(count + find_groups(part, dims).codes)
        count = found[-1].max() + 1
    return np.concatenate(found)


def _in_order(values: Array) -> tuple[Array, Array]:
    """Codes for int64 [sample], in the order in which the values first come, and each one's first sample."""
    _, firsts, codes = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[codes], np.sort(firsts)


def _numbered(values: Iterable[Any]) -> Groups:
    numbers: dict[Hashable, int] = {}
    try:
        codes = np.array([numbers.setdefault(_by_value(x), len(numbers)) for x in values], np.int64)
    except TypeError as error:
        raise UsageError(f"a group is a number, a string or a tuple of them: {error}") from error
    return Groups(codes, list(numbers).__getitem__)


def _by_value(group: Any) -> Any:
    """Tensors hash by identity, which would make each sample a group of its own."""
    if isinstance(group, tuple | list):
        return tuple(map(_by_value, group))
    return tuple(group.flatten().tolist()) if isinstance(group, torch.Tensor | np.ndarray) else group


def _by_name(data: Dataset, name: str) -> Groups:
    if isinstance(data, Mixture):
        return _across(data.datasets, name)
    keys, sample = data.keys, first_sample(data) if name not in data.keys[0] else {}
    if name in keys[0]:
        if isinstance(keys, Keys):
            return Groups(keys.codes(name), keys.along(name).__getitem__)
        if not isinstance(keys, PlacedKeys):
            return _numbered(key[name] for key in keys)
        codes, firsts = _in_order(keys.positions[name])
        return Groups(codes, lambda code: keys[firsts[code]][name])
    if name in views_in(sample):
        sizes, codes = shapes(data, name), np.zeros(len(data), np.int64)
        for along in sizes.T:
            codes = _in_order(codes * (along.max() + 1) + along)[0]
        firsts = _in_order(codes)[1]
        return Groups(codes, lambda code: tuple(sizes[firsts[code]].tolist()))
    if name in sample:
        return _numbered(
            value for values in scan(data, lambda found: _listed(found, name)) for value in values
        )
    if stage := table_stage(data.store, name, (x.first.field.stage.name for x in views_in(sample).values())):
        codes, values = column_codes(data.store, stage, name, keys)
        return Groups(codes, lambda code: _by_value(values[code]))
    raise UsageError(
        f"cannot group by {[name]}: the keys have {list(keys[0])}, the samples {list(sample)}, "
        f"and the input tables {table_columns(data.store)}"
    )


def _listed(gathered: Gathered, name: str) -> Any:
    return values.tolist() if isinstance(values := gathered[name], np.ndarray) else values


def _across(datasets: Sequence[Dataset], name: str) -> Groups:
    if name == SOURCE:
        return Groups(np.repeat(np.arange(len(datasets)), list(map(len, datasets))), int)
    parts = [_by_name(data, name) for data in datasets]
    counts = [int(part.codes.max()) + 1 for part in parts]
    shared = _numbered(part.value(code) for part, n in zip(parts, counts, strict=True) for code in range(n))
    starts = np.cumsum([0, *counts])
    codes = np.concatenate([start + part.codes for start, part in zip(starts, parts, strict=False)])
    return Groups(shared.codes[codes], shared.value)
