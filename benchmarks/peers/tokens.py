"""Rows of 2 KB, shuffled across records: TokenLoader against random rows of a raw np.memmap.

Cold runs start with nothing cached, and the memmap's is stopped while nearly all of its reads still miss.
That is what training sees when the data is many times the memory.
"""

import mmap
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from activations import activations
from harness import best, evict, medians, print_table
from small import write_prefeat

import prefeat as pf
from prefeat.common.threads import map_ahead

WIDTH, BATCH, RECORDS, COLD_BATCHES = 1024, 4096, 4096, 8


def rate(batches):
    started = time.perf_counter()
    return sum(len(batch["x"]) for batch in batches) / (time.perf_counter() - started)


def memmap_batches(rows, threads, count=None):
    """Each batch is gathered in file order into memory that is used again, as bytes and without the GIL."""
    order = np.random.default_rng().permutation(len(rows))[: len(rows) // BATCH * BATCH].reshape(-1, BATCH)
    outs = np.zeros((threads + 2, BATCH, rows.shape[1]), np.uint8)

    def gather(step):
        return {"x": np.take(rows, np.sort(order[step]), 0, outs[step % len(outs)], "clip")}

    with ThreadPoolExecutor(threads) as pool:
        yield from map_ahead(pool, gather, range(count or len(order)), threads)


def mapped(path, advice):
    with open(path, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    content.madvise(advice)
    return np.frombuffer(content, np.uint8).reshape(-1, 2 * WIDTH)


def run(scratch, rounds):
    shapes = [(length, WIDTH) for length in np.random.default_rng(0).integers(32, 480, RECORDS).tolist()]
    write_prefeat(scratch / "store", {"token": pf.Ragged(512), "width": WIDTH}, shapes)
    (path := scratch / "raw" / "rows").parent.mkdir()
    with open(path, "wb") as file:
        for case, shape in enumerate(shapes):
            file.write(activations(shape, case).view(torch.int16).numpy())
    store, buffers = pf.open(scratch / "store"), {"256 MB": 256 << 20, "1 GB": 1 << 30}
    data = pf.Dataset(store, {"x": "x", "case": "case"})
    loaders = {
        f"TokenLoader, {name}": pf.TokenLoader(data, batch_size=BATCH, buffer_bytes=size)
        for name, size in buffers.items()
    }
    mixed = {
        name: statistics.median(len(batch["case"].unique()) for batch in loader)
        for name, loader in loaders.items()
    }
    rows = mapped(path, mmap.MADV_NORMAL)
    owners = np.repeat(np.arange(RECORDS), [length for length, _ in shapes])
    mixed["np.memmap, 1 thread"] = len(set(np.random.default_rng(0).choice(owners, BATCH, replace=False)))
    written = np.add.reduce(rows.view(np.uint64), None)
    for name, loader in loaders.items():
        sums = [np.add.reduce(batch["x"].view(torch.int64).numpy().view(np.uint64), None) for batch in loader]
        if np.add.reduce(np.array(sums)) != written:
            raise SystemExit(f"{name} gave other rows than were written")
    runs = {name: lambda loader=loader: rate(loader) for name, loader in loaders.items()}
    warm = {"np.memmap, 1 thread": 1, "np.memmap, 2 threads": 2}
    warm = medians(
        runs | {name: lambda n=n: rate(memmap_batches(rows, n)) for name, n in warm.items()}, rounds
    )
    rows = None  # mapped pages cannot be evicted

    def cold(batches):
        evict(scratch)
        return rate(batches())

    def from_disk(threads, advice):
        return cold(lambda: memmap_batches(mapped(path, advice), threads, COLD_BATCHES))

    runs = {name: lambda loader=loader: cold(lambda: loader) for name, loader in loaders.items()}
    runs["np.memmap, 1 thread"] = lambda: from_disk(1, mmap.MADV_NORMAL)
    runs["np.memmap, 1 thread, MADV_RANDOM"] = lambda: from_disk(1, mmap.MADV_RANDOM)
    runs["np.memmap, 8 threads, MADV_RANDOM"] = lambda: from_disk(8, mmap.MADV_RANDOM)
    found = {"warm, rows/s": warm, "cold, rows/s": medians(runs, rounds)}
    print_table("tokens", found | {f"records in a batch of {BATCH:,}": mixed})
    ratios = {state: {name: x[name] / best(x, "np.memmap") for name in loaders} for state, x in found.items()}
    print_table("times as fast as the best np.memmap", ratios)
    return found | {"records in a batch": mixed}
