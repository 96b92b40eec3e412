"""prefeat build"""

from __future__ import annotations

import argparse
import re

from prefeat.cli.common import Outcome, add_scheduler
from prefeat.cli.teachers import add_teacher_arguments, chosen_inputs, chosen_teacher
from prefeat.processing.build.estimate import dry_run
from prefeat.processing.build.run import build

_USAGE = """%(prog)s INPUTS STORE (--model NAME | --teacher MODULE:CLASS) [options]

examples:
  prefeat build photos store.zarr --model facebook/dinov2-small --pool mean
  prefeat build videos store.zarr --model facebook/dinov2-small --blocks 3,7 --frames 8
  prefeat build chats.jsonl store.zarr --model HuggingFaceTB/SmolLM2-135M-Instruct --top-k 32
  prefeat build photos store.zarr --model stabilityai/sd-vae-ft-mse --resolution 512"""


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N-1, such as 0/4, not {text!r}")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.add_argument(
        "inputs", help="a folder, a table, a file of prompts, or shards: Parquet, JSONL, CSV or tars"
    )
    parser.add_argument("store", help="a folder, which is created if need be")
    edits = parser.add_argument_group("when the inputs have changed")
    edits.add_argument("--refresh", action="store_true", help="replace records whose input has changed")
    edits.add_argument("--prune", action="store_true", help="drop the records that the inputs lack")
    edits.add_argument("--append", action="store_true", help="keep the records that the inputs lack")
    running = parser.add_argument_group("running")
    running.add_argument(
        "--dry-run", action="store_true", help="try a few records, and estimate size and time"
    )
    running.add_argument(
        "--workers", type=int, metavar="N", help="default: one per GPU, or one; 0: no cluster"
    )
    running.add_argument(
        "--gpus-per-worker", type=int, default=1, metavar="N", help="for a model too large for one GPU"
    )
    running.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="fail a record that takes longer, and restart its worker",
    )
    running.add_argument("--part", type=_part, metavar="I/N", help="build share I of N, counting from 0")
    add_scheduler(running)
    add_teacher_arguments(parser, required=True)


def run(args: argparse.Namespace) -> Outcome:
    job = (args.store, chosen_teacher(args), chosen_inputs(args))
    options = {"workers": args.workers, "device": args.device, "gpus_per_worker": args.gpus_per_worker}
    options |= {"refresh": args.refresh, "prune": args.prune, "append": args.append}
    if args.dry_run:
        return Outcome.of(dry_run(*job, **options))
    return Outcome.of(build(*job, client=args.scheduler, part=args.part, timeout=args.timeout, **options))
