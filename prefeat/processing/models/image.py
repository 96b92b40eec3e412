"""The teacher for image files."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from prefeat.processing.models.preparing.pictures import (
    IMAGE_SUFFIXES,
    decoder_versions,
    picture_edition,
    read_picture,
)
from prefeat.processing.models.vision import VisionTeacher, check_versions
from prefeat.processing.teacher import Row

if TYPE_CHECKING:
    from torch import Tensor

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
        self.stage = self._stage_with(_DECODER | {"versions": decoder_versions()})

    def load(self, device: str) -> None:
        check_versions(self.stage, decoder_versions())
        super().load(device)

    def prepare(self, row: Row) -> Tensor:
        """The row's image as float32 [3, height, width]."""
        return self._pixels(np.asarray(read_picture(row["media"]))[None], row["media"])[0]

    def edition(self, row: Row) -> str:
        return picture_edition(row["media"])
