"""prefeat drop"""

from __future__ import annotations

import argparse
import re

import prefeat
from prefeat.cli.common import Outcome
from prefeat.store import labels_of, stored_stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="a folder")
    parser.add_argument(
        "--stage", metavar="NAME", help="alone, the stage to remove; else the only one to change"
    )
    parser.add_argument("--case", action="append", metavar="ID", help="a case to remove; may be repeated")
    parser.add_argument("--failed", action="store_true", help="remove the records that failed")


def run(args: argparse.Namespace) -> Outcome:
    store = prefeat.open(args.store)
    keys = None
    if args.case:
        per = stored_stage(store, args.stage or next(iter(store.stages), None)).stage.per
        dim = "case" if "case" in per or not per else per[0]
        known = labels_of(store).get(dim)
        counted = bool(known and isinstance(known[-1], int))
        keys = [
            {dim: int(text) if counted and re.fullmatch("-?[0-9]{1,19}", text) else text}
            for text in args.case
        ]
    count = store.drop(stage=args.stage, keys=keys, failed=args.failed)
    what = (
        f"{count:,} record(s)" if keys or args.failed else f"stage {args.stage!r} and its {count:,} record(s)"
    )
    return Outcome({"store": store.location, "records": count, "ok": True}, f"dropped {what}")
