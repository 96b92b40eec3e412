"""Choosing, probing and freeing GPUs, on stand-ins."""

import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from stand_in_gpu import OnGpu, StandInGpus
from teachers import Scripted, assert_holds, build_here as build, rows, value_of

import prefeat as pf
from prefeat.processing.build import devices
from prefeat.store.write.device import _side_stream

ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"


@pytest.fixture
def gpus(monkeypatch):
    yield partial(StandInGpus, monkeypatch)
    _side_stream.cache_clear()


class Placed(Scripted):
    def load(self, device):
        self.log("load", [device, torch.cuda.current_device()])


def pins(*arguments):
    return [env["CUDA_VISIBLE_DEVICES"] for env in devices.worker_environments(*arguments)]


@pytest.mark.parametrize(
    ("options", "loaded"),
    [
        ({}, ["cuda:2", 2]),
        ({"device": "cuda"}, ["cuda:2", 2]),
        ({"device": "cuda:1"}, ["cuda:1", 1]),
        ({"gpus_per_worker": 2}, ["auto", 2]),
    ],
)
def test_the_teacher_gets_the_current_gpu_unless_told_otherwise(path, new, gpus, options, loaded):
    gpus(4, current=2)
    assert build(path, teacher := new(Placed), rows(1), **options).ok
    assert teacher.logged("load") == [loaded] and torch.cuda.current_device() == 2


def test_workers_are_pinned_by_the_lists_that_the_drivers_read(gpus, monkeypatch):
    gpus(4, current=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,GPU-a,1")
    assert pins(None, devices.gpus_for("cuda")) == ["5"]
    assert pins(None, devices.gpus_for(None), 2) == ["7,5", "GPU-a,1"]
    assert pins(None, devices.gpus_for(None), 3) == ["7,5,GPU-a"]
    with pytest.raises(pf.UsageError, match="8 whole GPUs"):
        pins(None, devices.gpus_for(None), 8)

    gpus(1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b,MIG-c")
    assert pins(None, devices.gpus_for(None)) == ["MIG-a", "MIG-b", "MIG-c"]

    gpus(2)
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,6")
    assert pins(None, devices.gpus_for(None)) == ["0", "1"]  # HIP counts within ROCr's list
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,0")
    found = devices.worker_environments(None, devices.gpus_for(None))
    assert [env["HIP_VISIBLE_DEVICES"] for env in found] == ["1", "0"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the worker would see a real GPU")
def test_a_worker_that_should_have_a_gpu_and_sees_none_stops_the_build(path, new, gpus, monkeypatch):
    gpus(1)  # in this process only
    with pytest.raises(pf.UsageError, match="the GPU 0, but torch sees no GPU"):
        pf.build(path, teacher := new(), rows(2), progress=False)
    gpus(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(pf.UsageError, match=r"the GPU 3.*--device cpu"):
        build(path, teacher, rows(2))
    assert not teacher.logged("load") and build(path, teacher, rows(2), device="cpu").ok


def test_the_device_is_asked_whether_it_is_lost_and_messages_are_not_read(path, new, gpus):
    gpu = gpus(1)

    class Faulty(Scripted):
        def extract(self, batch, records):
            if len(batch) > 2:
                raise RuntimeError(f"CUDA error: out of memory{ADVICE}")
            if batch[0]["text"] == "fatal":
                gpu.dead = True
                raise RuntimeError("cuDNN error: CUDNN_STATUS_MAPPING_ERROR")
            super().extract(batch, records)

    assert build(path, new(Faulty, batch_size=4), rows(4)).ok
    with pytest.raises(pf.PrefeatError, match=r"(?s)GPU failed for good.*CUDNN.*c5"):
        build(path, new(Faulty), rows(9, c5="fatal"))
    assert_holds(path, rows(5))
    assert not pf.open(path).failures()


def test_a_finished_build_frees_the_gpu(path, new, gpus):
    gpu, weights = gpus(1), []

    class Heavy(Scripted):
        def load(self, device):
            self.model = torch.nn.Linear(2, 2)
            weights.append(weakref.ref(self.model))

    assert build(path, teacher := new(Heavy), rows(2)).ok
    assert weights[0]() is None and gpu.emptied == 1
    assert build(path, teacher, rows(3)).built == 1


def test_a_batch_leaves_the_gpu_in_one_copy_that_the_teacher_does_not_wait_for(path, new, gpus):
    gpu = gpus(1)

    class Batched(Scripted):
        def extract(self, batch, records):
            values = [value_of(row["text"]) * (np.inf if row["text"] == "inf" else 1) for row in batch]
            return {"x": torch.from_numpy(np.array(values)).as_subclass(OnGpu)}

    inputs = rows(16, c5="inf")
    report = build(path, new(Batched, batch_size=8), inputs)
    assert [key for key, _ in report.failures] == [{"case": "c5"}] and gpu.copies == 2
    assert gpu.waiting_threads and threading.current_thread() not in gpu.waiting_threads
    assert_holds(path, inputs[:5] + inputs[6:])
