"""The main job, end to end: build DINOv2 features of videos, verify them, and train a student from them.

    python examples/demo.py [VIDEOS]

Without a folder of videos it draws a few clips. Everything is written under demo/.
"""

import argparse
import shlex
import subprocess
import sys
import zlib
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import prefeat as pf

EPOCHS = 6


def draw_clip(path: Path, seed: int) -> None:
    """One second of discs that drift over a plain ground."""
    random = np.random.default_rng(seed)
    ground, *colours = map(tuple, random.integers(0, 256, (7, 3)).tolist())
    starts, speeds = random.uniform(0, 240, (6, 2)), random.uniform(-5, 5, (6, 2))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 24, width=320, height=240)
        for time in range(24):
            picture = Image.new("RGB", (320, 240), ground)
            for centre, colour in zip(starts + time * speeds, colours, strict=True):
                ImageDraw.Draw(picture).circle(tuple(centre), 30, colour)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())


def prefeat(*arguments: object) -> int:
    words = ["prefeat", *map(str, arguments)]
    print(f"\n$ {shlex.join(words)}", flush=True)
    return subprocess.run([sys.executable, "-m", *words]).returncode


def train(store: pf.Store) -> list[float]:
    """Teach a small network to stand in for blocks 4 to 7. Returns each epoch's loss."""
    data = pf.Dataset(store, {"early": store["hidden"].at(block=3), "late": store["hidden"].at(block=7)})
    loader = pf.Loader(data, pf.Sampler(data, batch_size=1, seed=0))
    torch.manual_seed(0)
    width = store["hidden"].shape[-1]
    student = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256), nn.GELU(), nn.Linear(256, width))
    optimizer = torch.optim.AdamW(student.parameters(), 1e-3)
    losses = []
    for epoch in range(EPOCHS):
        total = 0.0
        for batch in loader:
            early, late = batch["early"].float(), batch["late"].float()
            loss = nn.functional.smooth_l1_loss(early + student(early), late)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / len(loader))
        print(f"epoch {epoch}: loss {losses[-1]:.4f}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("videos", nargs="?", type=Path, help="a folder of videos")
    parser.add_argument("--clips", type=int, default=8, help="how many clips to draw")
    parser.add_argument("--frames", type=int, default=8, help="frames to take from each clip")
    args = parser.parse_args()
    videos = args.videos.expanduser() if args.videos else Path("demo/clips")
    if args.videos is None:
        videos.mkdir(parents=True, exist_ok=True)
        for seed in range(args.clips):
            if not (path := videos / f"discs_{seed}.mp4").exists():
                draw_clip(path, seed)
    path = Path(f"demo/{videos.resolve().name}-{args.frames}-{zlib.crc32(bytes(videos.resolve())):08x}.zarr")

    model = ["--model", "facebook/dinov2-small", "--blocks", "3,7", "--frames", args.frames]
    if prefeat("build", videos, path, *model):
        if not path.exists() or not pf.open(path).done():
            raise SystemExit("no clip could be built")
        print("Going on with the clips that were built.")
    if prefeat("verify", path, "--partial") or prefeat("info", path):
        raise SystemExit(1)

    print("\nTraining a student from the store:")
    losses = train(pf.open(path))
    if not losses[-1] < losses[0]:
        raise SystemExit("the loss did not fall")


if __name__ == "__main__":
    main()
