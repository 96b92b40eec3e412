"""The four hand-written layouts import bit for bit, and their faults cost only their own records."""

import json

import pytest
import torch
from imports import (
    BLOCKS,
    FRAMES,
    assert_lines,
    assert_predictor,
    chunk_name,
    command,
    cut,
    done,
    edit_file,
    read_lines,
    rollout_reference,
    snapshot,
    write_decisions,
    write_rollouts,
    write_trajectories,
)
from layouts import assert_same, rand, save, write_lines, write_predictor
from safetensors.torch import load_file

import prefeat as pf
from prefeat.adapters import workloads
from prefeat.adapters.importing import import_files


@pytest.fixture
def target(tmp_path):
    return tmp_path / "store.zarr"


def assert_rollouts(root, target, rollouts):
    assert done(target, "rollout") == rollouts
    chunks = [{"case": c, "action": a, "chunk": chunk} for c, a in rollouts for chunk in range(len(FRAMES))]
    keys = [key | {"block": block} for key in chunks for block in BLOCKS]
    data = pf.Dataset(pf.open(target), workloads.rollout_sample, keys)
    for at, key in enumerate(keys):
        assert_same(data[at] | {"block": key["block"]}, rollout_reference(root, **key))


def test_rollouts(tmp_path, target, capsys):
    root = write_rollouts(tmp_path / "old")
    before = snapshot(root)
    code, report = command(capsys, "import", root, target, "--layout", "rollouts")
    assert (code, report["problems"], report["notes"]) == (0, [], [])
    assert report["stages"]["rollout"] == {"imported": 4, "kept": 0, "left_out": 0}
    assert_rollouts(root, target, [(0, 0), (0, 1), (1, 0), (1, 1)])
    store = pf.open(target, expect={"rollout": {"teacher": "imported"}, "text": {"teacher": "imported"}})
    assert store["preview"].at().present().tolist() == [[False, True], [False, False]]
    assert store["preview"].at(case=0, action=1).value() == bytes(range(256))
    assert snapshot(root) == before


def test_faults_of_rollout_files(tmp_path, target):
    root = write_rollouts(tmp_path / "old", cases=3, actions=3)
    context = root / "context_prefeature/block_17"
    cut(root / "steps" / chunk_name(0, 0, 1))
    (context / chunk_name(0, 1, 2)).unlink()
    edit_file(context / chunk_name(0, 2, 1), selected_frame_indices=torch.tensor([[5, 4]]))
    edit_file(root / "steps" / chunk_name(1, 0, 2), step_1_latent=rand(1, 3, 2, 4, 5) / 0)
    edit_file(root / "steps" / chunk_name(1, 1, 0), step_0_latent=rand(1, 3, 2, 4, 6))
    (context / chunk_name(2, 0, 1)).write_bytes((context / chunk_name(2, 0, 2)).read_bytes())
    (root / f"steps/{chunk_name(2, 1, 0)}.tmp.4711").write_bytes(b"half")
    cut(root / "cases/case_0001.safetensors", 0)
    report = import_files(root, target, layout="rollouts")
    assert_lines(
        report.problems,
        ("text case=1", "truncated"),
        ("case=0, action=0", "chunk_01.safetensors is truncated"),
        ("case=0, action=1", "block_17", "is not there"),
        ("case=0, action=2", "not sorted"),
        ("case=1, action=0", "NaN or Inf", "--allow-nonfinite"),
        ("case=1, action=1", "[3, 2, 4, 6], where bfloat16 [3, 2, 4, 5]"),
        ("case=2, action=0", "disagree on the number of frames"),
    )
    assert_lines(report.notes, (".tmp.4711", "left over"))
    assert done(target, "rollout") == [(1, 2), (2, 1), (2, 2)] and done(target, "text") == [(0,), (2,)]
    assert len(pf.open(target).failures("rollout")) == 6


def test_faults_of_rollout_manifests(tmp_path, target):
    root = write_rollouts(tmp_path / "old", cases=3)
    first, second, third = sorted(root.glob("manifests/*"))
    cut(first, -40)
    rows = read_lines(second)
    write_lines(second, [rows[0] | {"pose": "an earlier try"}, *rows[:5]])
    for file in (rows[5]["step_tensor_file"], *rows[5]["context_tensor_files"].values()):
        (root / file).unlink()
    rows = read_lines(third)
    rows[3]["case_tensor_file"] = "cases/case_0000.safetensors"
    write_lines(third, rows)
    report = import_files(root, target, layout="rollouts")
    assert_lines(
        report.problems,
        ("worker_00.jsonl, line 6", "torn"),
        ("case=0, action=1", "unfinished", "no line"),
        ("case=1, action=1", "unfinished", "chunk=2"),
        ("worker_02.jsonl, line 4", "found 'cases/case_0000.safetensors'"),
        ("case=2, action=1", "unfinished"),
    )
    assert_lines(report.notes, ("worker_01.jsonl, line 1 gives way to", "line 2"))
    assert_rollouts(root, target, [(0, 0), (1, 0), (2, 0)])


