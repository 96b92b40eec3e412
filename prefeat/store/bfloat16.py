"""The `bfloat16` data type for zarr-python, which has none. Importing this module registers it."""

from dataclasses import dataclass
from typing import Any

from zarr.core.dtype import data_type_registry
from zarr.core.dtype.npy.float import BaseFloat

from prefeat.common.arrays import BFLOAT16


@dataclass(frozen=True, kw_only=True)
class BFloat16(BaseFloat[Any, Any]):
    """The upper half of a float32, as TensorStore and the Zarr extension registry name it."""

    dtype_cls = type(BFLOAT16)
    _zarr_v3_name = "bfloat16"
    _zarr_v2_names = ()

    def to_native_dtype(self) -> Any:
        return BFLOAT16

    @property
    def item_size(self) -> int:
        return 2


data_type_registry.register("bfloat16", BFloat16)
