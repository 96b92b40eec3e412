"""Make a `Network` of a checkpoint's model, with the outputs that transformers leaves to its caller."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.architecture import find_tower, is_dual, pretrained
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.loading.sentences import SentenceRecipe, is_sentence_model, read_recipe
from prefeat.processing.models.outputs.network import Network, Parts, find_blocks
from prefeat.processing.models.outputs.pooling import pool
from prefeat.processing.models.taps import SENTENCE_FIELD, Taps


def load_network(
    checkpoint: Checkpoint,
    modality: str,
    taps: Taps,
    trial: Callable[[Network], Mapping[str, Tensor]],
    *,
    precision: str,
    device: str,
    unused: Sequence[str],
) -> Network:
    """Many missing weights are harmless, such as a pooler's. Those that `trial` meets are refused, and so are
    those inside a block, which it may not reach: an expert that few tokens choose."""
    model, missing = pretrained(checkpoint, taps, precision=precision, device=device, unused=unused)
    network = tap_model(model, checkpoint, modality, taps, getattr(torch, precision))
    if missing:
        blocks = find_blocks(network.parts.tower) or ()
        in_blocks = {id(weight) for block in blocks for weight in block.state_dict(keep_vars=True).values()}
        used = [name for name, weight in missing.items() if id(weight) in in_blocks]
        if used or any(values.isnan().any() for values in trial(network).values()):
            names = used or list(missing)
            raise UsageError(
                f"The checkpoint of {checkpoint.name} lacks weights that the features need, or has them in "
                f"another shape, so they would be random. Missing ({len(names)}): {', '.join(names[:5])}. "
                "Use a complete checkpoint that fits its config.json."
            )
    return network


def tap_model(model: Any, checkpoint: Checkpoint, modality: str, taps: Taps, dtype: torch.dtype) -> Network:
    tower = find_tower(model, modality)
    forward: Callable[..., Any] = tower if is_dual(model) or model.config.is_encoder_decoder else model
    side = "text" if modality == "text" else "image"
    if is_dual(model) and hasattr(model, f"get_{side}_features") and (taps.modules or taps.need_head):
        forward = partial(_embed, getattr(model, f"get_{side}_features"), f"{side}_embeds")
    if "skip_predictor" in inspect.signature(tower.forward).parameters and tower is model:
        forward = partial(forward, skip_predictor=True)  # V-JEPA2's, which no output depends on
    if SENTENCE_FIELD in taps.outputs and is_sentence_model(checkpoint):
        forward = partial(_embed_sentences, tower, _SentenceHead(read_recipe(checkpoint), tower.device))
    return Network(Parts(checkpoint.name, model, tower, forward, model.base_model_prefix), taps, dtype)


def _embed(features: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    """What a call of CLIP with both a text and an image gives for one of them, which has unit length."""
    projected = features(*args, **kwargs).pooler_output
    return {name: nn.functional.normalize(projected.float(), dim=-1)}


def _embed_sentences(tower: nn.Module, head: _SentenceHead, **inputs: Any) -> dict[str, Tensor]:
    return {SENTENCE_FIELD: head(tower(**inputs).last_hidden_state, inputs["attention_mask"].bool())}


class _SentenceHead:
    def __init__(self, recipe: SentenceRecipe, device: torch.device) -> None:
        self._recipe = recipe
        self._weights = {
            step: load_file(recipe.files.folder / step.weights, str(device)) for step in recipe.steps if step
        }

    def __call__(self, tokens: Tensor, mask: Tensor) -> Tensor:
        vectors = torch.cat([pool(tokens, mode, mask) for mode in self._recipe.pooling], dim=1)
        for step in self._recipe.steps:
            if step is None:
                vectors = nn.functional.normalize(vectors, dim=1)
                continue
            weights = {name: weight.to(vectors) for name, weight in self._weights[step].items()}
            vectors = nn.functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
            vectors = getattr(nn, step.activation)()(vectors)
        return vectors[:, : self._recipe.width]
