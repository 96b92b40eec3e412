"""A split into training and validation that stays put as a store grows."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from prefeat.common.arguments import check_count
from prefeat.common.errors import UsageError
from prefeat.store.schema import Label, check_labels


def split(
    cases: Iterable[Label], *, validation: float = 0.1, seed: int = 0
) -> tuple[list[Label], list[Label]]:
    """The training labels and the validation labels, each in the order given.

    A label's side depends on a hash of it and the seed alone, so the fraction is met only on average.

    Args:
        cases: The labels to split.
        validation: The fraction that goes to validation.
        seed: Another seed gives another split.

    Example:
        training, validation = pf.split(store.dimensions["case"], validation=0.05)
    """
    if not 0 <= validation <= 1:
        raise UsageError(f"validation is a fraction from 0 to 1, not {validation!r}")
    seed = check_count(seed, "seed", 0, 1 << 64)
    sides: tuple[list[Label], list[Label]] = ([], [])
    for case in check_labels("cases", cases):
        draw = int.from_bytes(hashlib.sha256(f"{seed}/{case}".encode()).digest()[:8], "little")
        sides[draw < validation * 2**64].append(case)
    return sides
