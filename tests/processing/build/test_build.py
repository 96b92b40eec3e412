"""What a build does and skips, in this process."""

import inspect
import linecache
import os
import re
import shutil
import threading

import numpy as np
import pytest
from teachers import Leaky, OfFiles, Scripted, assert_holds, build_here as build, rows, value_of

import prefeat as pf
from prefeat.processing.build import devices
from prefeat.processing.build.estimate import dry_run
from prefeat.processing.build.recompute import recompute


def reasons(report):
    return {key["case"]: reason for key, reason in report.failures}


def test_one_load_and_full_batches(path, new):
    teacher = new(batch_size=3)
    report = build(path, teacher, rows(100))
    assert (report.ok, report.built, report.raw_bytes) == (True, 100, 1600)
    assert len(teacher.logged("load")) == 1
    assert list(map(len, teacher.logged("batch"))) == [3] * 33 + [1]
    assert_holds(path, rows(100))
    assert pf.verify(path).ok


def test_rows_of_like_length_share_a_batch_and_are_prepared_ahead(path, tmp_path):
    prepared = {f"c{n}": threading.Event() for n in range(4)}

    class Ahead(Scripted):
        def length(self, row):
            return len(row["text"])

        def prepare(self, row):
            prepared[row["case"]].set()
            return row

        def extract(self, batch, records):
            assert threading.current_thread() is threading.main_thread()
            assert all(event.wait(60) for event in prepared.values())
            super().extract(batch, records)

    teacher = Ahead(tmp_path / "diary", batch_size=2)
    assert build(path, teacher, rows(4, c0="a", c2="b")).ok
    assert teacher.logged("batch") == [["c0", "c2"], ["c1", "c3"]]


def test_a_rerun_does_only_what_is_missing(path, new, monkeypatch):
    store = build(path, new(), rows(10)).store
    with store.writer(store.stages["s"]) as writer:
        writer.discard([{"case": "c2"}, {"case": "c9"}])
    report = build(path, teacher := new(), rows(10))
    assert (teacher.seen(), report.already_done) == (["c2", "c9"], 8)
    assert_holds(path, rows(10))

    monkeypatch.setattr("prefeat.processing.cluster.clients.local_cluster", None)
    report = pf.build(path, teacher := new(), rows(10))
    assert str(report) == "nothing to do: all 10 records of stage 's' are built"
    assert not teacher.logged("load")


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_record_fails_alone_and_is_tried_again(path, new, batch_size):
    bad = {"c1": "raise", "c3": "unreadable", "c4": "nan", "c8": "forget", "c13": "decline"}
    inputs = rows(16, **bad, c15="no length")
    report = build(path, new(batch_size=batch_size), inputs)
    found = reasons(report)
    assert (report.ok, report.built, list(found)) == (False, 11, list(bad))
    line = re.fullmatch(r"ZeroDivisionError: by design \(teachers.py, line (\d+)\)", found["c1"])[1]
    assert "ZeroDivisionError" in linecache.getline(inspect.getfile(Scripted), int(line))
    assert found["c3"] == "cannot read it"
    assert "'x'" in found["c4"] and "missing" in found["c8"] and found["c13"] == "declined"
    assert pf.open(path).failures() == report.failures
    assert_holds(path, [row for row in inputs if row["case"] not in bad])

    assert build(path, teacher := new(), rows(16, c15="no length")).ok
    assert (teacher.seen(), pf.open(path).failures()) == (list(bad), [])


def test_a_build_whose_first_records_all_fail_stops_and_the_next_goes_past_them(path, new):
    inputs = rows(60, **{f"c{n}": "raise" for n in range(15)})
    report = build(path, new(), inputs)
    assert (len(report.failures), report.not_tried, report.ok) == (10, 50, False)
    assert "stopped early" in str(report)
    report = build(path, new(), inputs)
    assert (report.built, len(report.failures), report.not_tried) == (45, 15, 0)


def test_failures_after_a_success_stop_nothing(path, new):
    report = build(path, new(), rows(40, **{f"c{n}": "raise" for n in range(1, 39)}))
    assert (report.built, len(report.failures), report.not_tried) == (2, 38, 0)


def test_a_record_that_does_not_fit_alone_fails(path, new):
    report = build(path, new(batch_size=2, fits=0), rows(2))
    assert ["out of memory" in reason for _, reason in report.failures] == [True, True]


def test_a_lost_gpu_stops_the_build_and_fails_no_record(path, new):
    with pytest.raises(pf.PrefeatError, match=r"(?s)CUBLAS.*c5"):
        build(path, new(), rows(9, c5="gpu fault"))
    assert_holds(path, rows(5))
    assert not pf.open(path).failures()


