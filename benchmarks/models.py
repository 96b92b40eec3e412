"""Builds with the text teacher, against the same library calls in a tuned plain loop.

python benchmarks/models.py --job embeddings   # MiniLM's sentence_embedding, against sentence-transformers
python benchmarks/models.py --job top-k        # SmolLM2's top 32 on chats, against transformers

Both sides run in this process, load their model inside the timing, and write their results to disk.
"""

import argparse
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import prefeat as pf

MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["a", "cat", "sleeps", "on", "the", "warm", "mat", "while", "rain", "falls", "over", "old", "roofs"]


def sentence(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(4, 60)))


def make_rows(job: str, count: int) -> list[dict]:
    rng = random.Random(0)
    if job == "embeddings":
        return [{"id": at, "text": sentence(rng)} for at in range(count)]
    turns = ("user", "assistant")
    return [
        {"id": at, "messages": [{"role": r, "content": sentence(rng)} for r in turns]} for at in range(count)
    ]


def plain_embeddings(rows: list[dict], folder: Path) -> None:
    model = SentenceTransformer(MINILM, device="cpu")
    vectors = model.encode([row["text"] for row in rows], batch_size=32, convert_to_tensor=True)
    save_file({"sentence_embedding": vectors.bfloat16()}, folder / "all.safetensors")


@torch.inference_mode()
def plain_top_k(rows: list[dict], folder: Path) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    chats = sorted(tokenizer.apply_chat_template([row["messages"] for row in rows]).input_ids, key=len)
    for start in range(0, len(chats), 8):
        batch = tokenizer.pad({"input_ids": chats[start : start + 8]}, return_tensors="pt")
        top = model(**batch, use_cache=False).logits.float().log_softmax(-1).topk(32)
        save_file({"ids": top.indices.int(), "logprobs": top.values.half()}, folder / f"{start}.safetensors")


def built(model: str, rows: list[dict], folder: Path, **options) -> None:
    pf.build(
        folder / "store", pf.TextTeacher(model, **options), rows, workers=0, device="cpu", progress=False
    )


JOBS = {
    "embeddings": (
        {"plain": plain_embeddings, "prefeat": partial(built, MINILM, batch_size=32)},
        (300, 3000),
    ),
    "top-k": ({"plain": plain_top_k, "prefeat": partial(built, SMOL, top_k=32)}, (16, 160)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--job", choices=JOBS, required=True)
    job = parser.parse_args().job
    sides, counts = JOBS[job]
    for count in (2, *counts):  # The first run warms both sides up.
        for side, run in sides.items():
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                run(make_rows(job, count), Path(folder))
                seconds = time.perf_counter() - start
                size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
            if count in counts:
                print(f"{job}, {count} records, {side}: {seconds:.1f} s, {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
