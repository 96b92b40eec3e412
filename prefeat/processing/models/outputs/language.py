"""Run a language model on a batch of token ids: its taps, keys and values, and top log-probabilities."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from prefeat.processing.models.outputs.network import Network, upload
from prefeat.processing.models.taps import BLOCK_FIELD

# A vocabulary is so wide that a batch's logits can outweigh the model. At most this many exist at once.
_LOGITS_PER_PASS = 2**25


class Padding(NamedTuple):
    """It goes on the right, which leaves every token at the position that it has alone."""

    token: int = 0
    length: int = 1
    """The least length of a batch."""
    masked: bool = True


def run_texts(
    network: Network, texts: Sequence[Sequence[int]], padding: Padding, *, kv: bool, top_k: int | None = None
) -> dict[str, Tensor]:
    """Each field's padded batch. `keys` and `values` are [batch, block, head, token, head_width]."""
    lengths = np.array([len(text) for text in texts])
    real = np.arange(max(lengths.max(), padding.length)) < lengths[:, None]
    padded = np.full(real.shape, padding.token)
    padded[real] = np.concatenate(texts)
    places = np.flatnonzero(real)
    real[:, 0] = True  # A text without tokens has no values, but its row must not turn to NaN.
    ids, mask = (upload(torch.from_numpy(array), network.device) for array in (padded, real))
    # A cache made without the config keeps every token, even in sliding-window layers.
    cache = DynamicCache() if kv else None
    inputs: dict[str, Any] = {"input_ids": ids, "use_cache": kv}
    inputs |= {"attention_mask": mask.long()} if padding.masked else {}
    inputs |= {_cache_argument(network): cache} if kv else {}
    if top_k is None:
        results = network.run((), inputs, mask=mask)
    else:
        results = _run_with_head(network, inputs, mask, upload(torch.from_numpy(places), ids.device), top_k)
    if cache is not None:
        for word in ("keys", "values"):
            layers = [getattr(cache.layers[block], word).to(ids.device) for block in network.taps.blocks]
            results[word] = torch.stack(layers, 1)
    return results


def _cache_argument(network: Network) -> str:
    """transformers renamed it in the course of version 5."""
    arguments = inspect.signature(network.parts.tower.forward).parameters
    return "cache" if "cache" in arguments else "past_key_values"


def _run_with_head(
    network: Network, inputs: dict[str, Any], mask: Tensor, places: Tensor, top_k: int
) -> dict[str, Tensor]:
    """Adds `top_logprobs` and `top_ids`, computed for the real tokens at `places`, a slice at a time.

    Models scale or cap their logits after the head, each in its own way. So the model itself is called for
    each slice, with its layers left out and a hook that hands its head the slice.
    """
    model: Any = network.parts.model
    tower, head = network.parts.tower, model.get_output_embeddings()
    seen: dict[str, Any] = {}

    def take_states(head: object, args: tuple[Tensor, ...]) -> Tensor:
        seen["states"] = args[0].flatten(0, 1)
        return args[0][:, :1].contiguous()  # Strided, it would be multiplied a row at a time.

    logprobs = torch.zeros(mask.numel(), top_k, device=mask.device)
    ids = torch.zeros_like(logprobs, dtype=torch.int64)
    with network.lock, torch.no_grad():
        with (
            head.register_forward_pre_hook(take_states),
            tower.register_forward_hook(lambda _, __, output: seen.update(output=output)),
        ):
            results = network.run((), inputs, mask=mask)
        for part in places.split(max(1, _LOGITS_PER_PASS // len(head.weight))):
            states = seen["states"][part.to(seen["states"].device)][None]
            with (
                patch.object(tower, "forward", lambda *_, **__: seen["output"]),
                head.register_forward_pre_hook(lambda *_, states=states: states),
            ):
                logits = model(input_ids=inputs["input_ids"][:1, :1], use_cache=False).logits[0]
            top = logits.log_softmax(-1, dtype=torch.float32).topk(top_k)
            logprobs[part] = top.values.to(mask.device)
            ids[part] = top.indices.to(mask.device)
    return results | {
        "top_logprobs": logprobs.unflatten(0, mask.shape),
        "top_ids": ids.unflatten(0, mask.shape),
    }


def padding_leaks(network: Network, text: Sequence[int], padding: Padding) -> bool:
    """Whether padding reaches a text's values in spite of the mask, as through a convolution or an FFT."""
    count, epsilon = len(text), torch.finfo(network.dtype).eps

    def values(padding: Padding) -> list[Tensor]:
        results = run_texts(network, [text], padding, kv=False)
        blocks = results.pop(BLOCK_FIELD).unbind(1) if network.taps.blocks else ()
        return [
            (found[:, :count] if found.ndim == 3 else found).float() for found in (*blocks, *results.values())
        ]

    def differ(ones: list[Tensor], others: list[Tensor], tolerance: float) -> bool:
        pairs = zip(ones, others, strict=True)
        return any(((a - b).norm(dim=-1) > tolerance * a.norm(dim=-1)).any() for a, b in pairs)

    padded = padding._replace(length=2 * count)
    found = values(padded)
    # Another length rounds differently. Another padding token must change nothing at all.
    other_token = values(padded._replace(token=text[0]))
    return differ(found, other_token, epsilon) or differ(
        found, values(padding._replace(length=1)), epsilon**0.5
    )
