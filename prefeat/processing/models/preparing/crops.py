"""Crop pictures to aspect-ratio buckets: a few shapes of about one area, which batch with little loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError
from prefeat.processing.teacher import Row

if TYPE_CHECKING:
    from PIL.Image import Image

# Resizing a sliver by its short side would take gigabytes.
_MAX_ASPECT = 200
_OPTIONS = ("resolution", "bucket_step", "max_aspect", "flip")


class Cropped(NamedTuple):
    pixels: NDArray[np.uint8]
    """[frame, height, width, 3]"""
    crop: tuple[int, int, int, int]
    """Its top, left, height and width in the resized picture."""
    original_size: Sequence[int]


class Crops:
    """A crop depends on these settings and the picture's size alone, so any two teachers agree on it."""

    def __init__(
        self, resolution: int, *, bucket_step: int | None = None, max_aspect: float = 4, flip: bool = False
    ) -> None:
        side = check_count(resolution, "resolution")
        step = math.gcd(side, 64) if bucket_step is None else check_count(bucket_step, "bucket_step")
        if side % step:
            raise UsageError(f"resolution must be a multiple of bucket_step; found {side} and {step}.")
        if not (isinstance(max_aspect, int | float) and max_aspect >= 1):
            raise UsageError(f"max_aspect must be a number of at least 1; found {max_aspect!r}.")
        shapes = [(short, side**2 // short // step * step) for short in range(step, side, step)]
        wide = [(short, long) for short, long in shapes if long <= max_aspect * short]
        self.buckets = sorted({(side, side), *wide, *((long, short) for short, long in wide)})
        """Each (height, width)."""
        self.resolution, self.step = side, step
        self.dimensions = {"flip": (0, 1)} if flip else {}
        """Each variant is a record of its own."""

    def require_multiples(self, pixels: int, reason: str) -> None:
        if self.step % pixels:
            raise UsageError(
                f"{reason}, so resolution and bucket_step must be multiples of {pixels}; "
                f"found {self.resolution} and {self.step}."
            )

    def describe(self) -> dict[str, Any]:
        """For a contract."""
        return {"buckets": list(map(list, self.buckets)), "resample": "lanczos", "place": "centre"}

    def bucket(self, height: int, width: int) -> tuple[int, int]:
        """The one whose proportions are nearest."""
        return min(self.buckets, key=lambda shape: abs(math.log(shape[0] * width / (shape[1] * height))))

    def group(self, size: Callable[[], tuple[int, int]]) -> tuple[int, int] | None:
        """For `Teacher.group`. A file that cannot be read has none, and fails by name when it is prepared."""
        with suppress(InputError):
            return self.bucket(*size())
        return None

    def take(self, frames: NDArray[np.uint8] | Image, row: Row) -> Cropped:
        """Resize until the bucket is just covered, and keep the centre, mirrored if the row says so."""
        from PIL.Image import Image, Resampling, fromarray

        count, *original = (1, frames.height, frames.width) if isinstance(frames, Image) else frames.shape[:3]
        pictures = [frames] if isinstance(frames, Image) else map(fromarray, frames)
        check_proportions(original, row["media"])
        height, width = self.bucket(*original)
        scale = max(height / original[0], width / original[1])
        full_height, full_width = (round(side * scale) for side in original)
        top, left = (full_height - height) // 2, (full_width - width) // 2
        flip = bool(self.dimensions and row["flip"])
        pixels = np.empty((count, height, width, 3), np.uint8)
        for picture, out in zip(pictures, pixels, strict=True):
            resized = picture.resize((full_width, full_height), Resampling.LANCZOS)
            box = np.asarray(resized)[top : top + height, left : left + width]
            out[...] = box[:, ::-1] if flip else box
        left = full_width - width - left if flip else left
        return Cropped(pixels, (top, left, height, width), original)


def pop_crops(options: dict[str, Any]) -> Crops | None:
    """Takes the options of `Crops` out of a teacher's."""
    given = {name: options.pop(name) for name in _OPTIONS if name in options}
    if given.get("resolution") is not None:
        return Crops(**given)
    if needless := [name for name, value in given.items() if value]:
        raise UsageError(f"{needless[0]} needs a resolution.")
    return None


def check_proportions(sides: Sequence[int], media: object) -> None:
    if max(sides) > _MAX_ASPECT * min(sides):
        raise InputError(f"{media}: its sides, {max(sides)} and {min(sides)}, are over {_MAX_ASPECT} to 1.")
