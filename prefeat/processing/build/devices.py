"""Which device each of a build's workers gets."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.util import find_spec

from prefeat.common.arguments import check_count
from prefeat.common.errors import PrefeatError, UsageError
from prefeat.common.threads import usable_cpus

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm and WSL
_NO_MEMORY = ("outofmemory", "out of memory", "can't allocate memory", "alloc_failed")
_STICKY_ERRORS = ("device-side assert", "illegal memory access", "launch failure", "uncorrectable ECC")


class DeviceLostError(PrefeatError):
    """This process can use its GPU no more."""


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if not any(map(os.path.exists, _DRIVERS)) or not find_spec("torch"):  # importing torch takes seconds
        return []
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


def chosen_device(device: str | None) -> str:
    """The device for a teacher in this process."""
    return "cuda:0" if gpus_for(device) else device or "cpu"


def gpus_for(device: str | None) -> list[str]:
    """The GPUs to spread workers over: all of them, unless one device was asked for."""
    gpus = visible_gpus() if device in (None, "cuda") else []
    if device == "cuda" and not gpus:
        raise UsageError("the device 'cuda' was asked for, but no GPU is visible")
    return gpus


def is_out_of_memory(error: Exception) -> bool:
    text = f"{type(error).__name__} {error}".lower()
    return isinstance(error, MemoryError) or any(sign in text for sign in _NO_MEMORY)


def is_device_lost(error: Exception) -> bool:
    """After these errors, every later CUDA call of the process fails too."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _STICKY_ERRORS)


def worker_environments(workers: int | None, gpus: Sequence[str]) -> list[dict[str, str]]:
    """One worker pinned to each GPU, or one for all CPUs. Workers split the CPUs between them."""
    count = max(1, len(gpus)) if workers is None else check_count(workers, "workers", high=1024)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cpus() // count))
    pins = [{"CUDA_VISIBLE_DEVICES": gpus[at % len(gpus)]} if gpus else {} for at in range(count)]
    return [{"OMP_NUM_THREADS": threads, **pin} for pin in pins]
