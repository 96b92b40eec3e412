"""prefeat verify"""

import argparse

from prefeat.cli.common import Outcome, add_scheduler
from prefeat.cli.teachers import add_teacher_arguments, chosen_inputs, chosen_teacher
from prefeat.common.arguments import check_count
from prefeat.common.errors import UsageError
from prefeat.processing.verify import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="a folder or URL")
    parser.add_argument(
        "--partial", action="store_true", help="succeed even if records are missing or failed"
    )
    parser.add_argument(
        "--repair", action="store_true", help="drop the damaged records, so that the next build redoes them"
    )
    parser.add_argument(
        "--clean",
        action="store_true",
        help="delete what is staged but not committed; this stops live writers",
    )
    add_scheduler(parser)
    group = parser.add_argument_group("running the teacher again")
    group.add_argument(
        "--recompute", type=int, metavar="N", help="run it on N records, one at a time, and compare"
    )
    group.add_argument("--inputs", help="the folder or table that the store was built from")
    group.add_argument(
        "--tolerance",
        type=float,
        help="the relative error to allow (default: 0.02, or 0.1 for a teacher in half precision)",
    )
    add_teacher_arguments(parser, required=False)


def _check_recompute(args: argparse.Namespace) -> None:
    if args.recompute is not None:
        check_count(args.recompute, "--recompute")
        if not (args.model or args.teacher) or (args.model and args.inputs is None):
            raise UsageError("--recompute needs the build's --inputs, and its --model or --teacher")
    elif args.model or args.teacher or args.inputs:
        raise UsageError("--model, --teacher and --inputs have no effect without --recompute N")


def run(args: argparse.Namespace) -> Outcome:
    _check_recompute(args)
    job = (chosen_teacher(args), chosen_inputs(args)) if args.recompute else None
    options = {"repair": args.repair, "clean": args.clean, "partial": args.partial}
    report = verify(args.store, client=args.scheduler, **options)
    result, text = report.to_json(), str(report)
    if job and (report.damaged or report.unreadable):
        result["recomputed"], text = None, f"{text}\nnothing was recomputed"
    elif job:
        from prefeat.processing.build.recompute import recompute

        again = recompute(
            args.store, *job, count=args.recompute, tolerance=args.tolerance, device=args.device
        )
        result |= {"recomputed": again.to_json(), "ok": report.ok and again.ok}
        text = f"{text}\n{again}"
    return Outcome(result, text, result["ok"])
