"""One shuffled epoch from S3 with latency, by the Loader and by zarr-python: python benchmarks/remote.py

Needs SeaweedFS (.ci/install-seaweedfs). The server and the proxy that delays each request run on this
machine, so they take CPU from both readers. Each epoch starts from a freshly opened store, without a disk
cache. zarr-python reads the same objects through s3fs, and its best setting counts.
"""

import argparse
import asyncio
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import s3fs
import torch
import zarr
from fastcrc.crc32 import iscsi as crc32c
from fsspec.asyn import get_loop, sync

import prefeat as pf
from prefeat.processing.copy import copy

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import s3
from stores import noise


class Case(NamedTuple):
    records: int
    shape: tuple[int, int]
    batch_size: int


CASES = {
    "large": Case(192, (2048, 1024), 4),
    "medium": Case(2048, (96, 1024), 32),
    "small": Case(8192, (1, 1024), 256),
}


def build(folder, case):
    """Returns each record's checksum."""
    store = pf.create(folder, {"case": range(case.records)})
    field = pf.Field(("case",), dict(zip(("token", "width"), case.shape, strict=True)), "bfloat16")
    values, checksums = noise((case.shape[0] + case.records, case.shape[1])), []
    with store.writer(pf.Stage("s", per=("case",), fields={"x": field})) as writer:
        for at in range(case.records):
            cell = values[at : at + case.shape[0]]
            checksums.append(crc32c(cell.tobytes()))
            with writer.record(case=at) as record:
                record.put("x", cell)
    return checksums


def serve(upstream, delay_s, pipe):
    with s3.Proxy(upstream, delay_s=delay_s) as proxy:
        pipe.send(proxy.port)
        while pipe.recv():
            pipe.send(len(proxy.take()))


@contextmanager
def delayed(upstream, delay_s):
    """A proxy's port, and a function that counts its new requests. It has an interpreter of its own."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(upstream, delay_s, theirs))
    process.start()
    try:
        yield ours.recv(), lambda: ours.send(True) or ours.recv()
    finally:
        process.kill()


def sample(store, case):
    return {"x": store["x"].at(case=case)}


def loader_epoch(url, options, batches, consume):
    store = pf.open(url, storage_options=options)
    data = pf.Dataset(store, sample, store.keys(case=...))
    for indices, batch in zip(batches, pf.Loader(data, batches), strict=True):
        consume(indices, batch["x"].view(torch.uint8).numpy())


async def zarr_epoch(url, options, batches, consume, in_flight, by_batch):
    """`in_flight` reads at once: of one record each, or of a batch, which shares each shard's index."""
    config = {"max_pool_connections": 256, "connect_timeout": 120, "read_timeout": 120}
    system = s3fs.S3FileSystem(**options, asynchronous=True, skip_instance_cache=True, config_kwargs=config)
    session = await system.set_session()
    store = zarr.storage.FsspecStore(system, read_only=True, path=url.removeprefix("s3://"))
    array = await zarr.api.asynchronous.open_array(store=store, path="x", mode="r", zarr_format=3)
    limit = asyncio.Semaphore(in_flight)

    async def limited(read, selection):
        async with limit:
            return await read(selection)

    async def read_batch(indices):
        if by_batch:
            values = await limited(array.get_orthogonal_selection, (np.array(indices),))
        else:
            values = np.stack(await asyncio.gather(*(limited(array.getitem, at) for at in indices)))
        consume(indices, values.view(np.uint8))

    await asyncio.gather(*map(read_batch, batches))
    await session.close()


def timed(epoch, checksums):
    """Seconds for an epoch that gave every record's bits."""
    found = {}
    start = time.perf_counter()
    epoch(lambda indices, rows: found.update(zip(indices, map(crc32c, rows), strict=True)))
    seconds = time.perf_counter() - start
    if found != dict(enumerate(checksums)):
        raise SystemExit("a reader gave wrong values")
    return seconds


def compare(name, case, url, options, checksums, count, repeats):
    order = np.random.default_rng(0).permutation(case.records)
    batches = order.reshape(-1, case.batch_size).tolist()
    raw_mb = case.records * np.prod(case.shape) * 2 / 1e6

    def measure(label, epoch):
        count()
        seconds = timed(epoch, checksums)
        rates = f"{case.records / seconds:9,.0f} records/s {raw_mb / seconds:7.1f} MB/s"
        print(f"{name:7}{label:34}{rates} {count():7,} requests", flush=True)
        return seconds

    def with_loader():
        return measure("prefeat Loader", lambda use: loader_epoch(url, options, batches, use))

    def with_zarr(setting):
        label = f"zarr, {setting[0]} {'batches' if setting[1] else 'records'} at once"
        with zarr.config.set({"async.concurrency": 128}):
            return measure(
                label, lambda use: sync(get_loop(), zarr_epoch, url, options, batches, use, *setting)
            )

    settings = [(in_flight, False) for in_flight in (8, 16, 32, 64)]
    if name != "large":  # there zarr's fancy indexing is several times slower, and stalls its own requests
        settings += [(2, True), (8, True)]
    with_loader()  # warms up both the server and the imports, as the search does for zarr
    best = min(settings, key=with_zarr)
    ours, theirs = np.median([(with_loader(), with_zarr(best)) for _ in range(repeats)], axis=0)
    print(f"{name:7}the Loader is {theirs / ours:.1f} times as fast as zarr-python's best\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--delay-ms", type=float, default=20)
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs, whose medians count")
    parser.add_argument("--batches", type=int, help="make each store this small")
    args = parser.parse_args()
    if not s3.find_weed():
        raise SystemExit("SeaweedFS is not installed: run .ci/install-seaweedfs")
    with (
        mock.patch.dict(os.environ, s3.own_environment(), clear=True),
        s3.seaweed() as direct,
        delayed(direct, args.delay_ms / 1000) as (port, count),
    ):
        for name in args.cases:
            url, case = f"s3://{s3.BUCKET}/{name}", CASES[name]
            case = case._replace(records=args.batches * case.batch_size) if args.batches else case
            with tempfile.TemporaryDirectory() as folder:
                checksums = build(folder, case)
                copy(folder, url, destination_options=s3.options(direct))
            compare(name, case, url, s3.options(port), checksums, count, args.repeats)


if __name__ == "__main__":
    main()
