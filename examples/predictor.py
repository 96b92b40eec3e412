"""Train a step predictor for a video diffusion model from its stored trajectories, on several ranks.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/predictor.py predictor-run

The teacher is diffusers' Wan transformer, small and with random weights. It denoises a video chunk by chunk.
The predictor is one of its blocks, which learns to give the next step's hidden state and flow in its place.
If the run is killed, the same command resumes it from its checkpoint. Each rank logs a JSON line a step.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import WanTransformer3DModel
from torch import nn
from torch.nn import functional as F

import prefeat as pf
from prefeat.adapters.workloads import PredictorSamples, predictor_stage

PROMPTS, CHUNKS, BLOCK = 8, 3, 1
TIMESTEPS = [1000.0, 937.5, 833.33, 625.0]
FRAMES, CHANNELS, SIDE, PATCH = 3, 4, 8, 2
HEADS, HEAD_WIDTH, TEXT_TOKENS, TEXT_WIDTH = 2, 12, 6, 16
LATENT, WIDTH, TOKENS = (FRAMES, CHANNELS, SIDE, SIDE), HEADS * HEAD_WIDTH, FRAMES * (SIDE // PATCH) ** 2
CONFIG = {
    "patch_size": (1, PATCH, PATCH),
    "num_attention_heads": HEADS,
    "attention_head_dim": HEAD_WIDTH,
    "in_channels": CHANNELS,
    "out_channels": CHANNELS,
    "text_dim": TEXT_WIDTH,
    "freq_dim": 32,
    "ffn_dim": 4 * WIDTH,
    "num_layers": 3,
}
STAGE = predictor_stage(
    contract={"model": "random Wan transformer", "seed": 0, "config": CONFIG, "timesteps": TIMESTEPS},
    latent=LATENT,
    hidden=(TOKENS, WIDTH),
    cross=(TEXT_TOKENS, HEADS, HEAD_WIDTH),
)


def run_teacher(wan, clean: list[torch.Tensor], latent: torch.Tensor, timestep: float, text: torch.Tensor):
    """The flow, hidden state, prefeature, K and V of a chunk that follows the `clean` ones."""
    block, seen = wan.blocks[BLOCK], {}
    modules = (wan.blocks[-1], wan.blocks[BLOCK - 1], block.attn2.norm_k, block.attn2.to_v)
    hooks = [x.register_forward_hook(lambda module, _, out: seen.update({module: out[0]})) for x in modules]
    times = F.pad(torch.full((1, TOKENS), timestep), (len(clean) * TOKENS, 0))
    flow = wan(torch.cat([*clean, latent]).transpose(0, 1)[None], times, text).sample[0].transpose(0, 1)
    for hook in hooks:
        hook.remove()
    hidden, prefeature, k, v = (seen[module] for module in modules)
    return flow[-FRAMES:], hidden[-TOKENS:], prefeature[-TOKENS:], k, v


@torch.no_grad()
def roll_out(wan, record) -> None:
    random = torch.Generator().manual_seed(record.key["prompt"])
    text, clean = torch.randn(1, TEXT_TOKENS, TEXT_WIDTH, generator=random), []
    for chunk in range(CHUNKS):
        latent = torch.randn(LATENT, generator=random)
        for step, (now, then) in enumerate(zip(TIMESTEPS, [*TIMESTEPS[1:], 0], strict=True)):
            flow, hidden, *_ = run_teacher(wan, clean, latent, now, text)
            for name, tensor in {"noisy_latent": latent, "flow": flow, "hidden": hidden}.items():
                record.put(name, tensor.bfloat16(), chunk=chunk, step=step)
            record.put("timestep", [now] * FRAMES, chunk=chunk, step=step)
            latent = latent + (then - now) / 1000 * flow
        *_, prefeature, k, v = run_teacher(wan, clean, latent, 0.0, text)
        record.put("prefeature", prefeature.bfloat16(), chunk=chunk, block=BLOCK)
        clean.append(latent)
    for name, tensor in {"cross_k": k, "cross_v": v}.items():
        record.put(name, tensor.unflatten(1, (HEADS, -1)).bfloat16(), block=BLOCK)


def build(wan, path: Path) -> pf.Store:
    counts = {"prompt": PROMPTS, "chunk": CHUNKS, "step": len(TIMESTEPS)}
    store = pf.create(path, {name: range(count) for name, count in counts.items()} | {"block": [BLOCK]})
    with store.writer(STAGE) as writer:
        for key in writer.missing(part=(dist.get_rank(), dist.get_world_size())):
            with writer.record(**key) as record:
                roll_out(wan, record)
    dist.barrier()
    return pf.open(path)


def attend_to_stored(attention, tokens: torch.Tensor, text: tuple[torch.Tensor, torch.Tensor], *_):
    """Wan's cross-attention on K and V from the store, so that training needs no text encoder."""
    query = attention.norm_q(attention.to_q(tokens)).unflatten(2, (HEADS, -1))
    mixed = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, *text)))
    return attention.to_out[0](mixed.transpose(1, 2).flatten(2))


