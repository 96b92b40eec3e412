"""timm's own evaluation transform, for a model whose config describes one in place of a processor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import timm.data
from numpy.typing import NDArray
from PIL import Image
from transformers import BatchFeature


class TimmProcessor:
    """Called as transformers' processors are, on pictures [H, W, 3] with values up to 255."""

    def __init__(self, pretrained_cfg: dict[str, Any]) -> None:
        self._settings = timm.data.resolve_data_config(pretrained_cfg=pretrained_cfg)
        self._transform = timm.data.create_transform(**self._settings)

    def describe(self) -> dict[str, Any]:
        """For a contract."""
        crop = list(self._settings["input_size"][1:])
        by_short_side = self._settings["crop_mode"] == "center"
        resize = int(min(crop) / self._settings["crop_pct"]) if by_short_side else None
        return {"resize": resize, "crop": crop, "timm": self._settings}

    def __call__(self, pictures: Sequence[NDArray[Any]], *, do_resize: bool = True, **_: Any) -> BatchFeature:
        """Without `do_resize` a picture keeps its size, and is only normalised."""
        steps = self._transform.transforms
        pixels = []
        for picture in pictures:
            value = Image.fromarray(
                picture if picture.dtype == np.uint8 else picture.round().astype(np.uint8)
            )
            for step in steps if do_resize else steps[-2:]:
                value = step(value)
            pixels.append(value)
        return BatchFeature({"pixel_values": pixels})
