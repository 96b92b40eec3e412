"""The recipes of docs/frameworks.md on two CPU ranks, which Lightning launches. Each notes what it was fed.

python two_ranks.py FOLDER
"""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import lightning as L
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import prefeat as pf

FOLDER, EPOCHS = Path(sys.argv[1]), 3
store = pf.open(FOLDER / "store")
data = pf.Dataset(store, {"x": "pooled", "case": "case"})
fed = defaultdict(list)


def make_loader():
    return pf.Loader(data, pf.Sampler(data, batch_size=4))


class Student(L.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer = run, torch.nn.Linear(4, 1)

    def forward(self, x, case):
        fed[self.run].append(case.tolist())
        return {"loss": self.layer(x).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def with_lightning(run, resume=None):
    loader = make_loader()  # the first is made before there is a process group
    saving = ModelCheckpoint(FOLDER / run, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, callbacks=saving, **quiet
    )
    trainer.fit(Student(run), loader, ckpt_path=resume and FOLDER / f"lightning/step={resume}.ckpt")


def with_accelerate(run, resume=None):
    accelerator, student = Accelerator(cpu=True), Student(run)
    student, optimizer, loader = accelerator.prepare(student, student.configure_optimizers(), make_loader())
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(FOLDER / f"accelerate/{resume}")
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            accelerator.backward(student(**batch)["loss"])
            optimizer.step()
            accelerator.save_state(FOLDER / f"{run}/{len(fed[run])}")
    accelerator.wait_for_everyone()


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return make_loader()


def with_trainer(run, resume=None):
    quiet = {"report_to": "none", "disable_tqdm": True}
    options = transformers.TrainingArguments(
        FOLDER / run, use_cpu=True, num_train_epochs=EPOCHS, save_steps=1, **quiet
    )
    Trainer(Student(run), options).train(resume and str(FOLDER / f"trainer/checkpoint-{resume}"))


def refusal(batches):
    try:
        return len(list(batches))
    except pf.PrefeatError as error:
        return f"{type(error).__name__}: {error}"


for name, train in [
    ("lightning", with_lightning),
    ("accelerate", with_accelerate),
    ("trainer", with_trainer),
]:
    train(name)
    for step in (7, 10):
        train(f"{name} from {step}", step)
    rank = torch.distributed.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_WORLD_SIZE="2")  # as `accelerate launch` and torchrun set them

plain = torch.utils.data.DataLoader(
    data, batch_sampler=pf.Sampler(data, batch_size=4), collate_fn=data.collate
)
fed["prepared"] = refusal(Accelerator(cpu=True).prepare(plain))
fed["alone"] = refusal(pf.Sampler(data, seed=1)) if rank == 0 else None
torch.distributed.barrier()
fed["other keys"] = refusal(pf.Sampler(pf.Dataset(store, keys=store.done()[rank:][:30])))
fed["tokens"] = [x["ids"].tolist() for x in pf.TokenLoader(pf.Dataset(store, {"ids": "ids"}), batch_size=999)]
(FOLDER / f"{rank}.json").write_text(json.dumps(fed))
torch.distributed.barrier()
