"""Memory for batches. Fresh pages cost as much as decoding does, so buffers are used again."""

from __future__ import annotations

import itertools
import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import torch

from prefeat.common.arrays import Array, Shape, to_torch

Allocate = Callable[[Shape, np.dtype[Any]], tuple[Array, torch.Tensor]]
"""Gives uninitialised memory, as an array to decode into and as the tensor to hand out."""

_POOLED_BYTES = 128 << 10  # the allocator itself reuses smaller blocks
_FREE_BUFFERS = 64  # for each tensor: a DataLoader holds a whole batch of single samples


class BufferPool:
    """A buffer comes back only when no tensor or view of it is left, so none is overwritten in use."""

    def __init__(self) -> None:
        self._free: defaultdict[int, deque[mmap.mmap]] = defaultdict(lambda: deque(maxlen=_FREE_BUFFERS))

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()

    def for_batch(self) -> Allocate:
        """Each batch's n-th tensor draws on buffers of its own, so small tensors never take large ones."""
        numbers = itertools.count()

        def allocate(shape: Shape, dtype: np.dtype[Any]) -> tuple[Array, torch.Tensor]:
            size, free = prod(shape) * dtype.itemsize, self._free[next(numbers)]
            memory = np.empty(size, np.uint8) if size < _POOLED_BYTES else _lease(free, size)
            array = memory.view(dtype).reshape(shape)
            return array, to_torch(array)

        return allocate


def _lease(free: deque[mmap.mmap], size: int) -> Array:
    try:
        buffer = free.pop()  # finalizers may run anywhere, so there is no lock
    except IndexError:
        buffer = None
    if buffer is None or not size <= len(buffer) <= 64 * size:
        buffer = _map(size + min(size // 2, 1 << 28))  # room to grow, which takes no memory until it is used
    # Every view keeps this very array alive. One taken from a longer-lived array would die too early.
    lease = np.frombuffer(buffer, np.uint8, size)
    weakref.finalize(lease, free.append, buffer).atexit = False
    return lease


def _map(size: int) -> mmap.mmap:
    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # private, or forked workers would share it
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def pinned(shape: Shape, dtype: np.dtype[Any]) -> tuple[Array, torch.Tensor]:
    """Page-locked memory from torch, whose allocator reuses it once copies in flight have ended."""
    tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu", pin_memory=True)
    return tensor.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(shape), tensor
