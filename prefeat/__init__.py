"""Run a teacher once, keep what it produced, and train from it.

__init__.pyi lists the names. Each loads on first use, since some bring torch, Dask or Arrow with them.
"""

import lazy_loader

from prefeat.store import bfloat16 as _bfloat16  # noqa: F401 - registers the type with zarr

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
