"""Run a model as far as its deepest wanted block, and keep those blocks' outputs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.architecture import find_blocks, find_tower, pretrained, skeleton
from prefeat.processing.models.loading.checkpoint import Checkpoint


class _Stop(Exception):
    """Ends a forward pass that has given all that is wanted."""


def run_blocks(
    forward: Callable[[], object], layers: nn.ModuleList, blocks: Sequence[int], *, stop: bool = True
) -> list[Tensor]:
    """Call `forward`, and return a copy of each of the sorted `blocks`' outputs as [batch, token, width].

    Hooks give a block's own output, whereas the last of `hidden_states` may have the final norm applied.
    """
    outputs: dict[int, Tensor] = {}

    def keep(block: int, module: nn.Module, args: object, output: Any) -> None:
        # The copy guards against a later layer that works in place.
        outputs[block] = _as_tokens(output if isinstance(output, Tensor) else output[0]).clone()
        if stop and block == blocks[-1]:
            raise _Stop

    with ExitStack() as hooks, torch.no_grad(), suppress(_Stop):
        for block in blocks:
            hooks.enter_context(layers[block].register_forward_hook(partial(keep, block)))
        forward()
    return [outputs[block] for block in blocks]


def _as_tokens(output: Tensor) -> Tensor:
    """A convolutional feature map [batch, width, H, W] becomes row-major tokens."""
    return output.flatten(2).transpose(1, 2) if output.ndim == 4 else output


def trace_shapes(checkpoint: Checkpoint, pixels: list[int]) -> list[list[int]]:
    """Every block's [token, width] for one input of the shape `pixels`, from a pass without weights."""
    tower = find_tower(skeleton(checkpoint), "vision")
    layers, batch = find_blocks(tower, checkpoint.name), torch.empty(1, *pixels, device="meta")
    try:
        with _NoChance():
            outputs = run_blocks(lambda: tower(batch), layers, range(len(layers)))
        if any(output.ndim != 3 or len(output) != 1 for output in outputs):
            raise ValueError("its blocks do not give [batch, token, width].")
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{checkpoint.name} cannot be used on pixels of shape {pixels}: {error}") from error
    return [list(output.shape[1:]) for output in outputs]


class _NoChance(TorchFunctionMode):
    """Refuses a model such as ViT-MAE, which drops and shuffles patches at random even in eval mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(("rand", "bernoulli", "multinomial")):
            raise ValueError("it draws random numbers, so no two runs agree. Write a teacher of your own.")
        return func(*args, **kwargs or {})


class Network:
    """A loaded model. With `head` it runs to its end; otherwise the blocks past the deepest are dropped."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        modality: str,
        blocks: Sequence[int],
        precision: str,
        device: str,
        head: bool = False,
    ) -> None:
        self.name, self.blocks, self.device, self.head = checkpoint.name, blocks, device, head
        self.dtype: torch.dtype = getattr(torch, precision)
        model, missing = pretrained(checkpoint, precision=precision, head=head)
        self._missing = sorted(missing)
        self.tower = find_tower(model, modality)
        self._layers = find_blocks(self.tower, self.name)
        if not head:
            for block in range(blocks[-1] + 1, len(self._layers)):
                self._layers[block] = nn.Identity()
        self._poison_missing(model)
        self.tower.requires_grad_(False).to(device)
        self.lock = threading.RLock()  # Hooks belong to the model, so two passes would see each other's.

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Each block's output [batch, token, width] for these arguments of the model, on its device."""
        with self.lock:
            forward = partial(self.tower, *args, **kwargs)
            return run_blocks(forward, self._layers, self.blocks, stop=not self.head)

    def check_missing(self, trial: Callable[[], Iterable[Tensor]]) -> None:
        """Refuse the model if a weight that its checkpoint lacks reaches the results of `trial`."""
        if self._missing and any(output.isnan().any() for output in trial()):
            raise self._lacks(self._missing)

    def _poison_missing(self, model: Any) -> None:
        """Fill the weights that transformers made up with NaN, so that no use of one can go unseen.

        Many are harmless, such as a pooler. One inside a block is refused at once, since a trial may not
        reach it (an expert that few tokens choose).
        """
        state = model.state_dict(keep_vars=True)
        in_blocks = {id(weight) for weight in self._layers.state_dict(keep_vars=True).values()}
        self._missing = [name for name in self._missing if name in state and state[name].is_floating_point()]
        if used := [name for name in self._missing if id(state[name]) in in_blocks]:
            raise self._lacks(used)
        for name in self._missing:
            state[name].data.fill_(torch.nan)

    def _lacks(self, names: Sequence[str]) -> UsageError:
        return UsageError(
            f"The checkpoint of {self.name} lacks weights that the features need, or has them in another "
            f"shape, so they would be random. Missing ({len(names)}): {', '.join(names[:5])}. "
            "Use a complete checkpoint that fits its config.json."
        )