def test_paths_outrank_ids_that_the_caller_overwrote(tmp_path, target):
    root = write_rollouts(tmp_path / "old", cases=1)
    rows = read_lines(manifest := root / "manifests/worker_00.jsonl")
    rows[0] |= {"action_id": 1, "case_id": "kitchen"}
    write_lines(manifest, rows)
    report = import_files(root, target, layout="rollouts")
    assert report.ok
    assert_lines(report.notes, ("line 1", "kitchen", "its paths say otherwise"))
    store = pf.open(target)
    metadata = store["metadata"].at(case=0, chunk=0).value()
    assert metadata == [{"case_id": "kitchen", "action_id": 1, "pose": "w-0, é"}, {"pose": "w-1, é"}]
    expected = rollout_reference(root, 0, 0, 0, 3)["latent"]
    assert_same(store["latent"].at(case=0, action=0, chunk=0).torch(), expected)


def test_a_count_tells_that_every_rollout_is_unfinished(tmp_path, target, capsys):
    root = write_rollouts(tmp_path / "old", cases=1)
    code, report = command(capsys, "import", root, target, "--layout", "rollouts", "--count", "chunk=4")
    assert code == 1 and done(target, "text") == [(0,)] and done(target, "rollout") == []
    assert_lines(report["problems"], ("action=0", "chunk=3"), ("action=1", "chunk=3"))


def test_trajectories(tmp_path, target):
    root = write_trajectories(tmp_path / "old")
    assert import_files(root, target, layout="trajectories").ok
    data = workloads.TrajectoryCases(pf.open(target), root / "cases.jsonl")
    assert data[2] == {"case_id": 2, "prompt": "a café, number 2", "seed": 0}
    names, seen = {"hidden": "final_hidden", "flow": "flow", "timestep": "timestep"}, 0
    for case in data.cases:
        for found in data.targets(case):
            chunk, step, seen = found.pop("chunk"), found.pop("step"), seen + 1
            file = load_file(root / f"steps/case_{case['case_id']:06}/chunk_{chunk:02}.safetensors")
            assert_same(found, {ours: file[f"step_{step}_{theirs}"][0] for ours, theirs in names.items()})
    assert seen == 18


def test_faults_of_trajectories(tmp_path, target):
    root = write_trajectories(tmp_path / "old", cases=5)
    write_lines(tmp_path / "list.jsonl", [{"case_id": case, "prompt": "p"} for case in (0, 1, 2, 3, 7)])
    (root / "steps/case_000001/chunk_01.safetensors").unlink()
    edit_file(root / "steps/case_000002/chunk_00.safetensors", step_0_flow=torch.zeros(1, 3, 2, 4, 5))
    edit_file(root / "steps/case_000003/chunk_00.safetensors", scale=torch.ones(1))
    assert_lines(
        import_files(root, target, layout="trajectories", cases=tmp_path / "list.jsonl").problems,
        ("case=1", "unfinished", "chunk=1"),
        ("case=2", "float32", "where bfloat16"),
        ("'scale'", "has no place"),
        ("case=4", "no such case"),
        ("case=7", "unfinished"),
    )
    assert done(target) == [(0,), (3,)]


def test_a_case_list_with_a_fault_stops_the_import(tmp_path, target):
    root = write_trajectories(tmp_path / "old", cases=2)
    write_lines(root / "cases.jsonl", [{"prompt": "p"}, {"prompt": " "}])
    with pytest.raises(pf.InputError, match="line 2"):
        import_files(root, target, layout="trajectories")
    assert not target.exists()


def test_cases_without_any_targets_are_not_whole(tmp_path, target):
    root = write_trajectories(tmp_path / "old", cases=1, chunks=1, steps=0)
    assert_lines(
        import_files(root, target, layout="trajectories").problems,
        ("case=0", "no tensor of any chunk"),
        ("no record that can be imported",),
    )


def assert_decisions(root, target, rows):
    data = workloads.DecisionExamples(pf.open(target), type_ids={"pick": 0})
    assert len(data) == len(rows)
    for at, row in enumerate(rows):
        example = {name: value for name, value in row.items() if name != "path"}
        assert_same(list(data[at]), [example, load_file(root / row["path"])["feats"]])
    assert data[list(range(len(rows)))].counts == [2 for row in rows for _ in row["decisions"]]


def test_decisions_keep_their_order_and_their_ids_as_text(tmp_path, target):
    root = write_decisions(tmp_path / "old")
    assert import_files(root, target, layout="decisions").ok
    assert_decisions(root, target, rows := read_lines(root / "manifest.jsonl"))
    assert pf.open(target).dimensions["case"] == [row["id"] for row in rows]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old", "store.zarr"]


