"""Many small tiles are decoded by one call, which must give what decoding each does."""

import tracemalloc

import numpy as np
import pytest
from stores import BF16, noise, same_bits, write_cells

import prefeat as pf
from prefeat.store.format import codec


def together(frames, dtype, tile_items, counts):
    sizes = np.array(list(map(len, frames)))
    outs = [np.zeros(count * dtype.itemsize, np.uint8) for count in counts]
    content, views = memoryview(bytearray(b"".join(frames))), [out.data for out in outs]
    done = codec.decode_together(
        content, sizes.cumsum() - sizes, sizes, dtype, tile_items * dtype.itemsize, views
    )
    return [out.view(dtype) for out in outs] if done else None


@pytest.mark.parametrize("dtype", [BF16, np.dtype("float32"), np.dtype("int64"), np.dtype("uint8")])
def test_frames_of_any_lengths_decode_together(dtype):
    cells = [noise(count, dtype, count) for count in (700, 2048, 1023, 1024, 1025, 2047)]
    found = together([codec.encode(cell, 2048) for cell in cells], dtype, 2048, list(map(len, cells)))
    assert all(map(same_bits, found, cells))


def test_frames_that_hold_far_more_than_their_size_decode_in_little_memory(tmp_path):
    cells = [np.full(512 << 10, case, np.uint8) for case in range(3)]
    order = [0, 1, 2] * 43
    view = write_cells(tmp_path, cells, {"pixel": 512 << 10})["x"].at(case=order)
    tracemalloc.start()
    try:
        found = view.numpy()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(same_bits(row, cells[case]) for row, case in zip(found, order, strict=True))
    assert peak_bytes < 1.25 * found.nbytes


@pytest.mark.parametrize(
    ("odd", "wanted"),
    [(np.zeros(1024, BF16), 1024), (noise(100), 100), (noise(1024), 512)],
    ids=["zeros", "short", "part"],
)
def test_a_frame_of_another_make_is_left_to_be_decoded_alone(odd, wanted):
    frames = [codec.encode(cell, 1024) for cell in (noise(1024), odd)]
    assert together(frames, BF16, 1024, [1024, wanted]) is None


def test_a_changed_header_or_length_is_refused_or_changes_nothing():
    cells = [noise(1024, seed=seed) for seed in range(3)]
    frames = [codec.encode(cell, 1024) for cell in cells]
    for which in range(3):
        for at in [*range(24), *range(1048, 1052)]:
            for bit in range(8):
                changed = [bytearray(frame) for frame in frames]
                changed[which][at] ^= 1 << bit
                found = together(changed, BF16, 1024, [1024] * 3)
                assert found is None or all(map(same_bits, found, cells)), (which, at, bit)


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("lengths", [[16] * 40, range(8, 48), range(40)], ids=["even", "ragged", "some tiny"])
def test_a_read_of_many_small_cells_equals_reading_each(tmp_path, lengths, compress):
    cells = [noise((length, 64), seed=seed) for seed, length in enumerate(lengths)]
    store = write_cells(tmp_path, cells, {"token": pf.Ragged(48), "width": 64}, compress=compress)
    for row, cell in zip(store["x"].at().pad().numpy(), cells, strict=True):
        assert same_bits(row[: len(cell)], cell)
        assert not row[len(cell) :].view(np.uint8).any()


def test_damage_among_many_small_cells_names_its_own_key(tmp_path):
    store = write_cells(
        tmp_path, [noise(1024, seed=seed) for seed in range(20)], {"width": 1024}, records_per_shard=20
    )
    content = bytearray((path := tmp_path / "x" / "c.0.0").read_bytes())
    content[content.index(codec.encode(noise(1024, seed=13), 1024)) + 100] ^= 1
    path.write_bytes(content)
    with pytest.raises(pf.DamageError, match="case=13"):
        store["x"].at().numpy()
