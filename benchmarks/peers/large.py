"""Predictor samples at their real size, 62 to 134 MB each, in batches of two."""

import itertools
import json
import mmap
import os
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from math import prod
from pathlib import Path

import h5py
import lmdb
import numpy as np
import tensorstore as ts
import torch
import zarr
import zarr_reader
from activations import activations
from harness import Contender, best, consumer, evict, files, medians, print_table, race, seconds, size_bytes
from litdata.streaming import Cache
from loaders import data_loader, prefeat_loader, stack
from safetensors import safe_open
from safetensors.torch import save_file
from zarr_reader import NAMES, cells

import prefeat as pf
from prefeat.adapters.workloads import PredictorSamples, predictor_stage

PROMPTS = 8
LABELS = {"prompt": range(PROMPTS), "chunk": range(7), "step": range(4), "block": [17]}
STAGE = predictor_stage(contract={})
GRIDS = {name: tuple(len(LABELS[dim]) for dim in field.dims) for name, field in STAGE.fields.items()}
CELLS = [
    (name, (p, *at)) for p in range(PROMPTS) for name, grid in GRIDS.items() for at in np.ndindex(grid[1:])
]
PASSES = [
    [[(p, chunk, step), (p + 1, chunk, step)] for p in range(0, PROMPTS, 2)]
    for chunk, step in [(2, 1), (5, 3)]
]
NEWEST_PYTHON = Path(__file__).resolve().parents[2] / ".tools/newest/bin/python"


def tensor(field, index):
    if field == "timestep":
        return torch.full((3,), 1000.0 - 125 * index[2])
    return activations(STAGE.fields[field].sizes, zlib.crc32(repr((field, index)).encode()))


def bits(field, index):
    """For the peers that have no bfloat16."""
    values = tensor(field, index)
    return (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).numpy()


def write_prefeat(folder, *, compress, prompts=PROMPTS):
    store = pf.create(folder, LABELS | {"prompt": range(prompts)})
    with store.writer(STAGE.replace(compress=compress)) as writer:
        for prompt, group in itertools.islice(itertools.groupby(CELLS, lambda cell: cell[1][0]), prompts):
            with writer.record(prompt=prompt) as record:
                for field, index in group:
                    dims = STAGE.fields[field].dims
                    labels = {dim: LABELS[dim][at] for dim, at in zip(dims[1:], index[1:], strict=True)}
                    record.put(field, tensor(field, index), **labels)


def prefeat_contenders(scratch):
    for name, compress in [("prefeat", True), ("prefeat, raw", False)]:
        write_prefeat(scratch / name, compress=compress)
        yield Contender(
            name, scratch / name, prefeat_loader(PredictorSamples(pf.open(scratch / name)), NAMES)
        )


def stacked(get):
    """A batch reader from `get(field, index)`, which copies each cell once."""
    return lambda samples: {
        name: stack([get(*cell) for cell in some]) for name, some in cells(samples).items()
    }


def safetensors_contenders(folder):
    folder.mkdir()
    for prompt, group in itertools.groupby(CELLS, lambda cell: cell[1][0]):
        save_file({repr(cell): tensor(*cell).clone() for cell in group}, folder / f"{prompt}.safetensors")

    def read(samples, collate=stacked, backend="mmap"):
        opened = {
            prompt: safe_open(folder / f"{prompt}.safetensors", "pt", backend=backend)
            for prompt, *_ in samples
        }
        return collate(lambda field, index: opened[index[0]].get_tensor(repr((field, index))))(samples)

    yield Contender("safetensors, DataLoader", folder, data_loader(read, NAMES, 0))
    yield Contender("safetensors, DataLoader with 2 workers", folder, data_loader(read, NAMES, 2))

    by_pread = data_loader(lambda samples: read(samples, backend="pread"), NAMES, 0)
    yield Contender("safetensors, DataLoader, pread backend", folder, by_pread)

    def reusing(get):
        return lambda samples: {
            name: torch.stack([get(*cell) for cell in some], out=_buffer(name, some[0][0], len(some)))
            for name, some in cells(samples).items()
        }

    yield Contender(
        "one reused batch, from safetensors", folder, data_loader(lambda s: read(s, reusing), NAMES, 0)
    )


@cache
def _buffer(name, field, count):
    return torch.zeros((count, *STAGE.fields[field].sizes), dtype=getattr(torch, STAGE.fields[field].dtype))


def zarr_contenders(folder, exits):
    group = zarr.create_group(folder)
    for name, field in STAGE.fields.items():
        shape, chunks = (*GRIDS[name], *field.sizes), (*[1] * len(field.dims), *field.sizes)
        group.create_array(name, shape=shape, chunks=chunks, dtype=bits(name, (0, 0, 0)).dtype)
    arrays = dict(group.arrays())
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda cell: arrays[cell[0]].__setitem__(cell[1], bits(*cell)), CELLS))
    yield Contender(f"zarr-python {zarr.__version__}", folder, zarr_reader.reader(folder))
    yield Contender("zarrs", folder, zarr_reader.reader(folder, "zarrs.ZarrsCodecPipeline"))
    yield Contender("TensorStore, default codecs", folder, _tensorstore(folder))
    if not NEWEST_PYTHON.exists():
        print("The newest zarr-python is left out: run .ci/install-newest first.")
        return
    command = [NEWEST_PYTHON, zarr_reader.__file__, folder, "zarr.core.codec_pipeline.FusedCodecPipeline"]
    other = exits.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
    exits.callback(other.kill)

    def run(*arguments):
        print(json.dumps(arguments), file=other.stdin, flush=True)
        return json.loads(other.stdout.readline())

    yield Contender(f"zarr-python {other.stdout.readline().strip()}, fused pipeline", folder, run)


