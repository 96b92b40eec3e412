"""Find the shapes of a model's outputs without its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.architecture import skeleton
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.outputs.language import Padding, run_texts
from prefeat.processing.models.outputs.pretrained import tap_model
from prefeat.processing.models.taps import Taps, Traced

_FAILURES = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
# Two records, so that an output that has no batch axis shows.
_BATCH = 2


def trace_pixels(checkpoint: Checkpoint, taps: Taps, pixels: Sequence[int], **options: Any) -> Traced:
    """For one input of the shape `pixels`. It runs on the meta device, so even a long clip costs nothing."""
    network = tap_model(skeleton(checkpoint, taps), checkpoint, "vision", taps, torch.float32)
    try:
        with _NoChance():
            return network.trace(lambda: network(torch.empty(_BATCH, *pixels, device="meta"), **options))
    except UsageError:
        raise
    except _FAILURES as error:
        raise UsageError(f"{checkpoint.name} cannot be used on pixels of shape {pixels}: {error}") from error


def trace_text(checkpoint: Checkpoint, taps: Taps, *, tokens: int, kv: bool) -> Traced:
    """Language models branch on values, in their masks and experts, so these few tokens run on zeros."""
    network = tap_model(_with_zeros(skeleton(checkpoint, taps)), checkpoint, "text", taps, torch.float32)
    try:
        return network.trace(lambda: run_texts(network, [[0] * tokens] * _BATCH, Padding(), kv=kv))
    except UsageError:
        raise
    except _FAILURES as error:
        raise UsageError(
            f"The model {checkpoint.name} does not give what was asked for in the usual form: {error}. "
            "Write a teacher of your own for it."
        ) from error


def _with_zeros(model: Any) -> Any:
    """All weights share one array whose pages are never written, so a model of any size takes no memory."""
    zeros = torch.from_numpy(np.zeros(max(weight.numel() for weight in model.parameters()), np.float32))
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            shared = zeros[: weight.numel()].view(weight.shape).to(weight.dtype)
            setattr(module, name, nn.Parameter(shared, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    return model


class _NoChance(TorchFunctionMode):
    """Refuses a model such as ViT-MAE, which drops and shuffles patches at random even in eval mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(("rand", "bernoulli", "multinomial")):
            raise ValueError("it draws random numbers, so no two runs agree. Write a teacher of your own.")
        return func(*args, **kwargs or {})
