"""Five common pipelines, each a schema and a sample function on the one store. Names load on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefeat.adapters.workloads.predictor import PredictorSamples, predictor_stage
    from prefeat.adapters.workloads.videos import VideoCache

__all__ = ["PredictorSamples", "VideoCache", "predictor_stage"]

_LAZY = {
    "PredictorSamples": "predictor",
    "VideoCache": "videos",
    "predictor_stage": "predictor",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
