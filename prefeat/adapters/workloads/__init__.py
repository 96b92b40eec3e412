"""Five common pipelines, each a schema and a sample function on the one store. Names load on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefeat.adapters.workloads.cases import read_cases
    from prefeat.adapters.workloads.decision_batches import DecisionBatch, DecisionExamples
    from prefeat.adapters.workloads.decisions import decision_stage, put_example
    from prefeat.adapters.workloads.predictor import PredictorSamples, predictor_stage
    from prefeat.adapters.workloads.rollouts import (
        put_chunk,
        put_preview,
        put_text,
        rollout_sample,
        rollout_stage,
        text_stage,
    )
    from prefeat.adapters.workloads.trajectories import TrajectoryCases, put_target, trajectory_stage
    from prefeat.adapters.workloads.videos import VideoCache

__all__ = [
    "DecisionBatch",
    "DecisionExamples",
    "PredictorSamples",
    "TrajectoryCases",
    "VideoCache",
    "decision_stage",
    "predictor_stage",
    "put_chunk",
    "put_example",
    "put_preview",
    "put_target",
    "put_text",
    "read_cases",
    "rollout_sample",
    "rollout_stage",
    "text_stage",
    "trajectory_stage",
]

_LAZY = {
    "DecisionBatch": "decision_batches",
    "DecisionExamples": "decision_batches",
    "PredictorSamples": "predictor",
    "TrajectoryCases": "trajectories",
    "VideoCache": "videos",
    "decision_stage": "decisions",
    "predictor_stage": "predictor",
    "put_chunk": "rollouts",
    "put_example": "decisions",
    "put_preview": "rollouts",
    "put_target": "trajectories",
    "put_text": "rollouts",
    "read_cases": "cases",
    "rollout_sample": "rollouts",
    "rollout_stage": "rollouts",
    "text_stage": "rollouts",
    "trajectory_stage": "trajectories",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
