"""Every interface on shapes and types that nothing was tuned to, at a usual size and at ten times it.

It prints the seconds at the larger size, how many times the smaller size's that is, and the rise of peak
memory at both. Linux only.
"""

import argparse
import gc
import re
import subprocess
import sys
import tempfile
import time
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from safetensors.torch import save_file

import prefeat as pf
from prefeat.adapters.export.fields import export
from prefeat.adapters.importing import import_files
from prefeat.processing.copy import copy

# Each kind's records at the usual size, its fields' axes and type, and the number of its fields.
KINDS = {
    "float32": (20, {"frame": 16, "token": 197, "width": 384}, "float32", 1),
    "float16": (200, {"head": 12, "token": 77, "width": 250}, "float16", 1),
    "integers": (500, {"token": pf.Ragged(4000), "rank": 8}, "int32", 1),
    "ragged middle": (100, {"head": 16, "token": pf.Ragged(600), "width": 64}, "bfloat16", 1),
    "tiny fields": (200, {"value": 4}, "float32", 40),
    "many labels": (10_000, {"width": 96}, "bfloat16", 1),
}


@cache
def pool(dtype):
    values = torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))
    return (values.abs() * 9000 if dtype == "int32" else values).to(getattr(torch, dtype))


class Job(pf.Teacher):
    """One kind at one size, with a method for each interface. As a teacher, it takes no time."""

    columns = ("seed",)
    batch_size = 16

    def __init__(self, kind, scale, folder):
        count, self.axes, self.dtype, fields = KINDS[kind]
        self.rows = [{"case": f"case-{number:07d}", "seed": number} for number in range(count * scale)]
        self.names, self.folder, self.path = [f"x{n}" for n in range(fields)], folder, folder / "store"
        field = pf.Field("case", self.axes, self.dtype)
        self.stage = pf.Stage("s", per="case", fields=dict.fromkeys(self.names, field))

    def tensor(self, seed):
        shape = [seed * 7919 % x.maximum + 1 if isinstance(x, pf.Ragged) else x for x in self.axes.values()]
        return pool(self.dtype)[seed : seed + prod(shape)].view(shape)

    def extract(self, batch, records):
        for row, record in zip(batch, records, strict=True):
            for name in self.names:
                record.put(name, self.tensor(row["seed"]))

    def sample(self, store, case):
        return {name: store[name].at(case=case) for name in self.names}

    def data(self):
        store = pf.open(self.path)
        return pf.Dataset(store, self.sample, store.keys())

    def write(self):
        store = pf.create(self.path, {"case": [row["case"] for row in self.rows]})
        with store.writer(self.stage) as writer:
            for row in self.rows:
                with writer.record(case=row["case"]) as record:
                    self.extract([row], [record])

    def views(self):
        store = pf.open(self.path)
        for row in self.rows:
            found = [view.torch() for view in self.sample(store, row["case"]).values()]
        check(torch.equal(found[-1], self.tensor(self.rows[-1]["seed"])))

    def dataloader(self):
        data = self.data()
        loader = torch.utils.data.DataLoader(data, 16, shuffle=True, collate_fn=data.collate)
        check(sum(len(batch["x0"]) for batch in loader) == len(data))

    def loader(self):
        data = self.data()
        check(
            sum(len(batch["x0"]) for batch in pf.Loader(data, pf.Sampler(data, batch_size=16))) == len(data)
        )

    def xarray(self):
        means = xr.open_dataset(self.path, engine="prefeat", chunks={}).mean().compute()
        check(np.isfinite(means["x0"].item()))

    def build(self):
        check(pf.build(self.folder / "built", self, self.rows, workers=0, progress=False).ok)

    def verify(self):
        check(pf.verify(self.path, progress=False).ok)

    def export(self):
        export(pf.open(self.path), self.folder / "export.safetensors")

    def save_files(self):
        (self.folder / "files").mkdir()
        for row in self.rows:
            tensors = {name: self.tensor(row["seed"]).clone() for name in self.names}
            save_file(tensors, self.folder / "files" / f"{row['case']}.safetensors")

    def import_(self):
        check(import_files(self.folder / "files", self.folder / "imported", pattern="{case}.safetensors").ok)

    def copy(self):
        copy(self.path, self.folder / "copied")

    def info(self):
        subprocess.run([sys.executable, "-m", "prefeat", "info", self.path], check=True, capture_output=True)


STEPS = [
    "write",
    "views",
    "dataloader",
    "loader",
    "xarray",
    "build",
    "verify",
    "export",
    "import_",
    "copy",
    "info",
]


def check(right):
    if not right:
        raise SystemExit("a result was wrong")


def memory_mb(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(step):
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    before, started = memory_mb("VmRSS"), time.perf_counter()
    step()
    return time.perf_counter() - started, memory_mb("VmHWM") - before


def run(kind, scale, steps):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(kind, scale, Path(folder))
        if "import_" in steps:
            job.save_files()
        found = {name: measure(getattr(job, name)) for name in dict.fromkeys(["write", *steps])}
        return found, len(job.rows), pf.open(job.path).info()["stages"]["s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    args = parser.parse_args()
    run("float16", 1, args.steps)  # the libraries' first use
    for kind in args.kinds:
        (small, _, _), (large, count, stage) = (run(kind, scale, args.steps) for scale in (1, 10))
        raw, stored = stage["raw_bytes"], stage["stored_bytes"]
        print(f"\n{kind}: {count:,} records, {raw / 1e6:,.0f} MB, stored as {stored / raw:.2f} of that")
        for name, (seconds, peak) in large.items():
            growth, memory = seconds / small[name][0], f"{small[name][1]:.0f} then {peak:.0f} MB"
            print(f"  {name.strip('_'):10} {seconds:6.2f} s {growth:5.1f}x  {memory}", flush=True)


if __name__ == "__main__":
    main()
