"""The teacher for image files."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from prefeat.processing.models.preparing import pictures
from prefeat.processing.models.preparing.crops import pop_crops
from prefeat.processing.models.vision import VisionTeacher, check_versions
from prefeat.processing.teacher import Row

if TYPE_CHECKING:
    from torch import Tensor


class ImageTeacher(VisionTeacher):
    """Stores an image model's outputs for each image: by default `last_hidden_state` [token, width].

    Args:
        model: A hub name or a folder.
        tokens: Keep only that many, evenly spaced.
        options: Those of all model teachers, such as `outputs`, `blocks`, `pool` and `stage`. With
            `resolution`, and `bucket_step`, `max_aspect` and `flip` as for `LatentTeacher`, the model gets
            that teacher's crops in place of its own.

    Example:
        pf.ImageTeacher("facebook/dinov2-small", blocks=[3, 7])
    """

    suffixes = pictures.IMAGE_SUFFIXES
    _kinds = ("image",)
    _input = "images"
    batch_size = 16

    def __init__(self, model: str | os.PathLike[str], *, tokens: int | None = None, **options: Any) -> None:
        crops = pop_crops(options)
        super().__init__(model, **options)
        self._plan(frames=None, tokens=tokens, crops=crops)
        self.stage = self._stage_with(pictures.DECODER | {"versions": pictures.decoder_versions()})

    def load(self, device: str) -> None:
        check_versions(self.stage, pictures.decoder_versions())
        super().load(device)

    def edition(self, row: Row) -> str:
        return pictures.picture_edition(row["media"])

    def group(self, row: Row) -> Hashable:
        return self._crops and self._crops.group(lambda: pictures.picture_size(row["media"]))

    def prepare(self, row: Row) -> Tensor:
        """The row's image as float32 [3, height, width]."""
        return self._pixels(pictures.read_picture(row["media"]), row)[0]