def test_further_dimensions_are_crossed_with_the_rows(path):
    class Crossed(pf.Teacher):
        dimensions = {"action": [5, 7], "step": range(2)}  # noqa: RUF012
        fields = {"x": pf.Field(("case", "action", "step"), {}, "int32")}  # noqa: RUF012
        stage = pf.Stage("s", per=("case", "action"), fields=fields)

        def extract(self, batch, records):
            for step in range(2):
                records[0].put("x", 100 * batch[0]["case"] + 10 * batch[0]["action"] + step, step=step)

    assert build(path, Crossed(), [{"case": 1}, {"case": 2}]).built == 4
    assert build(path, Crossed(), [{"case": "3", "action": "7"}]).built == 1
    assert build(path, Crossed(), None).built == 1
    expected = np.add.outer(np.add.outer([100, 200, 300], [50, 70]), [0, 1])
    np.testing.assert_array_equal(pf.open(path)["x"].at().numpy(), expected)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "abc":
        (tmp_path / "in" / f"{name}.txt").write_text(name * 5)
    return tmp_path / "in"


def test_an_edited_file_of_the_same_name_size_and_time_is_stale(path, new, folder, monkeypatch):
    monkeypatch.setattr("prefeat.common.fingerprints._SETTLED_NS", 0)  # so that its hash is remembered
    build(path, new(OfFiles), folder)
    before = (folder / "b.txt").stat()
    (folder / "b.txt").write_text("BBBBB")
    os.utime(folder / "b.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "d.txt").write_text("new")
    with pytest.raises(pf.StaleError, match=r"(?s)^1 record.*b\.txt.*--refresh"):
        build(path, new(OfFiles), folder)
    assert len(pf.open(path).dimensions["case"]) == 3

    assert build(path, teacher := new(OfFiles), folder, refresh=True).already_done == 2
    assert teacher.seen() == ["b.txt", "d.txt"]
    assert_holds(path, [{"case": file.name, "text": file.read_text()} for file in folder.iterdir()])


def test_copies_of_the_inputs_and_the_store_rebuild_nothing(path, new, folder, tmp_path):
    build(path, new(OfFiles), folder)
    inputs, store = (shutil.copytree(x, f"{x}-copy", copy_function=shutil.copy) for x in (folder, path))
    assert build(store, new(OfFiles), inputs).already_done == 3


def test_a_store_among_the_inputs_is_no_input(new, folder):
    build(folder / "out/store", new(OfFiles), folder)
    assert build(folder / "out/store", new(OfFiles), folder).store.dimensions["case"] == [
        "a.txt",
        "b.txt",
        "c.txt",
    ]


def test_a_file_that_changes_under_the_teacher_fails(path, new, folder):
    class Racing(OfFiles):
        def extract(self, batch, records):
            if batch[0]["case"] == "b.txt":
                (folder / "b.txt").write_text("longer than before")
            super().extract(batch, records)

    assert reasons(build(path, new(Racing), folder)) == {
        "b.txt": "its input file changed while the teacher ran"
    }


def test_order_and_unread_columns_rebuild_nothing_and_new_rows_append(path, new):
    build(path, new(), [row | {"note": "old"} for row in rows(6)])
    report = build(path, teacher := new(), [row | {"note": "new"} for row in reversed(rows(8))])
    assert (teacher.seen(), report.already_done) == (["c7", "c6"], 6)
    assert pf.open(path).dimensions["case"] == ["c0", "c1", "c2", "c3", "c4", "c5", "c7", "c6"]
    assert build(path, new(), rows(2), append=True).already_done == 2
    assert_holds(path, rows(8))


def test_a_refresh_that_fails_drops_the_stale_record(path, new):
    build(path, new(), rows(3))
    assert list(reasons(build(path, new(), rows(3, c2="raise"), refresh=True))) == ["c2"]
    assert_holds(path, rows(2))


def test_a_refresh_that_the_teacher_abandons_is_not_reported_as_built(path, new):
    build(path, new(), rows(3))
    report = build(path, new(), rows(3, c1="abandon", c2="edited"), refresh=True)
    assert (report.built, list(reasons(report))) == (1, ["c1"])
    assert_holds(path, rows(3, c2="edited"))


def test_another_contract_is_refused_with_the_difference(path, new):
    build(path, new(), rows(2))
    with pytest.raises(pf.ContractError, match=r"version.*1.*2"):
        build(path, new(version=2), rows(3), refresh=True)
    assert pf.open(path).dimensions["case"] == ["c0", "c1"]


@pytest.mark.parametrize(("count", "parts"), [(2, 3), (50, 3), (203, 4)])
def test_parts_that_start_at_different_times_cover_everything_once(path, new, count, parts):
    teacher, random = new(), np.random.default_rng(0)
    for index in random.permutation(parts).tolist():
        shuffled = [rows(count)[at] for at in random.permutation(count)]
        report = build(path, teacher, shuffled, part=(index, parts))
        assert report.already_done == 0 and abs(report.built - count / parts) <= 4
    assert sorted(teacher.seen()) == sorted(row["case"] for row in rows(count))
    assert_holds(path, rows(count))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "workers"),
        ({"workers": 1, "client": "tcp://127.0.0.1:1"}, "cannot be given with"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": 5, "workers": 0}, "workers cannot be 0"),
        ({"gpus_per_worker": 2, "device": "cpu"}, "several GPUs"),
        ({"part": (2, 2)}, "part"),
        ({"inputs": None}, "needs inputs"),
        ({"teacher": Scripted}, "instance"),
        ({"teacher": Scripted("unused", batch_size=0)}, "batch_size"),
        ({"store": "memory://store"}, "prefeat copy"),
    ],
)
def test_wrong_calls_leave_no_store(path, new, options, message):
    with pytest.raises(pf.UsageError, match=message):
        pf.build(**{"store": path, "teacher": new(), "inputs": rows(2)} | options)
    assert not path.exists()