def _tensorstore(folder):
    """All of a batch's reads are under way at once, into buffers that are used again."""
    specs = {name: {"driver": "zarr3", "kvstore": f"file://{folder}/{name}"} for name in STAGE.fields}
    opened = cache(lambda name: ts.open(specs[name]).result())  # not before the DataLoaders have forked
    buffer = cache(
        lambda name, field, n: np.zeros((n, *STAGE.fields[field].sizes), opened(field).dtype.numpy_dtype)
    )

    def read(samples):
        wanted = cells(samples)
        batch = {name: buffer(name, some[0][0], len(some)) for name, some in wanted.items()}
        copies = [
            ts.array(row, copy=False, write=True).write(opened(field)[index])
            for name, some in wanted.items()
            for row, (field, index) in zip(batch[name], some, strict=True)
        ]
        for copy in copies:
            copy.result()
        return batch

    return consumer(lambda batches: map(read, batches), NAMES)


def hdf5_contender(folder):
    folder.mkdir()
    with h5py.File(folder / "all.h5", "w") as file:
        for name, field in STAGE.fields.items():
            file.create_dataset(name, (*GRIDS[name], *field.sizes), bits(name, (0, 0, 0)).dtype)
        for field, index in CELLS:
            file[field][index] = bits(field, index)
    arrays = dict(h5py.File(folder / "all.h5"))
    read = stacked(lambda field, index: torch.from_numpy(arrays[field][index]))
    return Contender("h5py", folder, data_loader(read, NAMES, 0))


def lmdb_contender(folder):
    with lmdb.open(str(folder), map_size=1 << 40) as database:
        for cell in CELLS:
            with database.begin(write=True) as change:
                change.put(repr(cell).encode(), bits(*cell))

    def read(samples):
        with lmdb.open(str(folder), readonly=True, lock=False) as database, database.begin(buffers=True) as t:
            return stacked(lambda *cell: torch.frombuffer(t.get(repr(cell).encode()), dtype=torch.uint8))(
                samples
            )

    return Contender("LMDB", folder, data_loader(read, NAMES, 0))


def litdata_contender(folder):
    folder.mkdir()
    connect = partial(Cache, str(folder), chunk_bytes="64MB")
    writer = connect()
    for number, cell in enumerate(CELLS):
        writer[number] = bits(*cell).reshape(1, -1).view(np.int16)
    writer.done()
    writer.merge()
    numbers, opened = {cell: number for number, cell in enumerate(CELLS)}, cache(connect)
    read = stacked(lambda *cell: torch.from_numpy(opened()[numbers[cell]]))
    return Contender("LitData", folder, data_loader(read, NAMES, 0), opened.cache_clear)


def limits(folder, rounds):
    """GB/s of two threads that copy memory, and of eight that read 4 MB pieces past the page cache."""
    source, target = np.ones((2, 1 << 28), np.uint8), np.ones((2, 1 << 28), np.uint8)
    paths = files(folder)

    def read(path):
        descriptor, piece = os.open(path, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE)
        while os.readv(descriptor, [piece]) == len(piece):
            pass
        os.close(descriptor)

    evict(folder)
    with ThreadPoolExecutor(8) as threads:
        runs = {
            "copy": lambda: seconds(lambda: list(threads.map(np.copyto, target, source))),
            "disk": lambda: seconds(lambda: list(threads.map(read, paths))),
        }
        taken = medians(runs, rounds)
    return source.nbytes / taken["copy"] / 1e9, size_bytes(folder) / taken["disk"] / 1e9


def cell_bytes(field, _):
    return prod(STAGE.fields[field].sizes) * (4 if field == "timestep" else 2)


def run(scratch, rounds):
    with ExitStack() as exits:
        contenders = [
            *safetensors_contenders(scratch / "safetensors"),
            *prefeat_contenders(scratch),
            *zarr_contenders(scratch / "zarr", exits),
            Contender(
                "tuned TensorStore, on prefeat's files",
                scratch / "prefeat",
                _tensorstore(scratch / "prefeat"),
            ),
            hdf5_contender(scratch / "hdf5"),
            lmdb_contender(scratch / "lmdb"),
            litdata_contender(scratch / "litdata"),
        ]
        taken = race(contenders, PASSES, rounds)
    wanted = (some for batches in PASSES for samples in batches for some in cells(samples).values())
    read_bytes, raw_bytes = (sum(itertools.starmap(cell_bytes, x)) for x in (itertools.chain(*wanted), CELLS))
    warm, cold = ({name: read_bytes / s / 1e9 for name, s in taken[state].items()} for state in taken)
    warm["limit: memcpy"], cold["limit: the disk"] = limits(scratch / "safetensors", rounds)
    sizes = {contender.name: size_bytes(contender.folder) / raw_bytes for contender in contenders}
    print_table("predictor samples", {"warm, GB/s": warm, "cold, GB/s": cold, "size": sizes})
    rivals = {
        "safetensors": ["safetensors"],
        "safetensors with workers": ["safetensors, DataLoader with"],
        "Zarr readers on their defaults": ["zarr", "TensorStore"],
        **{name: [name] for name in ("h5py", "tuned TensorStore", "LitData", "LMDB", "one reused batch")},
    }
    print_table(
        "times as fast as the best of",
        {
            f"{ours}, {state}": {name: speeds[ours] / best(speeds, *rows) for name, rows in rivals.items()}
            for ours in ("prefeat", "prefeat, raw")
            for state, speeds in [("warm", warm), ("cold", cold)]
        },
    )
    return {"warm": warm, "cold": cold, "size": sizes}
