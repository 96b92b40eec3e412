"""Hand-written folders of rollouts, trajectories and decisions, and what the tests of import share."""

import json

import torch
from layouts import HIDDEN, LATENT, assert_same, predictor_sample, rand, save, write_lines
from safetensors.torch import load, load_file

import prefeat as pf
from prefeat.adapters import workloads
from prefeat.cli import main

BLOCKS, FRAMES, FRAME_TOKENS = (3, 17), (0, 2, 3), 5


def command(capsys, *arguments):
    """The exit code and the JSON of a command."""
    capsys.readouterr()
    code = main([*map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out)


def snapshot(root):
    """What any change to a folder would alter."""
    paths = [root, *root.rglob("*")]
    return {p: (p.stat().st_mtime_ns, p.stat().st_ctime_ns, p.is_file() and p.read_bytes()) for p in paths}


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def cut(path, keep=-5):
    path.write_bytes(path.read_bytes()[:keep])


def assert_lines(lines, *expected):
    """There is one line for each tuple of texts, which holds all of them, and no other line."""
    for texts in expected:
        assert sum(all(text in line for text in texts) for line in lines) == 1, (texts, lines)
    assert len(lines) == len(expected), lines


def chunk_name(case, action, chunk):
    return f"case_{case:04}/action_{action:02}/chunk_{chunk:02}.safetensors"


def write_rollouts(root, cases=2, actions=2, chunks=lambda case, action: range(len(FRAMES))):
    torch.manual_seed(1)
    for case in range(cases):
        text = {f"block_{block:02}_{part}_txt": rand(1, 2, 6, 4) for block in BLOCKS for part in "kv"}
        text["text_valid_mask"] = torch.arange(6)[None] < 3 + case
        save(root / f"cases/case_{case:04}.safetensors", text)
        keys = [(case, action, chunk) for action in range(actions) for chunk in chunks(case, action)]
        write_lines(root / f"manifests/worker_{case:02}.jsonl", [write_chunk(root, *key) for key in keys])
    (root / "videos").mkdir()
    (root / "videos/case_0000_action_01.mp4").write_bytes(bytes(range(256)))
    return root


def write_chunk(root, case, action, chunk):
    name, frames = chunk_name(case, action, chunk), FRAMES[chunk]
    steps = {f"step_{step}_latent": rand(1, *LATENT) for step in range(2)}
    steps |= {f"step_{step}_timestep": rand(1, 4, dtype=torch.float32) for step in range(2)}
    save(root / "steps" / name, steps)
    files = {str(block): f"context_prefeature/block_{block:02}/{name}" for block in BLOCKS}
    for file in files.values():
        context = {
            "context_prefeature": rand(1, frames * FRAME_TOKENS, 8),
            "context_valid_mask": torch.ones(1, frames * FRAME_TOKENS, dtype=torch.bool),
            "selected_frame_indices": torch.arange(frames)[None] + action,
            "rope_temporal_size": torch.tensor([frames + 4], dtype=torch.int32),
            "start_rope_start_idx": torch.tensor([frames]),
        }
        save(root / file, context)
    return {
        "case_id": case,
        "action_id": action,
        "chunk_id": chunk,
        "step_tensor_file": f"steps/{name}",
        "case_tensor_file": f"cases/case_{case:04}.safetensors",
        "context_tensor_files": files,
        "context_block_ids": list(BLOCKS),
        "context_frames": frames,
        "schema_version": 1,
        "padding": "none",
        "pose": f"w-{action}, é",
    }


def write_trajectories(root, cases=3, chunks=2, steps=3):
    torch.manual_seed(2)
    write_lines(root / "cases.jsonl", [{"prompt": f"a café, number {case}"} for case in range(cases)])
    for case in range(cases):
        for chunk in range(chunks):
            tensors = {}
            for step in range(steps):
                tensors[f"step_{step}_final_hidden"] = rand(1, *HIDDEN)
                tensors[f"step_{step}_flow"] = rand(1, *LATENT)
                tensors[f"step_{step}_timestep"] = torch.randint(1000, (1, 3))
            save(root / f"steps/case_{case:06}/chunk_{chunk:02}.safetensors", tensors)
    return root


def write_decisions(root, count=6):
    torch.manual_seed(3)
    rows = []
    for number in range(count):
        prompt, path = 3 + number % 4, f"feats/{number}.safetensors"
        decision = {"qid": "q", "type": "pick", "slot": prompt, "spans": [[0, 1], [1, 3]], "alias": [4, 5]}
        decision |= {"prior": [-0.25, float("-inf")], "gold": [1, 0] if number % 2 else None}
        example = {"id": f"../set/{count - number}.0", "source": "café", "n_prompt": prompt, "n_canvas": 2}
        rows.append(example | {"decisions": [decision] * (number % 3), "path": path})
        save(root / path, {"feats": rand(prompt + 2, 8, dtype=torch.float16)})
    write_lines(root / "manifest.jsonl", rows)
    return root


def edit_file(path, **changes):
    """Set tensors of a file, or with None remove them."""
    save(path, {name: x for name, x in (load(path.read_bytes()) | changes).items() if x is not None})


def done(target, stage=None):
    return [tuple(key.values()) for key in pf.open(target).done(stage)]


def rollout_reference(root, case, action, chunk, block):
    name = chunk_name(case, action, chunk)
    text, steps = load_file(root / f"cases/case_{case:04}.safetensors"), load_file(root / "steps" / name)
    context = load_file(root / f"context_prefeature/block_{block:02}" / name)
    found = {key.replace("_prefeature", ""): tensor[0] for key, tensor in context.items()}
    found |= {x: torch.cat([steps[f"step_{step}_{x}"] for step in range(2)]) for x in ("latent", "timestep")}
    found |= {x: text[f"block_{block:02}_{x}"][0] for x in ("k_txt", "v_txt")}
    found |= {"text_valid_mask": text["text_valid_mask"][0], "metadata": {"pose": f"w-{action}, é"}}
    return found | {"case": case, "action": action, "chunk": chunk, "block": block}


def assert_predictor(root, target, prompts):
    data = workloads.PredictorSamples(pf.open(target), prompts=prompts)
    assert len(data) == 6 * len(prompts) and done(target) == [(prompt,) for prompt in prompts]
    for at in range(len(data)):
        assert_same(data[at], predictor_sample(root, *data.key(at)))
