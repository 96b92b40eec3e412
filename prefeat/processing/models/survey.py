"""What a stage must know about a model before any weights are loaded: its kind, depth and output shapes.

Only transformers can tell these for every architecture, and importing it takes seconds. So the answers are
kept in the user's cache folder, and a later run imports nothing.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any, TypeVar

from prefeat.common.fingerprints import cache_folder
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.loading.files import Files
from prefeat.processing.models.loading.sentences import is_sentence_model, read_recipe
from prefeat.processing.models.taps import SENTENCE_FIELD, Taps, Traced

_F = TypeVar("_F", bound=Files)

_REVISION = 3  # Raise it when an answer changes, so that those already kept are not used.
_KINDS = {"input_ids": "language", "pixel_values": "image", "pixel_values_videos": "video"}


@dataclass(frozen=True)
class Outline:
    kind: str
    """One of "image", "video" and "language", or else the name of the model's input."""
    depth: int | None
    """None if the model keeps no single list of blocks."""
    causal: bool
    positions: int | None
    """The longest text that a language model can take."""
    vocabulary: int | None
    pad_id: int | None
    padding: str
    """It is "safe" after a causal text, "full" if the model was trained with it unmasked, or "unknown"."""
    switch: int | None
    """The model computes all of a batch in another way once the batch is longer than this."""
    frames: int | None
    """The clip length that a video model was trained on."""
    tubelet: int | None
    """How many frames a video model joins in one token."""


def outline(checkpoint: Checkpoint, modality: str) -> Outline:
    """Describe the part of the model that takes "text" or "vision"."""
    return Outline(**remembered(_outline, checkpoint, modality))


def survey(checkpoint: Checkpoint, taps: Taps, **inputs: Any) -> Traced:
    """What the taps give for one input. `inputs` are the arguments of `trace_pixels` or `trace_text`."""
    sentences = is_sentence_model(checkpoint) and SENTENCE_FIELD in taps.outputs
    question = {
        "taps": asdict(replace(taps, pool=None)),
        "inputs": inputs,
        "adapter": checkpoint.adapter_config,
        "sentences": sentences and read_recipe(checkpoint).sha256,
    }
    return Traced(*remembered(_trace, checkpoint, question))


def remembered(ask: Callable[[_F, Any], Any], checkpoint: _F, question: object) -> Any:
    """`ask(checkpoint, question)`, whose answer may depend on the model's config and on transformers."""
    config = checkpoint.settings("config.json")
    key = json.dumps([_REVISION, version("transformers"), ask.__name__, question, config])
    path = cache_folder() / "models" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):  # A torn file is not valid JSON, so it counts as absent.
        return json.loads(path.read_bytes())
    answer = ask(checkpoint, question)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(answer))
    return answer


def _outline(checkpoint: Checkpoint, modality: str) -> dict[str, Any]:
    from prefeat.processing.models.loading.architecture import find_tower, is_causal, skeleton
    from prefeat.processing.models.outputs.network import find_blocks

    model = skeleton(checkpoint, Taps())
    tower = find_tower(model, modality)
    config = tower.config.get_text_config() if modality == "text" else tower.config
    kind = _KINDS.get(tower.main_input_name, str(tower.main_input_name))
    frames = _setting(config, "frames_per_clip", "num_frames")
    blocks, causal = find_blocks(tower), is_causal(model.config)
    return {
        "kind": "video" if kind == "image" and frames else kind,
        "depth": blocks and len(blocks),
        "causal": causal,
        "positions": _positions(tower, config),
        "vocabulary": _setting(config, "vocab_size"),
        "pad_id": getattr(config, "pad_token_id", None),
        "padding": "full" if config.model_type.startswith("siglip") else "safe" if causal else "unknown",
        "switch": _switch(config),
        "frames": frames,
        "tubelet": _setting(config, "tubelet_size"),
    }


def _setting(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _positions(tower: Any, config: Any) -> int | None:
    positions = _setting(config, "max_position_embeddings")
    if positions and getattr(config, "attention_type", None) == "block_sparse":
        # BigBird's sparse pattern starts past this, and depends on the batch and on those before it.
        positions = min(positions, (5 + 2 * config.num_random_blocks) * config.block_size)
    table = getattr(getattr(tower, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    # RoBERTa counts positions from its padding id on.
    return positions - padding - 1 if positions and padding is not None else positions


def _switch(config: Any) -> int | None:
    """LongRoPE takes other frequencies past its original length."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer = [settings for settings in (rope, *rope.values()) if isinstance(settings, dict)]
    long = [settings for settings in by_layer if settings.get("rope_type") == "longrope"]
    return min((settings["original_max_position_embeddings"] for settings in long), default=None)


def _trace(checkpoint: Checkpoint, question: dict[str, Any]) -> Any:
    from prefeat.processing.models.outputs.shapes import trace_pixels, trace_text

    trace: Any = trace_pixels if "pixels" in question["inputs"] else trace_text
    return trace(checkpoint, Taps(**question["taps"]), **question["inputs"])
