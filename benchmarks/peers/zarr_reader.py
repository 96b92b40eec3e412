"""Predictor batches through zarr-python. Run as a script, it serves a benchmark in another Python."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zarr
from harness import consumer

NAMES = [
    *("noisy_latent", "target_flow", "target_hidden", "timestep", "anchor_hidden", "anchor_timestep"),
    *("previous_hidden", "history_prefeature", "cross_k", "cross_v"),
]


def cells(samples):
    """For each tensor of a batch, the (field, index) of the cells that are stacked into it."""
    rows = [_sample_cells(*sample) for sample in samples]
    return {name: [cell for row in rows for cell in row[place]] for place, name in enumerate(NAMES)}


def _sample_cells(prompt, chunk, step):
    target, anchor = (prompt, chunk, step), (prompt, chunk, step - 1)
    return [
        *([(field, target)] for field in ("noisy_latent", "flow", "hidden", "timestep")),
        *([(field, anchor)] for field in ("hidden", "timestep")),
        [("hidden", (prompt, chunk - 1, step))],
        [("prefeature", (prompt, earlier, 0)) for earlier in range(chunk)],
        *([(field, (prompt, 0))] for field in ("cross_k", "cross_v")),
    ]


def reader(folder, pipeline=None):
    """Cells are read by two threads, since one cell is one chunk and zarr would decode it on one core."""
    with zarr.config.set({"codec_pipeline.path": pipeline} if pipeline else {}):
        arrays = dict(zarr.open_group(folder, mode="r").arrays())
    threads = ThreadPoolExecutor(2)

    def read(batches):
        for samples in batches:
            parts = {n: threads.map(lambda c: arrays[c[0]][c[1]], x) for n, x in cells(samples).items()}
            yield {name: np.stack(list(found)) for name, found in parts.items()}

    return consumer(read, NAMES)


if __name__ == "__main__":
    run = reader(*sys.argv[1:])
    print(zarr.__version__, flush=True)
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), flush=True)
