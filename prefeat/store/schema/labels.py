"""Labels, which name the places along a dimension, and the keys that are made of them."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prefeat.common.arguments import check_count
from prefeat.common.errors import UsageError

Label = int | str
Key = dict[str, Label]
MAX_LABELS = 1 << 26


def describe(key: Mapping[str, Label]) -> str:
    return ", ".join(f"{name}={label!r}" for name, label in key.items()) or "its only key"


def describe_some(keys: Sequence[Mapping[str, Label]], total: int) -> str:
    """The first few of `total` keys, on lines of their own."""
    lines = [f"\n  {describe(key)}" for key in keys[:10]]
    return "".join(lines) + (f"\n  and {total - len(lines):,} more" if total > len(lines) else "")


def as_label(value: Any) -> Label | None:
    """A plain int or str for one label from Python, NumPy or torch, and None for anything else."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, str):
        return str.__str__(value)
    return operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else None


def check_labels(name: str, labels: Iterable[Any]) -> Sequence[Label]:
    """The labels as a list or range: all ints or all strings, and all different."""
    if isinstance(labels, str | bytes | set | frozenset) or not isinstance(labels, Iterable):
        raise UsageError(f"the labels of {name!r} must be a list or range, not {labels!r}")
    values: Sequence[Any] = labels if isinstance(labels, range) else list(labels)
    check_count(len(values), f"the number of labels of {name!r}", 0, MAX_LABELS)
    if not isinstance(values, range):
        if set(map(type, values)) not in ({int}, {str}):
            values = [as_label(value) for value in values]
        if values and set(map(type, values)) not in ({int}, {str}):
            raise UsageError(f"the labels of {name!r} must be all ints or all strings")
        if len(set(values)) != len(values):
            raise UsageError(f"the label {Counter(values).most_common(1)[0][0]!r} of {name!r} is repeated")
    if values and isinstance(values[0], int) and not -(1 << 63) <= min(values) <= max(values) < 1 << 63:
        raise UsageError(f"the labels of {name!r} must fit in 64 bits; give larger numbers as strings")
    return values