def test_a_teacher_that_cannot_load_fails_no_record(path, new):
    class Broken(Scripted):
        def load(self, device):
            raise KeyError("weights")

    with pytest.raises(pf.UsageError, match="could not be loaded on cpu: KeyError"):
        build(path, new(Broken), rows(2), device="cpu")
    assert not path.exists()


def test_a_dry_run_writes_nothing_and_predicts_the_build(path, new):
    teacher = new(width=50_000)
    estimate = dry_run(path, teacher, rows(40))
    assert (estimate.ok, estimate.records, len(teacher.seen()), path.exists()) == (True, 40, 4, False)
    stage = build(path, teacher, rows(40)).store.info()["stages"]["s"]
    assert estimate.raw_bytes == stage["raw_bytes"]
    assert estimate.stored_bytes == pytest.approx(stage["stored_bytes"], rel=0.05)
    shard_files = [*path.glob("x/c.*"), *path.glob("s_status/c.*"), *path.glob("commits/s/*")]
    assert estimate.files == len(shard_files)
    assert [dry_run(path, teacher, rows(count)).records for count in (40, 45)] == [0, 5]


def test_a_dry_run_predicts_each_rounding(path, new):
    estimate = dry_run(path, teacher := new(width=50_000), rows(20))
    (three,) = [x for x in estimate.roundings if x.keep_bits == 3]
    teacher.stage = teacher.stage.replace(fields={"x": teacher.stage.fields["x"].replace(keep_bits=3)})
    store, exact = build(path, teacher, rows(20)).store, value_of("text 0", 50_000)
    assert three.stored_bytes == pytest.approx(store.info()["stages"]["s"]["stored_bytes"], rel=0.05)
    error = np.linalg.norm(store["x"].at(case="c0").numpy() - exact) / np.linalg.norm(exact)
    assert three.error == pytest.approx(error, rel=0.05) and "--keep-bits 3, off by 2." in str(estimate)


def test_the_report_has_what_the_inputs_have_to_say(path, new, capsys):
    inputs = pf.Inputs(rows(3, c1=None), skip_invalid=True)
    report = pf.build(path, new(), inputs, workers=0)
    assert report.built == 2 and len(report.to_json()["invalid"]) == 1
    assert report.notes[0] in str(report) and report.notes[0] in capsys.readouterr().err


def test_a_dry_run_reports_failures_and_a_full_disk(path, new, monkeypatch):
    estimate = dry_run(path, new(), rows(2, c0="raise", c1="raise"))
    assert (estimate.ok, estimate.stored_bytes, len(estimate.failures)) == (False, None, 2)
    usage = shutil.disk_usage(path.parent)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    estimate = dry_run(path, new(), rows(9))
    assert not estimate.ok and "NOT enough" in str(estimate)


@pytest.mark.parametrize(("leak", "ok"), [(0, True), (1e-4, True), (0.5, False)])
def test_recompute_catches_a_teacher_that_is_wrong_in_batches(path, new, leak, ok):
    teacher = new(Leaky, batch_size=2, leak=leak)
    build(path, teacher, rows(2))
    assert pf.verify(path).ok
    found = recompute(path, teacher, rows(2), count=5)
    assert (found.ok, found.records, len(found.differences)) == (ok, 2, 0 if ok else 2)
    a, b = value_of("text 0"), value_of("text 1")
    norm = np.linalg.norm
    errors = [norm(leak * y) / max(norm(x), norm(x + leak * y)) for x, y in ((a, b), (b, a))]
    assert found.largest_error == pytest.approx(max(errors), rel=0.01)


def test_recompute_needs_the_same_teacher_and_inputs(path, new):
    build(path, new(), rows(2))
    with pytest.raises(pf.ContractError, match="version"):
        recompute(path, new(version=2), rows(2), count=1)
    with pytest.raises(pf.StaleError):
        recompute(path, new(), rows(2, c1="edited"), count=2)
    with pytest.raises(pf.MissingError):
        recompute(path, new(), rows(4)[2:], count=2)
    assert "the teacher failed" in str(recompute(path, new(fits=0), rows(2), count=1))


def test_workers_are_spread_over_the_gpus_and_share_the_cpus(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(devices, "usable_cpus", lambda: 12)
    assert devices.worker_environments(None, []) == [{"OMP_NUM_THREADS": "12"}]
    for workers, threads, pins in [(None, "6", "35"), (4, "3", "3535")]:
        expected = [{"OMP_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": pin} for pin in pins]
        assert devices.worker_environments(workers, ["3", "5"]) == expected


def test_cuda_without_a_gpu_is_refused(path, new, monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", list)
    with pytest.raises(pf.UsageError, match="no GPU"):
        build(path, new(), rows(1), device="cuda")
