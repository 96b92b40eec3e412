"""A store and its inputs may be copied, moved, read-only or shared by a Unix group."""

import errno
import os
import shutil
import stat

import pytest
import runs
from faults import Child, die, hooked, stopped_at

import prefeat as pf

GROUP, FIRST, SECOND, OUTSIDER = 61000, 61001, 61002, 61003
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")


def as_user(user, work, *arguments, groups=(GROUP,)):
    """Run in a child without root's rights, which would hide every lack of permission."""

    def run():
        if os.geteuid() == 0:
            os.setgroups(groups)
            os.setgid(user)
            os.setuid(user)
        os.umask(0o077)
        return work(*arguments)

    return Child(run).result()


@pytest.fixture
def folder(scratch):
    """Open to all. The modules are loaded first, since another user may be unable to read Python's own."""
    scratch.chmod(0o755)
    runs.build(scratch / "warm")
    runs.contents(scratch / "warm"), runs.damage(scratch / "warm")
    return scratch


def stamps(path):
    return {file: file.stat().st_ctime_ns for file in [path, *path.rglob("*")]}


def copy_files(source, target):
    """As an object store or git does it: new times, and no empty folders."""
    for name in runs.files(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def link_files(source, target):
    shutil.copytree(source, target, copy_function=os.link)


@pytest.mark.parametrize("transfer", [shutil.copytree, copy_files, link_files, os.rename])
def test_a_store_and_its_inputs_go_elsewhere(tmp_path, transfer):
    def build(root, run, count):
        inputs = {case: {"video": root / case} for case in reversed(runs.cases(count))}
        with pf.open(root / "store").writer(runs.STAGE, inputs=inputs) as writer:
            for key in (missing := writer.missing()):
                runs.put(writer, key["case"], run)
        return [key["case"] for key in missing]

    here, there = tmp_path / "here", tmp_path / "thére 100%"
    runs.create(here / "store")
    for case in runs.cases(5):
        (here / case).write_text(case)
    build(here, 1, 4)
    transfer(here, there)
    assert build(there, 2, 5) == ["c4"]
    assert runs.zarr_contents(there / "store") == {"c0": 1, "c1": 1, "c2": 1, "c3": 1, "c4": 2}
    assert runs.damage(there / "store") == []
    if here.exists():
        assert (len(runs.contents(here / "store")), runs.damage(here / "store")) == (4, [])


@pytest.mark.parametrize("unsettled", [False, True])
def test_a_read_only_store_is_read_and_verified_and_refuses_writes(folder, unsettled):
    runs.create(path := folder / "store")
    runs.write(path, ["c0"])
    stopped_at(2 if unsettled else -1, die, runs.write, path, ["c1"], names=["rename"]).result()
    for file in stamps(path):
        file.chmod(0o555 if file.is_dir() else 0o444)
    before = stamps(path)
    assert as_user(FIRST, runs.contents, path) == {"c0": 1, "c1": 1}
    assert as_user(FIRST, runs.damage, path) == []
    assert as_user(FIRST, lambda: len(runs.create(path).done())) == 2
    with pytest.raises(pf.StorageError, match=f"{path}.*Permission denied"):
        as_user(FIRST, runs.write, path, ["c2"])
    assert stamps(path) == before


@needs_root
@pytest.mark.parametrize("mode", [0o2770, 0o770])
def test_members_of_a_group_finish_each_others_work_whatever_their_umask(folder, mode):
    (path := folder / "store").mkdir()
    os.chown(path, FIRST, GROUP)
    path.chmod(mode)
    as_user(FIRST, lambda: runs.create(path, 4) and runs.write(path, ["c0"]))
    as_user(FIRST, lambda: stopped_at(1, die, runs.write, path, ["c3"], names=["link"]).result())
    as_user(FIRST, lambda: stopped_at(2, die, runs.write, path, ["c1"], names=["rename"]).result())
    assert as_user(SECOND, runs.build, path, 5, 2) == ["c2", "c3", "c4"]
    as_user(SECOND, runs.clean, path)
    assert as_user(FIRST, runs.contents, path) == {"c0": 1, "c1": 1, "c2": 2, "c3": 2, "c4": 2}
    assert (runs.damage(path), runs.staging(path)) == ([], [])
    assert not any(file.stat().st_mode & stat.S_IRWXO for file in stamps(path))
    with pytest.raises(pf.StorageError, match="Permission denied"):
        as_user(OUTSIDER, pf.open, path, groups=())


@needs_root
def test_a_folder_whose_maker_died_before_sharing_it_is_shared_by_the_rerun(folder):
    def first(path, step):
        return stopped_at(step, die, runs.write, path, ["c0"], names=["chown", "chmod"]).result()

    for step in range(100):
        (path := folder / str(step)).mkdir()
        os.chown(path, FIRST, GROUP)
        path.chmod(0o2770)
        as_user(FIRST, lambda path: runs.create(path, 2).writer(runs.STAGE).close(), path)
        outcome = as_user(FIRST, first, path, step)
        as_user(FIRST, lambda path: (runs.write(path, ["c0"]), runs.clean(path)), path)
        assert as_user(SECOND, runs.build, path, 2) == ["c1"]
        assert (len(runs.contents(path)), runs.staging(path)) == (2, [])
        if outcome != "killed":
            break
    assert 10 < step < 99


def test_storage_without_hard_links_is_refused_before_any_work(tmp_path):
    def refuse(name, arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    runs.create(tmp_path / "old").writer(runs.STAGE).close()
    with hooked(refuse, ["link"]):
        with pytest.raises(pf.StorageError, match="without hard links"):
            runs.create(tmp_path / "new")
        with pytest.raises(pf.StorageError, match="without hard links"):
            pf.open(tmp_path / "old").writer(runs.STAGE).record(case="c0")


@pytest.mark.parametrize(("name", "error"), [("link", FileExistsError), ("rename", FileNotFoundError)])
def test_a_retried_nfs_request_reports_its_own_success_as_a_failure(tmp_path, name, error):
    def retried(_, arguments):
        real(*arguments)
        raise error

    real = getattr(os, name)
    with hooked(retried, [name]):
        runs.build(tmp_path)
    assert runs.zarr_contents(tmp_path) == dict.fromkeys(runs.cases(5), 1)
    assert (runs.damage(tmp_path), runs.staging(tmp_path)) == ([], [])
