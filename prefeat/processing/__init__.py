"""Teachers, their inputs, and the calls that build, verify, copy and repack stores."""

from prefeat.processing.video.window import decode_window

__all__ = ["decode_window"]
