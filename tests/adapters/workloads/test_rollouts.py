import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from layouts import LATENT, assert_same, rand, save
from safetensors.torch import load_file

import prefeat as pf
from prefeat.adapters.workloads import (
    put_chunk,
    put_preview,
    put_text,
    rollout_sample,
    rollout_stage,
    text_stage,
)

BLOCKS, FRAMES, LIMIT, TOKENS = [3, 17], [0, 2, 4, 4], 9, [4, 9]
DIMENSIONS = {"case": range(2), "action": range(2), "chunk": range(4), "step": range(2), "block": BLOCKS}
TEXT = text_stage(contract={}, shape=(2, LIMIT, 4))
ROLLOUT = rollout_stage(
    contract={}, targets={"velocity": LATENT, "h": (7, 8)}, frame=(5, 8), max_context_frames=4
)
RAGGED = ("context", "context_valid_mask", "selected_frame_indices")


def make_context(frames):
    return {
        "context": rand(5 * frames, 8),
        "context_valid_mask": torch.rand(5 * frames) < 0.8,
        "selected_frame_indices": torch.randperm(30)[:frames].sort().values,
        "rope_temporal_size": torch.randint(99, ()),
        "start_rope_start_idx": torch.randint(99, ()),
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    torch.manual_seed(1)
    for case, block in itertools.product(range(2), BLOCKS):
        save(root / f"text/{case}/{block}", {name: rand(2, TOKENS[case], 4) for name in ("k_txt", "v_txt")})
    for case, action, chunk in itertools.product(range(2), range(2), range(4)):
        for step in range(2):
            targets = {"velocity": rand(*LATENT), "h": rand(7, 8), "timestep": 1000 * torch.rand(4)}
            save(root / f"steps/{case}/{action}/{chunk}/{step}", targets)
        for block in BLOCKS:
            save(root / f"context/{case}/{action}/{chunk}/{block}", make_context(FRAMES[chunk]))
    return root


def notes(chunk):
    return {"case": "theirs", "chunk": -1, "context": None, "pose": [chunk, 0.5]}


def build(path, root, part=None):
    """Write what is missing, and return the keys of those rollouts."""
    store = pf.create(path, DIMENSIONS)
    with store.writer(TEXT) as writer:
        for key in writer.missing(part=part):
            files = {block: load_file(root / f"text/{key['case']}/{block}") for block in BLOCKS}
            with writer.record(**key) as record:
                put_text(record, {block: (x["k_txt"], x["v_txt"]) for block, x in files.items()})
    with store.writer(ROLLOUT) as writer:
        for key in (missing := writer.missing(part=part)):
            with writer.record(**key) as record:
                for chunk in range(4):
                    at = f"{key['case']}/{key['action']}/{chunk}"
                    steps = {step: load_file(root / f"steps/{at}/{step}") for step in range(2)}
                    context = {block: load_file(root / f"context/{at}/{block}") for block in BLOCKS}
                    put_chunk(record, chunk, steps=steps, context=context, metadata=notes(chunk))
                put_preview(record, b"\0\0\0\x18ftyp" if key["action"] else None)
    return missing


@pytest.fixture(scope="module")
def store(root, tmp_path_factory):
    path = tmp_path_factory.mktemp("store")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(partial(build, path, root), [(0, 2), (1, 2), None]))
    return pf.open(path)


def load_sample(root, case, action, chunk, step, block):
    sample = {"text_valid_mask": torch.tensor([token < TOKENS[case] for token in range(LIMIT)])}
    for name, tensor in load_file(root / f"text/{case}/{block}").items():
        sample[name] = torch.zeros(2, LIMIT, 4, dtype=torch.bfloat16)
        sample[name][:, : TOKENS[case]] = tensor
    sample |= load_file(root / f"steps/{case}/{action}/{chunk}/{step}")
    sample |= load_file(root / f"context/{case}/{action}/{chunk}/{block}")
    key = {"case": case, "action": action, "chunk": chunk, "step": step}
    return sample | key | {"metadata": notes(chunk)}


def loop_collate(samples):
    batch = {"metadata": [sample["metadata"] for sample in samples]}
    for name in samples[0].keys() - {"metadata", *RAGGED}:
        batch[name] = torch.stack([torch.as_tensor(sample[name]) for sample in samples])
    for name in RAGGED:
        rows = [sample[name] for sample in samples]
        batch[name] = rows[0].new_zeros(len(rows), max(map(len, rows)), *rows[0].shape[1:])
        batch[f"{name}_mask"] = torch.zeros(batch[name].shape[:2], dtype=torch.bool)
        for at, row in enumerate(rows):
            batch[name][at, : len(row)] = row
            batch[f"{name}_mask"][at, : len(row)] = True
    return batch


