import errno
import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import runs
import zarr
from distributed import Client
from faults import die, stopped_at
from stores import noise, write_cells

import prefeat as pf
from prefeat.cli import main
from prefeat.store.access import keep_table
from prefeat.store.check import cells as verify_cells, shard as verify_shard
from prefeat.store.storage.local import LocalFile, LocalStorage
from prefeat.store.write import encoder, record


@pytest.fixture
def path(tmp_path):
    runs.build(tmp_path / "store")
    return tmp_path / "store"


def keys(records):
    return sorted({bad.key["case"] for bad in records})


def snapshot(path):
    return {name: (path / name).read_bytes() for name in runs.files(path)}


def test_a_sound_store_is_left_as_it_is(path):
    before = snapshot(path)
    for options in [{}, {"repair": True, "clean": True}]:
        report = pf.verify(path, **options)
        assert (report.ok, report.state, report.dropped, report.staging) == (True, "sound", [], [])
        assert report.to_json()["stages"] == {"s": {"done": 5, "failed": 0, "missing": 0}}
    assert snapshot(path) == before


def test_the_command_lists_bad_records_and_repairs_just_those(path, capsys):
    runs.flip_record(path, "c1")
    assert main(["verify", str(path), "--partial", "--json"]) == 1
    reason = "has a tile that fails its checksum"
    assert json.loads(capsys.readouterr().out)["bad_records"] == [
        {"stage": "s", "field": "x", "key": {"case": "c1"}, "file": "x/c.0.0.0", "reason": reason}
    ]
    assert main(["verify", str(path), "--repair"]) == 0
    assert (
        "dropped 1 record(s), which the next build redoes:\n  field 'x' at case='c1'"
        in capsys.readouterr().out
    )
    assert sorted(runs.zarr_contents(path)) == ["c0", "c2", "c3", "c4"]
    assert main(["verify", str(path)]) == 1
    assert "is incomplete, but not damaged" in capsys.readouterr().out
    assert main(["verify", str(path), "--partial"]) == 0
    assert runs.build(path, run=2) == ["c1"]
    assert main(["verify", str(path)]) == 0


def test_failed_and_missing_records_are_incomplete(path):
    runs.discard(path, ["c0", "c4"])
    with pf.open(path).writer(runs.STAGE) as writer:
        writer.record(case="c0").fail("no")
    report = pf.verify(path)
    assert (report.ok, report.state, report.failed, report.missing) == (False, "incomplete", 1, 1)
    assert pf.verify(path, partial=True).ok


def test_an_open_store_does_not_hide_damage(path):
    store = pf.open(path)
    runs.run_of(store, "c3")
    (path / "y/c.1.0").unlink()
    assert keys(pf.verify(store).bad_records) == ["c3", "c4"]
    assert keys(pf.verify(store, repair=True).dropped) == ["c3", "c4"]
    assert runs.build(path, run=2) == ["c3", "c4"]
    assert runs.run_of(store, "c3") == 2


def test_every_way_to_lose_a_shard_in_one_store(tmp_path):
    runs.build(tmp_path, 15)
    runs.flip(tmp_path / "commits/s/0.1", 20)
    (tmp_path / "commits/s/1.1").unlink()
    os.truncate(tmp_path / "x/c.2.0.0", 10)
    (tmp_path / "s_status/c.3").unlink()
    shutil.rmtree(tmp_path / "case")
    report = pf.verify(tmp_path)
    assert keys(report.bad_records) == ["c6", "c7", "c8"]
    assert {"commits/s/0.1", "x/c.1.0.0", "s_status/c.3", "case/c.0"} < {bad.file for bad in report.bad_files}
    repaired = pf.verify(tmp_path, repair=True)
    assert (repaired.ok, repaired.missing, repaired.repaired) == (True, 9, report.bad_files)
    assert runs.build(tmp_path, 15) == runs.cases(9)
    assert pf.verify(tmp_path).ok
    assert len(runs.zarr_contents(tmp_path)) == 15


