"""Build a store of rollouts from a small autoregressive teacher, then train a step predictor from it.

    python examples/rollouts.py rollouts.zarr

A case is a scene and an action is a camera path. The teacher denoises each chunk of a rollout in a few steps,
attending to the chunks before it. The student learns to predict the hidden state of the next step.
"""

import argparse
import zlib

import torch
from torch import nn

import prefeat as pf

CASES = ["beach", "canyon", "forest", "harbour", "kitchen", "street"]
ACTIONS, CHUNKS, STEPS, BLOCKS = range(3), range(5), range(4), [0, 2]
TOKENS, WIDTH, WINDOW = 64, 48, 3
TIMESTEPS = [1000.0, 937.5, 833.33, 625.0]


class WorldModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.MultiheadAttention(WIDTH, 4) for _ in range(3))
        self.actions = nn.Embedding(len(ACTIONS), WIDTH)
        self.velocity = nn.Linear(WIDTH, WIDTH)

    def forward(self, latent: torch.Tensor, action: int, context: list[torch.Tensor]) -> list[torch.Tensor]:
        """Each block's output, [token, width]. `context` holds what each block made of earlier chunks."""
        states = [latent + self.actions.weight[action]]
        for block, earlier in zip(self.blocks, context, strict=True):
            seen = torch.cat([earlier, states[-1]])
            states.append(states[-1] + block(states[-1], seen, seen, need_weights=False)[0])
        return states[1:]


class RolloutTeacher(pf.Teacher):
    columns = ("prompt",)
    dimensions = {"action": ACTIONS, "chunk": CHUNKS, "step": STEPS, "block": BLOCKS}  # noqa: RUF012
    stage = pf.Stage(
        "rollout",
        per=("case", "action"),
        contract={"model": "random world model", "seed": 0, "timesteps": TIMESTEPS, "window": WINDOW},
        fields={
            "hidden": pf.Field(
                ("case", "action", "chunk", "step"), {"token": TOKENS, "width": WIDTH}, "bfloat16", round=True
            ),
            "timestep": pf.Field(("case", "action", "chunk", "step"), {}, "float32"),
            "context": pf.Field(
                ("case", "action", "chunk", "block"),
                {"seen": pf.Ragged(WINDOW * TOKENS), "width": WIDTH},
                "bfloat16",
                round=True,
            ),
        },
    )

    def load(self, device: str) -> None:
        torch.manual_seed(0)
        self.model, self.device = WorldModel().to(device).eval(), device

    @torch.inference_mode()
    def extract(self, batch, records) -> None:
        for row, record in zip(batch, records, strict=True):
            self.roll_out(row["prompt"], row["action"], record)

    def roll_out(self, prompt: str, action: int, record) -> None:
        random = torch.Generator().manual_seed(zlib.crc32(prompt.encode()))
        scene = torch.randn(TOKENS, WIDTH, generator=random)
        context = [torch.zeros(0, WIDTH, device=self.device) for _ in self.model.blocks]
        for chunk in CHUNKS:
            for block in BLOCKS:
                record.put("context", context[block], chunk=chunk, block=block)
            latent = (scene + torch.randn(TOKENS, WIDTH, generator=random)).to(self.device)
            for step, timestep in enumerate(TIMESTEPS):
                states = self.model(latent, action, context)
                record.put("hidden", states[-1], chunk=chunk, step=step)
                record.put("timestep", torch.tensor(timestep), chunk=chunk, step=step)
                latent = latent - self.model.velocity(states[-1]) / 2
            context = [torch.cat(pair)[-WINDOW * TOKENS :] for pair in zip(context, states, strict=True)]


def sample(store, case, action, chunk, step):
    here = {"case": case, "action": action, "chunk": chunk}
    return {
        "anchor": store["hidden"].at(**here, step=step - 1),
        "target": store["hidden"].at(**here, step=step),
        "context": store["context"].at(**here, block=BLOCKS[-1]),
    }


def train(store: pf.Store, epochs: int) -> None:
    data = pf.Dataset(store, sample, store.keys(case=..., action=..., chunk=CHUNKS[1:], step=STEPS[1:]))
    loader = pf.Loader(data, pf.Sampler(data, batch_size=8, seed=0))
    torch.manual_seed(0)
    student = nn.Linear(2 * WIDTH, WIDTH)
    optimizer = torch.optim.Adam(student.parameters(), 1e-2)
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            anchor = batch["anchor"].float()
            seen = batch["context_mask"].sum(dim=1).view(-1, 1, 1)  # the padding is zeros, and adds nothing
            summary = (batch["context"].float().sum(dim=1, keepdim=True) / seen).expand_as(anchor)
            prediction = anchor + student(torch.cat([anchor, summary], dim=-1))
            loss = nn.functional.mse_loss(prediction, batch["target"].float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", nargs="?", default="rollouts.zarr")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--workers", type=int, help="Dask workers; 0 builds in this process")
    args = parser.parse_args()
    rows = [{"case": case, "prompt": f"a walk through the {case}"} for case in CASES]
    report = pf.build(args.store, RolloutTeacher(), rows, workers=args.workers)
    print(report)
    if not report.ok:
        raise SystemExit(1)
    train(pf.open(args.store), args.epochs)


if __name__ == "__main__":
    main()
