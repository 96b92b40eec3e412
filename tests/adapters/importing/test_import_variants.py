"""Valid folders that differ from the usual layouts import bit for bit, and their workloads read them."""

import shutil

import numpy as np
import pytest
import torch
from imports import (
    assert_lines,
    assert_predictor,
    cut,
    done,
    edit_file,
    read_lines,
    rollout_reference,
    write_decisions,
    write_rollouts,
)
from layouts import assert_same, predictor_sample, rand, save, write_lines, write_predictor
from stores import noise, same_bits

import prefeat as pf
from prefeat.adapters import workloads


@pytest.fixture
def target(tmp_path):
    return tmp_path / "store.zarr"


def rollouts(tmp_path, chunks):
    """A folder without previews, with a manifest for each case. `chunks[case][action]` is a range."""
    root = write_rollouts(tmp_path / "old", len(chunks), len(chunks[0]), lambda case, at: chunks[case][at])
    shutil.rmtree(root / "videos")
    return root


def assert_chunks(root, target, chunks, block=17):
    store = pf.open(target)
    wanted = [(c, a, x) for c, row in enumerate(chunks) for a, run in enumerate(row) for x in run]
    keys = workloads.rollout_keys(store)
    assert [tuple(key.values()) for key in keys] == wanted
    data = pf.Dataset(store, workloads.rollout_sample, [key | {"block": block} for key in keys])
    for at, key in enumerate(keys):
        assert_same(data[at] | {"block": block}, rollout_reference(root, **key, block=block))
    steps = [key | {"step": step} for key in keys for step in range(2)]
    assert workloads.rollout_keys(store, steps=True) == steps


LONG, SHORT, LATE = range(3), range(2), range(1, 3)


def test_rollouts_saved_from_chunk_1_on(tmp_path, target):
    root = rollouts(tmp_path, chunks := [[LATE, LATE]] * 2)
    report = pf.import_files(root, target, layout="rollouts", counts={"chunk": 3})
    assert (report.problems, report.notes) == ([], []) and pf.verify(target).ok
    assert list(pf.open(target).dimensions["chunk"]) == [1, 2]
    assert_chunks(root, target, chunks)


@pytest.mark.parametrize(
    "chunks",
    [
        [[LONG, SHORT], [LONG, SHORT]],
        [[LONG, LONG], [SHORT, SHORT]],
        [[SHORT, LONG], [LONG, LONG]],
        [[LONG, LATE], [range(1, 2), LONG]],
    ],
    ids=["by action", "by case", "the worker went on", "other first chunks"],
)
def test_rollouts_with_different_chunks(tmp_path, target, chunks):
    root = rollouts(tmp_path, chunks)
    report = pf.import_files(root, target, layout="rollouts")
    assert report.ok and pf.verify(target).ok
    assert_lines(report.notes, ("have fewer chunks",))
    assert_chunks(root, target, chunks)
    assert pf.import_files(root, target, layout="rollouts").stages["rollout"]["kept"] == 4


@pytest.mark.parametrize("sign", ["preview", "option"])
def test_a_short_rollout_at_a_manifests_end_needs_a_sign_that_it_is_finished(tmp_path, target, sign):
    root = rollouts(tmp_path, chunks := [[LONG, LONG], [LONG, SHORT]])
    report = pf.import_files(root, target, layout="rollouts")
    assert_lines(report.problems, ("case=1, action=1", "lacks chunk=2", "--allow-missing"))
    if sign == "preview":
        (root / "videos").mkdir()
        (root / "videos/case_0001_action_01.mp4").write_bytes(b"mp4")
    assert pf.import_files(root, target, layout="rollouts", allow_missing=sign == "option").ok
    assert_chunks(root, target, chunks)


def test_workers_killed_at_the_same_chunk_of_one_case_left_unfinished_rollouts(tmp_path, target):
    root = rollouts(tmp_path, [[LONG, LONG], [SHORT, SHORT]])
    rows = [row for path in sorted(root.glob("manifests/*")) for row in read_lines(path)]
    for action in range(2):
        write_lines(root / f"manifests/worker_0{action}.jsonl", [x for x in rows if x["action_id"] == action])
    report = pf.import_files(root, target, layout="rollouts")
    assert_lines(report.problems, ("case=1, action=0", "unfinished"), ("case=1, action=1", "unfinished"))


def test_a_rollout_with_a_gap_is_never_whole(tmp_path, target):
    root = rollouts(tmp_path, [[[0, 2], LONG]])
    report = pf.import_files(root, target, layout="rollouts", allow_missing=True)
    assert_lines(report.problems, ("action=0", "lacks", "chunk=1"))


