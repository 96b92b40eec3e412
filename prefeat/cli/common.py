"""What the subcommands share."""

import argparse
from typing import NamedTuple


class Outcome(NamedTuple):
    """A subcommand's result, for `--json` and for people."""

    json: object
    text: str
    ok: bool = True


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this dask.distributed cluster")
