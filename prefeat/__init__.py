"""Run a teacher once, keep what it produced, and train from it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from prefeat.store import bfloat16 as _bfloat16  # noqa: F401 - registers the type with zarr
from prefeat.store.errors import (
    ContractError,
    DamageError,
    FormatError,
    InputError,
    LabelError,
    MissingError,
    PrefeatError,
    RefusedError,
    StaleError,
    StorageError,
    UsageError,
)
from prefeat.store.schema import Field, Ragged, Stage
from prefeat.store.store import Store, create, open
from prefeat.store.views import View

if TYPE_CHECKING:
    from prefeat.adapters.dataset import Dataset
    from prefeat.adapters.loader import Loader
    from prefeat.adapters.sampler import Sampler
    from prefeat.adapters.split import split
    from prefeat.processing.build import build
    from prefeat.processing.inputs import Inputs
    from prefeat.processing.teacher import Teacher
    from prefeat.processing.verify import verify

__all__ = [
    "ContractError",
    "DamageError",
    "Dataset",
    "Field",
    "FormatError",
    "InputError",
    "Inputs",
    "LabelError",
    "Loader",
    "MissingError",
    "PrefeatError",
    "Ragged",
    "RefusedError",
    "Sampler",
    "Stage",
    "StaleError",
    "StorageError",
    "Store",
    "Teacher",
    "UsageError",
    "View",
    "build",
    "create",
    "open",
    "split",
    "verify",
]

# These bring torch, Dask or Arrow with them, so they load on first use.
_LAZY = {
    "Dataset": "adapters.dataset",
    "Inputs": "processing.inputs",
    "Loader": "adapters.loader",
    "Sampler": "adapters.sampler",
    "Teacher": "processing.teacher",
    "build": "processing.build",
    "split": "adapters.split",
    "verify": "processing.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'prefeat' has no attribute {name!r}")
        return getattr(importlib.import_module(f"prefeat.{_LAZY[name]}"), name)
