"""Which of a video's frames make a window."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError

Prepare = Callable[[NDArray[Any]], NDArray[Any]]
"""Turns frames [n, H, W, 3] into [n, ...], each by itself."""

_CENTRE = Fraction(1, 2)


@dataclass(frozen=True, eq=False)
class Window:
    """Frames of one video, in display order.

    Example:
        Window(np.zeros((2, 48, 64, 3), np.uint8), indices=[49, 50], count=100)
    """

    frames: NDArray[Any] = field(repr=False)
    """RGB, uint8 `[n, H, W, 3]`, contiguous and owned by the caller."""
    indices: list[int]
    """Each frame's zero-based position among those that a full decode yields."""
    count: int
    """How many frames a full decode yields."""
    times_s: list[float] | None = None
    """When each frame appears, from the video's first. None if the file does not say."""


@dataclass(frozen=True, eq=False)
class Timeline:
    """The frames that a full decode yields."""

    count: int
    times: NDArray[np.int64] | None = None
    """When each appears and then when the last one ends, in ticks from the first. None if that is unknown."""
    tick_s: Fraction = Fraction(1)

    def agrees(self, other: Timeline) -> bool:
        """Whether both know when each frame appears, and say the same."""
        return (
            self.times is not None
            and other.times is not None
            and np.array_equal(self.times[:-1], other.times[:-1])
        )

    def seconds(self, indices: list[int]) -> list[float] | None:
        return None if self.times is None else [float(t * self.tick_s) for t in self.times[indices].tolist()]

    def shown_at(self, moments_s: list[Fraction]) -> list[int]:
        """The frame that is on screen at each moment before the end."""
        ticks = [(moment + self._rounding_s) // self.tick_s for moment in moments_s]
        return [at - 1 for at in self._known().searchsorted(ticks, "right").tolist()]

    @property
    def end_s(self) -> Fraction:
        return int(self._known()[-1]) * self.tick_s - self._rounding_s

    @property
    def _rounding_s(self) -> Fraction:
        """Matroska and FLV round times to milliseconds: the frame of 2/30 s is stored at 0.067."""
        return min(self.tick_s, Fraction(1, 1000)) / 2

    def _known(self) -> NDArray[np.int64]:
        if self.times is None:
            raise InputError("does not say when its frames are shown, which start and fps need. Convert it.")
        return self.times


@dataclass(frozen=True)
class Rule:
    """The options of `decode_window` that choose frames."""

    n: int
    stride: int = 1
    spread: bool = False
    fps: float | None = None
    start: float | None = None
    place: Fraction = _CENTRE
    """Without `start`: the share of the spare frames that come before the window."""

    def __post_init__(self) -> None:
        check_count(self.n, "n")
        check_count(self.stride, "stride")
        if self.fps is not None and not (is_seconds(self.fps) and _exact(self.fps)):
            raise UsageError(f"fps must be a number above 0, not {self.fps!r}")
        if self.start is not None and not is_seconds(self.start):
            raise UsageError(f"start must be a number of seconds from 0 on, not {self.start!r}")
        spacings = {"stride": self.stride != 1, "spread": self.spread, "fps": self.fps is not None}
        if len(given := [name for name, is_set in spacings.items() if is_set]) > 1:
            raise UsageError(f"{' and '.join(given)} each set the spacing of the frames. Give only one.")
        if self.spread and self.start is not None:
            raise UsageError("spread=True covers the whole video, so it takes no start. Give one of the two.")

    def describe(self) -> dict[str, Any]:
        window = (
            "spread" if self.spread else "central" if self.start is None else {"start_s": float(self.start)}
        )
        rate = {} if self.fps is None else {"fps": float(self.fps)}
        return {"frames": int(self.n), "window": window, "stride": int(self.stride)} | rate

    def __call__(self, timeline: Timeline) -> list[int]:
        """The frames' positions, which never fall. Too short a video is an `InputError`."""
        if not timeline.count or (self.fps is None and self.start is None):
            return self._among(timeline.count)
        start = _exact(self.start or 0)
        if start >= timeline.end_s:
            raise InputError(
                f"expected a frame at {self.start} s, found the end at {float(timeline.end_s):.2f} s."
            )
        if self.fps is None:
            (first,) = timeline.shown_at([start])
            return [first + at for at in self._among(timeline.count - first)]
        fps = _exact(self.fps)
        steps = self._among(math.ceil((timeline.end_s - start) * fps))
        return timeline.shown_at([start + step / fps for step in steps])

    def _among(self, count: int) -> list[int]:
        """The window in the `count` frames that there are from `start` on, at `fps`."""
        n, stride = int(self.n), int(self.stride)
        span = (n - 1) * stride + 1
        if count < span:
            need = f"at least {span} frames" + (f" for {n} at stride {stride}" if stride > 1 else "")
            need += "" if self.fps is None else f" at {self.fps} a second"
            need += "" if self.start is None else f" from {self.start} s on"
            raise InputError(
                f"expected {need}, found {count}. Ask for a shorter window, or leave this clip out."
            )
        if self.spread and n > 1:
            # Rounds half up in integers, so that no float decides a frame.
            return [(2 * i * (count - 1) + n - 1) // (2 * (n - 1)) for i in range(n)]
        first = math.floor((count - span) * self.place) if self.start is None else 0
        return list(range(first, first + span, stride))


def is_seconds(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _exact(number: float) -> Fraction:
    """The fraction that a float stands for, such as 3/25 for 0.12 and 30000/1001 for 29.97002997."""
    return Fraction(str(number)).limit_denominator(10**6)
