"""`repack`: a new store from one or several, or from a part of them, in shards of the right size."""

from prefeat.processing.repack.run import repack

__all__ = ["repack"]
