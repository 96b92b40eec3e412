"""Options and output that the subcommands share."""

from __future__ import annotations

import argparse
import json
import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Labels and reasons come from files, and must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def show(args: argparse.Namespace, result: object, text: str) -> None:
    print(json.dumps(result, indent=2) if args.json else printable(text))


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this dask.distributed cluster")