@pytest.mark.parametrize("group_by", [(), "chunk"])
def test_samples_and_batches_equal_the_files(root, store, group_by):
    keys = store.keys(case=..., action=..., chunk=..., step=...)
    data = pf.Dataset(store, partial(rollout_sample, block=17), keys)
    samples = [load_sample(root, **key, block=17) for key in keys]
    assert_same([data[at] for at in range(len(data))], samples)
    batches = list(pf.Sampler(data, batch_size=3, group_by=group_by))
    expected = [loop_collate([samples[at] for at in batch]) for batch in batches]
    assert_same(list(pf.Loader(data, batches)), expected)
    plain = torch.utils.data.DataLoader(data, batch_sampler=batches, collate_fn=data.collate)
    assert_same(list(plain), expected)


def test_steps_and_blocks_that_are_not_named_become_axes(root, store):
    sample = partial(rollout_sample, fields=["h", "k_txt", "context"])
    data = pf.Dataset(store, sample, store.keys(case=1, action=0, chunk=[1, 3]))
    batch = data[[0, 1]]
    assert batch.keys() == {"h", "k_txt", "context", "context_mask", "case", "action", "chunk"}
    assert_same(data.collate([data[0], data[1]]), batch)
    for (row, chunk), (place, block) in itertools.product(enumerate([1, 3]), enumerate(BLOCKS)):
        expected = load_sample(root, 1, 0, chunk, place, block)
        assert_same(batch["h"][row, place], expected["h"])
        assert_same(batch["k_txt"][row, place], expected["k_txt"])
        assert_same(batch["context"][row, place, : 5 * FRAMES[chunk]], expected["context"])


def test_a_preview_is_optional(store):
    assert store["preview"].at(case=0).present().tolist() == [False, True]
    assert store["preview"].at(case=0, action=1).value() == b"\0\0\0\x18ftyp"


def test_a_rerun_skips_what_is_complete(tmp_path, root):
    first, second = build(tmp_path, root, (0, 2)), build(tmp_path, root)
    assert (len(first), len(second), build(tmp_path, root)) == (2, 2, [])
    assert len(pf.open(tmp_path).done("rollout")) == 4


def write_alike(path, context):
    """One rollout, all of whose chunks have this context."""
    target = {"velocity": rand(*LATENT), "h": rand(7, 8), "timestep": [833.33] * 4}
    store = pf.create(path, DIMENSIONS)
    with store.writer(ROLLOUT) as writer, writer.record(case=0, action=1) as record:
        for chunk in range(4):
            put_chunk(record, chunk, steps={0: target, 1: target}, context=context)
        put_preview(record, None)
    return store


@pytest.mark.parametrize("indices", [[], [0, 5]])
def test_plain_python_values_serve(tmp_path, indices):
    plain = {
        "selected_frame_indices": indices,
        "rope_temporal_size": 4,
        "context_valid_mask": [True] * 5 * len(indices),
    }
    store = write_alike(tmp_path, dict.fromkeys(BLOCKS, make_context(len(indices)) | plain))
    at = {"case": 0, "action": 1, "chunk": 2}
    assert store["selected_frame_indices"].at(**at, block=3).numpy().tolist() == indices
    assert_same(store["timestep"].at(**at, step=0).torch(), torch.full((4,), 833.33))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({}, "block=17.*missing"),
        ({17: make_context(3)}, "disagree on the number of frames"),
        ({17: make_context(2) | {"selected_frame_indices": [4, 1]}}, "block 17 are not sorted"),
        ({17: make_context(2) | {"selected_frame_indices": [0.5, 1]}}, "not exact in int64"),
        ({17: make_context(2) | {"selected_frame_indices": torch.tensor(1)}}, "list of frame indices"),
        ({17: make_context(2) | {"context": rand(9, 8)}}, "9 tokens for 2 frames"),
        ({17: make_context(2) | {"context_valid_mask": [True] * 9}}, "length 9, but 10"),
        ({17: {"context": rand(10, 8)}}, "lacks 'selected_frame_indices'"),
    ],
)
def test_a_bad_context_is_refused(tmp_path, other, cause):
    with pytest.raises(pf.RefusedError, match=f"case=0, action=1, chunk=0.*{cause}"):
        write_alike(tmp_path, {3: make_context(2)} | other)
    assert not pf.open(tmp_path).done()


@pytest.mark.parametrize("tokens", [(10, 10), (4, 5)])
def test_a_text_over_the_limit_or_of_two_lengths_is_refused(tmp_path, tokens):
    with (
        pytest.raises(pf.RefusedError, match=r"case=1.*limit of 9 tokens"),
        pf.create(tmp_path, DIMENSIONS).writer(TEXT) as writer,
        writer.record(case=1) as record,
    ):
        put_text(record, {block: [rand(2, n, 4)] * 2 for block, n in zip(BLOCKS, tokens, strict=True)})


@pytest.mark.parametrize("name", ["context", "context_mask", "k_txt", "metadata"])
def test_a_target_cannot_take_one_of_our_names(name):
    with pytest.raises(pf.UsageError, match=f"cannot be named '{name}'"):
        rollout_stage(contract={}, targets={name: (2,)})
