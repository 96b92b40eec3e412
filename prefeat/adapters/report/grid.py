"""What a field's axes mean: which one holds channels, and how its tokens lie in a picture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isqrt, prod
from typing import Any

import numpy as np

from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store.schema import FLOATS, Field, Stage

MIN_CHANNELS = 3
_MIN_SIDE = 4
_MAX_FRAMES = 128
_LEADING = (0, 1, 2, 4, 5, 8, 9)
"""A class token, a distillation token, and four or eight registers with or without a class token."""


@dataclass(frozen=True)
class Grid:
    """Patches in row-major order, frame by frame, after `leading` tokens that are no patches."""

    frames: int
    height: int
    width: int
    basis: str
    """How we know, as the end of a sentence."""
    leading: int = 0
    guessed: bool = False


def is_named(axis: str, *words: str) -> bool:
    """Whether the name is one of the words or its plural, perhaps after a prefix such as a stage's name."""
    return axis.lower().rpartition("_")[2].removesuffix("s") in words


def _find(field: Field, *words: str) -> str | None:
    return next((axis for axis in field.axes if is_named(axis, *words)), None)


def picture_axes(field: Field) -> tuple[str, str] | None:
    """The axes of rows and columns. Without a height, a width is that of a model."""
    rows, columns = _find(field, "height", "h", "row", "y"), _find(field, "width", "w", "column", "col", "x")
    return (rows, columns) if rows and columns and len(field.axes) > 2 else None


def channel_axis(field: Field) -> str | None:
    """The axis that is named so, or else the last that is not one of space or time. It is never ragged."""
    spatial = picture_axes(field) or ()
    rest = [axis for axis in field.axes if axis not in spatial and not is_named(axis, "frame", "time", "t")]
    axis = _find(field, "channel") or (rest[-1] if rest else None)
    size = field.axes[axis] if axis else None
    return axis if isinstance(size, int) and size >= MIN_CHANNELS else None


def token_axis(field: Field) -> str | None:
    """The axis before the channels, where the patches would be one after the other."""
    axes = list(field.axes)
    return axes[-2] if len(axes) > 1 and axes[-1] == channel_axis(field) and not picture_axes(field) else None


def stated_grid(name: str, field: Field, shape: Sequence[int]) -> Grid:
    """The user's (height, width) or (frames, height, width). Tokens beyond those are taken to come first."""
    axis = token_axis(field) if field.dtype in FLOATS and not field.ragged else None
    if axis is None:
        raise UsageError(f"a grid needs a float field of fixed [..., token, channel]; {name!r} is {field}")
    tokens, sides = field.sizes[-2], [check_count(side, f"a side of the grid of {name!r}") for side in shape]
    if len(sides) not in (2, 3) or prod(sides) > tokens:
        raise UsageError(
            f"the grid of {name!r} must be height and width, or frames, height and width, "
            f"of at most its {tokens:,} tokens, not {sides}"
        )
    frames, height, width = [1, *sides][-3:]
    return Grid(frames, height, width, "as given for this report", tokens - prod(sides))


def possible_grids(field: Field, stage: Stage) -> list[Grid]:
    """One grid that names or the contract imply, or guesses that `fit` must confirm, or none."""
    if field.dtype not in FLOATS or field.ragged or not channel_axis(field) or not all(field.sizes):
        return []
    if picture := picture_axes(field):
        height, width = (field.sizes[list(field.axes).index(axis)] for axis in picture)
        return [Grid(1, height, width, f"from the axes {picture[0]} and {picture[1]}")]
    contract = stage.contract
    # Evenly spaced tokens may be a square in number, but are no picture.
    if not token_axis(field) or "tokenizer" in contract or isinstance(contract.get("tokens"), dict):
        return []
    tokens = field.sizes[-2]
    return list(_from_contract(contract, tokens))[:1] or list(_guesses(tokens, _shapes(stage)))


def _from_contract(contract: Mapping[str, Any], tokens: int) -> Iterator[Grid]:
    if (sides := _sides(contract.get("grid"))) and 0 <= (leading := tokens - prod(sides)) <= max(_LEADING):
        frames, height, width = [1, *sides][-3:]
        yield Grid(frames, height, width, "from the contract's grid", leading)
    patch = _entry(contract, "config", "patch_size") or _entry(
        contract, "config", "vision_config", "patch_size"
    )
    crop, patch = _sides(_entry(contract, "preprocessing", "crop")), _sides(patch) or _sides([patch, patch])
    # A hierarchical model merges patches, which its patch size does not tell.
    if crop and patch and not _entry(contract, "config", "depths"):
        height, width = crop[-2] // patch[-2], crop[-1] // patch[-1]
        frames, leading = divmod(tokens, max(1, height * width))
        if frames and height * width > 1 and leading in _LEADING:
            yield Grid(frames, height, width, "from the contract's crop and patch size", leading)


def _entry(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _sides(value: Any) -> list[int] | None:
    fits = isinstance(value, list) and len(value) in (2, 3) and all(type(n) is int and n > 0 for n in value)
    return value if fits else None


def _shapes(stage: Stage) -> set[tuple[int, int]]:
    """The sizes of the stage's pictures, such as latents, and of those in patches of two or four."""
    found = set()
    for other in stage.fields.values():
        if (picture := picture_axes(other)) and not other.ragged:
            height, width = (other.sizes[list(other.axes).index(axis)] for axis in picture)
            found |= {(height // patch, width // patch) for patch in (1, 2, 4)}
    return found


def _guesses(tokens: int, shapes: set[tuple[int, int]]) -> Iterator[Grid]:
    basis = "guessed from the number of tokens, and kept because vertical neighbours resemble each other"
    for leading, frames in (
        (leading, frames) for frames in range(1, _MAX_FRAMES + 1) for leading in _LEADING
    ):
        side = isqrt(max(0, tokens - leading) // frames)
        for height, width in sorted(shapes | {(side, side)}):
            if min(height, width) >= _MIN_SIDE and frames * height * width + leading == tokens:
                yield Grid(frames, height, width, basis, leading, guessed=True)


def fit(patches: Array) -> float:
    """How far [picture, height, width, channel] looks like pictures, from about 0 for none to 2.

    In a picture, a patch resembles the one below it more than the one half a row on. In a text, or in a grid
    of another width, it is the other way round or makes no difference.
    """
    count, _, width, channels = patches.shape
    rows = patches.reshape(count, -1, channels)
    rows = unit(rows - rows.mean(axis=1, keepdims=True))

    def likeness(lag: int) -> float:
        return float(np.einsum("ijk,ijk->ij", rows[:, lag:], rows[:, :-lag]).mean())

    return likeness(width) - max(likeness(width // 2), likeness(width - 1), likeness(width + 1))


def unit(vectors: Array) -> Array:
    """Scaled to length 1 along the last axis. Zeros stay."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))
