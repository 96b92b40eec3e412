from .cases import read_cases as read_cases
from .decision_batches import DecisionBatch as DecisionBatch, DecisionExamples as DecisionExamples
from .decisions import put_example as put_example
from .predictor import PredictorSamples as PredictorSamples
from .rollouts import (
    put_chunk as put_chunk,
    put_preview as put_preview,
    put_text as put_text,
    rollout_keys as rollout_keys,
    rollout_sample as rollout_sample,
)
from .stages import (
    decision_stage as decision_stage,
    predictor_stage as predictor_stage,
    rollout_stage as rollout_stage,
    text_stage as text_stage,
    trajectory_stage as trajectory_stage,
)
from .trajectories import TrajectoryCases as TrajectoryCases, put_target as put_target
from .videos.cache import VideoCache as VideoCache
