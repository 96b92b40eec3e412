"""Copies between folders and memory:// URLs. Those to S3 are in test_remote.py."""

import json
import secrets
import shutil
import tracemalloc

import fsspec
import numpy as np
import pytest
import zarr
from stores import noise, same_bits, write_cells

import prefeat as pf
from prefeat.cli import main
from prefeat.processing.copy import copy
from prefeat.store.access import keep_table
from prefeat.store.commits.log import Log
from prefeat.store.copy import files as copy_files, transfer as copying
from prefeat.store.copy.transfer import MARKER

STAGE = pf.Stage(
    "s",
    per=("case",),
    records_per_shard=2,
    fields={
        "x": pf.Field(("case",), {"token": pf.Ragged(50), "width": 64}, "float32"),
        "y": pf.Field(("case",), {"pair": 2}, "float32"),
    },
)
CASES = ["a", "b", "c", "d", "e"]


def write(store, cases):
    for case in cases:
        with store.writer(STAGE) as writer, writer.record(case=case) as record:
            record.put("x", noise((ord(case) - 90, 64), "float32", ord(case)))
            record.put("y", noise(2, "float32", ord(case)))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("copy") / "store"
    store = pf.create(path, {"case": CASES})
    write(store, "abc")
    keep_table(store, "s", {"case": CASES, "caption": list("vwxyz")})
    return path


@pytest.fixture
def source(template, tmp_path):
    return shutil.copytree(template, tmp_path / "source")


@pytest.fixture
def url():
    root = f"/{secrets.token_hex(4)}"
    yield f"memory:/{root}/store"
    if (memory := fsspec.filesystem("memory")).exists(root):
        memory.rm(root, recursive=True)


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def on_upload(monkeypatch, before):
    """Call `before(path)` for each file that is written to a folder. What it returns is written instead."""
    upload = copying._Folder.upload

    def patched(self, path, size, chunks):
        other = before(path)
        upload(self, path, size, (lambda: [other]) if other else chunks)

    monkeypatch.setattr(copying._Folder, "upload", patched)


def test_there_and_back_gives_the_same_files(source, url, tmp_path):
    (source / "notes").mkdir()
    (source / "notes" / "read me.txt").write_text("mine")
    (source / "empty").touch()
    assert copy(source, url).written_files == len(files(source))
    assert pf.open(url).table().row(case="b")["caption"] == "w"
    copy(url, tmp_path / "back")
    copy(f"file://{tmp_path}/back", f"file://{tmp_path}/third%20one")
    assert files(tmp_path / "third one") == files(source)
    write(pf.create(f"file://{tmp_path}/back", {"case": CASES}), "de")
    assert pf.verify(tmp_path / "back", progress=False).ok


def test_a_finished_copy_is_only_checked(source, tmp_path):
    copy(source, tmp_path / "copy")
    assert copy(source, tmp_path / "copy").written_files == copy(source, source).written_files == 0


def test_stopped_after_any_file_it_is_whole_or_does_not_open(source, tmp_path, monkeypatch):
    target, expected, budget = tmp_path / "copy", pf.open(source)["y"].at(case=CASES[:3]).numpy(), []

    def spend(path):
        if not budget:
            raise InterruptedError
        budget.pop()

    monkeypatch.setattr(copying, "_THREADS", 1)
    on_upload(monkeypatch, spend)
    readers = {
        "prefeat": lambda: pf.open(target)["y"].at(case=CASES[:3]).numpy(),
        "group": lambda: zarr.open_group(target, mode="r")["y"][:3],
        "array": lambda: zarr.open_array(target / "y", mode="r")[:3],
    }
    refusals = dict.fromkeys(readers, 0)
    for _ in files(source):  # the marker takes the first turn, so one file is left
        budget.append(1)
        with pytest.raises(InterruptedError):
            copy(source, target)
        for name, read in readers.items():
            try:
                assert same_bits(read(), expected)
            except (pf.FormatError, FileNotFoundError, zarr.errors.BaseZarrError):
                refusals[name] += 1
        if not (target / "commits/_schema/0.1").exists():
            with pytest.raises(pf.FormatError):
                pf.create(target, {"case": CASES})
    budget.append(1)
    assert copy(source, target).written_files == 1
    assert files(target) == files(source)
    assert min(refusals.values()) > 10


