"""The teacher for video files."""

from __future__ import annotations

import inspect
import os
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from prefeat.common.arguments import check_count
from prefeat.common.arrays import to_torch
from prefeat.common.errors import UsageError
from prefeat.common.packed import AnyFile
from prefeat.processing.models.preparing.crops import pop_crops
from prefeat.processing.models.vision import VisionTeacher, check_versions
from prefeat.processing.teacher import Row
from prefeat.processing.video import Clips, Window
from prefeat.processing.video.clips import checked_frames
from prefeat.store.schema import Stage

if TYPE_CHECKING:
    from torch import Tensor

_IMAGE_MODEL_FRAMES = 8


class VideoTeacher(VisionTeacher):
    """Stores what a model gives for a window of each video.

    An image model runs on each frame and gives [frame, token, width]. A video model runs on the whole window
    and gives [token, width]. Making the teacher does not import PyAV; its `stage` and `decode` do.

    Args:
        model: A hub name or a folder.
        frames: How many. By default it is a video model's own clip length, and else 8.
        tokens: Keep only that many, evenly spaced.
        options: Those of `Clips` (start, clips, fps, stride, spread, stream, rotate, strict, decoder and
            decoder_name), and those of all model teachers. With `resolution`, and `bucket_step`,
            `max_aspect` and `flip` as for `VideoLatentTeacher`, the model gets that teacher's crops.

    Example:
        pf.VideoTeacher("facebook/dinov2-small", blocks=[7], frames=8, fps=4, clips=3)
    """

    suffixes = Clips.suffixes
    batch_size = 2
    _kinds = ("image", "video")
    _input = "videos"

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        frames: int | None = None,
        tokens: int | None = None,
        **options: Any,
    ) -> None:
        window = {name: options.pop(name) for name in options.keys() & inspect.signature(Clips).parameters}
        if (crops := pop_crops(options)) and window.get("decoder"):
            raise UsageError("resolution needs the built-in decoder, which gives the frames that a VAE sees.")
        super().__init__(model, **options)
        self.frames = self._choose_frames(frames)
        self._clips = Clips(self.frames, **window)
        self._per, self.optional_columns = self._clips.per, self._clips.optional_columns
        self.dimensions = {**self._clips.dimensions, **self.dimensions}
        self._plan(frames=self.frames, tokens=tokens, crops=crops)

    @classmethod
    def vjepa2(cls, model: str | os.PathLike[str] = "facebook/vjepa2-vitl-fpc64-256", **options: Any) -> Self:
        """V-JEPA2 with 64 central frames, block 15, 1,024 tokens and float32, unless `options` differ."""
        defaults: dict[str, Any] = {"frames": 64, "dtype": "float32"}
        if not options.keys() & {"outputs", "modules"}:
            defaults["blocks"] = (15,)
        if "pool" not in options:
            defaults["tokens"] = 1024
        return cls(model, **defaults | options)

    @cached_property
    def stage(self) -> Stage:  # type: ignore[override]
        return self.stage_for(self.decoder_versions())

    def stage_for(self, versions: Mapping[str, str]) -> Stage:
        """The stage as it is with these decoder versions, such as a store's own. This never imports PyAV."""
        return self._stage_with(self._clips.contract | {"versions": dict(versions)})

    def decoder_versions(self) -> dict[str, str]:
        """This machine's PyAV and FFmpeg versions, or none for a user's decoder, whose name stands for it."""
        return self._clips.versions()

    def decode(self, path: AnyFile, **row: Any) -> Window:
        """The video's window, for a row's `start` or `clip` if it has one.

        Frames are [n, H, W, 3]: uint8, or from a user's decoder perhaps float32.
        """
        check_versions(self.stage, self.decoder_versions())
        return self._clips.read(row | {"media": path})

    def preprocess(self, frames: NDArray[Any] | Tensor) -> Tensor:
        """From frames [n, H, W, 3] on the CPU to the model's input, float32 [n, 3, height, width]."""
        if self._crops:
            raise UsageError("With a resolution, the crop depends on the row. Call prepare(row).")
        return self._preprocessing(checked_frames(frames, self.frames))

    def group(self, row: Row) -> Hashable:
        return self._crops and self._crops.group(lambda: self._clips.size(row))

    def prepare(self, row: Row) -> Tensor:
        check_versions(self.stage, self.decoder_versions())
        return to_torch(self._clips.read(row, lambda frames: self._pixels(frames, row).numpy()).frames)

    def _as_current(self, stored: Stage) -> Stage:
        """Whether the contract names the crop rule changes no record that `crop_edition` lets stand."""
        stored, mine = super()._as_current(stored), self.stage.contract["decoder"]
        if not isinstance(theirs := stored.contract.get("decoder"), dict):
            return stored
        decoder = {k: v for k, v in theirs.items() if k != "crop"} | {
            k: mine[k] for k in mine.keys() & {"crop"}
        }
        return stored.replace(contract={**stored.contract, "decoder": decoder})

    def _choose_frames(self, frames: int | None) -> int:
        frames = check_count(
            (self._outline.frames or _IMAGE_MODEL_FRAMES) if frames is None else frames, "frames"
        )
        if frames % (tubelet := self._outline.tubelet or 1):
            raise UsageError(
                f"{self._checkpoint.name} takes frames in groups of {tubelet}, so frames must be a "
                f"multiple of that; found {frames}."
            )
        return frames