class Predictor(nn.Module):
    """Takes over parts of the teacher. Its block, and the layers before and after that, are trained."""

    def __init__(self, wan) -> None:
        super().__init__()
        wan.requires_grad_(False)
        self.rope, self.patches, self.time = wan.rope, wan.patch_embedding, wan.condition_embedder
        self.block = wan.blocks[BLOCK].requires_grad_(True)
        self.block.attn2.set_processor(attend_to_stored)
        del self.block.attn2.to_k, self.block.attn2.to_v, self.block.attn2.norm_k
        self.fuse = nn.Linear(3 * WIDTH + 1, WIDTH)
        self.head = nn.Linear(WIDTH, CHANNELS * PATCH**2)

    def forward(self, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
        """The target step's hidden state and flow."""
        anchor, history = batch["anchor_hidden"], batch["history_prefeature"]
        patches = self.patches(batch["noisy_latent"].transpose(1, 2)).flatten(2).transpose(1, 2)
        distance = batch["anchor_distance"].view(-1, 1, 1).expand(-1, TOKENS, 1) / 1000
        tokens = anchor + self.fuse(torch.cat([patches, anchor, batch["previous_hidden"], distance], dim=2))
        times = F.pad(batch["timestep"].repeat_interleave(TOKENS // FRAMES, dim=1), (history.shape[1], 0))
        embedded = self.time.time_embedder(self.time.timesteps_proj(times.flatten()))
        modulation = self.time.time_proj(F.silu(embedded)).view(*times.shape, 6, WIDTH)
        rope = self.rope(torch.empty(1, CHANNELS, (batch["chunk"] + 1) * FRAMES, SIDE, SIDE))
        text = (batch["cross_k"], batch["cross_v"])
        hidden = self.block(torch.cat([history, tokens], dim=1), text, modulation, rope)[:, -TOKENS:]
        grid = self.head(hidden).unflatten(1, (FRAMES, SIDE // PATCH, SIDE // PATCH))
        return hidden, F.pixel_shuffle(grid.movedim(-1, 2), PATCH)


def as_float32(batch: dict) -> dict:
    return {name: x.float() if torch.is_tensor(x) else x for name, x in batch.items()}


def save(path: Path, state: dict) -> None:
    torch.save(state, partial := path.with_suffix(".partial"))
    partial.replace(path)  # a kill while saving leaves the last checkpoint whole


def train(model: nn.Module, store: pf.Store, checkpoint: Path, steps: int, save_every: int) -> None:
    data = PredictorSamples(store, block=BLOCK)
    sampler = pf.Sampler(data, batch_size=2, group_by=("chunk", "target_step"), seed=0)
    loader = pf.Loader(data, sampler, collate=as_float32)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    shared = nn.parallel.DistributedDataParallel(model)
    while step < steps:
        for batch in loader:
            hidden, flow = shared(batch)
            loss = F.mse_loss(hidden, batch["target_hidden"]) + F.mse_loss(flow, batch["target_flow"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            line = {"step": step, "rank": sampler.rank, "loss": loss.item()}
            line |= {name: batch[name] for name in ("prompt_ids", "chunk", "target_step")}
            sys.stdout.write(json.dumps(line) + "\n")  # one write, so that the ranks' lines do not mix
            if sampler.rank == 0 and (step % save_every == 0 or step == steps):
                save(checkpoint, {name: part.state_dict() for name, part in parts.items()} | {"step": step})
            if step == steps:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the store and the checkpoint go")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=5)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    wan = WanTransformer3DModel(**CONFIG)
    store = build(wan, args.folder / "trajectories.zarr")
    train(Predictor(wan), store, args.folder / "checkpoint.pt", args.steps, args.save_every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
