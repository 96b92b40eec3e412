"""Run a language model on a batch of token ids: hidden states, keys and values, and top log-probabilities."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from prefeat.processing.models.outputs.network import Network

# A vocabulary is so wide that a batch's logits can outweigh the model. At most this many exist at once.
_LOGITS_PER_PASS = 2**25


def run_texts(
    network: Network, texts: Sequence[Sequence[int]], *, kv: bool, top_k: int | None
) -> list[dict[str, Any]]:
    """For each text, its unpadded tensors by field. `hidden`, `keys` and `values` are lists by block."""
    lengths = [len(ids) for ids in texts]
    # Padding on the right leaves every token at the position that it has alone. The mask hides its id.
    ids = torch.tensor([[*ids, *[0] * (max(lengths) - len(ids))] for ids in texts], device=network.device)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(network.device)
    # A cache made without the config keeps every token, even in sliding-window layers.
    cache = DynamicCache() if kv else None
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": kv}
    inputs |= {_cache_argument(network): cache} if kv else {}
    by_text: dict[str, Sequence[Tensor]] = {}
    with network.lock:
        if top_k is None:
            hidden = network(**inputs)
        else:
            hidden, states = _run_to_head(network, inputs)
            logprobs, tokens = _top_tokens(network, states[mask], ids[:1, :1], top_k)
            by_text = {"top_logprobs": logprobs.split(lengths), "top_ids": tokens.split(lengths)}
    by_block = {"hidden": hidden}
    if cache is not None:
        layers: list[Any] = [cache.layers[block] for block in network.blocks]
        by_block |= {"keys": [layer.keys for layer in layers], "values": [layer.values for layer in layers]}
    return [
        {word: [tensor[i, ..., :length, :] for tensor in tensors] for word, tensors in by_block.items()}
        | {word: tensors[i] for word, tensors in by_text.items()}
        for i, length in enumerate(lengths)
    ]


def _cache_argument(network: Network) -> str:
    """transformers renamed it in the course of version 5."""
    return "cache" if "cache" in inspect.signature(network.tower.forward).parameters else "past_key_values"


def _run_to_head(network: Network, inputs: dict[str, Any]) -> tuple[list[Tensor], Tensor]:
    """The blocks' outputs, and the [batch, token, width] meant for the head, which gets one token only."""
    taken: list[Tensor] = []

    def take(head: object, args: tuple[Tensor, ...]) -> Tensor:
        taken.append(args[0])
        return args[0][:, :1]

    with network.tower.get_output_embeddings().register_forward_pre_hook(take):
        return network(**inputs), taken[0]


def _top_tokens(network: Network, states: Tensor, one_id: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Float32 log-probabilities and int64 ids, [token, top_k], for head inputs [token, width].

    Models scale or cap their logits after the head, each in its own way. So the whole model runs on one
    token, and a hook hands its head a slice of `states` instead.
    """
    head = network.tower.get_output_embeddings()
    logprobs, ids = [], []
    for part in states.split(max(1, _LOGITS_PER_PASS // len(head.weight))):
        with head.register_forward_pre_hook(lambda *_, part=part: part[None]), torch.no_grad():
            logits = network.tower(input_ids=one_id, use_cache=False).logits[0].float()
        top = logits.topk(top_k)
        logprobs.append(top.values - logits.logsumexp(-1, keepdim=True))
        ids.append(top.indices)
    return torch.cat(logprobs), torch.cat(ids)
