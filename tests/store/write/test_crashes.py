"""A writer may stop at any step, for any reason. What it committed stays, and a rerun finishes the store."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from functools import partial

import numpy as np
import pytest
import runs
from faults import Child, at_step, die, hooked, stopped_at, together

import prefeat as pf
from prefeat.store.write import encoder

WHOLE = dict.fromkeys(runs.cases(5), 1)


def session(path, tell):
    """Every kind of commit, with `tell` called on the records that were reported as durable."""
    store = runs.create(path, 4)
    with store.writer(runs.STAGE) as writer:
        for chosen in (["c0"], ["c1", "c3"]):
            for case in chosen:
                runs.put(writer, case)
            writer.flush()
            tell(chosen)
        store.append("case", ["c4"])
        writer.discard([{"case": "c3"}])


def assert_resumes(path, durable):
    try:
        kept = runs.contents(path)
    except pf.FormatError:  # it stopped before there was a store
        kept = {}
    else:
        assert runs.damage(path) == []
    assert set(durable) - {"c3"} <= set(kept)
    written = [case for part in range(2) for case in runs.build(path, part=(part, 2))]
    assert sorted([*kept, *written]) == runs.cases(5)
    assert runs.contents(path) == WHOLE
    runs.clean(path)
    assert (runs.damage(path), runs.staging(path)) == ([], [])


def journal(file):
    def tell(cases):
        with file.open("a") as stream:
            stream.write("".join(f"{case} " for case in cases))

    file.write_text("")
    return tell


def one_commit(path, tell):
    runs.write(path, ["c1"])
    tell(["c1"])


def fresh_stores(scratch, work, stride):
    """Each step to stop at, a store for it, and the records that are durable in it."""
    source, path = scratch / "source", scratch / "store"
    runs.create(source)
    runs.write(source, ["c0"])
    for step in itertools.count(0, stride):
        if work is one_commit:
            shutil.copytree(source, path)
        yield step, path, ["c0"] if work is one_commit else []
        shutil.rmtree(path)


each_step = pytest.mark.parametrize(
    ("work", "stride"), [(one_commit, 1), (session, 17), pytest.param(session, 1, marks=pytest.mark.long)]
)


@each_step
def test_a_kill_at_each_step(scratch, work, stride):
    told = scratch / "told"
    for step, path, durable in fresh_stores(scratch, work, stride):
        outcome = stopped_at(step, die, work, path, journal(told)).result()
        assert_resumes(path, durable + told.read_text().split())
        if step % 8 == 0:
            assert runs.zarr_contents(path) == WHOLE
        if outcome != "killed":
            break
    assert step > 40
    print(f"{step // stride} crash points")


@each_step
@pytest.mark.parametrize("stays_full", [False, True])
def test_a_full_disk_at_each_step(scratch, work, stride, stays_full):
    def hook(name, arguments):
        if name == "mkdir" and os.path.exists(arguments[0]):
            return
        if (at := next(counter)) == step or (stays_full and at > step):
            raise OSError(errno.ENOSPC, "No space left on device")

    for step, path, durable in fresh_stores(scratch, work, stride):
        counter = itertools.count()
        try:
            with hooked(hook, ["open", "pwrite", "fsync", "mkdir", "link", "rename"]):
                work(path, durable.extend)
        except pf.StorageError as error:
            assert str(path) in str(error) and "free some space and run again" in str(error)
        else:
            assert 30 < next(counter) <= step  # no failure was passed over
            break
        assert_resumes(path, durable)
    print(f"{step // stride} points of failure")


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_real_full_disk(small_disk):
    def build():
        with store.writer(stage) as writer:
            for key in writer.missing():
                with writer.record(**key) as record:
                    record.put("x", np.full(1 << 16, key["case"], np.int32))

    (small_disk / "ballast").write_bytes(bytes(1_700_000))
    store = pf.create(small_disk / "store", {"case": range(8)})
    field = pf.Field("case", {"n": 1 << 16}, "int32")
    stage = pf.Stage("s", per="case", fields={"x": field}, compress=False, records_per_shard=1)
    with pytest.raises(pf.StorageError, match=r"No space left on device.*free some space"):
        build()
    assert 0 < len(store.done()) < 8
    assert runs.staging(small_disk / "store") == []
    (small_disk / "ballast").unlink()
    build()
    assert np.array_equal(store["x"].at().numpy(), np.arange(8).repeat(1 << 16).reshape(8, -1))


def kill_at_random(tmp_path, rounds):
    def work(part, parts, run, tell):
        with runs.create(path, 40).writer(runs.STAGE) as writer:
            for key in writer.missing(part=(part, parts)):
                runs.put(writer, key["case"], run)
                writer.flush()
                tell([key["case"]])

    chance, path, kills, before = random.Random(0), tmp_path / "store", 0, {}
    for run in range(1, rounds + 1):
        runs.create(path, 40).writer(runs.STAGE).close()
        parts, tell = chance.randint(1, 3), journal(tmp_path / "told")
        children = [Child(work, part, parts, run, tell) for part in range(parts)]
        for child in children:
            time.sleep(chance.random() * 0.04)
            child.send(signal.SIGKILL)
            kills += child.result() == "killed"
        now = runs.contents(path)
        assert before.items() <= now.items() and set((tmp_path / "told").read_text().split()) <= set(now)
        before = now
        if len(now) == 40 or run == rounds:
            together(*(partial(runs.build, path, 40, 0, (part, 4)) for part in range(4)))
            assert runs.zarr_contents(path) == dict.fromkeys(runs.cases(40), 0) | now
            assert runs.damage(path) == []
            shutil.rmtree(path)
            before = {}
    return kills


def test_kills_at_random(tmp_path):
    assert kill_at_random(tmp_path, 8)


@pytest.mark.long
def test_many_kills_at_random(tmp_path):
    print(f"{kill_at_random(tmp_path, 200)} writers were killed")


@runs.strides(7)
@pytest.mark.parametrize("work", [runs.mend, runs.clean])
def test_a_kill_at_each_step_of_repair_and_clean(scratch, work, stride):
    source, path = scratch / "source", scratch / "store"
    runs.create(source)
    runs.write(source, ["c0", "c1", "c3"])
    assert stopped_at(1, die, runs.write, source, ["c4"], names=["link"]).result() == "killed"
    assert stopped_at(1, die, runs.create, source, 6, names=["link"]).result() == "killed"
    runs.flip_record(source, "c1")
    runs.flip(source / "commits/_schema/0.2", 30)
    for step in itertools.count(0, stride):
        shutil.copytree(source, path)
        outcome = stopped_at(step, die, work, path).result()
        runs.mend(path)
        assert runs.contents(path) == {"c0": 1, "c3": 1}
        assert_resumes(path, [])
        shutil.rmtree(path)
        if outcome != "killed":
            break
    assert step > 40
    print(f"{step // stride} crash points")


both_signals = pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)


@both_signals
def test_a_signal_during_the_last_commit_lets_it_finish(tmp_path, number, error):
    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with runs.create(tmp_path).writer(runs.STAGE) as writer:
            runs.put(writer, "c0")
            writer.flush()
            runs.put(writer, "c1")
            interrupt = partial(signal.pthread_kill, threading.main_thread().ident, number)
            with at_step(0, interrupt, ["fsync"]):
                writer.close()

    with pytest.raises(error):
        Child(work).result()
    assert (runs.zarr_contents(tmp_path), runs.staging(tmp_path)) == ({"c0": 1, "c1": 1}, [])


@both_signals
def test_a_signal_commits_the_finished_records(tmp_path, number, error):
    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with runs.create(tmp_path).writer(runs.STAGE) as writer:
            runs.put(writer, "c0")
            runs.put(writer, "c3")
            with writer.record(case="c1") as record:
                record.put("y", [1])
                os.write(ready, b".")
                for _ in range(6000):
                    time.sleep(0.01)

    waiting, ready = os.pipe()
    child = Child(work)
    os.close(ready)
    os.read(waiting, 1)
    os.close(waiting)
    child.send(number)
    with pytest.raises(error):
        child.result()
    assert (runs.zarr_contents(tmp_path), runs.staging(tmp_path)) == ({"c0": 1, "c3": 1}, [])


def test_an_interrupt_as_the_writer_begins_to_close_loses_no_shard(tmp_path, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), runs.create(tmp_path).writer(runs.STAGE) as writer:
        runs.put(writer, "c0")
        runs.put(writer, "c3")
        monkeypatch.setattr(writer._drafts._committer, "submit", interrupt)
    assert (runs.zarr_contents(tmp_path), runs.staging(tmp_path)) == ({"c0": 1, "c3": 1}, [])


class PowerLoss:
    """Follows what a power loss would forget: unsynced bytes, and names in unsynced folders."""

    def __init__(self):
        self.unsynced, self.links = set(), 0
        self.moved = {}

    def __call__(self, name, arguments):
        path = arguments[0]
        if isinstance(path, int):
            path = os.readlink(f"/proc/self/fd/{path}")
        if ".probe" in str(path) or (name == "mkdir" and os.path.exists(path)):
            return
        getattr(self, name)(os.path.normpath(path), *arguments[1:])

    def open(self, path, *_):
        self.unsynced |= {("name", path), ("bytes", path)}

    def mkdir(self, path, *_):
        self.unsynced.add(("name", path))

    def pwrite(self, path, *_):
        self.unsynced.add(("bytes", path))

    ftruncate = pwrite

    def fsync(self, path):
        self.unsynced -= {
            ("bytes", path),
            *(("name", p) for _, p in self.unsynced if os.path.dirname(p) == path),
        }

    def require(self, path):
        assert not [(kind, p) for kind, p in self.unsynced if f"{path}/".startswith(f"{p}/")], path

    def link(self, draft, commit):
        folder, self.links = os.path.dirname(draft), self.links + 1
        lists = os.path.join(os.path.dirname(commit), "../_lists")
        for path in [os.path.dirname(commit), *(f"{f}/{n}" for f in (folder, lists) for n in os.listdir(f))]:
            self.require(os.path.normpath(path))
        self.unsynced.add(("name", commit))
        self.moved[folder] = [commit]

    def rename(self, source, target):
        assert ("bytes", source) not in self.unsynced
        if "_staging" in source:
            self.require(self.moved[os.path.dirname(source)][0])
            self.moved[os.path.dirname(source)].append(target)
        self.unsynced.add(("name", target))

    def rmdir(self, path, *_):
        for needed in self.moved.get(path, ()):
            self.require(needed)

    def unlink(self, path, *_):
        pass

    def all_durable(self, _=None):
        for path in itertools.chain(*self.moved.values()):
            self.require(path)


needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")


@needs_proc
def test_everything_is_synced_before_it_is_relied_on(tmp_path):
    with hooked(power := PowerLoss()):
        session(tmp_path / "new/parents/store", power.all_durable)
    power.all_durable()
    assert power.links == 7


@needs_proc
def test_a_settler_syncs_the_moves_of_one_that_failed(tmp_path):
    def hook(name, arguments):
        if name == "fsync" and os.path.exists(tmp_path / "s_m_length/c.0") and not failed:
            failed.append(True)
            raise OSError(errno.EIO, "Input/output error")
        power(name, arguments)

    power, failed = PowerLoss(), []
    with hooked(hook):
        runs.create(tmp_path)
        with pytest.raises(pf.StorageError):
            runs.write(tmp_path, ["c0"])
        runs.write(tmp_path, [])
    power.all_durable()
    assert runs.zarr_contents(tmp_path) == {"c0": 1}


def test_late_tiles_of_an_abandoned_record_fail_no_other(tmp_path, monkeypatch):
    go, real = threading.Event(), encoder._encode
    monkeypatch.setattr(encoder, "_encode", lambda *arguments: go.wait() and real(*arguments))
    store, cell = pf.create(tmp_path, {"case": range(2)}), np.ones(1 << 19, np.uint8)
    fields = {"x": pf.Field("case", {"n": len(cell)}, "uint8")}
    with store.writer(pf.Stage("s", per="case", fields=fields, compress=False)) as writer:
        record = writer.record(case=0)
        record.put("x", cell)
        record.fail("the teacher raised")
        writer.flush()
        go.set()
        while writer._drafts._encoder._queue._held_bytes:
            time.sleep(0.001)
        with writer.record(case=1) as record:
            record.put("x", cell)
    assert store.done() == [{"case": 1}]
