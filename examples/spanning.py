"""Run a teacher that is split over several GPUs, or over CPU ranks where there are none.

    torchrun --nproc-per-node 2 examples/spanning.py spanning.zarr

Every rank holds a slice of the weights and takes part in each forward pass. Rank 0 alone opens the store:
it tells the others which records are missing, and writes. A rerun does only what is left.
"""

import argparse
import os
import zlib
from contextlib import nullcontext

import torch
import torch.distributed as dist

import prefeat as pf

PROMPTS = {case: f"a walk through the {case}" for case in ["beach", "canyon", "forest", "harbour"]}
TOKENS, WIDTH, INNER = 16, 32, 128
STAGE = pf.Stage(
    "features",
    per="case",
    contract={"model": "random two-layer network", "seed": 0},
    fields={"hidden": pf.Field("case", {"token": TOKENS, "width": WIDTH}, "float32")},
)


def weights() -> tuple[torch.Tensor, torch.Tensor]:
    """The two layers, each [inner, width]."""
    return tuple(torch.randn(2, INNER, WIDTH, generator=torch.Generator().manual_seed(0)) / 8)


def embed(prompt: str) -> torch.Tensor:
    return torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(zlib.crc32(prompt.encode())))


def build(path: str, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    up, down = (layer.tensor_split(ranks)[rank].to(device) for layer in weights())
    writing = pf.create(path, {"case": PROMPTS}).writer(STAGE, inputs=PROMPTS) if rank == 0 else nullcontext()
    with writing as writer:
        # Ranks that each asked the store could get different lists, and then sum unrelated activations.
        shared = [writer.missing() if writer else None]
        dist.broadcast_object_list(shared, src=0)
        for key in shared[0]:
            hidden = (embed(PROMPTS[key["case"]]).to(device) @ up.T).relu() @ down
            dist.all_reduce(hidden)
            if writer:
                with writer.record(**key) as record:
                    record.put("hidden", hidden)
    if rank == 0:
        print(f"built {len(shared[0])} records on {ranks} ranks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    args = parser.parse_args()
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        build(args.store, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
