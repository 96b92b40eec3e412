"""Turn RGB frames into a model's input, with the processor that its files name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.checkpoint import TIMM, Checkpoint
from prefeat.processing.models.preparing.crops import check_proportions
from prefeat.processing.models.survey import remembered

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

_NO_GEOMETRY = {"do_resize": False, "do_center_crop": False, "do_pad": False}


class Preprocessing:
    """Making one imports transformers only the first time for these settings."""

    def __init__(self, checkpoint: Checkpoint, *, video: bool) -> None:
        self._settings = _read_settings(checkpoint, video=video)
        self._model_type = checkpoint.config["model_type"]
        self.description: dict[str, Any] = remembered(_describe, checkpoint, self._settings)
        """For a contract."""
        self.crop: list[int] = self.description["crop"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_processor"}

    @cached_property
    def _processor(self) -> Any:
        if self._model_type == TIMM:
            return _timm_processor(self._settings)
        from prefeat.processing.models.preparing.processors import make_processor

        return make_processor(self._settings, self._model_type)

    def __call__(
        self, frames: NDArray[Any] | Image, media: object = "The picture", size: Sequence[int] | None = None
    ) -> Tensor:
        """From a picture or [n, H, W, 3], uint8 or float32 in [0, 1], to a new float32 [n, 3, *crop].

        With a `size`, the whole of each frame is resized to that, and the processor only normalises it.
        """
        import torch
        from PIL.Image import Image, Resampling, fromarray

        if size is None and isinstance(self.description["resize"], int):
            check_proportions(frames.size if isinstance(frames, Image) else frames.shape[1:3], media)
        if isinstance(frames, Image):
            frames = np.asarray(self._resized(frames))[None]
        if size is not None:
            frames = np.array([fromarray(x).resize((size[1], size[0]), Resampling.BICUBIC) for x in frames])
        options = {"input_data_format": "channels_last"} | ({} if size is None else _NO_GEOMETRY)
        pixels = np.empty((len(frames), 3, *(size or self.crop)), np.float32)
        # A frame at a time, so that no float copy of a whole full-size clip is ever made.
        for frame, out in zip(frames, pixels, strict=True):
            picture = frame if frame.dtype == np.uint8 else frame * 255
            (found,) = self._processor([picture], **options).pixel_values
            out[...] = np.asarray(found)  # VideoMAE's gives a list of one frame.
        return torch.from_numpy(pixels)

    def _resized(self, picture: Image) -> Image:
        """A processor copies a picture twice before it resizes, which is slow for a large one.

        So where its size is known, it gets a picture that already has it.
        """
        from PIL.Image import Resampling

        if self.description.get("resizer") != "pillow":
            return picture
        resize, short = self.description["resize"], min(picture.size)
        size = [resize * side // short for side in picture.size] if isinstance(resize, int) else resize[::-1]
        return picture.resize(size, Resampling[self.description["resample"].upper()])


def _read_settings(checkpoint: Checkpoint, *, video: bool) -> dict[str, Any]:
    if checkpoint.config["model_type"] == TIMM:
        return dict(checkpoint.config["pretrained_cfg"])
    places = [("video_processor", "video_preprocessor_config.json")] if video else []
    for key, name in [*places, ("image_processor", "preprocessor_config.json")]:
        if found := checkpoint.settings("processor_config.json").get(key) or checkpoint.settings(name):
            return found
    raise UsageError(
        f"The model {checkpoint.name} has no preprocessor_config.json, so the pixels that it expects are "
        "unknown. Save its processor beside it with save_pretrained."
    )


def _describe(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    if checkpoint.config["model_type"] == TIMM:
        return dict(_timm_processor(settings).describe())
    from prefeat.processing.models.preparing.processors import describe

    return describe(checkpoint, settings)


def _timm_processor(settings: dict[str, Any]) -> Any:
    from prefeat.processing.models.preparing.timm import TimmProcessor

    return TimmProcessor(settings)