def test_a_write_through_zarr_is_a_change_from_outside(path):
    runs.create(path, 8)
    array = zarr.open_array(path / "x", mode="r+")
    array[0], array[7] = 9, 9
    array.attrs["note"] = "mine"
    report = pf.verify(path)
    assert keys(report.bad_records) == ["c0", "c1", "c2"]
    assert [bad.file for bad in report.bad_files] == ["x/zarr.json", "x/c.2.0.0"]
    assert all("from outside prefeat" in bad.reason for bad in [*report.bad_records, *report.bad_files])
    assert pf.verify(path, repair=True).ok
    assert not zarr.open_array(path / "x", mode="r")[7].any()


@pytest.mark.parametrize("batch_bytes", [1 << 23, 1 << 10])
def test_values_that_no_writer_would_take(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(verify_cells, "BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(encoder, "check_finite", lambda array: None)
    monkeypatch.setattr(record, "_as_array", lambda value, layout: np.asarray(value))
    big = {"text": "€" * 300_000, "doc": json.dumps(["€" * 300_000], ensure_ascii=False)}
    good = {"x": np.zeros((2, 700_000), np.float32), "free": np.full(1, np.nan, np.float32)}
    good |= {name: np.frombuffer(text.encode(), np.uint8) for name, text in big.items()}
    infinite = good["x"].copy()
    infinite[1, -1] = np.inf
    bad = [
        {},
        {"x": infinite},
        {"text": good["text"][:-1]},
        {"doc": good["doc"][:-1]},
        {"text": good["text"][:0]},
    ]
    fields = {
        "x": pf.Field("case", {"a": pf.Ragged(3), "b": 700_000}, "float32"),
        "free": pf.Field("case", {"c": 1}, "float32", finite=False),
        "text": pf.Field("case", dtype="text"),
        "doc": pf.Field("case", dtype="json"),
    }
    store = pf.create(tmp_path, {"case": range(5)})
    with store.writer(pf.Stage("s", per="case", fields=fields, records_per_shard=5)) as writer:
        for case, changed in enumerate(bad):
            with writer.record(case=case) as cells:
                for name, value in (good | changed).items():
                    cells.put(name, value)
    assert [(bad.key["case"], bad.field, bad.reason) for bad in pf.verify(store).bad_records] == [
        (1, "x", "holds NaN or Inf"),
        (2, "text", "holds a cell that is not text"),
        (3, "doc", "holds a cell that is not json"),
    ]


@pytest.mark.parametrize("per", [("case", "action"), ("action",), ()])
def test_any_order_of_dimensions_with_skipped_cells(tmp_path, monkeypatch, per):
    monkeypatch.setattr(verify_cells, "BATCH_BYTES", 100)
    store = pf.create(tmp_path, {"step": range(3), "action": ["u", "v"], "case": range(3)})
    field = pf.Field(("step", "action", "case"), {"n": pf.Ragged(9)}, "int64")
    inner = store.keys(**{dim: ... for dim in field.dims if dim not in per})
    with store.writer(pf.Stage("s", per=per, fields={"x": field}, compress=False)) as writer:
        for key in writer.missing():
            with writer.record(**key) as cells:
                cells.skip("x", **inner[0])
                for labels in inner[1:]:
                    marked = {**key, **labels} == {"step": 2, "action": "v", "case": 1}
                    cells.put("x", [0x1122334455 if marked else 0] * (1 + labels["step"]), **labels)
    assert pf.verify(store).ok
    for file in (tmp_path / "x").glob("c.*"):
        if (offset := file.read_bytes().find(bytes.fromhex("5544332211"))) >= 0:
            runs.flip(file, offset)
    expected = {dim: {"case": 1, "action": "v"}[dim] for dim in per}
    assert [bad.key for bad in pf.verify(store, repair=True).dropped] == [expected]


def test_a_large_cell_is_streamed(tmp_path):
    cell = np.tile(noise(1 << 20), 48)
    store = write_cells(tmp_path, [cell], {"n": len(cell)}, compress=False)
    pf.verify(store)
    runs.flip(tmp_path / "x/c.0.0", cell.nbytes - 1)
    tracemalloc.start()
    report = pf.verify(store)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(report.bad_records) == 1
    assert peak < cell.nbytes / 4


def test_small_cells_are_read_in_batches(tmp_path, monkeypatch):
    store = write_cells(tmp_path, [np.float32([n]) for n in range(2000)], {"n": 1}, records_per_shard=1000)
    reads, real = [], verify_cells._read
    monkeypatch.setattr(verify_cells, "_read", lambda view: reads.append(view) or real(view))
    assert pf.verify(store).ok
    assert len(reads) == 2


def test_an_io_error_drops_nothing(path, monkeypatch):
    runs.flip_record(path, "c1")
    before, real, sick = snapshot(path), LocalFile.read_into, os.stat(path / "y/c.0.0").st_ino

    def read_into(self, buffers, offset):
        if os.fstat(self.descriptor).st_ino == sick and not offset:
            raise OSError(errno.EIO, "Input/output error")
        return real(self, buffers, offset)

    monkeypatch.setattr(LocalFile, "read_into", read_into)
    monkeypatch.setattr("prefeat.store.read.plan.LocalFile", type(None), raising=False)
    report = pf.verify(path, repair=True)
    assert (report.ok, report.dropped, [bad.file for bad in report.unreadable]) == (False, [], ["y/c.0.0"])
    assert snapshot(path) == before


def test_a_file_that_seems_gone_for_a_moment_is_not_dropped(path, monkeypatch):
    misses, real = iter([True] * 3), LocalStorage.open
    monkeypatch.setattr(
        LocalStorage,
        "open",
        lambda self, at, size: None if "c.0.0.0" in at and next(misses, 0) else real(self, at, size),
    )
    assert pf.verify(path, repair=True).state == "sound"
    assert next(misses, None) is None


def test_a_record_that_was_rewritten_since_its_check_stays(path, monkeypatch):
    runs.flip_record(path, "c1")
    real = verify_shard._mend

    def mend(check):
        runs.discard(path, ["c1"])
        runs.write(path, ["c1"], run=2)
        real(check)

    monkeypatch.setattr(verify_shard, "_mend", mend)
    report = pf.verify(path, repair=True)
    assert (report.state, report.dropped, runs.contents(path)["c1"]) == ("sound", [], 2)


def test_unsettled_commits_and_abandoned_staging(path):
    runs.discard(path, ["c0", "c3"])
    assert stopped_at(1, die, runs.write, path, ["c3"], names=["link"]).result() == "killed"
    assert stopped_at(2, die, runs.write, path, ["c0"], names=["rename"]).result() == "killed"
    report = pf.verify(path, partial=True)
    assert (report.ok, report.unsettled, len(report.staging)) == (True, ["commits/s/0.3"], 1)
    cleaned = pf.verify(path, clean=True)
    assert (cleaned.cleaned, cleaned.unsettled, runs.staging(path)) == (report.staging, [], [])
    assert sorted(runs.zarr_contents(path)) == ["c0", "c1", "c2", "c4"]


def test_a_lost_table_is_dropped_and_lost_labels_are_an_error(path):
    store = pf.open(path)
    keep_table(store, "s", {"case": runs.cases(5), "prompt": list("abcde")})
    for file in path.glob("commits/_tables/*/*"):
        file.unlink()
    assert "lost the input table" in str(pf.verify(path))
    assert pf.verify(path, repair=True).state == "sound"
    assert dict(store.table()) == {}
    shutil.rmtree(path / "commits/_lists")
    with pytest.raises(pf.DamageError, match=r"_lists.*both copies"):
        pf.verify(path, repair=True)


def test_on_a_cluster(path, capsys):
    runs.flip_record(path, "c4")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    options["worker_dashboard_address"] = "127.0.0.1:0"
    with Client(
        processes=False, n_workers=1, scheduler_kwargs={"dashboard": options.pop("dashboard")}, **options
    ) as client:
        assert keys(pf.verify(path, client=client).bad_records) == ["c4"]
        assert main(["verify", str(path), "--repair", "--scheduler", client.scheduler.address]) == 0
    assert "case='c4'" in capsys.readouterr().out
    assert len(runs.contents(path)) == 4
