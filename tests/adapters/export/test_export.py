"""Exports as their own libraries read them, and their way back into a store."""

import errno
import itertools
import json
import os
import tracemalloc

import h5py
import numpy as np
import pytest
import runs
from faults import at_step, die, hooked, stopped_at
from imports import assert_lines, command, cut
from safetensors import SafetensorError
from safetensors.torch import load_file
from stores import BF16, noise, same_bits, write_cells

import prefeat as pf
from prefeat.adapters.export import fields as exporting
from prefeat.adapters.export.fields import export
from prefeat.adapters.importing import import_files
from prefeat.common.arrays import from_torch
from prefeat.store.access import keep_table
from prefeat.store.schema.dtypes import ENCODED

CASES, STEPS = ["a/b", "..", "c.1", "é", "0:2"], [10, 0, 5]
BUILT = ["a/b", "..", "0:2"]
STAGE = pf.Stage(
    "main",
    per="case",
    contract={"model": "m", "steps": 3},
    fields={
        "hidden": pf.Field(("case", "step"), {"token": 3, "width": 4}, "bfloat16"),
        "turned": pf.Field(("step", "case"), {}, "uint64"),
        "rows": pf.Field(("case", "step"), {"row": pf.Ragged(9), "width": 4}, "float16"),
        "grid": pf.Field("case", {"two": 2, "y": pf.Ragged(5), "x": pf.Ragged(5)}, "bfloat16"),
        "nothing": pf.Field("case", {"none": 0}, "bool"),
        "caption": pf.Field("case", dtype="text"),
        "extra": pf.Field(("case", "step"), dtype="json"),
        "video": pf.Field("case", dtype="bytes"),
    },
)
WHOLE = pf.Stage("whole", per=(), fields={"mean": pf.Field((), {"width": 4}, "float64")}, compress=False)
PAIRS = pf.Stage("pairs", per=("step", "case"), fields={"score": pf.Field(("case", "step"), {}, "float32")})

both_formats = pytest.mark.parametrize("suffix", [".safetensors", ".h5"])


