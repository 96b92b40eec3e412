"""Per-channel means through prefeat's xarray engine, beside stock `xarray.open_zarr` at its best chunking.

python benchmarks/xarray_reduce.py                     # dense and ragged stores, on Dask's threads
python benchmarks/xarray_reduce.py --memory-mb 500     # a store of ten times a worker's memory limit
"""

import argparse
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr
from distributed import Client, LocalCluster

import prefeat as pf

WIDTH = 1024
KINDS = {"dense": 4096, "ragged": pf.Ragged(512)}


def build(path: Path, kind: str, raw_bytes: float) -> np.ndarray:
    """bf16 cells of 8 MB, or of 50 to 500 rows. Returns the channel means, summed in float64."""
    rng = np.random.default_rng(0)
    pool = (rng.standard_normal((8192, WIDTH), np.float32) + np.linspace(1, 2, WIDTH)).astype("bfloat16")
    sums = np.concatenate([np.zeros((1, WIDTH)), pool.astype(np.float64).cumsum(axis=0)])
    low, high = (4096, 4096) if kind == "dense" else (50, 500)
    lengths = rng.integers(low, high + 1, int(raw_bytes / ((low + high) * WIDTH)) + 1)
    starts = rng.integers(0, 4096, len(lengths))
    field = pf.Field("case", {"token": KINDS[kind], "width": WIDTH}, "bfloat16")
    store = pf.create(path, {"case": range(len(lengths))})
    with store.writer(pf.Stage("features", per="case", fields={"hidden": field})) as writer:
        for case, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            with writer.record(case=case) as record:
                record.put("hidden", pool[start : start + length])
    return (sums[starts + lengths] - sums[starts]).sum(axis=0) / lengths.sum()


def seconds(open_dataset, expected: np.ndarray) -> float:
    start = time.perf_counter()
    means = open_dataset().hidden.mean(["case", "token"]).values
    elapsed = time.perf_counter() - start
    np.testing.assert_allclose(means, expected, rtol=1e-4)
    return elapsed


def stock_chunkings(path: Path) -> list[dict[str, int]]:
    """Whole tiles, whole cells, and runs of cells, up to a shard."""
    layout = pf.open(path)["hidden"].layout
    counts = sorted({min(count, layout.records_per_shard) for count in (1, 4, 16)})
    shapes = dict.fromkeys([(1, layout.tile[0]), *((count, layout.sizes[0]) for count in counts)])
    return [{"case": cases, "token": tokens, "width": WIDTH} for cases, tokens in shapes]


def compare(path: Path, kind: str, raw_bytes: float, repeats: int) -> None:
    expected = build(path, kind, raw_bytes)
    ours = partial(xr.open_dataset, path, engine="prefeat", chunks={})
    stock = [partial(xr.open_zarr, path, chunks=chunks) for chunks in stock_chunkings(path)]
    rounds = [[seconds(way, expected) for way in (ours, *stock)] for _ in range(repeats)]
    own, *others = map(statistics.median, zip(*rounds, strict=True))
    print(f"{kind}, {raw_bytes / 1e9:.1f} GB raw\n  prefeat {own:.2f} s, {raw_bytes / own / 1e9:.2f} GB/s")
    for way, elapsed in zip(stock, others, strict=True):
        print(f"  open_zarr {elapsed:.2f} s with chunks {way.keywords['chunks']}")
    print(f"  {min(others) / own:.1f} times as fast as the best of those")


def peak_bytes() -> int:
    """Linux's VmHWM. `ru_maxrss` would include the parent's peak, which a child inherits."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def beyond_memory(path: Path, limit_bytes: int) -> None:
    expected = build(path, "dense", 10 * limit_bytes)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": path.parent}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, memory_limit=limit_bytes, **loopback) as cluster,
        Client(cluster) as client,
    ):
        (worker,) = client.nthreads()
        elapsed = seconds(partial(xr.open_dataset, path, engine="prefeat", chunks={}), expected)
        peak = client.run(peak_bytes)[worker]  # a worker that was killed and replaced has another address
    raw_bytes = pf.open(path).info()["stages"]["features"]["raw_bytes"]
    print(f"{raw_bytes / 1e9:.1f} GB raw in {elapsed:.1f} s")
    print(f"the worker peaked at {peak / 1e6:.0f} MB, of a limit of {limit_bytes / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gb", type=float, default=1, help="raw size of each store")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-mb", type=int, help="run one worker with this limit instead")
    parser.add_argument("--folder", help="where to put the stores")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The specified chunks separate")  # of the lengths, which are not read
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if args.memory_mb:
            return beyond_memory(Path(folder, "store"), args.memory_mb * 1_000_000)
        for kind in KINDS:
            compare(Path(folder, kind), kind, args.gb * 1e9, args.repeats)
    return None


if __name__ == "__main__":
    main()
