"""What `keep_bits` does to the size of a store, and to the final loss of two students that train on it.

python benchmarks/rounding.py

The teacher is SmolLM2-135M, on paragraphs of the Python reference that ships with the interpreter. Each
student trains on rounded values, and its loss is taken on held-out paragraphs with exact values.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import prefeat as pf

MODEL, WIDTH, MLP = "HuggingFaceTB/SmolLM2-135M-Instruct", 576, "layers.14.mlp"
Rows = dict[str, Tensor]


class SparseAutoencoder(nn.Module):
    """Keeps the 32 largest of 1,024 codes."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(WIDTH, 1024), nn.Linear(1024, WIDTH)

    def forward(self, rows: Rows) -> Tensor:
        codes = self.encoder(rows["mlp"])
        codes = codes * (codes >= codes.topk(32).values[:, -1:])
        return nn.functional.mse_loss(self.decoder(codes), rows["mlp"])


class DraftHead(nn.Module):
    """From three layers at one token to the final state at the next."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, rows: Rows) -> Tensor:
        layers = nn.functional.rms_norm(rows["layers"], [WIDTH]).flatten(1)
        return nn.functional.mse_loss(self.linear(layers), rows["next"])


def token_rows(store: pf.Store, cases: range) -> Rows:
    """Without each text's first token, which is an outlier, and its last, which has no next."""

    def joined(field: str, tokens: slice) -> Tensor:
        cells = (store[field].at(case=case).torch().float().movedim(-2, 0) for case in cases)
        return torch.cat([cell[tokens] for cell in cells])

    inner = slice(1, -1)
    return {
        "mlp": joined(MLP, inner),
        "layers": joined("hidden", inner),
        "next": joined("last_hidden_state", slice(2, None)),
    }


def final_loss(make: Callable[[], nn.Module], train: Rows, held_out: Rows, seed: int, epochs: int) -> float:
    torch.manual_seed(seed)
    student = make()
    batches = [part for _ in range(epochs) for part in torch.randperm(len(train["mlp"])).split(256)]
    optimizer = torch.optim.Adam(student.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for part in batches:
        optimizer.zero_grad()
        student({name: values[part] for name, values in train.items()}).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return student(held_out).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--texts", type=int, default=300)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    paragraphs = dict.fromkeys(
        " ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")
    )
    texts = [text for text in paragraphs if 250 < len(text) < 1000][: args.texts]
    split = len(texts) * 9 // 10
    teacher = pf.TextTeacher(MODEL, blocks=[1, 14, 26], modules=[MLP], outputs=["last_hidden_state"])
    with tempfile.TemporaryDirectory() as folder:
        exact = Path(folder, "exact")
        pf.build(
            exact,
            teacher,
            [{"id": at, "text": text} for at, text in enumerate(texts)],
            workers=0,
            progress=False,
        )
        held_out = token_rows(pf.open(exact), range(split, len(texts)))
        for bits in (None, 3, 1):
            path = exact if bits is None else Path(folder, str(bits))
            if bits is not None:
                pf.repack(exact, path, keep_bits=bits, progress=False)
            train = token_rows(pf.open(path), range(split))
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            print(f"keep_bits={bits}: {size / 1e6:.1f} MB, {len(train['mlp'])} tokens to train on")
            for make in (SparseAutoencoder, DraftHead):
                losses = [final_loss(make, train, held_out, seed, args.epochs) for seed in range(args.seeds)]
                spread = f"{min(losses):.4f} to {max(losses):.4f}"
                print(f"  {make.__name__}: {statistics.mean(losses):.4f} ({spread})")


if __name__ == "__main__":
    main()
