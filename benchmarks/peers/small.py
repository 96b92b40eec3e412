"""Many small records, shuffled: ragged ones of about 200 KB, and pooled embeddings of 2 KB."""

from functools import cache
from math import prod

import lmdb
import numpy as np
import torch
from activations import WIDTH, activations
from harness import Contender, best, files, print_table, race, size_bytes
from loaders import data_loader, prefeat_loader, stack
from safetensors.torch import load, load_file, save_file

import prefeat as pf


def write_prefeat(folder, axes, shapes, *, compress=True, labels=None):
    store = pf.create(folder, {"case": labels or range(len(shapes))})
    stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", axes, "bfloat16")}, compress=compress)
    with store.writer(stage) as writer:
        for number, (key, shape) in enumerate(zip(writer.missing(), shapes, strict=True)):
            with writer.record(**key) as record:
                record.put("x", activations(shape, number))


def padded(tensors):
    lengths = torch.tensor([len(tensor) for tensor in tensors])
    batch = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    return {"x": batch, "x_mask": torch.arange(batch.shape[1]) < lengths[:, None]}


def contenders(scratch, axes, shapes):
    ragged = len(axes) > 1
    names, collate = (["x", "x_mask"], padded) if ragged else (["x"], lambda tensors: {"x": stack(tensors)})
    for name, compress in [("prefeat", True), ("prefeat, raw", False)]:
        write_prefeat(scratch / name, axes, shapes, compress=compress)
        store = pf.open(scratch / name)
        yield Contender(name, scratch / name, prefeat_loader(pf.Dataset(store), names))

    folder = scratch / "safetensors"
    folder.mkdir()
    for case, shape in enumerate(shapes):
        save_file({"x": activations(shape, case).clone()}, folder / f"{case}.safetensors")

    def read_whole(path):
        with open(path, "rb") as file:
            return load(file.read())

    for way, get in [("mapped", load_file), ("read", read_whole)]:
        for workers in (0, 2):
            run = data_loader(
                lambda cases, get=get: collate([get(f"{folder}/{case}.safetensors")["x"] for case in cases]),
                names,
                workers,
            )
            yield Contender(f"safetensors, {way}, {workers} workers", folder, run)
    for readahead in ("off", "on"):
        yield _lmdb(scratch / f"LMDB, readahead {readahead}", shapes, collate, names, readahead == "on")


def _lmdb(folder, shapes, collate, names, readahead):
    with lmdb.open(str(folder), map_size=1 << 40) as database, database.begin(write=True) as change:
        for case, shape in enumerate(shapes):
            change.put(b"%09d" % case, activations(shape, case).view(torch.int16).numpy())
    shape = (-1, *shapes[0][1:])
    opened = cache(lambda: lmdb.open(str(folder), readonly=True, lock=False, readahead=readahead))

    def read(cases):
        with opened().begin(buffers=True) as reading:
            found = (reading.get(b"%09d" % case) for case in cases)
            return collate([torch.frombuffer(content, dtype=torch.bfloat16).view(shape) for content in found])

    return Contender(folder.name, folder, data_loader(read, names, 0), opened.cache_clear)


def compare(title, scratch, rounds, axes, shapes, batch_size):
    entered = list(contenders(scratch, axes, shapes))
    order = np.random.default_rng(0).permutation(len(shapes))[: len(shapes) // 2]
    taken = race(entered, [order.reshape(-1, batch_size).tolist()], rounds)
    warm, cold = ({name: len(order) / s for name, s in taken[state].items()} for state in taken)
    sizes = {c.name: size_bytes(c.folder) / (2 * sum(map(prod, shapes))) for c in entered}
    counts = {c.name: len(files(c.folder)) for c in entered}
    print_table(title, {"warm, records/s": warm, "cold, records/s": cold, "size": sizes, "files": counts})
    print_table(
        "times as fast as the best of",
        {
            f"{ours}, {state}": {name: speeds[ours] / best(speeds, name) for name in ("safetensors", "LMDB")}
            for ours in ("prefeat", "prefeat, raw")
            for state, speeds in [("warm", warm), ("cold", cold)]
        },
    )
    return {"warm": warm, "cold": cold, "size": sizes}


def run_ragged(scratch, rounds):
    shapes = [(length, WIDTH) for length in np.random.default_rng(0).integers(32, 320, 8192).tolist()]
    return compare("ragged records", scratch, rounds, {"token": pf.Ragged(512), "width": WIDTH}, shapes, 32)


def run_pooled(scratch, rounds):
    return compare("pooled embeddings", scratch, rounds, {"width": 1024}, [(1024,)] * 65536, 256)
