"""What the subcommands share."""

import argparse
from typing import NamedTuple, Self

from prefeat.common.results import Result


class Outcome(NamedTuple):
    """A subcommand's result, for `--json` and for people."""

    json: object
    text: str
    ok: bool = True

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls(result.to_json(), str(result), result.ok)


def add_scheduler(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this dask.distributed cluster")
