"""The options by which `export` and `repack` choose fields and labels."""

import argparse
import re
from collections.abc import Sequence

from prefeat.common.errors import UsageError
from prefeat.store import Store, labels_of
from prefeat.store.schema import Label


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--field", action="append", help="a field to take; may be repeated (default: all)")
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="DIMENSION=LABEL",
        help="a label to take, or a range of whole numbers like case=0:100; may be repeated (default: all)",
    )


def selected(choices: Sequence[str], stores: Sequence[Store]) -> dict[str, list[Label]]:
    """Each dimension's labels, from the values of `--select`."""
    select: dict[str, list[Label]] = {}
    for dimension, equals, text in (choice.partition("=") for choice in choices):
        if not equals:
            raise UsageError(f"--select takes a dimension and a label, like case=7, not {dimension!r}")
        known = [labels for store in stores if (labels := labels_of(store).get(dimension))]
        select.setdefault(dimension, []).extend(_labels(known, text))
    return {dimension: list(dict.fromkeys(labels)) for dimension, labels in select.items()}


def _labels(known: Sequence[Sequence[Label]], text: str) -> Sequence[Label]:
    """A range takes those of the stores' labels that lie in it."""
    if not known or isinstance(known[0][0], str) or not re.fullmatch(r"-?[0-9]{1,19}(:-?[0-9]{1,19})?", text):
        return [text]
    start, _, stop = text.partition(":")
    wanted = range(int(start), int(stop or start))
    return [label for labels in known for label in labels if label in wanted] if stop else [int(start)]
