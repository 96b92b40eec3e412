"""The former home of `recompute`."""

from prefeat.processing.build.recompute import recompute as recompute
