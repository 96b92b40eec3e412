"""A split into training and validation that stays put as a store grows."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np

from prefeat.adapters.keys import column_codes, finished, table_columns, table_stage
from prefeat.common.arguments import check_count
from prefeat.common.errors import LabelError, MissingError, UsageError
from prefeat.store import Store, labels_of
from prefeat.store.schema import Key, Label, check_labels, describe


@overload
def split(  # type: ignore[overload-overlap]  # a store iterates over its fields' names
    cases: Store, *, validation: float = ..., seed: int = ..., by: str | None = ...
) -> tuple[Sequence[Key], Sequence[Key]]: ...
@overload
def split(
    cases: Iterable[Label], *, validation: float = ..., seed: int = ...
) -> tuple[list[Label], list[Label]]: ...
def split(
    cases: Store | Iterable[Label], *, validation: float = 0.1, seed: int = 0, by: str | None = None
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The training side and the validation side, each in the order given.

    A label's side depends on a hash of it and the seed alone, so the fraction is met only on average.

    Args:
        cases: Labels to split, or a store, whose finished records are split into keys for a `Dataset`.
        validation: The fraction that goes to validation.
        seed: Another seed gives another split.
        by: For a store, the table column or the dimension whose equal values stay on one side. By default
            it is the first dimension.

    Example:
        training, validation = pf.split(store, by="video", validation=0.05)
    """
    if not 0 <= validation <= 1:
        raise UsageError(f"validation is a fraction from 0 to 1, not {validation!r}")
    seed = check_count(seed, "seed", 0, 1 << 64)

    def is_held(value: Any) -> bool:
        draw = int.from_bytes(hashlib.sha256(f"{seed}/{value}".encode()).digest()[:8], "little")
        return draw < validation * 2**64

    if not isinstance(cases, Store):
        if by is not None:
            raise UsageError(f"by={by!r} needs the store in place of its labels")
        sides: tuple[list[Label], list[Label]] = ([], [])
        for case in check_labels("cases", cases):
            sides[is_held(case)].append(case)
        return sides
    keys = finished(cases, cases.stages)
    if not len(keys) or not keys.positions:
        raise MissingError(f"{cases.location} has no finished records to split")
    by = by or next(iter(keys.positions))
    values: Sequence[Any]
    if by in keys.positions:
        codes, values = keys.positions[by], labels_of(cases)[by]
    elif stage := table_stage(cases, by):
        codes, values = column_codes(cases, stage, by, keys)
        if None in values:
            key = keys[int((codes == values.index(None)).argmax())]
            raise MissingError(f"the column {by!r} at {describe(key)} is empty, so it has no side")
    else:
        known = list(dict.fromkeys([*keys.positions, *table_columns(cases)]))
        raise LabelError(f"cannot split by {by!r}: the store's keys and input tables have {known}")
    held = np.fromiter(map(is_held, values), bool, len(values))[codes]
    return keys.take(np.flatnonzero(~held)), keys.take(np.flatnonzero(held))