def test_faults_of_decisions(tmp_path, target, capsys):
    root = write_decisions(tmp_path / "old", 12)
    rows = read_lines(root / "manifest.jsonl")
    rows[0]["n_canvas"] = 3
    rows[1]["decisions"][0]["spans"][1] = [2, 2]
    edit_file(root / rows[2]["path"], feats=torch.full((7, 8), torch.inf, dtype=torch.float16))
    cut(root / rows[3]["path"])
    (root / rows[4]["path"]).unlink()
    edit_file(root / rows[5]["path"], feats=rand(6, 9, dtype=torch.float16))
    rows[7]["id"] = rows[6]["id"]
    write_lines(root / "manifest.jsonl", [*rows[:11], {"source": "no id"}, rows[10]])
    code, report = command(capsys, "import", root, target, "--layout", "decisions")
    assert code == 1 and report["stages"] == {"decisions": {"imported": 4, "kept": 0, "left_out": 6}}
    assert_lines(
        report["problems"],
        (rows[0]["id"], "line 1", "n_canvas is 3"),
        (rows[1]["id"], "question 'q'", "[2, 2]"),
        (rows[2]["id"], "NaN or Inf"),
        (rows[3]["id"], "truncated"),
        (rows[4]["id"], "has no file"),
        (rows[5]["id"], "[6, 9]"),
        ("line 7 gives way to", "line 8"),
        ("no line", "feats/11.safetensors"),
        ("line 12", "expected an id"),
    )
    assert_lines(report["notes"], ("line 11 gives way to", "line 13"))
    assert_decisions(root, target, rows[7:11])


@pytest.mark.parametrize("torn", ['{"id": "x", "decisions": [{"qid": 1}, {"q', '{"id": ', "\0\0\0"])
def test_a_line_appended_to_a_torn_one_counts(tmp_path, target, torn):
    root = write_decisions(tmp_path / "old", 3)
    rows = read_lines(root / "manifest.jsonl")
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    text = f"\ufeff{lines[0]}\r\n\r\n{torn}{lines[1]}\n{lines[2]}\n# {lines[0]}\n"
    (root / "manifest.jsonl").write_bytes(text.encode() + lines[0].encode("latin-1"))
    report = import_files(root, target, layout="decisions")
    assert_lines(report.problems, ("line 3", "torn"), ("line 5", "# {"), ("line 6", "UTF-8"))
    assert_decisions(root, target, rows)


def test_a_manifest_cannot_lead_outside_its_folder(tmp_path, target):
    root = write_decisions(tmp_path / "old")
    rows = read_lines(root / "manifest.jsonl")
    moved = [row | {"path": f"D:\\runs\\feats\\{at}.safetensors"} for at, row in enumerate(rows)]
    paths = ["../0.safetensors", f"{tmp_path}/1.safetensors", "feats/../../2.safetensors", "feats/\0"]
    for at, path in enumerate(paths):
        (root / rows[at]["path"]).rename(tmp_path / f"{at}.safetensors")
        moved[at]["path"] = path
    write_lines(root / "manifest.jsonl", moved)
    report = import_files(root, target, layout="decisions")
    assert_lines(report.problems, *[(f"has no file {path!r}",) for path in paths])
    assert_lines(report.notes, ("runs", "this folder's 'feats/4.safetensors'"))
    assert_decisions(root, target, rows[4:])


def test_a_rollout_manifest_cannot_lead_outside_its_folder(tmp_path, target):
    root = write_rollouts(tmp_path / "old", cases=1)
    rows = read_lines(manifest := root / "manifests/worker_00.jsonl")
    outside = tmp_path / rows[0]["step_tensor_file"]
    outside.parent.mkdir(parents=True)
    (root / rows[0]["step_tensor_file"]).rename(outside)
    write_lines(manifest, [rows[0] | {"step_tensor_file": str(outside)}, *rows[1:]])
    assert_lines(import_files(root, target, layout="rollouts").problems, ("action=0", "is not there"))
    assert_rollouts(root, target, [(0, 1)])


def test_predictor(tmp_path, target):
    root = write_predictor(tmp_path / "old", prompts=2)
    assert import_files(root, target, layout="predictor").ok
    assert_predictor(root, target, [0, 1])
    assert pf.open(target)["hidden"].at(prompt=0, chunk=0).present().tolist() == [False, True, True, True]


def test_faults_of_predictor_samples(tmp_path, target):
    root = write_predictor(tmp_path / "old", prompts=5)
    cut(root / "prompt_0000/cross_attention.safetensors", 20)
    (root / "prompt_0001/chunk0_context/trajectory.safetensors").unlink()
    edit_file(root / "prompt_0002/trajectory.safetensors", chunk_02_step_03_flow=None)
    edit_file(root / "prompt_0003/trajectory.safetensors", chunk_00_step_01_final_hidden=rand(1, 12, 8))
    save(root / "prompt_0004/other.safetensors", {"x": rand(1)})
    report = import_files(root, target, layout="predictor")
    assert_lines(
        report.problems,
        ("prompt=0", "truncated"),
        ("prompt=1", "lacks 'hidden' at chunk=0, step=1 and 2 more"),
        ("prompt=2", "lacks 'flow' at chunk=2, step=3"),
        ("prompt=3", "twice"),
    )
    assert_lines(report.notes, ("fit no pattern", "other.safetensors"))
    assert_predictor(root, target, [4])
