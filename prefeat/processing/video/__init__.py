"""Windows of video frames. Importing this package does not load PyAV; decoding does."""

from prefeat.processing.video.clips import Clips
from prefeat.processing.video.rule import Window
from prefeat.processing.video.window import (
    VIDEO_SUFFIXES,
    decode_window,
    decoder_versions,
    window_indices,
    window_rule,
)

__all__ = [
    "VIDEO_SUFFIXES",
    "Clips",
    "Window",
    "decode_window",
    "decoder_versions",
    "window_indices",
    "window_rule",
]
