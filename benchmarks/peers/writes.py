"""Writing two predictor records, 1.1 GB, until they are durable."""

import itertools
import os
import shutil

import ml_dtypes
import tensorstore as ts
from harness import medians, print_table, seconds, size_bytes
from large import CELLS, GRIDS, STAGE, bits, cell_bytes, tensor, write_prefeat
from safetensors.torch import save_file

PROMPTS = 2
WRITTEN = [cell for cell in CELLS if cell[1][0] < PROMPTS]


def write_safetensors(folder):
    """A file for each tensor, all synced at the end, so that the disk works while the rest are written."""
    folder.mkdir()
    for number, cell in enumerate(WRITTEN):
        save_file({"x": tensor(*cell)}, folder / f"{number}.safetensors")
    for path in [*folder.iterdir(), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def write_tensorstore(folder, codec):
    """It syncs by default. Chunks of about 2 MB let it use every core, and eight writes are under way."""
    arrays = {}
    for name, field in STAGE.fields.items():
        rows = -(-field.sizes[0] // -(-cell_bytes(name, ()) // (2 << 20)))
        chunk = [*[1] * len(field.dims), rows, *field.sizes[1:]]
        metadata = {
            "shape": [*GRIDS[name], *field.sizes],
            "data_type": field.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, codec],
        }
        spec = {"driver": "zarr3", "kvstore": f"file://{folder}/{name}", "metadata": metadata}
        arrays[name] = ts.open(spec, create=True).result()
    pending = []
    for field, index in WRITTEN:
        values = bits(field, index)
        values = values if field == "timestep" else values.view(ml_dtypes.bfloat16)
        pending.append(arrays[field][index].write(values, can_reference_source_data_indefinitely=True))
        if len(pending) > 8:
            pending.pop(0).result()
    for write in pending:
        write.result()


def run(scratch, rounds):
    blosc = {"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1, "shuffle": "shuffle"}}
    writers = {
        "prefeat": lambda folder: write_prefeat(folder, compress=True, prompts=PROMPTS),
        "TensorStore, Blosc": lambda folder: write_tensorstore(folder, blosc),
        "TensorStore, zstd": lambda folder: write_tensorstore(
            folder, {"name": "zstd", "configuration": {"level": 1}}
        ),
        "prefeat, raw": lambda folder: write_prefeat(folder, compress=False, prompts=PROMPTS),
        "safetensors": write_safetensors,
    }
    raw_bytes, sizes = sum(itertools.starmap(cell_bytes, WRITTEN)), {}

    def timed(name):
        """The second run gets the pages that the first had: a virtual machine is slow to give new ones."""
        for _ in range(2):
            os.sync()
            taken = seconds(writers[name], scratch / "written")
            sizes[name] = size_bytes(scratch / "written") / raw_bytes
            shutil.rmtree(scratch / "written")
        return taken

    taken = medians({name: lambda name=name: timed(name) for name in writers}, rounds)
    speeds = {name: raw_bytes / s / 1e9 for name, s in taken.items()}
    print_table("synced writes", {"GB/s": speeds, "size": sizes})
    return speeds
