"""Turn RGB frames into a model's input: resize, crop the centre, rescale and normalise."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from prefeat.common.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

# Resizing a sliver by its short side would take gigabytes.
_MAX_ASPECT = 200


@dataclass(frozen=True)
class Preprocessing:
    resize: int | tuple[int, int]
    """The short side, or (height, width)."""
    resample: str
    resizer: str
    """Whose antialiased resize to use: "pillow", "torch", or "torch-float" for no rounding."""
    crop: tuple[int, int]
    scale: float
    """The factor on values from 0 to 255."""
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def describe(self) -> dict[str, Any]:
        """The settings as JSON values, for a contract."""
        return {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }

    def __call__(self, frames: NDArray[Any]) -> Tensor:
        """From [n, H, W, 3], uint8 or float32 in [0, 1], to a new float32 [n, 3, *crop]."""
        import torch

        height, width = size = self._resized(*frames.shape[1:3])
        top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
        pixels = np.empty((len(frames), 3, *self.crop), np.float32)
        # A frame at a time, so that no float copy of a whole full-size clip is ever made.
        for frame, out in zip(frames, pixels, strict=True):
            out[...] = self._resize(frame, size)[:, top : top + self.crop[0], left : left + self.crop[1]]
            out *= self.scale if frames.dtype == np.uint8 else self.scale * 255
            out -= np.array(self.mean, np.float32)[:, None, None]
            out /= np.array(self.std, np.float32)[:, None, None]
        return torch.from_numpy(pixels)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize
        short, long = sorted((height, width))
        if long > _MAX_ASPECT * short:
            raise InputError(
                f"A picture of {width}x{height} is over {_MAX_ASPECT} times as long as it is wide."
            )
        scaled = int(self.resize * long / short)
        return (scaled, self.resize) if width <= height else (self.resize, scaled)

    def _resize(self, frame: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
        """From [H, W, 3] to [3, *size], in the same range of values."""
        if self.resizer == "pillow":
            return _resize_pillow(frame, size, self.resample)
        rounded = frame.dtype == np.uint8 and self.resizer == "torch"
        return _resize_torch(
            frame.astype(np.uint8 if rounded else np.float32, order="C"), size, self.resample
        )


def _resize_pillow(frame: NDArray[Any], size: tuple[int, int], resample: str) -> NDArray[Any]:
    from PIL import Image

    def resize(array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(Image.fromarray(array).resize(size[::-1], Image.Resampling[resample.upper()]))

    if frame.dtype == np.uint8:
        return resize(frame).transpose(2, 0, 1)
    # Pillow has floats only in one channel. Bicubic overshoot is clipped, as it is for uint8.
    return np.stack([resize(frame[..., channel]) for channel in range(3)]).clip(0, 1)


def _resize_torch(frame: NDArray[Any], size: tuple[int, int], resample: str) -> NDArray[Any]:
    import torch

    batch = torch.from_numpy(frame[None]).permute(0, 3, 1, 2)
    resized: NDArray[Any] = torch.nn.functional.interpolate(batch, size, mode=resample, antialias=True)[
        0
    ].numpy()
    return resized