def test_a_source_that_changes_is_refused_and_resumed(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        on_upload(patch, lambda path: write(pf.open(source), "d") if path == "y/c.0.0" else None)
        with pytest.raises(pf.UsageError, match="changed while"):
            copy(source, tmp_path / "copy")
    with pytest.raises(pf.FormatError):
        pf.open(tmp_path / "copy")
    flip(tmp_path / "copy/x/c.0.0.0", 40)
    done = copy(source, tmp_path / "copy")
    assert 0 < done.written_files < done.files
    assert files(tmp_path / "copy") == files(source)


def test_no_damaged_file_is_passed_on(source, tmp_path):
    store = pf.open(source)
    older = {f"commits/_schema/0.{n}" for n in range(1, store._catalog.schema.commit.generation)}
    cases = [(path, 5) for path in sorted(files(source).keys() - older - {"commits/s/0.1"})]
    for number, (path, at) in enumerate([*cases, ("x/c.0.0.0", -1), ("x/c.0.0.0", -60)]):
        flip(source / path, at)
        with pytest.raises(pf.DamageError):
            copy(source, tmp_path / str(number))
        assert not (tmp_path / str(number) / "zarr.json").exists()
        flip(source / path, at)
    (source / "commits/s/1.1").unlink()
    with pytest.raises(pf.DamageError, match="has no commit"):
        copy(source, tmp_path / "copy")


def test_what_was_written_is_read_back(source, tmp_path, monkeypatch):
    wrong = bytearray((source / "x/c.0.0.0").read_bytes())
    wrong[40] ^= 1
    on_upload(monkeypatch, lambda path: wrong if path == "x/c.0.0.0" else None)
    with pytest.raises(pf.StorageError, match="does not read back"):
        copy(source, tmp_path / "copy")
    assert not (tmp_path / "copy/x/c.0.0.0").exists()


def test_a_destination_that_holds_something_else_is_left_alone(source, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/zarr.json").write_text("mine")
    write(pf.create(tmp_path / "twin", {"case": CASES}), "abc")
    (tmp_path / "begun").mkdir()
    (tmp_path / "begun" / MARKER).write_text('{"store":"another"}')
    for name in ("older", "newer", "damaged"):
        copy(source, tmp_path / name)
    write(pf.open(tmp_path / "newer"), "de")
    flip(tmp_path / "damaged/x/c.0.0.0", 40)
    pairs = [(source, name) for name in ("notes", "twin", "begun", "newer", "damaged")]
    for start, name in [*pairs, (tmp_path / "newer", "older")]:
        before = files(tmp_path / name)
        with pytest.raises(pf.FormatError, match="holds something else"):
            copy(start, tmp_path / name)
        assert files(tmp_path / name) == before
    with pytest.raises(pf.UsageError, match="into itself"):
        copy(source, source / "inner")
    with pytest.raises(pf.StorageError, match="Not a directory"):
        copy(source, tmp_path / "notes/zarr.json")


def test_an_object_name_cannot_leave_the_destination(source, url, tmp_path):
    copy(source, url)
    fsspec.filesystem("memory").pipe(f"{url}/../outside", b"x")
    with pytest.raises(pf.FormatError, match="no path inside"):
        copy(url, tmp_path / "copy")
    assert not (tmp_path / "outside").exists()


def test_files_that_a_killed_writer_left_staged_are_put_in_place(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Log, "settle", lambda *args: None)
        write(pf.open(source), "e")
    assert not (source / "y/c.2.0").exists()
    copy(source, tmp_path / "copy")
    assert same_bits(zarr.open_array(tmp_path / "copy/y")[4], noise(2, "float32", ord("e")))
    assert not (tmp_path / "copy/commits/_staging").exists()


def test_large_files_are_streamed(tmp_path, monkeypatch):
    cells = [np.full(1 << 17, case, "float32") for case in range(48)]
    write_cells(tmp_path / "source", cells, {"width": 1 << 17}, compress=False, records_per_shard=48)
    monkeypatch.setattr(copy_files, "CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr("prefeat.store.storage.file._RUN_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        done = copy(tmp_path / "source", tmp_path / "copy")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < done.written_bytes / 4
    assert same_bits(pf.open(tmp_path / "copy")["x"].at().numpy(), np.stack(cells))


def test_command_line(source, url, tmp_path, capsys):
    assert main(["copy", str(source), url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["written_files"] == len(files(source))
    assert main(["copy", url, str(tmp_path / "back")]) == 0
    assert "is a checked copy" in capsys.readouterr().out
    assert main(["copy", str(tmp_path / "absent"), str(tmp_path / "new")]) == 1
    assert "absent or empty" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
