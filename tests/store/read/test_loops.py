"""The compiled loops, against Blosc's own decoder and NumPy's own indexing."""

import os
import tracemalloc

import numpy as np
import pytest
from frames import decode
from hypothesis import given, settings, strategies as st
from numcodecs import blosc
from stores import BF16, noise, same_bits, write_cells

import prefeat as pf
from prefeat.store import consistently, stage_of
from prefeat.store.commits.consistency import Restart
from prefeat.store.format import codec


@pytest.mark.parametrize("dtype", [BF16, np.dtype("float32"), np.dtype("int64"), np.dtype("uint8")])
@pytest.mark.parametrize("count", [1, 100, 127, 128, 700, 1023, 1024, 1025, 2047, 2048])
def test_any_part_of_a_frame_decodes_as_blosc_decodes_it(dtype, count):
    cell = noise(count, dtype, count)
    theirs = blosc.compress(codec.pad(cell, 2048).view(f"u{dtype.itemsize}"), b"zstd", 3, blosc.SHUFFLE, 512)
    for frame in (codec.encode(cell, 2048), theirs):
        for start, stop in [(0, count), (count // 3, count), (0, 2048), (2000, 2001)]:
            assert decode(frame, 2048, out := np.zeros(stop - start, dtype), start)
            assert same_bits(out, np.frombuffer(blosc.decompress(frame), dtype)[start:stop])
        assert decode(frame, 2048, out := np.zeros(count, dtype)) and same_bits(out, cell)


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


def test_a_changed_size_or_length_is_refused():
    frame = codec.encode(noise(1024), 1024)
    for at in [0, 1, *range(3, 24), *range(1048, 1052)]:
        for bit in range(8):
            changed = bytearray(frame)
            changed[at] ^= 1 << bit
            assert not decode(changed, 1024, np.zeros(1024, BF16)), (at, bit)


SLICES = st.builds(slice, *[st.none() | st.integers(-45, 45)] * 2, st.sampled_from([1, 1, 2, 7, 1 << 70]))


@pytest.fixture(scope="module", params=[True, False], ids=["compressed", "raw"])
def boxes(request, tmp_path_factory):
    shapes = [(40, 3, 40, 33), (0, 3, 5, 33), (17, 3, 1, 33), (1, 3, 39, 33), (23, 3, 22, 33)]
    cells = [noise(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    axes = {"a": pf.Ragged(40), "b": 3, "c": pf.Ragged(40), "d": 33}
    return write_cells(tmp_path_factory.mktemp("boxes"), cells, axes, compress=request.param), cells


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(cases=st.lists(st.integers(0, 4), min_size=1, max_size=4), slices=st.tuples(*[SLICES] * 4))
def test_any_box_of_cells_with_two_ragged_axes_is_sliced_and_padded_as_numpy_does(boxes, cases, slices):
    store, cells = boxes
    parts = [cells[case][slices] for case in cases]
    expected = np.full((len(parts), *np.max([part.shape for part in parts], axis=0)), -3, np.float32)
    for row, part in zip(expected, parts, strict=True):
        row[tuple(map(slice, part.shape))] = part
    view = store["x"].at(case=cases, **dict(zip("abcd", slices, strict=True)))
    assert same_bits(view.numpy(fill=-3), expected)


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


def test_a_file_that_is_cut_or_unreadable_while_it_is_open_is_named(tmp_path):
    store = write_cells(tmp_path / "cut", [noise(1024, seed=seed) for seed in range(4)], {"width": 1024})
    store["x"].at().numpy()
    os.truncate(path := tmp_path / "cut" / "x" / "c.0.0", 2000)
    with pytest.raises(pf.DamageError, match=r"field 'x' at case=\d"):
        store["x"].at().numpy()

    store = write_cells(tmp_path / "other", [noise(1024)], {"width": 1024})
    store["x"].at().numpy()
    ((file, _),) = stage_of(store["x"]).files._open.values()
    with open(path, "ab") as unreadable:
        os.dup2(unreadable.fileno(), file.descriptor)

    def first_try():
        with pytest.raises(Restart) as caught:
            store["x"].at().numpy()
        return caught.value

    restart = consistently(first_try)
    assert isinstance(restart.error, pf.StorageError) and "Bad file descriptor" in str(restart.error)
    assert same_bits(store["x"].at(case=0).numpy(), noise(1024))
