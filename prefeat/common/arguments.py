"""Checks of the values that callers pass."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from prefeat.common.errors import UsageError


def check_count(value: Any, what: str, low: int = 1, high: int = 1 << 40) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        limit = f" and at most {high:,}" if isinstance(value, int) and value > high else ""
        raise UsageError(f"{what} must be a whole number of at least {low}{limit}, not {value!r}")
    return operator.index(value)


def check_part(part: Any) -> tuple[int, int]:
    """A share of some work, as (index, number of parts)."""
    if not isinstance(part, Sequence) or len(part) != 2:
        raise UsageError(f"a part is (index, number of parts), not {part!r}")
    parts = check_count(part[1], "the number of parts")
    return check_count(part[0], f"the index of a part out of {parts}", 0, parts - 1), parts