def cell(name, case, step=0):
    at = CASES.index(case) * 3 + STEPS.index(step)
    return {
        "hidden": noise((3, 4), seed=at),
        "turned": np.uint64(2**64 - 1 - at),
        "rows": noise((at % 4, 4), "float16", at),
        "grid": noise((2, at % 5, 1 + at % 4), seed=at),
        "nothing": np.zeros(0, bool),
        "caption": "naïve\0" * (at % 4),
        "extra": {"z": [at, float("-inf")], "a": None},
        "video": bytes(range(at)),
    }[name]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Three cases are built, one has failed and one is missing. Step 5 of the first case is skipped."""
    store = pf.create(tmp_path_factory.mktemp("export") / "s.zarr", {"case": CASES, "step": STEPS})
    with store.writer(STAGE, inputs=lambda case: case) as writer:
        writer.record(case="c.1").fail("no good")
        for case in BUILT:
            with writer.record(case=case) as record:
                for name, field in STAGE.fields.items():
                    for at in [{"step": step} for step in STEPS] if "step" in field.dims else [{}]:
                        if (case, at) == ("a/b", {"step": 5}):
                            record.skip(name, **at)
                        else:
                            record.put(name, cell(name, case, **at), **at)
    keep_table(store, "main", {"case": CASES, "prompt": [f"<{case}>" for case in CASES]})
    with store.writer(WHOLE) as writer, writer.record() as record:
        record.put("mean", noise(4, "float64"))
    with store.writer(PAIRS) as writer, writer.record(case="é", step=5) as record:
        record.put("score", np.float32(-0.0))
    return store


def read_file(path):
    if path.suffix == ".safetensors":
        return {name: from_torch(tensor) for name, tensor in load_file(path).items()}
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def assert_same_cells(found, expected):
    for name in found:
        dims = found[name].dims
        for labels in itertools.product(*(found.dimensions[dim] for dim in dims)):
            ours, theirs = (x[name].at(**dict(zip(dims, labels, strict=True))) for x in (found, expected))
            assert ours.present() == theirs.present(), (name, labels)
            if ours.present():
                assert same_bits(ours.numpy(), theirs.numpy()), (name, labels)
                assert found[name].declared.dtype not in ENCODED or ours.value() == theirs.value()


@both_formats
@pytest.mark.parametrize("group_cells", [2, 4096])
def test_the_round_trip_is_exact(store, tmp_path, suffix, group_cells, capsys, monkeypatch):
    monkeypatch.setattr(exporting, "_GROUP_CELLS", group_cells)
    file, target = tmp_path / f"out{suffix}", tmp_path / "back.zarr"
    code, result = command(capsys, "export", store.location, file)
    assert (code, result["stages"]["main"]) == (0, {"records": 3, "not_built": 2})
    assert os.listdir(tmp_path) == [file.name] and result["bytes"] == file.stat().st_size
    assert command(capsys, "import", file, target)[0] == 0
    back = pf.open(target)
    assert back.dimensions == store.dimensions and dict(back.table("main")) == dict(store.table("main"))
    assert [x.to_json() for x in back.stages.values()] == [x.to_json() for x in store.stages.values()]
    assert_same_cells(back, store)
    with back.writer(STAGE, inputs=lambda case: case) as writer:  # records are still bound to their inputs
        assert writer.missing() == [{"case": "c.1"}, {"case": "é"}]
    with pytest.raises(pf.StaleError):
        back.writer(STAGE, inputs=lambda case: "other")
    assert import_files(file, target).stages["main"] == {"imported": 0, "kept": 3, "left_out": 0}


@both_formats
def test_other_libraries_read_a_selection(store, tmp_path, suffix):
    file, cases, steps = tmp_path / f"out{suffix}", ["0:2", "a/b"], [5, 10]
    export(store, file, fields=["hidden", "rows"], select={"case": cases, "step": steps})
    arrays = read_file(file)
    about = json.loads(arrays["_about"].tobytes())
    assert about["dimensions"] == {"case": cases, "step": steps}
    assert about["stages"]["main"]["keys"] == [["0:2"], ["a/b"]]
    assert about["stages"]["main"]["stage"]["contract"] == STAGE.contract
    assert about["stages"]["main"]["table"]["prompt"] == ["<a/b>", "<0:2>"]
    assert {name for name in arrays if name[0] != "_"} == {"hidden", "rows"}
    assert arrays["_present/hidden"].tolist() == [[True, True], [False, True]]
    hidden = np.array([[cell("hidden", case, step) for step in steps] for case in cases])
    hidden[1, 0] = 0
    assert same_bits(arrays["hidden"], hidden.astype("float32" if suffix == ".h5" else BF16))
    assert arrays["_lengths/rows"].tolist() == [[[2], [0]], [[0], [0]]]
    assert arrays["_offsets/rows"].tolist() == [0, 2, 2, 2, 2]
    assert same_bits(arrays["rows"], cell("rows", "0:2", 5))
    assert import_files(file, tmp_path / "back.zarr").ok
    assert_same_cells(pf.open(tmp_path / "back.zarr"), store)


@both_formats
def test_a_stage_of_which_nothing_is_chosen_comes_back_empty(store, tmp_path, suffix):
    export(store, file := tmp_path / f"none{suffix}", fields=["score", "rows"], select={"case": BUILT})
    report = import_files(file, tmp_path / "back.zarr")
    assert report.ok and [x["imported"] for x in report.stages.values()] == [0, 3]


def test_every_bf16_value_is_widened_exactly_and_comes_back(tmp_path):
    bits = np.arange(1 << 16, dtype=np.uint16)
    store = write_cells(tmp_path / "s.zarr", [bits.view(BF16)], {"n": len(bits)}, finite=False)
    export(store, file := tmp_path / "out.h5")
    assert same_bits(read_file(file)["x"].view(np.uint32), bits[None].astype(np.uint32) * 65536)
    import_files(file, tmp_path / "back.zarr")
    assert same_bits(pf.open(tmp_path / "back.zarr")["x"].at(case=0).numpy(), bits.view(BF16))


def test_an_edited_export_replaces_records_only_on_request_and_loses_none(tmp_path):
    fields = {name: pf.Field("case", {"n": 2}, "bfloat16") for name in "xy"}
    stage, store = (
        pf.Stage("s", per="case", fields=fields),
        pf.create(tmp_path / "s.zarr", {"case": range(3)}),
    )
    with store.writer(stage, inputs=lambda case: case) as writer:
        for case in range(3):
            with writer.record(case=case) as record:
                record.put("x", [1, 1])
                record.put("y", [1, 1])
    export(store, file := tmp_path / "out.h5")
    with h5py.File(file, "r+") as opened:
        opened["x"][:2], opened["y"][1] = 2, 1.001
    assert_lines(
        import_files(file, store.location).problems, ("case=0", "--refresh"), ("case=1", "--refresh")
    )
    report = import_files(file, store.location, refresh=True)
    assert_lines(report.problems, ("case=1", "cannot hold exactly", "keeps the record"))
    assert store["x"].at().numpy().tolist() == [[2, 2], [1, 1], [1, 1]]
    with store.writer(stage, inputs=lambda case: case) as writer:
        assert writer.missing() == []


@both_formats
def test_a_cut_export_is_refused(store, tmp_path, suffix):
    export(store, file := tmp_path / f"out{suffix}")
    cut(file)
    with pytest.raises(pf.InputError, match="truncated"):
        import_files(file, tmp_path / "back.zarr")
    assert os.listdir(tmp_path) == [file.name]


def test_selecting_on_the_command_line(store, tmp_path, capsys):
    choices = ["--select", "case=0:2", "--select", "case=a/b", "--select", "step=0:6", "--select", "step=5"]
    assert command(capsys, "export", store.location, tmp_path / "a.h5", "--field", "turned", *choices)[0] == 0
    about = json.loads(read_file(tmp_path / "a.h5")["_about"].tobytes())
    assert about["dimensions"] == {"case": ["0:2", "a/b"], "step": [0, 5]}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.pt", [], "cannot tell the format"),
        ("absent/out.h5", [], "a folder that exists"),
        ("out.h5", ["--field", "other"], "no field 'other'"),
        ("out.h5", ["--select", "case=z"], "no case='z'"),
        ("out.h5", ["--select", "case"], "a dimension and a label"),
        ("out.h5", ["--select", "step=20:30"], "no label of 'step'"),
        ("out.h5", ["--field", "caption", "--select", "step=0"], "cannot select by 'step'"),
        ("out.h5", ["--field", "caption", "--select", "case=é"], "none of the chosen records"),
        ("out.h5", ["--field", "caption", "--select", "case=..", "--select", "case=é"], "'é' of stage"),
    ],
)
def test_a_wrong_choice_writes_nothing(store, tmp_path, capsys, name, options, message):
    code, result = command(capsys, "export", store.location, tmp_path / name, *options)
    assert code == 1 and message in result["message"] and os.listdir(tmp_path) == []


@pytest.mark.parametrize("has_links", [True, False])
def test_no_file_is_overwritten_unasked(store, tmp_path, has_links):
    def link(*_):
        if not has_links:
            raise OSError(errno.EPERM, "Operation not permitted")

    file = tmp_path / "out.h5"
    with hooked(link, ["link"]):
        with (
            at_step(0, lambda: file.write_text("theirs"), ["fsync"]),
            pytest.raises(pf.UsageError, match="exists"),
        ):
            export(store, file)
        with pytest.raises(pf.UsageError, match="--overwrite"):
            export(store, file)
        assert file.read_text() == "theirs" and os.listdir(tmp_path) == ["out.h5"]
        export(store, file, overwrite=True)
        export(store, tmp_path / "new.h5")
    assert read_file(file).keys() == read_file(tmp_path / "new.h5").keys()


@both_formats
def test_a_full_disk_leaves_the_old_file_and_nothing_else(store, tmp_path, suffix):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    (file := tmp_path / f"out{suffix}").write_text("old")
    with at_step(0, fill, ["fsync"]), pytest.raises(pf.StorageError, match="No space"):
        export(store, file, overwrite=True)
    assert os.listdir(tmp_path) == [file.name] and file.read_text() == "old"


@both_formats
def test_a_kill_leaves_nothing_that_opens(store, tmp_path, suffix):
    file = tmp_path / f"out{suffix}"
    assert stopped_at(0, die, export, store, file, names=["fsync"]).result() == "killed"
    (left,) = tmp_path.iterdir()
    assert left.suffix == ".partial"
    with pytest.raises((OSError, SafetensorError)):
        read_file(left.rename(file))


def test_a_damaged_store_gives_no_file(tmp_path):
    runs.build(path := tmp_path / "s.zarr")
    runs.flip_record(path, "c4")
    with pytest.raises(pf.DamageError, match="c4"):
        export(pf.open(path), tmp_path / "out.h5")
    assert os.listdir(tmp_path) == ["s.zarr"]


def test_two_versions_of_a_record_are_never_mixed(tmp_path, monkeypatch):
    runs.build(path := tmp_path / "s.zarr")
    values = exporting._Column.values

    def rewrite_between_fields(column):
        yield from values(column)
        runs.discard(path, ["c1"])
        runs.write(path, ["c1"], run=301)  # the same lengths as before

    monkeypatch.setattr(exporting._Column, "values", rewrite_between_fields)
    with pytest.raises(pf.StorageError, match="'c1' was replaced"):
        export(pf.open(path), tmp_path / "out.safetensors")
    assert os.listdir(tmp_path) == ["s.zarr"]


@both_formats
def test_memory_stays_far_below_the_size_of_the_export(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(exporting, "_GROUP_BYTES", 1 << 19)
    cells = [noise(1 << 17)] * 96
    store = write_cells(tmp_path / "s.zarr", cells, {"n": pf.Ragged(1 << 17)}, compress=False)
    tracemalloc.start()
    try:
        export(store, tmp_path / f"out{suffix}")
        assert tracemalloc.get_traced_memory()[1] < sum(x.nbytes for x in cells) / 4
    finally:
        tracemalloc.stop()
    assert same_bits(read_file(tmp_path / f"out{suffix}")["x"].astype(BF16), np.concatenate(cells))


def test_an_export_that_was_compressed_since_still_comes_back(store, tmp_path):
    export(store, file := tmp_path / "out.h5")
    with h5py.File(packed := tmp_path / "packed.h5", "w") as opened:
        for name, array in read_file(file).items():
            opened.create_dataset(name, data=array, compression="gzip" if array.size else None)
    assert import_files(packed, tmp_path / "back.zarr").ok
    assert_same_cells(pf.open(tmp_path / "back.zarr"), store)


def test_an_export_is_not_written_into_its_store(store):
    with pytest.raises(pf.UsageError, match="inside the store"):
        export(store, f"{store.location}/all.safetensors")


def prompted(path, prompts, values, stages=("s",)):
    """A store whose records are bound to these prompts, which are also its tables."""
    store = pf.create(path, {"case": range(len(prompts))})
    for name in stages:
        stage = pf.Stage(name, per="case", fields={f"{name}_x": pf.Field("case", {}, "int64")})
        with store.writer(stage, inputs=dict(enumerate(prompts))) as writer:
            for key in writer.missing():
                with writer.record(**key) as record:
                    record.put(f"{name}_x", values[key["case"]])
        keep_table(store, name, {"case": list(range(len(prompts))), "prompt": prompts})
    return store


def test_an_imported_row_stays_beside_its_record(tmp_path):
    store = prompted(tmp_path / "old.zarr", ["a", "b", "c"], [0, 1, 2])
    export(prompted(tmp_path / "new.zarr", ["a", "B", "C"], [0, 1, 9]), file := tmp_path / "new.h5")

    def rows():
        return list(zip(pf.open(store.location).table()["prompt"], store["s_x"].at().numpy(), strict=True))

    assert_lines(import_files(file, store.location).problems, ("case=1", "its input"), ("case=2",))
    assert rows() == [("a", 0), ("b", 1), ("c", 2)]

    def stop_at_the_shard(_, paths):
        if "commits/s/" in str(paths[1]):
            raise OSError(errno.ENOSPC, "full")

    with hooked(stop_at_the_shard, ["link"]), pytest.raises(pf.StorageError):
        import_files(file, store.location, refresh=True)
    assert rows() == [("a", 0), ("b", 1), ("c", 2)]
    assert import_files(file, store.location, refresh=True).ok
    store = pf.open(store.location)
    assert rows() == [("a", 0), ("B", 1), ("C", 9)]


def test_stages_that_read_different_inputs_are_not_exported_together(tmp_path):
    prompted(tmp_path / "s.zarr", ["a", "b"], [0, 1])
    store = prompted(tmp_path / "s.zarr", ["a", "edited"], [0, 1], stages=["t"])
    with pytest.raises(pf.StaleError, match="case=1"):
        export(store, tmp_path / "both.h5")
    assert export(store, tmp_path / "both.h5", select={"case": 0})["stages"]["t"]["records"] == 1


def test_a_dropped_record_is_not_counted_as_not_built(tmp_path):
    store = prompted(tmp_path / "s.zarr", ["a", "b"], [0, 1])
    store.drop(keys=[{"case": 0}])
    assert export(store, tmp_path / "out.h5")["stages"] == {"s": {"records": 1, "not_built": 0}}
