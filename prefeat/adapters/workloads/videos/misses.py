"""Decoding a clip that a video cache lacks, and telling a bad clip from a failing disk."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np
import torch

from prefeat.common.errors import InputError
from prefeat.processing.models.video import VideoTeacher
from prefeat.processing.teacher import Row
from prefeat.processing.video import Window


@dataclass(frozen=True, eq=False, repr=False)
class Miss:
    """A decoded clip whose features are not stored yet. It stays on the CPU when its batch moves."""

    frames: torch.Tensor
    """[N, H, W, 3] at full size: uint8, or float32 in [0, 1] if a user's decoder gives that."""
    frame_indices: list[int]
    frame_count: int
    decode_s: float
    pixels: torch.Tensor
    """The teacher's input, float32 [N, 3, height, width]."""

    def float_frames(self) -> torch.Tensor:
        """A new float32 [N, 3, H, W] in [0, 1]."""
        frames = self.frames.permute(0, 3, 1, 2)
        floats = frames.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return floats.div_(255) if frames.dtype == torch.uint8 else floats


def decode_miss(teacher: VideoTeacher, row: Row) -> Miss:
    started = time.perf_counter()
    try:
        window = _decode(teacher, row)
    except OSError as error:  # from a user's decoder
        raise InputError(f"{row['media']}: cannot be read ({error})") from error
    decode_s = time.perf_counter() - started
    frames = torch.from_numpy(np.require(window.frames, requirements=["C", "W"]))
    return Miss(frames, window.indices, window.count, decode_s, teacher.preprocess(window.frames))


def _decode(teacher: VideoTeacher, row: Row) -> Window:
    """FFmpeg reports some bad data as an I/O error, so such an error counts only if it comes twice."""
    try:
        return teacher.decode(row["media"], **row)
    except InputError as error:
        if not isinstance(error.__cause__, OSError):
            raise
    return teacher.decode(row["media"], **row)
