"""Run any `nn.Module` until its taps have all given their values, and keep those."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prefeat.common.errors import UsageError
from prefeat.processing.models.outputs.pooling import pool
from prefeat.processing.models.taps import BLOCK_FIELD, Taps, Traced, unknown_name

_STACK_NAMES = ("blocks", "stages", "layers")

Tap = int | str
"""A block's number, or the name of a module or an output."""


class Parts(NamedTuple):
    """A model, as far as taps need to know it."""

    name: str
    model: nn.Module
    tower: nn.Module
    """The part that holds the blocks. Its outputs count beside those of `forward`."""
    forward: Callable[..., Any]
    prefix: str = ""
    """What a model with a head puts before the names of the tower's modules."""


class _Stop(Exception):
    """Ends a forward pass that has given all that is wanted."""


def upload(tensor: Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """Send an input to the device without waiting for the work queued there. Floats become `dtype`."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    moved = tensor.to(device, non_blocking=tensor.is_cpu)
    return moved.to(dtype) if dtype and moved.is_floating_point() else moved


def find_blocks(tower: nn.Module) -> Sequence[nn.Module] | None:
    """The list of layers that has the length the config states, if it states one, and the most weights."""
    config = getattr(tower, "config", None)
    depth = getattr(config, "num_hidden_layers", None)
    # timm and hand-written models keep their blocks in a Sequential, which transformers uses inside blocks.
    names = _STACK_NAMES if config is None or hasattr(tower, "timm_model") else ()
    stacks: list[tuple[nn.Module, Any]] = [
        (parent, child)
        for parent in tower.modules()
        for name, child in parent.named_children()
        if isinstance(child, nn.ModuleList) or (isinstance(child, nn.Sequential) and name in names)
        if len(child) > 0 and depth in (None, len(child))
    ]
    if not stacks:
        return None
    parent, largest = max(stacks, key=lambda stack: sum(p.numel() for p in stack[1].parameters()))
    # Parallel lists, as in XLM, hold the pieces of each block, and no module gives a block's output.
    alone = sum(other is parent and len(child) == len(largest) for other, child in stacks) == 1
    return largest if alone else None


class Network:
    """A model with its taps. Any thread may call it."""

    def __init__(self, parts: Parts, taps: Taps, dtype: torch.dtype) -> None:
        self.parts, self.taps, self.dtype = parts, taps, dtype
        self.device = next((weight.device for weight in parts.tower.parameters()), torch.device("cpu"))
        """Where inputs go, and results arrive. The first, if the model is spread over several."""
        self.lock = threading.RLock()  # Hooks belong to the model, so two passes would see each other's.
        self._stops = not taps.next_tokens
        blocks: Any = find_blocks(parts.tower) if taps.blocks else None
        self.tapped: dict[Tap, nn.Module] = {block: blocks[block] for block in taps.blocks}
        self.tapped |= {name: self._find_module(name) for name in taps.modules}
        self.channels_last = any(getattr(part, "output_fmt", "") == "NHWC" for part in parts.tower.children())

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each field's [batch, token, width] or [batch, width]. `hidden` has the blocks after the batch."""
        return self.run(args, kwargs)

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """`mask` [batch, token] marks a text's real tokens."""
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        found = self._pass(args, kwargs, _Keeper(self, first.shape, mask, stop=self._stops))
        blocks = [found.pop(block) for block in self.taps.blocks]
        if len(shapes := {tuple(output.shape[1:]) for output in blocks}) > 1:
            raise UsageError(
                f"These blocks of {self.parts.name} differ in [token, width]: {sorted(shapes)}. "
                "A field has one shape, so build each in a stage of its own."
            )
        fields = {BLOCK_FIELD: torch.stack(blocks, 1)} if blocks else {}
        return fields | {name: found[name] for name in (*self.taps.outputs, *self.taps.modules)}

    def trace(self, run: Callable[[], Mapping[str, Tensor]]) -> Traced:
        """What `run`, which calls this network, gives, and which layers it never enters."""
        results, entered = self._count_calls(run, stops=self._stops)
        # Only a whole pass shows that a module runs twice, as the layer of ALBERT does.
        calls = self._count_calls(run, stops=False)[1] if self.taps.modules else entered
        for tap, module in self.tapped.items():
            if calls[module] > 1:
                raise UsageError(
                    f"The {_describe(tap)} of {self.parts.name} runs {calls[module]} times in a pass, so it "
                    "has no single output. Name the module around it."
                )
        names = {module: name for name, module in self.parts.model.named_modules()}
        tied = getattr(self.parts.model, "all_tied_weights_keys", None) or {}
        unused = [
            names[layer]
            for layer in _layers(self.parts.model)
            if entered.keys().isdisjoint(layer.modules())
            and not any(weight.startswith(f"{names[layer]}.") for weight in (*tied, *tied.values()))
        ]
        shapes = {word: list(values.shape[1:]) for word, values in results.items()}
        return Traced(shapes | ({BLOCK_FIELD: shapes[BLOCK_FIELD][1:]} if self.taps.blocks else {}), unused)

    def _count_calls(
        self, run: Callable[[], Mapping[str, Tensor]], *, stops: bool
    ) -> tuple[Mapping[str, Tensor], Counter[nn.Module]]:
        calls: Counter[nn.Module] = Counter()
        with ExitStack() as undo:
            undo.callback(setattr, self, "_stops", self._stops)
            self._stops = stops
            for module in self.parts.model.modules():
                undo.enter_context(module.register_forward_pre_hook(lambda called, _: calls.update([called])))
            return run(), calls

    def _pass(self, args: Sequence[Any], kwargs: Mapping[str, Any], keeper: _Keeper) -> dict[Tap, Tensor]:
        args = [self._upload(value) for value in args]
        kwargs = {name: self._upload(value) for name, value in kwargs.items()}
        with self.lock, ExitStack() as hooks, torch.no_grad(), suppress(_Stop):
            for tap, module in self.tapped.items():
                hooks.enter_context(module.register_forward_hook(partial(keeper.keep_module, tap)))
            hooks.enter_context(self.parts.tower.register_forward_hook(keeper.keep_outputs))
            keeper.keep_outputs(None, None, self.parts.forward(*args, **kwargs))
        for name in self.taps.outputs:
            if name not in keeper.found:
                raise unknown_name(self.parts.name, "output", name, keeper.offered)
        for tap in self.tapped.keys() - keeper.found.keys():
            raise UsageError(f"{self.parts.name} does not run its {_describe(tap)} for these inputs.")
        return keeper.found

    def _upload(self, value: Any) -> Any:
        return upload(value, self.device, self.dtype) if isinstance(value, Tensor) else value

    def _find_module(self, name: str) -> nn.Module:
        """By its name in the bare model or in one with a head, whichever of the two is loaded."""
        bare = getattr(self.parts.model, "base_model", self.parts.model)
        roots = (self.parts.model, bare, self.parts.tower)
        for root in roots:
            for path in (name, name.removeprefix(f"{self.parts.prefix}.")):
                with suppress(AttributeError):
                    return root.get_submodule(path)
        known = [
            path for path, module in bare.named_modules() if path and not isinstance(module, nn.ModuleList)
        ]
        raise unknown_name(self.parts.name, "module", name, known)


class _Keeper:
    """One pass's hooks. They give a block's own output, where `hidden_states` may add the final norm."""

    def __init__(
        self, network: Network, input_shape: Sequence[int], mask: Tensor | None, *, stop: bool
    ) -> None:
        self._network, self._taps, self._mask, self._stop = network, network.taps, mask, stop
        self._batch, self._picture = input_shape[0], input_shape[-2:] if len(input_shape) > 3 else None
        self.found: dict[Tap, Tensor] = {}
        self.offered: dict[str, None] = {}
        """The names of the outputs that were seen."""

    def keep_module(self, tap: Tap, module: object, args: object, output: Any) -> None:
        self._keep(tap, first_tensor(output))

    def keep_outputs(self, module: object, args: object, output: Any) -> None:
        for name, value in named_tensors(output).items():
            self.offered[name] = None
            if name in self._taps.outputs:
                self._keep(name, value)

    def _keep(self, tap: Tap, output: Tensor | None) -> None:
        if tap in self.found:
            return
        values = None if output is None else self._as_tokens(output, block=isinstance(tap, int))
        if values is None:
            raise UsageError(
                f"The {_describe(tap)} of {self._network.parts.name} gives "
                f"{'no tensor' if output is None else list(output.shape)} for {self._batch} inputs, "
                "and not [batch, token, width] or [batch, width]."
            )
        pooled = self._taps.pool and values.ndim == 3
        # The copy guards against a later layer that works in place.
        values = pool(values, str(self._taps.pool), self._mask) if pooled else values.clone()
        self.found[tap] = values.to(self._network.device)
        if self._stop and len(self.found) == len(self._network.tapped) + len(self._taps.outputs):
            raise _Stop

    def _as_tokens(self, output: Tensor, *, block: bool) -> Tensor | None:
        """As [batch, token, width] or [batch, width], if it is a form of either."""
        shape = output.shape
        if len(shape) < 3 and shape[:1] == (self._batch,):
            return output.reshape(self._batch, -1)
        if self._mask is not None:  # A text's tokens may be folded into the batch, and its width into heads.
            fits = self._mask.shape == shape[:2] or (self._mask.numel(),) == shape[:-1]
            return output.reshape(*self._mask.shape, -1) if fits else None
        if shape[:1] != (self._batch,) or len(shape) > 4:
            return None
        if len(shape) == 3:
            return output
        # A feature map becomes row-major tokens. Its channels come first, unless only the reverse fits.
        if self._like_picture(*shape[1:3]) and (
            self._network.channels_last or not self._like_picture(*shape[2:])
        ):
            return output.flatten(1, 2)
        return output.flatten(1) if shape[2:] == (1, 1) and not block else output.flatten(2).transpose(1, 2)

    def _like_picture(self, height: int, width: int) -> bool:
        """Whether these sides have the input's proportions, give or take rounding."""
        if self._picture is None:
            return False
        return abs(height * self._picture[1] - width * self._picture[0]) < max(self._picture)


def named_tensors(output: Any) -> dict[str, Tensor]:
    """The tensors in a mapping or a named tuple."""
    named = output._asdict() if hasattr(output, "_asdict") else output
    items = named.items() if isinstance(named, Mapping) else ()
    return {name: value for name, value in items if isinstance(value, Tensor)}


def first_tensor(output: Any) -> Tensor | None:
    """What a module gives, without the extras that may follow it."""
    values = output.values() if isinstance(output, Mapping) else output
    first = next(iter(values), None) if isinstance(output, Mapping | Sequence) else output
    return first if isinstance(first, Tensor) else None


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists. Those of inner ones, such as experts, run only for some inputs."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (layer for layer in child if list(layer.children()))
        else:
            yield from _layers(child)


def _describe(tap: Tap) -> str:
    return f"block {tap}" if isinstance(tap, int) else f"part {tap!r}"
