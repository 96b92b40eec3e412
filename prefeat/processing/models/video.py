"""The teacher for video files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError
from prefeat.processing.models.base import DEFAULT_STAGE
from prefeat.processing.models.vision import VisionTeacher, check_versions
from prefeat.processing.teacher import Row
from prefeat.processing.video import (
    VIDEO_SUFFIXES,
    Window,
    decode_window,
    decoder_versions,
    window_indices,
    window_rule,
)
from prefeat.store.schema import Stage

if TYPE_CHECKING:
    from torch import Tensor

_BUILT_IN = "pyav"
_IMAGE_MODEL_FRAMES = 8
_VJEPA2: dict[str, Any] = {"frames": 64, "blocks": (15,), "tokens": 1024, "dtype": "float32"}


class VideoTeacher(VisionTeacher):
    """Stores a model's block outputs for a window of each video, as `hidden`.

    An image model runs on each frame and gives [frame, token, width]. A video model runs on the whole window
    and gives [token, width]. Making the teacher does not import PyAV; its `stage` and `decode` do.

    Args:
        model: A hub name or a folder.
        blocks: Those whose outputs are stored, counting from 0. By default it is the last.
        frames: How many. By default it is a video model's own clip length, and else 8.
        stride: As for `decode_window`.
        spread: Likewise.
        stream: Likewise.
        rotate: Likewise.
        strict: Likewise.
        tokens: Keep only that many, evenly spaced.
        decoder: `decoder(path, frames)` replaces PyAV, and returns a `Window`.
        decoder_name: Its name in the contract.
        dtype: The type that is stored.
        precision: The type that the model computes in.
        stage: The name of the stage.
        batch_size: The most records in one pass.
        revision: A branch, tag or commit on the hub.

    Example:
        pf.VideoTeacher("facebook/dinov2-small", blocks=[7], frames=8)
    """

    suffixes = tuple(sorted(VIDEO_SUFFIXES))
    _kinds = ("image", "video")
    _input = "videos"

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        blocks: Iterable[int] | None = None,
        frames: int | None = None,
        stride: int = 1,
        spread: bool = False,
        stream: int | None = None,
        rotate: bool = True,
        strict: bool = False,
        tokens: int | None = None,
        decoder: Callable[[Path, int], Window] | None = None,
        decoder_name: str | None = None,
        dtype: str = "bfloat16",
        precision: str = "float32",
        stage: str = DEFAULT_STAGE,
        batch_size: int = 2,
        revision: str | None = None,
    ) -> None:
        _check_decoder(decoder, decoder_name, built_in_options=stream is not None or strict or not rotate)
        super().__init__(
            model,
            revision=revision,
            blocks=blocks,
            dtype=dtype,
            precision=precision,
            stage=stage,
            batch_size=batch_size,
        )
        self.frames = self._choose_frames(frames)
        self._spacing: dict[str, Any] = {"stride": stride, "spread": spread}
        self._options: dict[str, Any] = self._spacing | {"stream": stream, "rotate": rotate}
        self._strict, self._decoder = strict, decoder
        rule = window_rule(self.frames, **self._options)
        if decoder is not None:  # Stream, rotation and colour are then its own business.
            rule = {key: rule[key] for key in ("frames", "window", "stride")}
        self._rule = rule | {"name": decoder_name or _BUILT_IN}
        self._plan(frames=self.frames, tokens=tokens)

    @classmethod
    def vjepa2(cls, model: str | os.PathLike[str] = "facebook/vjepa2-vitl-fpc64-256", **options: Any) -> Self:
        """V-JEPA2 with 64 central frames, block 15, 1,024 tokens and float32, unless `options` differ."""
        return cls(model, **_VJEPA2 | options)

    @cached_property
    def stage(self) -> Stage:  # type: ignore[override]
        return self.stage_for(self.decoder_versions())

    def stage_for(self, versions: Mapping[str, str]) -> Stage:
        """The stage as it is with these decoder versions, such as a store's own. This never imports PyAV."""
        return self._stage_with(self._rule | {"versions": dict(versions)})

    def decoder_versions(self) -> dict[str, str]:
        """This machine's PyAV and FFmpeg versions, or none for a user's decoder, whose name stands for it."""
        return decoder_versions() if self._decoder is None else {}

    def decode(self, path: str | os.PathLike[str]) -> Window:
        """The video's window. Frames are [n, H, W, 3]: uint8, or from a user's decoder perhaps float32."""
        check_versions(self.stage, self.decoder_versions())
        if self._decoder is None:
            return decode_window(path, self.frames, strict=self._strict, **self._options)
        window = self._decoder(Path(path), self.frames)
        try:
            return self._checked(window)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{path}, decoded by {self._rule['name']!r}: {error}") from error

    def preprocess(self, frames: NDArray[Any] | Tensor) -> Tensor:
        """From frames [n, H, W, 3] on the CPU to the model's input, float32 [n, 3, height, width]."""
        return self._preprocessing(_checked_frames(frames, self.frames))

    def prepare(self, row: Row) -> Tensor:
        return self._pixels(self.decode(row["media"]).frames, row["media"])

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

    def _checked(self, window: Window) -> Window:
        if not isinstance(getattr(window, "count", None), Integral):
            raise InputError(f"expected a Window with an integer count, found {type(window).__name__}.")
        count, indices = int(window.count), np.asarray(window.indices).tolist()
        expected = window_indices(count, self.frames, **self._spacing)
        if indices != expected:
            raise InputError(f"expected the frames {expected} of {count}, found {indices}.")
        return Window(_checked_frames(window.frames, self.frames), expected, count)


def _check_decoder(decoder: object, name: str | None, *, built_in_options: bool) -> None:
    if decoder is None and name is None:
        return
    if not (callable(decoder) and isinstance(name, str)) or name in ("", _BUILT_IN):
        raise UsageError(
            f"A decoder of your own needs a function as decoder, and a decoder_name other than {_BUILT_IN!r} "
            f"for the contract; found {decoder!r} and {name!r}."
        )
    if built_in_options:
        raise UsageError("stream, rotate and strict are options of the built-in decoder. Leave them out.")


def _checked_frames(frames: NDArray[Any] | Tensor, n: int) -> NDArray[Any]:
    array = np.asarray(frames)
    if array.dtype not in (np.uint8, np.float32):
        raise InputError(f"expected frames of uint8 or float32, found {array.dtype}.")
    if array.ndim != 4 or array.shape[::3] != (n, 3) or not array.size:
        raise InputError(f"expected frames of shape [{n}, H, W, 3], found {list(array.shape)}.")
    if array.dtype == np.float32 and not (array.min() >= 0 and array.max() <= 1):  # NaN fails both.
        raise InputError(f"expected float32 frames in [0, 1], found {array.min()} to {array.max()}.")
    return array
