"""Imports that are killed, repeated, spread over a cluster, or meet a source that has changed."""

import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from distributed import LocalCluster
from faults import hooked
from imports import assert_lines, command, cut, snapshot, write_rollouts, write_trajectories
from layouts import write_lines
from stores import noise, same_bits

import prefeat as pf
from prefeat.adapters.export.fields import export
from prefeat.adapters.importing import import_files, sources
from prefeat.cli import main
from prefeat.common import fingerprints

PATTERN = "{case}.npy"
OWN_SHARD = 1 << 18
"""float32 values enough for each record of a small store to get its own shard."""

KILLED_AT_THIRD_COMMIT = """
import itertools, sys
from faults import die, hooked
from prefeat.cli import main

commits = itertools.count(1)
with hooked(lambda _, paths: "commits/imported/" in str(paths[1]) and next(commits) == 3 and die(), ["link"]):
    main(sys.argv[1:])
"""


@pytest.fixture
def target(tmp_path):
    return tmp_path / "store.zarr"


def write_arrays(root, cases, size=4, seed=0):
    root.mkdir(exist_ok=True)
    for case in cases:
        np.save(root / f"{case}.npy", noise(size, "float32", seed + case))
    return root


def assert_holds(target, root):
    store, files = pf.open(target), list(root.glob("*.npy"))
    assert len(store.done()) == len(files)
    for file in files:
        assert same_bits(store["features"].at(case=int(file.stem)).numpy(), np.load(file))


def counts(report):
    return tuple(report.stages["imported"].values())


def test_a_killed_import_resumes(tmp_path, target, capsys):
    root = write_arrays(tmp_path / "old", range(8), OWN_SHARD)
    before, arguments = snapshot(root), ["import", root, target, "--pattern", PATTERN]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "LOCAL_WORLD_SIZE": "1024"}  # one thread
    assert (
        subprocess.run([sys.executable, "-c", KILLED_AT_THIRD_COMMIT, *arguments], env=env).returncode == -9
    )
    assert len(pf.open(target).done()) == 2
    code, report = command(capsys, *arguments)
    assert (code, report["stages"]) == (0, {"imported": {"imported": 6, "kept": 2, "left_out": 0}})
    assert_holds(target, root)
    assert snapshot(root) == before


def test_the_garbage_collector_is_left_as_it_was(tmp_path, target):
    root = write_arrays(tmp_path / "old", [0])
    with pytest.raises(pf.InputError):
        import_files(root, target, layout="decisions")
    assert import_files(root, target, pattern=PATTERN).ok
    assert (gc.isenabled(), gc.get_freeze_count()) == (True, 0)


def test_a_cluster_imports_what_threads_do(tmp_path, target, capsys):
    root, far = write_rollouts(tmp_path / "old"), tmp_path / "far.zarr"
    cut(root / "steps/case_0001/action_00/chunk_01.safetensors")
    expected = import_files(root, target, layout="rollouts").to_json()
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with LocalCluster(n_workers=2, processes=False, protocol="tcp", **loopback) as cluster:
        options = ["--layout", "rollouts", "--scheduler", cluster.scheduler_address]
        assert command(capsys, "import", root, far, *options) == (1, expected)
        assert cluster.scheduler.n_tasks >= 3
    assert expected["stages"]["rollout"] == {"imported": 3, "kept": 0, "left_out": 1}
    files = [store.with_suffix(".safetensors") for store in (target, far)]
    for store, file in zip((target, far), files, strict=True):
        export(pf.open(store), file)
    here, there = map(sources.list_tensors, map(str, files))
    for name in pf.open(target):
        assert same_bits(here[name].read(None), there[name].read(None)), name


