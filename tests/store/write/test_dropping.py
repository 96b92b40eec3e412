"""Dropping stages and records: what is left, what is freed, and kills and readers on the way."""

import itertools
import shutil
import signal

import numpy as np
import pytest
import runs
import zarr
from faults import die, pause, stopped_at

import prefeat as pf
from prefeat.store.write.dropping import set_dropped

KEPT = pf.Stage("kept", per="case", fields={"k": pf.Field("case", {}, "int8")})
AGAIN = pf.Stage("s", per="case", fields={"x": pf.Field(("case", "step"), {"n": 1}, "float32")})


def fill(path):
    runs.build(path)
    with pf.open(path).writer(KEPT) as writer:
        for key in writer.missing():
            with writer.record(**key) as record:
                record.put("k", 7)


def drop(path):
    return pf.open(path).drop(stage="s")


def use_the_names_again(path):
    store = pf.create(path, {"step": ["only"]})
    with store.writer(AGAIN) as writer, writer.record(case="c1") as record:
        record.put("x", [0.5], step="only")


def assert_only_the_new_stage(path):
    store = pf.open(path)
    assert store.done("s") == [{"case": "c1"}] and store["x"].at(case="c1").numpy().tolist() == [[0.5]]
    assert store["k"].at().numpy().tolist() == [7] * 5 and runs.damage(path) == []
    group = zarr.open_group(path, mode="r", use_consolidated=False)
    assert sorted(group) == ["case", "commits", "k", "kept_status", "s_status", "step", "x"]
    assert np.isnan(group["x"][:]).sum() == 4


def test_a_dropped_stage_frees_its_files_and_its_names(tmp_path):
    fill(tmp_path)
    old = pf.open(tmp_path)
    view, writer = old["x"].at(case="c0"), old.writer(runs.STAGE)
    view.numpy()
    assert drop(tmp_path) == 5
    assert {name.split("/")[0] for name in runs.files(tmp_path)} == {
        "case",
        "commits",
        "k",
        "kept_status",
        "zarr.json",
    }
    assert not (tmp_path / "commits/s").exists() and list(pf.open(tmp_path).dimensions) == ["case"]
    use_the_names_again(tmp_path)
    for use in (view.numpy, lambda: runs.put(writer, "c0")):
        with pytest.raises(pf.LabelError, match="the stage 's' was dropped"):
            use()
    writer.close()
    assert old.done("s") == [{"case": "c1"}] and old["x"].at(case="c1").numpy().tolist() == [[0.5]]
    assert_only_the_new_stage(tmp_path)


@runs.strides(3)
def test_a_drop_that_is_killed_at_any_step_has_happened_or_not(scratch, stride):
    fill(scratch / "source")
    for step in itertools.count(0, stride):
        path = shutil.copytree(scratch / "source", scratch / str(step))
        killed = stopped_at(step, die, drop, path).result() == "killed"
        if "s" in pf.open(path).stages:
            assert len(runs.contents(path)) == 5
            drop(path)
        use_the_names_again(path)
        assert_only_the_new_stage(path)
        if not killed:
            assert step > 30
            break


@pytest.mark.parametrize("work", [drop, lambda path: runs.discard(path, ["c0"])], ids=["dropper", "writer"])
@runs.strides(5)
def test_a_paused_process_cannot_harm_the_stage_that_took_its_names(scratch, work, stride):
    fill(scratch / "source")
    for step in itertools.count(0, stride):
        path = shutil.copytree(scratch / "source", scratch / str(step))
        child = stopped_at(step, pause, work, path)
        paused = child.paused()
        if "s" in pf.open(path).stages:
            drop(path)
        use_the_names_again(path)
        child.send(signal.SIGCONT)
        try:
            child.result()
        except pf.PrefeatError as error:
            print(step, error)
        assert_only_the_new_stage(path)
        if not paused:
            assert step > 15
            break


def test_dropped_records_free_their_room_and_are_not_missing(tmp_path):
    fill(tmp_path)
    store = pf.open(tmp_path)
    before = store.info()["stages"]["s"]["stored_bytes"]
    assert store.drop(keys=[{"case": "c1"}]) == 2
    about = store.info()["stages"]
    assert about["s"]["stored_bytes"] < before
    assert (
        about["s"]["records"]
        == about["kept"]["records"]
        == {"total": 4, "done": 4, "failed": 0, "missing": 0}
    )
    assert runs.build(tmp_path) == [] and runs.zarr_contents(tmp_path) == dict.fromkeys(
        ["c0", "c2", "c3", "c4"], 1
    )
    runs.write(tmp_path, ["c1"], run=2)
    assert runs.contents(tmp_path)["c1"] == 2


def test_dropping_failures_and_wrong_keys(tmp_path):
    with runs.create(tmp_path, 2).writer(runs.STAGE) as writer:
        runs.put(writer, "c0")
        writer.record(case="c1").fail("no")
    store = pf.open(tmp_path)
    for keys in ([{"case": "c0"}, {"case": "nobody"}], [{"case": "c0"}, {}], [{"case": "c0", "step": 0}]):
        with pytest.raises(pf.UsageError):
            store.drop(keys=keys)
    with pytest.raises(pf.UsageError, match="say what to drop"):
        store.drop()
    assert store.drop(keys=[]) == 0 and store.drop(failed=True) == 1
    assert (store.failures(), store.done()) == ([], [{"case": "c0"}])


def test_dropping_failures_spares_a_record_that_is_built_meanwhile(tmp_path, monkeypatch):
    with runs.create(tmp_path, 2).writer(runs.STAGE) as writer:
        writer.record(case="c1").fail("no")

    def late(*arguments, **options):
        runs.write(tmp_path, ["c1"], run=2)
        set_dropped(*arguments, **options)

    monkeypatch.setattr("prefeat.store.write.dropping.set_dropped", late)
    pf.open(tmp_path).drop(failed=True)
    assert runs.contents(tmp_path) == {"c1": 2}
