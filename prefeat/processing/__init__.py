"""Teachers, their inputs, and the Dask graphs that build and verify stores."""

from prefeat.processing.video.window import decode_window

__all__ = ["decode_window"]
