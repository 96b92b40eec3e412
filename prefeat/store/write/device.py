"""Copying a tensor off a GPU without making the teacher wait."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prefeat.common.arrays import Array, Shape, from_torch
from prefeat.store.schema.stage import Field

if TYPE_CHECKING:
    import torch


def is_on_gpu(value: Any) -> bool:
    return getattr(value, "is_cuda", False) is True


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    import torch

    return torch.cuda.Stream(device)


class Coming(NamedTuple):
    """Values on their way from a GPU."""

    shape: Shape
    wait: Callable[[], tuple[Array, bool]]
    """Gives the values, and whether they are known to be finite."""

    def part(self, index: tuple[int | slice, ...]) -> Coming:
        def wait() -> tuple[Array, bool]:
            values, finite = self.wait()
            return np.asarray(values[index]), finite

        return Coming(np.broadcast_to(0, self.shape)[index].shape, wait)


def send_to_host(tensor: torch.Tensor, field: Field) -> Coming:
    """Start the copy, rounded first where that halves it. The check for Inf then finds an overflow."""
    rounded = (
        field.round and field.finite and field.keep_bits is None and field.dtype in ("bfloat16", "float16")
    )
    if rounded and str(tensor.dtype) == "torch.float32":
        tensor = tensor.bfloat16() if field.dtype == "bfloat16" else tensor.half()
    return Coming(tuple(tensor.shape), start_copy(tensor))


def start_copy(tensor: torch.Tensor) -> Callable[[], tuple[Array, bool]]:
    """Queue a finiteness check, and a copy into pinned memory on a side stream.

    The function that is returned waits for both, and gives the values and whether they are all finite.
    """
    import torch

    # The teacher may overwrite its tensor next; on its own stream, that comes after this clone.
    snapshot = tensor.detach().clone(memory_format=torch.contiguous_format)
    on_device = (snapshot, snapshot.isfinite().all())
    stream = _side_stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.device(tensor.device), torch.cuda.stream(stream):  # leaves no context on GPU 0
        values, finite = (
            torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=True).copy_(
                part, non_blocking=True
            )
            for part in on_device
        )
    for part in on_device:
        part.record_stream(stream)
    copied = stream.record_event(torch.cuda.Event(blocking=True))

    def wait() -> tuple[Array, bool]:
        copied.synchronize()
        return from_torch(values), bool(finite)

    return wait
