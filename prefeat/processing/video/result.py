"""What decoding a window gives."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Window:
    """Frames of one video, in display order.

    Example:
        Window(np.zeros((2, 48, 64, 3), np.uint8), indices=[49, 50], count=100)
    """

    frames: NDArray[np.uint8] = field(repr=False)
    """RGB, uint8 `[n, H, W, 3]`, contiguous and owned by the caller."""
    indices: list[int]
    """Each frame's zero-based position among those that a full decode yields."""
    count: int
    """How many frames a full decode yields."""
