"""The predictor example under torchrun: a run that is killed and resumed, beside an unbroken one."""

import json
import os
import statistics
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "predictor.py"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
EPOCH_STEPS, SAVE_EVERY = 12, 7


@contextmanager
def torchrun(folder, steps):
    """The launcher, which is killed on the way out with its ranks."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
    command += [EXAMPLE, folder, f"--steps={steps}", f"--save-every={SAVE_EVERY}"]
    quiet = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    quiet["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | quiet) as launcher:
        try:
            yield launcher
        finally:
            kill(launcher)


def kill(launcher):
    for process in [launcher, *launcher.children(recursive=True)] if launcher.is_running() else ():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def by_step(lines):
    return {(line["step"], line["rank"]): line for line in map(json.loads, lines)}


def finish(folder, steps):
    with torchrun(folder, steps) as launcher:
        lines = by_step(launcher.stdout)
        assert launcher.wait() == 0
    return lines


def test_a_killed_run_resumes_with_the_batches_of_an_unbroken_one(tmp_path):
    with torchrun(tmp_path / "broken", 10**6) as launcher:
        before = [launcher.stdout.readline() for _ in range(2 * (EPOCH_STEPS + 4))]
        kill(launcher)
        before = by_step([*before, *launcher.stdout])
    saved = torch.load(tmp_path / "broken/checkpoint.pt")["step"]
    steps = max(before)[0] + EPOCH_STEPS
    after, unbroken = finish(tmp_path / "broken", steps), finish(tmp_path / "unbroken", steps)

    assert saved > EPOCH_STEPS and len(unbroken) == 2 * steps
    assert before.items() <= unbroken.items()
    assert after == {at: line for at, line in unbroken.items() if at[0] > saved}
    lines = [unbroken[at] for at in sorted(unbroken)]
    first, last = lines[: 2 * EPOCH_STEPS], lines[-2 * EPOCH_STEPS :]
    samples = [(prompt, x["chunk"], x["target_step"]) for x in first for prompt in x["prompt_ids"]]
    assert len(samples) == len(set(samples)) == 8 * 2 * 3
    assert statistics.mean(x["loss"] for x in last) < 0.7 * statistics.mean(x["loss"] for x in first)
