"""Just enough of `torch.cuda`, on the CPU, to run the host's side of the GPU paths."""

import threading
from contextlib import contextmanager, nullcontext

import torch

from prefeat.processing.build import devices


class OnGpu(torch.Tensor):
    is_cuda = True

    def record_stream(self, stream):
        pass


class StandInGpus:
    def __init__(self, patch, count, current=0):
        self.current, self.dead = current, False
        self.waiting_threads, self.copies, self.emptied = set(), 0, 0
        for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
            patch.delenv(name, raising=False)
        patch.setattr(devices, "_DRIVERS", ("/",))
        calls = {
            "device_count": lambda: count,
            "current_device": lambda: self.current,
            "device": self.device,
            "empty_cache": self.empty_cache,
            "stream": nullcontext,
        }
        calls |= dict.fromkeys(("Stream", "Event", "current_stream"), lambda *_, **__: self)
        for name, call in calls.items():
            patch.setattr(torch.cuda, name, call)
        self._ones, self._empty = torch.ones, torch.empty
        patch.setattr(torch, "ones", self.ones)
        patch.setattr(
            torch, "empty", lambda *size, pin_memory=False, **options: self._empty(*size, **options)
        )

    @contextmanager
    def device(self, name):
        before, self.current = self.current, torch.device(name).index or self.current
        yield
        self.current = before

    def ones(self, *size, device="cpu", **options):
        if self.dead and str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: unspecified launch failure")
        return self._ones(*size, **options)

    def empty_cache(self):
        self.emptied += 1

    def wait_stream(self, stream):
        pass

    def record_event(self, event):
        self.copies += 1
        return event

    def synchronize(self):
        self.waiting_threads.add(threading.current_thread())
