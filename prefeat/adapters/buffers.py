"""Memory for batches. Fresh pages cost as much as decoding does, so buffers are used again."""

from __future__ import annotations

import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import torch

from prefeat.store.dtypes import Array, to_torch
from prefeat.store.tiles import Shape

Allocate = Callable[[Shape, np.dtype[Any]], tuple[Array, torch.Tensor]]
"""Gives uninitialised memory, as an array to decode into and as the tensor to hand out."""

_POOLED_BYTES = 128 << 10  # the allocator itself reuses smaller blocks


class BufferPool:
    """A buffer comes back only when no tensor or view of it is left, so none is overwritten in use."""

    def __init__(self) -> None:
        self._returned: deque[mmap.mmap] = deque()  # finalizers may run anywhere, so they take no lock

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()

    def __call__(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Array, torch.Tensor]:
        size = prod(shape) * dtype.itemsize
        array = (
            (np.empty(size, np.uint8) if size < _POOLED_BYTES else self._lease(size))
            .view(dtype)
            .reshape(shape)
        )
        return array, to_torch(array)

    def _lease(self, size: int) -> Array:
        buffer = self._reuse(size) or _map(size)
        # Every view keeps this very array alive. One taken from a longer-lived array would die too early.
        lease = np.frombuffer(buffer, np.uint8, size)
        weakref.finalize(lease, self._returned.append, buffer).atexit = False
        return lease

    def _reuse(self, size: int) -> mmap.mmap | None:
        """The smallest free buffer that fits. If none does, a smaller one is let go to bound the pool."""
        free = sorted(self._returned.copy(), key=len)
        fitting = [buffer for buffer in free if size <= len(buffer) <= 8 * size]
        for buffer in fitting or [buffer for buffer in free if size <= 8 * len(buffer) < 8 * size][-1:]:
            with suppress(ValueError):  # another thread took it
                self._returned.remove(buffer)
                return buffer if fitting else None
        return None

    def trim(self, keep: int) -> None:
        """Let go of all free buffers but the `keep` that came back last."""
        with suppress(IndexError):
            while len(self._returned) > keep:
                self._returned.popleft()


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
