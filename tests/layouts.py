"""Folders of safetensors and JSONL files as teams write them by hand, and plain loops that read them."""

import json

import torch
from safetensors.torch import load_file, save_file

LATENT, HIDDEN, CROSS = (3, 2, 4, 5), (12, 8), (6, 2, 4)


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def save(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def assert_same(found, expected, where="value"):
    """Equal to the bit, in type and in shape, through dicts and lists."""
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        as_bytes = [x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8) for x in (found, expected)]
        assert torch.equal(*as_bytes), where
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for name in expected:
            assert_same(found[name], expected[name], f"{where}.{name}")
    elif isinstance(expected, list):
        assert type(found) is list and len(found) == len(expected), where
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{at}]")
    else:
        assert (type(found), found) == (type(expected), expected), where


def write_predictor(root, prompts=3, chunks=3, steps=4, blocks=(3, 17)):
    torch.manual_seed(4)
    for prompt in range(prompts):
        folder, trajectory = root / f"prompt_{prompt:04}", {}
        for chunk in range(1, chunks):
            for step in range(steps):
                name = f"chunk_{chunk:02}_step_{step:02}_"
                trajectory[name + "noisy_latent"], trajectory[name + "flow"] = (
                    rand(1, *LATENT),
                    rand(1, *LATENT),
                )
                trajectory[name + "final_hidden"] = rand(1, *HIDDEN)
                trajectory[name + "timestep"] = torch.randint(1000, (1, 3))
        save(folder / "trajectory.safetensors", trajectory)
        first = {f"chunk_00_step_{step:02}_final_hidden": rand(1, *HIDDEN) for step in range(1, steps)}
        save(folder / "chunk0_context/trajectory.safetensors", first)
        for block in blocks:
            name = f"clean_prefeatures/block_{block:02}.safetensors"
            save(folder / name, {f"chunk_{chunk:02}": rand(1, *HIDDEN) for chunk in range(1, chunks - 1)})
            save(folder / "chunk0_context" / name, {"chunk_00": rand(1, *HIDDEN)})
        cross = {f"block_{block:02}_{part}": rand(1, *CROSS) for block in blocks for part in "kv"}
        save(folder / "cross_attention.safetensors", cross)
    return root


def load_prompt(root, prompt, name):
    """A prompt's tensors from the files of this name, chunk 0's among them, without the batch axis."""
    folder = root / f"prompt_{prompt:04}"
    paths = [path for path in (folder / name, folder / "chunk0_context" / name) if path.exists()]
    return {key: tensor[0] for path in paths for key, tensor in load_file(path).items()}


def predictor_sample(root, prompt, chunk, step, block=17):
    trajectory = load_prompt(root, prompt, "trajectory.safetensors")
    clean = load_prompt(root, prompt, f"clean_prefeatures/block_{block:02}.safetensors")
    cross = load_prompt(root, prompt, "cross_attention.safetensors")

    def at(name, chunk=chunk, step=step):
        return trajectory[f"chunk_{chunk:02}_step_{step:02}_{name}"]

    return {
        "noisy_latent": at("noisy_latent"),
        "target_flow": at("flow"),
        "target_hidden": at("final_hidden"),
        "timestep": at("timestep"),
        "anchor_hidden": at("final_hidden", step=step - 1),
        "anchor_timestep": at("timestep", step=step - 1),
        "anchor_distance": (at("timestep").float() - at("timestep", step=step - 1).float()).abs().mean(),
        "previous_hidden": at("final_hidden", chunk=chunk - 1),
        "history_prefeature": torch.cat([clean[f"chunk_{earlier:02}"] for earlier in range(chunk)]),
        "cross_k": cross[f"block_{block:02}_k"],
        "cross_v": cross[f"block_{block:02}_v"],
        "prompt_id": prompt,
        "chunk": chunk,
        "target_step": step,
    }


def predictor_batch(root, triples):
    samples = [predictor_sample(root, *triple) for triple in triples]
    names = [name for name, value in samples[0].items() if isinstance(value, torch.Tensor)]
    _, chunk, step = triples[0]
    about = {
        "prompt_ids": [t[0] for t in triples],
        "chunk": chunk,
        "anchor_step": step - 1,
        "target_step": step,
    }
    return {name: torch.stack([sample[name] for sample in samples]) for name in names} | about
