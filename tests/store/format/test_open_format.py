"""Other Zarr readers get the same bits as prefeat does."""

import numpy as np
import pytest
import tensorstore
import zarr
from frames import decode
from hypothesis import given, settings, strategies as st
from numcodecs import blosc
from stores import BF16, noise, same_bits, write_cells

import prefeat as pf
from prefeat.store.format import codec
from prefeat.store.format.tiles import FIXED_TILE_BYTES, RAGGED_TILE_BYTES
from prefeat.store.schema.dtypes import fill_value

both_codecs = pytest.mark.parametrize("compress", [True, False])


def assert_all_readers_agree(path, cells):
    store = pf.open(path)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/x"}}
    others = [zarr.open_group(path, mode="r")["x"], tensorstore.open(spec).result()]
    for case, cell in enumerate(cells):
        assert same_bits(store["x"].at(case=case).numpy(), cell)
        padded = np.full(store["x"].shape[1:], fill_value(cell.dtype))
        padded[tuple(map(slice, cell.shape))] = cell
        for array in others:
            assert same_bits(np.asarray(array[case]).view(cell.dtype), padded)


@both_codecs
def test_every_bfloat16_pattern(tmp_path, compress):
    cells = [np.arange(65536, dtype=np.uint16).view(BF16)]
    write_cells(tmp_path, cells, {"n": 65536}, finite=False, compress=compress)
    assert_all_readers_agree(tmp_path, cells)


@both_codecs
@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", "float16", "float32", "float64", "bool", "int8", "uint16", "int32", "int64", "uint64"],
)
def test_ragged_lengths_around_every_boundary(tmp_path, dtype, compress):
    tile = RAGGED_TILE_BYTES // np.dtype(dtype).itemsize
    edges = [1, 128, tile // 128, tile // 3, tile // 2, tile - 128, tile, 2 * tile - 1]
    lengths = sorted({edge + step for edge in edges for step in (-1, 0, 1)})
    cells = [noise(length, dtype, seed=length) for length in lengths]
    write_cells(tmp_path, cells, {"n": pf.Ragged(2 * tile)}, compress=compress)
    assert_all_readers_agree(tmp_path, cells)


@pytest.mark.parametrize("edge", [1, 128, 256, 1 << 18, 1 << 19, FIXED_TILE_BYTES // 2])
@pytest.mark.parametrize("step", [-1, 0, 1])
def test_fixed_sizes_around_every_boundary(tmp_path, edge, step):
    cells = [noise(edge + step)]
    write_cells(tmp_path, cells, {"n": edge + step})
    assert_all_readers_agree(tmp_path, cells)


@both_codecs
@pytest.mark.parametrize(
    ("axes", "shapes"),
    [
        ({}, [()]),
        ({"a": 3, "b": 0}, [(3, 0)]),
        ({"head": 5, "n": pf.Ragged(3000), "w": 128}, [(5, 0, 128), (5, 1501, 128), (5, 3000, 128)]),
        ({"row": 3000, "n": pf.Ragged(7)}, [(3000, 0), (3000, 3), (3000, 7)]),
        ({"a": pf.Ragged(300), "b": pf.Ragged(500)}, [(0, 4), (4, 0), (17, 333), (300, 1), (300, 500)]),
        ({"a": 3, "b": 701, "c": 1001}, [(3, 701, 1001)]),
    ],
)
def test_shapes(tmp_path, axes, shapes, compress):
    cells = [noise(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    write_cells(tmp_path, cells, axes, compress=compress)
    assert_all_readers_agree(tmp_path, cells)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.sampled_from(["bfloat16", "float32", "uint8", "int64"]), st.integers(1, 3000), st.integers(0, 40000)
)
def test_stock_blosc_decodes_our_frames(dtype, valid, padding):
    items = noise(valid, dtype)
    frame = codec.encode(items, valid + padding)
    assert blosc.decompress(frame) == codec.pad(items, valid + padding).tobytes()
    assert len(frame) <= codec.max_frame_bytes(items.itemsize * (valid + padding))
    assert decode(frame, valid + padding, out := np.zeros_like(items))
    assert out.tobytes() == items.tobytes()


def test_zeros_and_widened_values_compress_in_every_plane():
    half_zeros = np.concatenate([noise(1 << 17), np.zeros(1 << 17, BF16)])
    widened = noise(1 << 18).astype(np.float32)
    assert len(codec.encode(half_zeros, 1 << 18)) < 0.45 * half_zeros.nbytes
    assert len(codec.encode(widened, 1 << 18)) < 0.35 * widened.nbytes


def test_labels_status_and_lengths_are_zarr_arrays(tmp_path):
    store = pf.create(tmp_path, {"case": ["a", "ü/b", "c"], "action": [5, 2], "chunk": range(2)})
    field = pf.Field(("chunk", "action", "case"), {"n": pf.Ragged(9)}, "int32")
    with store.writer(
        pf.Stage("s", per=("case", "action"), fields={"x": field}, records_per_shard=2)
    ) as writer:
        with writer.record(case="c", action=2) as record:
            record.put("x", [1, 2, 3], chunk=0)
            record.put("x", [4], chunk=1)
        writer.record(case="a", action=5).fail("no")
    store.append("case", ["d"])
    group = zarr.open_group(tmp_path, mode="r", use_consolidated=False)
    assert sorted(group) == ["action", "case", "chunk", "commits", "s_n_length", "s_status", "x"]
    assert group["case"][:].tolist() == ["a", "ü/b", "c", "d"]
    assert group["action"][:].tolist() == [5, 2]
    assert group["s_status"][:].tolist() == [[2, 0], [0, 0], [0, 1], [0, 0]]
    assert group["s_n_length"][2, 1].tolist() == [3, 1]
    assert group["x"][:, 1, 2, :3].tolist() == [[1, 2, 3], [4, 0, 0]]
