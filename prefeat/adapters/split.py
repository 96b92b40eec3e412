"""A split into training and validation that stays put as a store grows."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from prefeat.store.errors import UsageError
from prefeat.store.labels import Label, check_labels
from prefeat.store.schema import check_count


def split(
    cases: Iterable[Label], *, validation: float = 0.1, seed: int = 0
) -> tuple[list[Label], list[Label]]:
    """The training labels and the validation labels, each in the order given.

    A label's side depends on a hash of it and the seed alone, so the fraction is met only on average.
    """
    if not 0 <= validation <= 1:
        raise UsageError(f"validation is a fraction from 0 to 1, not {validation!r}")
    seed = check_count(seed, "seed", 0, 1 << 64)
    sides: tuple[list[Label], list[Label]] = ([], [])
    for case in check_labels("cases", cases):
        draw = int.from_bytes(hashlib.sha256(f"{seed}/{case}".encode()).digest()[:8], "little")
        sides[draw < validation * 2**64].append(case)
    return sides
