"""Real bf16 activations, since random values compress differently."""

from functools import cache
from math import prod
from pydoc_data.topics import topics

import numpy as np
import torch

from prefeat.common.fingerprints import cache_folder

MODEL, WIDTH, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 576, 4096


@cache
def pool() -> torch.Tensor:
    """[row, WIDTH]: the outputs of the model's blocks, over the start of Python's language reference."""
    saved = cache_folder() / "benchmark-activations.npy"
    if not saved.exists():
        from transformers import AutoModel, AutoTokenizer

        text = " ".join(" ".join(topics.values()).split())[: 8 * TOKENS]
        ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0, :TOKENS]
        with torch.inference_mode():
            model = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
            states = model(ids.view(-1, 512), output_hidden_states=True).hidden_states[1:-1]
        saved.parent.mkdir(parents=True, exist_ok=True)
        np.save(saved, torch.stack(states).view(-1, WIDTH).bfloat16().view(torch.int16).numpy())
    return torch.from_numpy(np.load(saved)).view(torch.bfloat16)


def activations(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """A run of the pool's values, from a place that the seed picks. It repeats nothing within itself."""
    values = pool().view(-1)
    start = seed * 2654435761 % ((len(values) - prod(shape)) // WIDTH) * WIDTH
    return values[start : start + prod(shape)].view(shape)
