"""Which devices each of a build's workers gets, and how torch computes on them."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from prefeat.common.arguments import check_count
from prefeat.common.errors import UsageError
from prefeat.common.threads import usable_cpus

SPREAD = "auto"
"""The device of a teacher that is to use all of its worker's GPUs."""

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm and WSL
_LISTS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # ROCm reads the first of these that is set
_NO_MEMORY = ("outofmemory", "out of memory", "can't allocate memory", "alloc_failed")


def spread(device: str | None, gpus_per_worker: int) -> str | None:
    """The device for workers of that many GPUs."""
    if check_count(gpus_per_worker, "gpus_per_worker") > 1 and device not in (None, SPREAD):
        raise UsageError(f"a worker with several GPUs uses them all, so the device cannot be {device!r}")
    return SPREAD if gpus_per_worker > 1 else device


def _listed(*variables: str) -> list[str]:
    listed = next((os.environ[name] for name in variables if name in os.environ), "")
    return [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1", "NoDevFiles")]


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, by the names that pin another process to them."""
    if not any(map(os.path.exists, _DRIVERS)) or not find_spec("torch"):  # importing torch takes seconds
        return []
    import torch

    count, listed = torch.cuda.device_count(), _listed(*_LISTS if torch.version.hip else _LISTS[1:])
    if count and listed and listed[0].startswith("MIG-"):  # a process sees only one of these, but any one
        return listed
    return listed[:count] or list(map(str, range(count)))


def gpus_for(device: str | None) -> list[str]:
    """The GPUs to spread workers over. A device with a number, or of another kind, needs no pinning."""
    if device not in (None, "cuda", SPREAD):
        return []
    gpus, listed = visible_gpus(), _listed(*_LISTS, "ROCR_VISIBLE_DEVICES")
    if not gpus and (device or (listed and find_spec("torch"))):
        meant = f"the GPU {','.join(listed)}" if listed else "a GPU"
        raise UsageError(
            f"the teacher is meant to run on {meant}, but torch sees no GPU on {os.uname().nodename}. "
            "Check the driver and torch's build, or use the CPUs with --device cpu (device='cpu' in Python)"
        )
    return [gpus[_current_gpu()]] if device == "cuda" else gpus


def _current_gpu() -> int:
    import torch

    return torch.cuda.current_device()


def chosen_device(device: str | None) -> str:
    """The device for a teacher in this process."""
    if gpus_for(device) and device != SPREAD:
        return f"cuda:{_current_gpu()}"
    return device or "cpu"


def worker_environments(
    workers: int | None, gpus: Sequence[str], gpus_per_worker: int = 1
) -> list[dict[str, str]]:
    """Workers pinned to their GPUs in turn, or one for all CPUs. Workers split the CPUs between them."""
    size = gpus_per_worker
    sets = [",".join(gpus[at : at + size]) for at in range(0, len(gpus) - size + 1, size)]
    if size > 1 and (not sets or gpus[0].startswith("MIG-")):
        raise UsageError(f"a worker is to have {size} whole GPUs, but those visible are {list(gpus)}")
    count = max(1, len(sets)) if workers is None else check_count(workers, "workers", high=1024)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cpus() // count))
    variables = [name for name in _LISTS if name in os.environ or name == "CUDA_VISIBLE_DEVICES"]
    pins = [dict.fromkeys(variables, sets[at % len(sets)]) if sets else {} for at in range(count)]
    return [{"OMP_NUM_THREADS": threads, **pin} for pin in pins]


def is_gpu(device: str) -> bool:
    return device.startswith(("cuda", SPREAD))


def is_out_of_memory(error: Exception) -> bool:
    text = f"{type(error).__name__} {error}".lower()
    return isinstance(error, MemoryError) or any(sign in text for sign in _NO_MEMORY)


def _gpus_of(device: str) -> list[str]:
    import torch

    return [f"cuda:{at}" for at in range(torch.cuda.device_count())] if device == SPREAD else [device]


def still_works(device: str) -> bool:
    """After some errors, every later call on a GPU fails too. Their messages do not tell which those are."""
    if not is_gpu(device):
        return True
    import torch

    try:
        for gpu in _gpus_of(device):
            torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        return is_out_of_memory(error)
    return True


def free_memory(device: str) -> None:
    """Give back what no tensor uses, so that other processes can have it."""
    if is_gpu(device):
        import torch

        gc.collect()
        with suppress(RuntimeError):  # a GPU that has failed for good
            torch.cuda.empty_cache()


@contextmanager
def plain_precision(device: str) -> Iterator[None]:
    """Run on `device` in the types that a model states, whatever autocast and TF32 the caller has set."""
    with ExitStack() as stack:
        if is_gpu(device) or "torch" in sys.modules:  # else all is at its default, which on a CPU is plain
            import torch

            stack.enter_context(_TF32.off(torch))
            stack.enter_context(torch.inference_mode(False))
            for kind in {"cpu", "cuda", device.partition(":")[0]} - {SPREAD}:
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            if device.startswith("cuda:"):
                stack.enter_context(torch.cuda.device(device))
        yield


class _Tf32:
    """The switches are the process's, so the last of its teachers to end puts them back."""

    def __init__(self) -> None:
        self._lock, self._undo, self._users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def off(self, torch: Any) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(_without_tf32(torch))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


_TF32 = _Tf32()


@contextmanager
def _without_tf32(torch: Any) -> Iterator[None]:
    """torch 2.9 has a second set of switches, and refuses to read the first where the two disagree."""
    backends, matmul, convolutions = torch.backends, "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    newer = []
    if hasattr(backends, "fp32_precision"):
        cudnn, mkldnn = backends.cudnn, backends.mkldnn
        newer = [backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
        newer += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    before = [switch.fp32_precision for switch in newer]
    for switch in newer:
        switch.fp32_precision = "ieee"
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = convolutions
        for switch, value in zip(newer, before, strict=True):
            switch.fp32_precision = "none"  # which inherits from those before it
            if switch.fp32_precision != value:
                switch.fp32_precision = value
