"""What a store costs as it grows: python benchmarks/scale.py [PART ...]

The part `records` fills a store of ten million records, which takes 15 to 30 minutes. `--folder` keeps it
for the next run. Each of its steps runs in a process of its own, whose peak memory is given.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import prefeat as pf

QUIET = {"workers": 0, "progress": False}


def noise(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape).astype(ml_dtypes.bfloat16)


class Vectors(pf.Teacher):
    """Takes no time, and gives each prompt one of a thousand vectors."""

    columns, batch_size = ("text",), 256

    def __init__(self, width):
        self.vectors = noise((1000, width), 0)
        self.stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", {"width": width}, "bfloat16")})

    def extract(self, batch, records):
        return {"x": self.vectors[[int(row["text"][:6], 16) % 1000 for row in batch]]}


def prompts(start, stop, characters=200):
    numbers = range(start, stop)
    texts = [np.random.default_rng(at).bytes(characters // 2).hex() for at in numbers]
    return {"id": [f"prompt-{at}" for at in numbers], "text": texts}


def size(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def count_files(folder):
    return sum(file.is_file() for file in Path(folder).rglob("*"))


def builds(folder, _):
    pf.build(folder / "once", Vectors(384), prompts(0, 20_000), **QUIET)
    for start in range(0, 20_000, 100):
        pf.build(folder / "grown", Vectors(384), prompts(start, start + 100), **QUIET)
    once, grown = size(folder / "once"), size(folder / "grown")
    print(f"200 builds of 100 prompts: {grown / 1e6:.1f} MB, against {once / 1e6:.1f} MB for one build")


def trial(folder, _):
    pf.build(folder / "once", Vectors(1024), prompts(0, 20_000), **QUIET)
    pf.build(folder / "grown", Vectors(1024), prompts(0, 10), **QUIET)
    report = pf.build(folder / "grown", Vectors(1024), prompts(0, 20_000), **QUIET)
    said = "prefeat repack" in str(report)
    once, grown = count_files(folder / "once"), count_files(folder / "grown")
    print(f"a trial of 10, then 20,000: {grown:,} files against {once:,}; says to repack: {said}")


def write(folder, field, values, *, flush=False, labels=None, **options):
    store = pf.create(folder, {"case": range(labels or len(values))})
    stage = pf.Stage("s", per="case", fields={"x": field}, **options)
    with store.writer(stage, inputs=lambda case: case) if flush else store.writer(stage) as writer:
        for case, value in enumerate(values):
            with writer.record(case=case) as record:
                record.put("x", value)
            if flush:
                writer.flush()
    return store.info()["stages"]["s"]


def cells(folder, _):
    tokens = pf.Field("case", {"token": pf.Ragged(32768), "width": 768}, "bfloat16")
    patch = pf.Field("case", {"row": pf.Ragged(512), "column": pf.Ragged(512)}, "bfloat16")
    kinds = {
        "20-token cells, compressed": (tokens, [noise((20, 768), at) for at in range(2000)], True),
        "20-token cells, uncompressed": (tokens, [noise((20, 768), at) for at in range(2000)], False),
        "100-byte texts": (pf.Field("case", dtype="text"), prompts(0, 2000, 100)["text"], True),
        "16 x 16 cells, two ragged axes of 512": (patch, [noise((16, 16), at) for at in range(2000)], True),
    }
    for number, (name, (field, values, compress)) in enumerate(kinds.items()):
        about = write(folder / str(number), field, values, compress=compress)
        stored = about["stored_bytes"] / about["raw_bytes"]
        whole = size(folder / str(number)) / about["raw_bytes"]
        shards = f"{about['records_per_shard']} records a shard under a plain writer"
        print(f"{name}: {stored:.2f} of raw, {whole:.2f} with metadata; {shards}")


def flushes(folder, _):
    field, values = pf.Field("case", {"width": 2048}, "bfloat16"), [noise(2048, at) for at in range(500)]
    about = write(folder, field, values, flush=True, labels=100_000)
    commits_mb = size(folder / "commits") / 1e6
    print(f"a flush after each of 500: {commits_mb:.2f} MB of commits for {about['raw_bytes'] / 1e6:.2f} MB")


def shards(folder, options):
    with mock.patch("os.fsync"):  # only the filling is hurried
        write(folder, pf.Field("case", {}, "int32"), range(options.shards), records_per_shard=1)
    opened = []
    sys.addaudithook(lambda event, _: opened.append(event) if event == "open" else None)
    store = pf.open(folder)
    for when in ("a start", "done() again"):
        before, started = len(opened), time.perf_counter()
        count, seconds = len(store.done()), time.perf_counter() - started
        print(f"{count:,} one-record shards, {when}: {len(opened) - before:,} opens, {seconds:.1f} s")


def warm(folder, _):
    pf.build(folder, Vectors(8), prompts(0, 1000), **QUIET)

    def sample(store, case):
        return {
            "x": store["x"].at(case=case),
            "text": store.table().row(case=case)["text"],
            "n": store["x"].at().kept[0],
        }

    data = pf.Dataset(store := pf.open(folder), sample, store.done())
    data[list(range(1000))]
    with mock.patch("os.stat", wraps=os.stat) as stat, mock.patch("os.lstat", wraps=os.lstat) as lstat:
        data[list(range(1000))]
    print(
        f"1,000 warm samples with a row and an omitted dimension: {stat.call_count + lstat.call_count} stats"
    )


def calls(folder, _):
    """What one more worker and one more shard ask of the file system's metadata."""
    pf.build(folder, Vectors(8), prompts(0, 10), **QUIET)
    names = ["open", "stat", "lstat", "listdir", "mkdir", "link", "rename", "unlink", "rmdir", "utime"]
    store, stage = pf.open(folder), Vectors(8).stage
    store.append("case", [f"more-{at}" for at in range(1000)])
    with ExitStack() as stack:
        spies = [stack.enter_context(mock.patch(f"os.{x}", wraps=getattr(os, x))) for x in names]
        with pf.open(folder).writer(stage) as writer:
            counts = [sum(spy.call_count for spy in spies)]
            for at in (200, 400):
                with writer.record(case=f"more-{at}") as record:
                    record.put("x", noise(8, 0))
                writer.flush()
                counts.append(sum(spy.call_count for spy in spies))
    print(f"metadata calls: {counts[0]} to open a writer, {counts[2] - counts[1]} to commit a shard")


