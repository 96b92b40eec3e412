"""Moving batches to a device ahead of the training step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from prefeat.adapters.torch.buffers import Allocate, pinned
from prefeat.common.errors import UsageError

Device = torch.device | str | int


def to_device(value: Any, device: torch.device) -> Any:
    """Move tensors in dicts, lists and tuples. Any other object moves if it has a `to(device)` method."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, dict):
        return {name: to_device(inner, device) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        moved = [to_device(inner, device) for inner in value]
        return getattr(value, "_make", type(value))(moved)
    return value


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _tensors(inner)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "to"):
        yield from _tensors(getattr(value, "__dict__", None))


class Transfer:
    """On a GPU, batches are decoded into pinned memory and copied on a side stream."""

    def __init__(self, device: Device | None) -> None:
        self._device = None if device is None else torch.device(device)
        self._stream: torch.cuda.Stream | None = None
        self.allocate: Allocate | None = None
        if self._device is not None and self._device.type == "cuda":
            if not torch.cuda.is_available():
                raise UsageError(f"device={device!r} was asked for, but torch sees no GPU")
            self._stream = torch.cuda.Stream(self._device)
            self._device = self._stream.device  # "cuda" is this thread's device, not the loader threads'
            self.allocate = self._pinned

    def _pinned(self, *shape_and_type: Any) -> Any:
        with torch.cuda.device(self._device):  # or every rank would open a context on GPU 0
            return pinned(*shape_and_type)

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begin the move. The function that is returned gives the batch to the thread that will use it."""
        if self._stream is None:
            moved = batch if self._device is None else to_device(batch, self._device)
            return lambda: moved
        # Alone, the stream's exit would switch this thread to GPU 0, and so open a context there.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            moved = to_device(batch, self._stream.device)
        copied = self._stream.record_event()

        def finish() -> Any:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for tensor in _tensors(moved):
                if tensor.is_cuda:
                    tensor.record_stream(stream)
            return moved

        return finish
