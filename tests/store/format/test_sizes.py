"""Small cells under generous maxima take little more than their own bytes, and any Blosc reads them."""

import blosc2
import numpy as np
import pytest
from stores import noise, same_bits, write_cells

import prefeat as pf
from prefeat.store.format import codec


def ratio(path):
    stage = pf.open(path).info()["stages"]["s"]
    return stage["stored_bytes"] / stage["raw_bytes"]


@pytest.mark.parametrize(
    ("axes", "shape", "compress", "most"),
    [
        ({"token": pf.Ragged(32768), "width": 768}, (20, 768), True, 0.8),
        ({"token": pf.Ragged(32768), "width": 768}, (20, 768), False, 1.5),
        ({"row": pf.Ragged(512), "column": pf.Ragged(512)}, (16, 16), True, 2.5),
        ({"row": pf.Ragged(512), "column": pf.Ragged(512)}, (16, 16), False, 2.5),
    ],
)
def test_small_ragged_cells(tmp_path, axes, shape, compress, most):
    cells = [noise(shape, seed=seed) for seed in range(20)]
    store = write_cells(tmp_path, cells, axes, compress=compress, records_per_shard=20)
    assert same_bits(store["x"].at().numpy(), np.stack(cells)) and ratio(tmp_path) < most


def test_short_texts(tmp_path):
    texts = [np.random.default_rng(seed).bytes(50).hex() for seed in range(64)]
    store = pf.create(tmp_path, {"case": range(64)})
    with store.writer(pf.Stage("s", per="case", fields={"x": pf.Field("case", dtype="text")})) as writer:
        for case, text in enumerate(texts):
            with writer.record(case=case) as record:
                record.put("x", text)
    assert store["x"].at().value() == texts and ratio(tmp_path) < 2.5


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("dtype", ["int32", "int64", "bfloat16", "uint8"])
@pytest.mark.parametrize(
    ("valid", "tile"), [(5, 200), (20, 512), (100, 300), (127, 2048), (128, 2048), (700, 5000)]
)
def test_c_blosc2_reads_our_frames(dtype, valid, tile, stored):
    items = noise(valid, dtype)
    assert blosc2.decompress2(codec.encode(items, tile, stored=stored)) == codec.pad(items, tile).tobytes()