def test_a_later_folder_is_judged_by_the_chunks_of_the_store(tmp_path, target):
    pf.import_files(rollouts(tmp_path / "first", [[LONG]]), target, layout="rollouts")
    root = rollouts(tmp_path, [[[]], [SHORT]])
    (root / "cases/case_0000.safetensors").unlink()
    assert_lines(pf.import_files(root, target, layout="rollouts").problems, ("case=1", "lacks chunk=2"))


def test_rollouts_with_text_for_more_blocks_than_context(tmp_path, target):
    root = rollouts(tmp_path, chunks := [[LONG]])
    edit_file(
        root / "cases/case_0000.safetensors", block_40_k_txt=rand(1, 2, 6, 4), block_40_v_txt=rand(1, 2, 6, 4)
    )
    assert pf.import_files(root, target, layout="rollouts").ok
    assert_chunks(root, target, chunks)


def test_a_sample_has_the_other_tensors_of_its_case(tmp_path, target):
    root, extras = rollouts(tmp_path, [[LONG], [LONG]]), []
    for case in range(2):
        extras.append(
            {
                "image": rand(1, 3, 4),
                "block_03_q": rand(1, 2),
                "block_17_q": rand(1, 2),
                "context": rand(1, 5),
            }
        )
        edit_file(root / f"cases/case_{case:04}.safetensors", **extras[-1])
    assert_lines(pf.import_files(root, target, layout="rollouts").notes, ("'context' becomes", "'context_2'"))
    keys = [{"case": case, "action": 0, "chunk": 2, "block": 17} for case in range(2)]
    data = pf.Dataset(pf.open(target), workloads.rollout_sample, keys)
    for at, theirs in enumerate(extras):
        more = {"image": theirs["image"][0], "q": theirs["block_17_q"][0], "context_2": theirs["context"][0]}
        assert_same(data[at] | {"block": 17}, rollout_reference(root, **keys[at]) | more)


@pytest.mark.parametrize("lacking", ["prefeature", "cross"])
def test_a_predictor_block_may_have_only_its_text_or_its_prefeatures(tmp_path, target, lacking):
    root = write_predictor(tmp_path / "old", prompts=2, blocks=(4, 17))
    other = predictor_sample(root, 1, 1, 1, block=4)
    for path in root.rglob("block_04.safetensors") if lacking == "prefeature" else ():
        path.unlink()
    for path in root.rglob("cross_attention.safetensors") if lacking == "cross" else ():
        edit_file(path, block_04_k=None, block_04_v=None)
    assert pf.import_files(root, target, layout="predictor").ok
    assert_predictor(root, target, [0, 1])
    store = pf.open(target)
    if lacking == "prefeature":
        assert_same(store["cross_v"].at(prompt=1, block=4).torch(), other["cross_v"])
    with pytest.raises(pf.MissingError, match="block=4"):
        workloads.PredictorSamples(store, block=4)


def test_a_block_that_only_one_prompt_lacks_is_unfinished(tmp_path, target):
    root = write_predictor(tmp_path / "old", prompts=2)
    for path in (root / "prompt_0001").rglob("block_03.safetensors"):
        path.unlink()
    assert_lines(
        pf.import_files(root, target, layout="predictor").problems, ("prompt=1", "'prefeature'", "block=3")
    )


def test_a_predictor_folder_with_extra_tensors(tmp_path, target):
    root = write_predictor(tmp_path / "old", prompts=2)
    ids, seeds, clean, step = (
        [torch.arange(3)[None], torch.arange(7)[None]],
        torch.tensor([[7], [8]]),
        rand(1, 2, 3),
        rand(1, 4),
    )
    for prompt in range(2):
        edit_file(root / f"prompt_000{prompt}/cross_attention.safetensors", token_ids=ids[prompt])
    edit_file(
        root / "prompt_0001/trajectory.safetensors",
        seed=seeds[0].clone(),
        chunk_01_clean=clean,
        chunk_02_step_01_x0=step,
    )
    edit_file(root / "prompt_0001/chunk0_context/trajectory.safetensors", seed=seeds[1])
    edit_file(root / "prompt_0001/clean_prefeatures/block_17.safetensors", scale=step)
    assert pf.import_files(root, target, layout="predictor").ok
    assert_predictor(root, target, [0, 1])
    store = pf.open(target)
    for name, labels, tensor in [
        ("token_ids", {}, ids[1][0]),
        ("seed", {}, seeds[0, 0]),
        ("chunk0_seed", {}, seeds[1, 0]),
        ("clean", {"chunk": 1}, clean[0]),
        ("x0", {"chunk": 2, "step": 1}, step[0]),
        ("scale", {"block": 17}, step[0]),
    ]:
        assert_same(store[name].at(prompt=1, **labels).torch(), tensor)