def fill(folder, count):
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (folder / "prompts.parquet").exists():
        schema = pa.schema({"id": pa.string(), "text": pa.string()})
        with pq.ParquetWriter(folder / "prompts.parquet", schema) as file:
            for start in range(0, count, 100_000):
                text = np.random.default_rng(start).bytes(2_000_000).hex()
                parts = [text[at : at + 40] for at in range(0, 40 * min(100_000, count - start), 40)]
                file.write_table(pa.table({"id": [x[24:] for x in parts], "text": [x[:24] for x in parts]}))
    return rebuild(folder, count)


def rebuild(folder, _):
    return f"built {pf.build(folder / 'store', Vectors(8), folder / 'prompts.parquet', **QUIET).built:,}"


def open_store(folder, _):
    return f"{pf.open(folder / 'store').info()['stages']['s']['records']['done']:,} done"


def first_batch(folder, _):
    data = pf.Dataset(pf.open(folder / "store"))
    return f"{len(next(iter(pf.Loader(data, pf.Sampler(data, batch_size=256))))['x'])} samples"


def missing(folder, _):
    store = pf.open(folder / "store")
    with store.writer(store.stages["s"]) as writer:
        return f"{len(writer.missing())} keys"


def append(folder, _):
    pf.open(folder / "store").append("case", [os.urandom(8).hex()])
    return "one label"


def measured(step, folder, count):
    started = time.perf_counter()
    result = step(folder, count)
    seconds = time.perf_counter() - started
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{count:,} records, {step.__name__}: {seconds:.1f} s, {peak_mb:,.0f} MB ({result})")


def records(folder, options):
    for step in (fill, open_store, first_batch, rebuild, missing, append):
        process = multiprocessing.get_context("spawn").Process(
            target=measured, args=(step, folder, options.records)
        )
        process.start()
        process.join()
    store = folder / "store"
    whole_mb, commits_mb = size(store) / 1e6, size(store / "commits") / 1e6
    print(f"{count_files(store):,} files; {whole_mb:,.0f} MB, of which {commits_mb:,.0f} in commits/")


PARTS = {part.__name__: part for part in (builds, trial, cells, flushes, shards, warm, calls, records)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--shards", type=int, default=70_000)
    parser.add_argument("--folder", type=Path, help="keep the stores here")
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (options.folder or Path(scratch)) / name).mkdir(parents=True, exist_ok=True)
            PARTS[name](folder, options)


if __name__ == "__main__":
    main()
