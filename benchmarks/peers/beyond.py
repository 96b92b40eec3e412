"""Samples of 22 MB that are never found in the page cache, as in a store many times the memory.

Each cold pass starts with nothing cached and reads no byte twice. Memory is free meanwhile, which spares the
readers that use the page cache from reclaiming it. prefeat's second row is what it does by itself when an
epoch exceeds memory.
"""

from math import prod
from unittest import mock

import numpy as np
import tensorstore as ts
import torch
from activations import activations
from harness import Contender, best, consumer, print_table, race
from loaders import data_loader, prefeat_loader
from safetensors.torch import load_file, save_file
from small import write_prefeat

import prefeat as pf

SHAPE, SAMPLES, BATCH = (5376, 2048), 96, 4


def tensorstore(folder, mode):
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/x", "context": {"file_io_mode": {"mode": mode}}}
    array = ts.open(spec).result()
    out = np.zeros((BATCH, *SHAPE), array.dtype.numpy_dtype)

    def read(cases):
        rows = zip(out, cases, strict=True)
        for copy in [ts.array(row, copy=False, write=True).write(array[case]) for row, case in rows]:
            copy.result()
        return {"x": out}

    return consumer(lambda batches: map(read, batches), ["x"])


def run(scratch, rounds):
    write_prefeat(ours := scratch / "prefeat", {"token": SHAPE[0], "width": SHAPE[1]}, [SHAPE] * SAMPLES)
    (theirs := scratch / "safetensors").mkdir()
    for case in range(SAMPLES):
        save_file({"x": activations(SHAPE, case).clone()}, theirs / str(case))
    data, out = pf.Dataset(pf.open(ours)), torch.zeros((BATCH, *SHAPE), dtype=torch.bfloat16)
    with mock.patch("prefeat.adapters.torch.memory.cache_room_bytes", lambda: 0):
        past_cache = prefeat_loader(data, ["x"])

    def reusing(cases):
        return {"x": torch.stack([load_file(theirs / str(case))["x"] for case in cases], out=out)}

    contenders = [
        Contender("prefeat", ours, prefeat_loader(data, ["x"])),
        Contender("prefeat, past the page cache", ours, past_cache),
        Contender("safetensors, into one reused batch", theirs, data_loader(reusing, ["x"], 0)),
        Contender("TensorStore, on prefeat's files", ours, tensorstore(ours, "default")),
        Contender("TensorStore, direct", ours, tensorstore(ours, "direct")),
    ]
    taken = race(
        contenders, [np.random.default_rng(0).permutation(SAMPLES).reshape(-1, BATCH).tolist()], rounds
    )
    size_gb = 2 * prod(SHAPE) * SAMPLES / 1e9
    warm, cold = ({name: size_gb / s for name, s in taken[state].items()} for state in taken)
    ratios = {name: speed / best(cold, "safetensors", "TensorStore") for name, speed in cold.items()}
    print_table(
        "samples of 22 MB", {"warm, GB/s": warm, "cold, GB/s": cold, "cold, of the best peer": ratios}
    )
    return {"warm": warm, "cold": cold}
