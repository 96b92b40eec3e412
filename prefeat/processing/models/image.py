"""The teacher for image files, and how it reads them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from prefeat.common.errors import InputError
from prefeat.processing.models.vision import VisionTeacher, check_versions
from prefeat.processing.teacher import Row

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF")
_DECODER = {"name": "pillow", "orientation": "exif", "background": "white"}


class ImageTeacher(VisionTeacher):
    """Stores an image model's block outputs for each image, as `hidden` [token, width].

    Args:
        model: A hub name or a folder.
        tokens: Keep only that many, evenly spaced.
        options: Those of all model teachers: blocks, dtype, precision, stage, batch_size and revision.

    Example:
        pf.ImageTeacher("facebook/dinov2-small", blocks=[3, 7])
    """

    suffixes = IMAGE_SUFFIXES
    _kinds = ("image",)
    _input = "images"
    batch_size = 16

    def __init__(self, model: str | os.PathLike[str], *, tokens: int | None = None, **options: Any) -> None:
        super().__init__(model, **options)
        self._plan(frames=None, tokens=tokens)
        self.stage = self._stage_with(_DECODER | {"versions": _pillow_versions()})

    def load(self, device: str) -> None:
        check_versions(self.stage, _pillow_versions())
        super().load(device)

    def prepare(self, row: Row) -> Tensor:
        """The row's image as float32 [3, height, width]."""
        return self._pixels(read_image(row["media"])[None], row["media"])[0]


def read_image(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """The file's first picture as RGB [H, W, 3], upright by its EXIF tag, with transparency over white."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=_FORMATS) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_over_white(_eight_bit(image)))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error


def _eight_bit(image: Image) -> Image:
    """Pillow narrows 16-bit colour by itself, but would clip 16-bit grey to white."""
    from PIL.Image import fromarray

    if image.mode in ("I", "F"):
        raise ValueError("its signed, 32-bit or float samples have no set range. Save it with 8 or 16 bits.")
    if not image.mode.startswith("I;16"):
        return image
    samples = np.asarray(image)
    grey = np.rint(samples / np.float32(257)).astype(np.uint8)
    grey[samples == image.info.get("transparency", -1)] = 255
    return fromarray(grey)


def _over_white(image: Image) -> Image:
    from PIL.Image import alpha_composite, new

    if image.has_transparency_data:
        image = alpha_composite(new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _pillow_versions() -> dict[str, str]:
    from PIL import __version__

    return {"pillow": __version__}
