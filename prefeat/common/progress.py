"""Showing how far a long call has got."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm


def format_bytes(count: float) -> str:
    return f"{count:.0f} B" if count < 1000 else str(tqdm.format_sizeof(count, "B"))


def progress_bar(
    title: str, total: int | None, unit: str, *, shown: bool, at_once: bool = False
) -> tqdm[Any]:
    """A bar on a terminal. A log file gets a line every half minute, and the first `at_once` if asked."""
    in_log = not sys.stderr.isatty()
    return tqdm(
        desc=title,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        disable=not shown,
        delay=30 if in_log and not at_once else 0,
        mininterval=30 if in_log else 0.2,
        miniters=0,
        smoothing=0.05,
        leave=in_log or at_once,
    )
