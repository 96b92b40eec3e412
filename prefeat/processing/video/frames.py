"""Turn decoded frames into one upright RGB array."""

import errno
import math
import struct
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from prefeat.common.errors import InputError
from prefeat.processing.video.crop import Crop
from prefeat.processing.video.rule import Prepare

# By their numbers in ITU-T H.273.
_UNTAGGED, _RESERVED = 2, 3
_RARE_COLOURS = {
    8: "YCgCo",
    10: "BT.2020 with constant luminance",
    11: "SMPTE ST 2085",
    12: "chromaticity-derived with non-constant luminance",
    13: "chromaticity-derived with constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}


class Turn(NamedTuple):
    """Swap the axes or not, then step through rows and columns forwards (1) or backwards (-1)."""

    swap: bool = False
    rows: int = 1
    columns: int = 1

    def apply(self, picture: NDArray[Any]) -> NDArray[Any]:
        return (picture.swapaxes(0, 1) if self.swap else picture)[:: self.rows, :: self.columns]


class Canvas:
    """The frames of a window, converted as they arrive so that no decoded frame is held."""

    def __init__(
        self, indices: list[int], crop: Crop, *, rotate: bool, prepare: Prepare | None = None
    ) -> None:
        self.indices, self._crop, self._prepare = indices, crop, prepare
        # A frame fills several slots where `fps` is above the video's own rate.
        self._slots = {
            index: slice(bisect_left(indices, index), bisect_right(indices, index)) for index in indices
        }
        self._turn = None if rotate else Turn()
        self._frames: NDArray[Any] | None = None
        self._size: tuple[int, ...] | None = None
        self._fault: str | None = None
        # PyAV's shared converter keeps threads, on which a forked child would wait for ever.
        self._converter = VideoReformatter()

    @property
    def full(self) -> bool:
        return not self._slots

    def offer(self, index: int, frame: av.VideoFrame) -> None:
        """Keep the frame if the window has it. The first one offered sets the rotation of all."""
        if self._turn is None:
            self._turn = _display_turn(frame)
        if index in self._slots:
            self._put(index, self._turn.apply(self._rgb(frame)[self._crop.within(frame.height, frame.width)]))

    def finish(self) -> NDArray[Any]:
        """The frames in one array. Faults surface only here, because a window may have been a wrong guess."""
        if self._fault or self._frames is None or not self.full:
            raise InputError(self._fault or "changed while it was read. Try again once it is complete.")
        return self._frames

    def _rgb(self, frame: av.VideoFrame) -> NDArray[Any]:
        if frame.colorspace == _RESERVED:  # It means nothing, and players take it for no tag.
            frame.colorspace = _UNTAGGED
        try:
            return self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        except av.FFmpegError as error:
            if error.errno != errno.ENOTSUP:
                raise
            colours = _RARE_COLOURS.get(frame.colorspace, f"number {frame.colorspace}")
            raise InputError(
                f"its colour space is {colours} ({frame.format.name}), which FFmpeg cannot turn into RGB. "
                "Convert it, or leave it out."
            ) from None

    def _put(self, index: int, picture: NDArray[np.uint8]) -> None:
        slots, size = self._slots.pop(index), self._size or picture.shape
        self._size = size
        if picture.shape != size:
            self._fault = self._fault or (
                f"changes size inside the window: expected {size[1]}x{size[0]}, found "
                f"{picture.shape[1]}x{picture.shape[0]} at frame {index}. Convert it, or leave it out."
            )
            return
        if picture.strides[1] != 3:
            # NumPy is several times faster along a plane than over runs of three bytes.
            picture = np.stack(
                [picture[..., channel] for channel in range(3)], -1, out=np.empty(size, np.uint8)
            )
        kept = picture if self._prepare is None else self._prepare(picture[None])[0]
        if self._frames is None:
            self._frames = np.empty((len(self.indices), *kept.shape), kept.dtype)
        self._frames[slots] = kept


def _display_turn(frame: av.VideoFrame) -> Turn:
    # The matrix, since `frame.rotation` takes a mirror for a half turn. It maps (x, y) to (ax+cy, bx+dy).
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Turn()
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    degrees = math.degrees(math.atan2(-b, a))
    if abs(math.remainder(degrees, 90)) > 1:
        raise InputError(
            f"expected a display rotation by quarter turns, found {degrees:.0f} degrees. "
            "Switch rotation off to take its frames as they are stored."
        )
    swap = abs(b) > abs(a)
    rows, columns = (b, c) if swap else (d, a)
    return Turn(swap, -1 if rows < 0 else 1, -1 if columns < 0 else 1)
