"""Values that are not what they seem, inputs that change under a writer, and whole batches."""

import errno
import os

import numpy as np
import pytest
import runs
import zarr
from stores import BF16, noise, same_bits

import prefeat as pf
from prefeat.common import fingerprints
from prefeat.store import at_once, put_batch
from prefeat.store.write import device

SIZE = pf.Stage("s", per="case", fields={"size": pf.Field("case", {}, "int32")})


@pytest.mark.parametrize("moment", ["before", "inside"])
def test_a_file_that_is_edited_after_its_value_was_computed_is_not_bound_to_it(tmp_path, moment):
    (file := tmp_path / "a.txt").write_text("old")
    store = pf.create(tmp_path / "store", {"case": ["a"]})
    with store.writer(SIZE, inputs={"a": {"image": [file]}}) as writer:
        size = len(file.read_text())
        if moment == "before":
            file.write_text("longer")
        with pytest.raises(pf.StaleError, match=r"a\.txt changed"), writer.record(case="a") as record:
            if moment == "inside":
                file.write_text("longer")
            record.put("size", size)
    assert store.done() == []


def test_a_file_may_be_made_while_the_writer_is_open(tmp_path):
    store = pf.create(tmp_path / "store", {"case": ["a"]})
    with store.writer(SIZE, inputs=lambda case: tmp_path / case) as writer:
        (tmp_path / "a").write_text("fetched")
        with writer.record(case="a") as record:
            record.put("size", 7)
    assert store.done() == [{"case": "a"}]


def test_files_with_one_inode_number_and_time_do_not_share_a_hash(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text(name)
    status = os.stat(tmp_path / "a")
    monkeypatch.setattr(fingerprints, "_SETTLED_NS", -(10**18))
    with monkeypatch.context() as patch:  # as two disks made from one image, or a mount that invents them
        patch.setattr(fingerprints, "_signature", lambda _, real=fingerprints._signature: real(status))
        assert len({fingerprints.file_sha256(tmp_path / name) for name in "ab"}) == 2


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_are_numbers_only_for_uint8(tmp_path, kind):
    fields = {name: pf.Field("case", {"n": 4}, name) for name in ("float32", "int16", "uint8")}
    store = pf.create(tmp_path, {"case": [0]})
    with store.writer(pf.Stage("s", per="case", fields=fields)) as writer, writer.record(case=0) as record:
        for name in ("float32", "int16"):
            with pytest.raises(pf.RefusedError, match="bytes are not numbers"):
                record.put(name, kind(b"\0\0\x80?"))
            record.skip(name)
        record.put("uint8", kind(b"\0\0\x80?"))
    assert store["uint8"].at(case=0).numpy().tolist() == [0, 0, 128, 63]


class OnGpu(np.ndarray):
    is_cuda = True


@pytest.fixture
def copies(monkeypatch):
    """The shape of each copy from the stand-in GPU."""
    shapes = []

    def start_copy(tensor):
        shapes.append(tensor.shape)
        return lambda: (np.array(tensor), bool(np.isfinite(np.array(tensor, np.float32)).all()))

    monkeypatch.setattr(device, "start_copy", start_copy)
    return shapes


def test_a_gpu_tensor_in_a_json_field_is_its_numbers(tmp_path, copies):
    store = pf.create(tmp_path, {"case": [0]})
    stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", dtype="json")})
    with store.writer(stage) as writer, writer.record(case=0) as record:
        record.put("x", np.uint8([49, 50]).view(OnGpu))
    assert store["x"].at(case=0).value() == [49, 50]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_padded_batch_is_copied_once_and_only_its_bad_record_fails(tmp_path, copies, on_gpu):
    field = pf.Field(("case", "block"), {"head": 2, "token": pf.Ragged(9)}, "bfloat16")
    store = pf.create(tmp_path, {"case": range(3), "block": [7, 3]})
    values, lengths = noise((3, 2, 2, 5)), [2, 5, 4]
    values[0, :, :, 2:] = values[2, 1, 0, 0] = BF16.type(np.nan)
    with store.writer(pf.Stage("s", per="case", fields={"x": field})) as writer:
        records = [writer.record(case=case) for case in range(3)]
        with pytest.raises(pf.RefusedError, match=r"case=2, block=3: it holds NaN"):
            put_batch(records, "x", values.view(OnGpu) if on_gpu else values, lengths)
            records[2].finish()
        records[0].finish(), records[1].finish(), records[2].abandon()
    assert copies == [values.shape] * on_gpu and len(store.done()) == 2
    assert all(same_bits(store["x"].at(case=at).numpy(), values[at, ..., : lengths[at]]) for at in range(2))


def test_a_group_folder_works_where_its_group_has_no_id(tmp_path, monkeypatch):
    def chown(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    tmp_path.chmod(0o2770)
    monkeypatch.setattr(os, "chown", chown)
    assert len(runs.build(tmp_path)) == 5 and (tmp_path / "x").stat().st_mode & 0o070 == 0o070


def test_a_shard_file_is_opened_once_for_all_its_tiles(tmp_path, monkeypatch):
    store, opens, real = pf.create(tmp_path, {"case": range(20)}), [], os.open
    stage = pf.Stage(
        "s", per="case", fields={"x": pf.Field("case", {"n": 1 << 18}, "bfloat16")}, records_per_shard=20
    )
    monkeypatch.setattr(
        os, "open", lambda path, *rest, **more: opens.append(str(path)) or real(path, *rest, **more)
    )
    with store.writer(stage) as writer:
        for case in range(20):
            with writer.record(case=case) as record:
                record.put("x", noise(1 << 18))
    assert sum(path.endswith("x+c.0.0") for path in opens) == 2  # to make it, and to fill it


def test_macos_gets_a_full_sync(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, command: calls.append(command))
    monkeypatch.setattr(os, "fsync", None)
    runs.build(tmp_path)
    assert set(calls) == {51}


@pytest.mark.parametrize("options", [{}, {"compress": False}, {"keep_bits": 3}])
@pytest.mark.parametrize("shape", [(), (100,), (2, 700)])
def test_a_batch_of_small_cells_stores_what_single_puts_do(tmp_path, options, shape):
    axes = {f"axis{place}": size for place, size in enumerate(shape)}
    field = pf.Field(("case", "block"), axes, "bfloat16", round=True, keep_bits=options.get("keep_bits"))
    stage = pf.Stage("s", per="case", fields={"x": field, "y": field}, compress=options.get("compress", True))
    store, values = (
        pf.create(tmp_path, {"case": range(20), "block": [7, 3]}),
        noise((20, 2, *shape), "float32"),
    )
    with store.writer(stage) as writer:
        with at_once(writer):
            records = [writer.record(case=case) for case in range(20)]
        bad = values.copy()
        bad[0, 0] = np.inf
        with pytest.raises(pf.RefusedError, match="case=0, block=7: it holds NaN or Inf"):
            put_batch(records, "x", bad)
        put_batch(records, "x", values)
        for record, cells in zip(records, values, strict=True):
            with record:
                record.put("y", cells[0], block=7), record.put("y", cells[1], block=3)
    assert same_bits(store["x"].at().numpy(), store["y"].at().numpy())
    assert same_bits(np.asarray(zarr.open_array(tmp_path / "x")[:]).view(BF16), store["y"].at().numpy())