def test_a_rerun_reads_no_tensor_of_a_file_that_is_as_it_was(tmp_path, target, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_NS", -(10**12))
    root = write_arrays(tmp_path / "old", range(3))
    import_files(root, target, pattern=PATTERN)
    before = snapshot(target / "features")
    monkeypatch.delattr(sources.Span, "read")
    assert counts(import_files(root, target, pattern=PATTERN)) == (0, 3, 0)
    assert snapshot(target / "features") == before


@pytest.mark.parametrize("settled", [False, True])
def test_a_changed_source_is_noticed_and_a_copied_one_is_not(tmp_path, target, monkeypatch, settled):
    monkeypatch.setattr(fingerprints, "_SETTLED_NS", -(10**12) if settled else 10**12)
    first = write_arrays(tmp_path / "old", range(3))
    import_files(first, target, pattern=PATTERN)
    root = shutil.copytree(first, tmp_path / "copy")
    assert counts(import_files(root, target, pattern=PATTERN)) == (0, 3, 0)
    write_arrays(root, [1], seed=9)
    shutil.copystat(first / "1.npy", root / "1.npy")
    assert_lines(import_files(root, target, pattern=PATTERN).problems, ("case=1", "1.npy", "--refresh"))
    assert_holds(target, first)
    assert counts(import_files(root, target, pattern=PATTERN, refresh=True)) == (1, 2, 0)
    assert_holds(target, root)


def test_an_edited_prompt_is_noticed(tmp_path, target):
    root = write_trajectories(tmp_path / "old", cases=1)
    import_files(root, target, layout="trajectories")
    write_lines(root / "cases.jsonl", [{"prompt": "another"}])
    assert_lines(import_files(root, target, layout="trajectories").problems, ("case=0", "'source'"))


def test_a_source_that_went_bad_costs_no_record(tmp_path, target):
    root = write_arrays(tmp_path / "old", range(4))
    import_files(root, target, pattern=PATTERN)
    sound = shutil.copytree(root, tmp_path / "sound")
    cut(root / "0.npy")
    np.save(root / "1.npy", np.full(4, np.nan, "float32"))
    (root / "2.npy").unlink()
    report = import_files(root, target, pattern=PATTERN, refresh=True)
    assert_lines(report.problems, ("case=0", "truncated", "keeps"), ("case=1", "NaN", "keeps"))
    assert_lines(report.notes, ("1 record(s)", "the source lacks", "case=2"))
    assert_holds(target, sound)


def test_a_mended_and_grown_source_fills_the_gaps(tmp_path, target):
    root = write_arrays(tmp_path / "old", [2, 5])
    cut(root / "5.npy")
    assert counts(import_files(root, target, pattern=PATTERN)) == (1, 0, 1)
    write_arrays(root, [0, 5, 7])
    assert counts(import_files(root, target, pattern=PATTERN)) == (3, 1, 0)
    assert_holds(target, root)
    assert pf.open(target).dimensions == {"case": [2, 5, 0, 7]} and not pf.open(target).failures()


def test_a_file_that_changes_during_the_import_is_left_out(tmp_path, target):
    root = write_arrays(tmp_path / "old", range(2))

    def replace_once(*_):
        if not (tmp_path / "replaced.npy").exists():
            (root / "1.npy").replace(tmp_path / "replaced.npy")
            write_arrays(root, [1], seed=9)

    with hooked(replace_once, ["link"]):
        report = import_files(root, target, pattern=PATTERN)
    assert_lines(report.problems, ("case=1", "changed during the import"))
    assert pf.open(target).done() == [{"case": 0}]


def test_another_source_does_not_alter_the_store(tmp_path, target):
    import_files(write_trajectories(tmp_path / "two", cases=1), target, layout="trajectories")
    before = snapshot(target)
    with pytest.raises(pf.ContractError, match="import into a new store"):
        import_files(write_trajectories(tmp_path / "three", chunks=3), target, layout="trajectories")
    assert snapshot(target) == before


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_the_store_cannot_lie_in_the_source(tmp_path, scheme):
    root = write_arrays(tmp_path / "old", [0])
    (tmp_path / "link").symlink_to(root)
    with pytest.raises(pf.UsageError, match="would lie in the source"):
        import_files(root, f"{scheme}{tmp_path}/link/store.zarr", pattern=PATTERN)
    assert os.listdir(root) == ["0.npy"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give --pattern, or a --layout"),
        (["--layout", "decisions"], "named like manifest.jsonl"),
        (["--layout", "predictor", "--per", "case"], "'per' does not apply"),
        (["--pattern", "0.npy"], "needs a dimension that names the records"),
        (["--pattern", "{case.npy"], "cannot read the pattern"),
        (["--pattern", "../old/{case}.npy"], "no file of"),
        (["--pattern", PATTERN, "--count", "case=3"], "cannot count 'case'"),
    ],
)
def test_wrong_options_make_no_store(tmp_path, target, capsys, options, message):
    code, result = command(capsys, "import", write_arrays(tmp_path / "old", [0]), target, *options)
    assert code == 1 and message in result["message"] and not target.exists()


def test_the_text_for_people_is_short_and_cannot_steer_a_terminal(tmp_path, target, capsys):
    root = write_arrays(tmp_path / "old", [0])
    for number in range(60):
        (root / f"\x1b[2J{number}.npy").touch()
    assert main(["import", str(root), str(target), "--pattern", PATTERN]) == 1
    text = capsys.readouterr().out
    assert "\x1b" not in text and "and 10 more" in text and "1 imported, 0 already there, 60 left out" in text
