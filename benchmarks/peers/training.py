"""What a training run sees, each in a fresh process: waiting for batches, memory and open files."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import torch
from activations import activations
from harness import evict, print_table
from large import write_prefeat

import prefeat as pf
from prefeat.adapters.workloads import PredictorSamples

STEP_S = 0.2


def _loader(folder):
    data = PredictorSamples(pf.open(folder))
    return pf.Loader(data, pf.Sampler(data, batch_size=2, group_by=("chunk", "target_step")))


def _resident_mb():
    return psutil.Process().memory_info().rss / 1e6


def _peak_mb():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


def waiting(folder):
    """The step leaves the CPUs free, as a GPU's does. Epochs start cold."""
    loader, waits = _loader(folder), [[], []]
    for epoch in waits:
        evict(folder)
        asked = time.perf_counter()
        for _batch in loader:
            epoch.append(time.perf_counter() - asked)
            time.sleep(STEP_S)
            asked = time.perf_counter()
    shares = 100 * np.array(waits) / STEP_S
    return {
        f"waiting beside a step of {STEP_S} s, in epochs of {len(loader)} steps, %": shares.mean(),
        "the same without each epoch's first batch, %": shares[:, 1:].mean(),
    }


def ten_epochs(folder):
    loader, before, found, largest = _loader(folder), _resident_mb(), {}, 0
    for epoch in range(1, 11):
        for batch in loader:
            largest = max(largest, sum(x.nbytes for x in batch.values() if torch.is_tensor(x)))
        if epoch in (1, 2, 10):
            found[f"memory after epoch {epoch}, MB"] = _resident_mb() - before
            found[f"open files after epoch {epoch}"] = psutil.Process().num_fds()
    return dict(sorted(found.items())) | {
        "peak memory, MB": _peak_mb() - before,
        "largest batch, MB": largest / 1e6,
    }


def large_record(folder):
    field = pf.Field(("case", "chunk"), {"token": 6240, "width": 2048}, "bfloat16")
    store = pf.create(folder, {"case": [0], "chunk": range(120)})
    activations((1,), 0)
    before = _resident_mb()
    with (
        store.writer(pf.Stage("s", per="case", fields={"x": field})) as writer,
        writer.record(case=0) as record,
    ):
        for chunk in range(120):
            record.put("x", activations(field.sizes, chunk), chunk=chunk)
    return {f"peak memory to write a record of {record.raw_bytes / 1e9:.1f} GB, MB": _peak_mb() - before}


def run(scratch, rounds):
    write_prefeat(scratch / "samples", compress=True)
    found = {}
    for measure, name in [(waiting, "samples"), (ten_epochs, "samples"), (large_record, "record")]:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            found |= fresh.submit(measure, scratch / name).result()
    print_table("training", {"measured": found})
    return found
