"""The names that the workloads give to tensor axes, in stores that they write and in imported ones."""

from __future__ import annotations

from collections.abc import Sequence

from prefeat.common.errors import UsageError
from prefeat.store.schema import Ragged

LATENT = ("frame", "channel", "row", "column")
HIDDEN = ("token", "width")
PREFEATURE = ("prefeature_token", "prefeature_width")
CROSS = ("text_token", "head", "head_width")
TEXT = ("head", "text_token", "head_width")
CONTEXT = ("context_token", "context_width")
FEATS = ("row", "width")


def named(what: str, names: Sequence[str], shape: Sequence[int | Ragged]) -> dict[str, int | Ragged]:
    if not isinstance(shape, Sequence) or len(shape) != len(names):
        raise UsageError(f"{what} takes a shape of {list(names)}, not {shape!r}")
    return dict(zip(names, shape, strict=True))


def numbered(field: str, rank: int) -> list[str]:
    """Names for the axes of a tensor of which only the shape is known."""
    return [f"{field[:56]}_axis{place}" for place in range(rank)]