def test_a_tensor_that_the_store_has_no_field_for_costs_no_record(tmp_path, target):
    pf.import_files(write_predictor(tmp_path / "first", prompts=1), target, layout="predictor")
    root = write_predictor(tmp_path / "old", prompts=2)
    edit_file(root / "prompt_0001/trajectory.safetensors", seed=torch.tensor([7]))
    assert_lines(pf.import_files(root, target, layout="predictor").problems, ("no field 'seed'",))
    assert_predictor(root, target, [0, 1])


def test_a_later_import_that_leaves_everything_out_makes_the_store_incomplete(tmp_path, target):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
    np.save(tmp_path / "first/0.npy", np.ones(2))
    (tmp_path / "second/1.npy").write_bytes(b"cut")
    pf.import_files(tmp_path / "first", target, pattern="{case}.npy")
    assert not pf.import_files(tmp_path / "second", target, pattern="{case}.npy").ok
    assert pf.verify(target).state == "incomplete" and done(target) == [(0,)]


@pytest.mark.parametrize("shapes", [[(2, 4), (3, 4), (3000, 4)], [(2, 3), (3, 2), (60, 50)]])
def test_a_later_import_may_hold_longer_cells(tmp_path, target, shapes):
    (root := tmp_path / "old").mkdir()
    arrays = [noise(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    for cases in ([0, 1], [2]):
        for case in cases:
            np.save(root / f"{case}.npy", arrays[case])
        assert pf.import_files(root, target, pattern="{case}.npy").ok
    for case, array in enumerate(arrays):
        assert same_bits(pf.open(target)["features"].at(case=case).numpy(), array)


def test_later_decisions_may_have_more_rows(tmp_path, target):
    root = write_decisions(tmp_path / "old", 1)
    pf.import_files(root, target, layout="decisions")
    example = {"id": "long", "source": "s", "n_prompt": 4000, "n_canvas": 96, "decisions": []}
    save(root / "long.safetensors", {"feats": (feats := rand(4096, 8, dtype=torch.float16))})
    write_lines(
        root / "manifest.jsonl",
        [*read_lines(root / "manifest.jsonl"), example | {"path": "long.safetensors"}],
    )
    assert pf.import_files(root, target, layout="decisions").ok
    assert_same(list(workloads.DecisionExamples(pf.open(target), type_ids={})[1]), [example, feats])


def test_a_cell_that_a_fixed_axis_has_no_room_for_costs_only_its_record(tmp_path, target):
    (root := tmp_path / "old").mkdir()
    for rows in ({0: 2}, {1: 5, 2: 2}):
        for case, count in rows.items():
            np.save(root / f"{case}.npy", np.ones((count, 4)))
        report = pf.import_files(root, target, pattern="{case}.npy")
    assert_lines(report.problems, ("case=1", "[5, 4]", "[2, 4]", "prefeat repack"))
    assert done(target) == [(0,), (2,)]


def test_a_missing_file_is_not_taken_for_its_namesake_in_the_folder_above(tmp_path, target):
    root = write_decisions(tmp_path / "old", 2)
    (root / "feats/1.safetensors").rename(root / "1.safetensors")
    report = pf.import_files(root, target, layout="decisions")
    assert_lines(report.problems, ("has no file 'feats/1.safetensors'",), ("no line", "1.safetensors"))


@pytest.mark.parametrize("fault", ["unfinished", "truncated"])
def test_a_stage_that_was_left_out_whole_is_incomplete_until_it_is_mended(tmp_path, target, fault):
    root = rollouts(tmp_path, chunks := [[LONG, LONG]])
    source = shutil.copytree(root, tmp_path / "faulty")
    for path in source.glob("steps/*/*/*") if fault == "truncated" else ():
        cut(path)
    counts = {"chunk": 4} if fault == "unfinished" else None
    assert not pf.import_files(source, target, layout="rollouts", counts=counts).ok
    assert pf.verify(target).state == "incomplete"
    assert [fault in why for _, why in pf.open(target).failures("rollout")] == [True, True]
    assert pf.import_files(root, target, layout="rollouts").ok and pf.verify(target).ok
    assert_chunks(root, target, chunks)


def test_values_that_were_all_refused_can_be_allowed_later(tmp_path, target):
    (root := tmp_path / "old").mkdir()
    np.save(root / "0.npy", values := np.array([np.inf, 1]))
    assert not pf.import_files(root, target, pattern="{case}.npy").ok and not pf.verify(target).ok
    assert pf.import_files(root, target, pattern="{case}.npy", allow_nonfinite=True).ok
    assert same_bits(pf.open(target)["features"].at(case=0).numpy(), values)
