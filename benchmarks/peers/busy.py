"""What a Loader costs a step of many small torch calls, which keeps the interpreter busy."""

import itertools
import time

import numpy as np
import torch
from harness import medians, print_table
from small import write_prefeat

import prefeat as pf

STEPS, CALLS = 40, 6000
LENGTHS = np.random.default_rng(0).integers(32, 320, 1024).tolist()
BATCHES = {
    "4 of 4 MB": (4, {"token": 2048, "width": 1024}, [(2048, 1024)] * 64),
    "64 ragged, of 200 KB": (64, {"token": pf.Ragged(512), "width": 576}, [(n, 576) for n in LENGTHS]),
    "1,024 of 2 KB": (1024, {"width": 1024}, [(1024,)] * 16384),
}


def step_ms(batches):
    value, batches = torch.ones(8), iter(batches)
    next(batches)
    started = time.perf_counter()
    for _ in itertools.islice(batches, STEPS):
        for _ in range(CALLS):
            torch.add(value, value)
    return (time.perf_counter() - started) / STEPS * 1e3


def run(scratch, rounds):
    runs = {"the step alone": lambda: step_ms(itertools.repeat(None))}
    for number, (name, (size, axes, shapes)) in enumerate(BATCHES.items()):
        write_prefeat(scratch / str(number), axes, shapes)
        order = np.random.default_rng(0).integers(0, len(shapes), (STEPS + 4, size)).tolist()
        loader = pf.Loader(pf.Dataset(pf.open(scratch / str(number))), order)
        list(map(len, loader))
        runs[name] = lambda loader=loader: step_ms(loader)
    taken = medians(runs, rounds)
    slower = {name: 100 * (ms / taken["the step alone"] - 1) for name, ms in taken.items()}
    print_table("a busy step, with batches of", {"ms": taken, "slower, %": slower})
    return taken
