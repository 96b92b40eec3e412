"""What a stage must know about a model before any weights are loaded: its kind, depth and output shapes.

Only transformers can tell these for every architecture, and importing it takes seconds. So the answers are
kept in the user's cache folder, and a later run imports nothing.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from prefeat.common.fingerprints import cache_folder
from prefeat.processing.models.loading.checkpoint import Checkpoint

_REVISION = 2  # Raise it when an answer changes, so that those already kept are not used.
_KINDS = {"input_ids": "language", "pixel_values": "image", "pixel_values_videos": "video"}


@dataclass(frozen=True)
class Outline:
    kind: str
    """One of "image", "video" and "language", or else the name of the model's input."""
    depth: int
    causal: bool
    width: int | None
    positions: int | None
    """The longest text that a language model can take."""
    vocabulary: int | None
    kv_heads: int | None
    head_width: int | None
    frames: int | None
    """The clip length that a video model was trained on."""
    tubelet: int | None
    """How many frames a video model joins in one token."""


def outline(checkpoint: Checkpoint, modality: str) -> Outline:
    """Describe the part of the model that takes "text" or "vision"."""
    return Outline(**_remembered(_outline, checkpoint, modality))


def output_shapes(checkpoint: Checkpoint, pixels: Sequence[int]) -> list[list[int]]:
    """Every block's [token, width] for one image or clip of the shape `pixels`."""
    shapes: list[list[int]] = _remembered(_output_shapes, checkpoint, list(pixels))
    return shapes


def _remembered(ask: Callable[[Checkpoint, Any], Any], checkpoint: Checkpoint, question: object) -> Any:
    key = json.dumps([_REVISION, version("transformers"), ask.__name__, question, checkpoint.config])
    path = cache_folder() / "models" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):  # A torn file is not valid JSON, so it counts as absent.
        return json.loads(path.read_bytes())
    answer = ask(checkpoint, question)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(answer))
    return answer


def _outline(checkpoint: Checkpoint, modality: str) -> dict[str, Any]:
    from prefeat.processing.models.loading.architecture import find_blocks, find_tower, is_causal, skeleton

    model = skeleton(checkpoint)
    tower = find_tower(model, modality)
    config = tower.config.get_text_config() if modality == "text" else tower.config
    kind = _KINDS.get(tower.main_input_name, str(tower.main_input_name))
    frames = _setting(config, "frames_per_clip", "num_frames")
    width, heads = _setting(config, "hidden_size"), _setting(config, "num_attention_heads")
    return {
        "kind": "video" if kind == "image" and frames else kind,
        "depth": len(find_blocks(tower, checkpoint.name)),
        "causal": is_causal(model.config),
        "width": width,
        "positions": _positions(tower, config),
        "vocabulary": _setting(config, "vocab_size"),
        "kv_heads": _setting(config, "num_key_value_heads") or heads,
        "head_width": _setting(config, "head_dim") or (width // heads if width and heads else None),
        "frames": frames,
        "tubelet": _setting(config, "tubelet_size"),
    }


def _setting(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _positions(tower: Any, config: Any) -> int | None:
    positions = _setting(config, "max_position_embeddings")
    table = getattr(getattr(tower, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    # RoBERTa counts positions from its padding id on.
    return positions - padding - 1 if positions and padding is not None else positions


def _output_shapes(checkpoint: Checkpoint, pixels: list[int]) -> list[list[int]]:
    from prefeat.processing.models.outputs.network import trace_shapes

    return trace_shapes(checkpoint, pixels)
