"""Pictures of patch tokens, coloured by their first three principal components."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from prefeat.adapters.report.grid import Grid, channel_axis, fit, is_named, picture_axes, token_axis, unit
from prefeat.common.arrays import Array
from prefeat.store import StoredField, view_at
from prefeat.store.schema import Label

MAX_PICTURE_ITEMS = 1 << 22
MIN_FIT = 0.02
_LARGEST = 1e16  # sums of squares stay within float32
_COLUMNS, _ROWS, _FRAMES, _RECORDS_TRIED = 8, 4, 4, 3


@dataclass(frozen=True)
class Sheet:
    grid: Grid
    records: Sequence[Mapping[str, int]]
    frames: Sequence[int]
    """Those that are shown of each record."""
    rows: Mapping[str, Sequence[Array | None]]
    """By title, a float [frame, height, width, 3] in [0, 1] for each record, or None for an absent cell."""
    fixed: Sequence[str]
    """The labels and positions that all pictures share."""


def draw(
    field: StoredField, grids: Sequence[Grid], keys: Array, labels: Mapping[str, Sequence[Label]]
) -> Sheet | None:
    """Some records of `keys` in columns and some blocks in rows, or None if no grid fits the values."""
    inner = field.inner_dims
    last = {dim: len(labels[dim]) - 1 for dim in inner}
    varied = max(
        inner, key=lambda dim: (is_named(dim, "block", "layer"), is_named(dim, "step")), default=None
    )
    places = [{**last, varied: at} for at in _spaced(len(labels[varied]), _ROWS)] if varied else [last]
    tried = [key | place for key in _records(field, keys, _RECORDS_TRIED) for place in places]
    if (grid := _best(field, grids, tried)) is None:
        return None
    sizes = dict(zip(field.axes, field.declared.sizes, strict=True))
    frames = _spaced(grid.frames * prod(sizes[axis] for axis in _frame_axes(field)[:1]), _FRAMES)
    records = _records(field, keys, _COLUMNS // len(frames))
    rows = {
        f"{varied} {labels[varied][place[varied]]}" if varied else "": [
            _colours(field, grid, key | place, frames) for key in records
        ]
        for place in places
    }
    fixed = [f"{dim} {labels[dim][at]}" for dim, at in last.items() if dim != varied]
    return Sheet(grid, records, frames, rows, fixed + [f"{axis} 0" for axis in _frame_axes(field)[1:]])


def _records(field: StoredField, keys: Array, most: int) -> list[dict[str, int]]:
    chosen = keys[_spaced(len(keys), most)].tolist()
    return [dict(zip(field.stage.per, key, strict=True)) for key in chosen]


def _spaced(count: int, most: int) -> list[int]:
    return [round(at) for at in np.linspace(0, count - 1, min(count, most))]


def _frame_axes(field: StoredField) -> list[str]:
    """The axes that are neither space nor channels. Pictures vary along the first."""
    declared = field.declared
    used = {*(picture_axes(declared) or ()), token_axis(declared), channel_axis(declared)}
    return sorted(
        (axis for axis in field.axes if axis not in used), key=lambda axis: not is_named(axis, "frame")
    )


def _best(field: StoredField, grids: Sequence[Grid], cells: Sequence[Mapping[str, int]]) -> Grid | None:
    if not grids[0].guessed:
        return grids[0]

    def score(grid: Grid) -> float:
        found = (_patches(field, grid, cell, 0) for cell in cells)
        fits = [fit(patches[None]) for patches in found if patches is not None]
        return float(np.mean(fits)) if fits else 0

    scores = list(map(score, grids))
    return grids[int(np.argmax(scores))] if max(scores) >= MIN_FIT else None


def _patches(field: StoredField, grid: Grid, cell: Mapping[str, int], frame: int) -> Array | None:
    """float32 [height, width, channel] of one frame, with every n-th channel if all would be too many."""
    declared, area = field.declared, grid.height * grid.width
    sizes, channel = dict(zip(field.axes, declared.sizes, strict=True)), str(channel_axis(declared))
    outer, inner = divmod(frame, grid.frames)
    slices = {
        axis: slice(0, 1) if place else slice(outer, outer + 1)
        for place, axis in enumerate(_frame_axes(field))
    }
    slices[channel] = slice(
        None, None, max(1, min(sizes[channel] // 3, area * sizes[channel] // MAX_PICTURE_ITEMS))
    )
    if token := token_axis(declared):
        slices[token] = slice(grid.leading + inner * area, grid.leading + (inner + 1) * area)
    view = view_at(field, [cell[dim] for dim in field.dims], slices)
    if not view.present():
        return None
    order = [list(sizes).index(axis) for axis in (*(picture_axes(declared) or [str(token)]), channel)]
    values = np.moveaxis(view.numpy(), order, range(len(order))).reshape(grid.height, grid.width, -1)
    wide = np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0)
    return np.asarray(wide.clip(-_LARGEST, _LARGEST), np.float32)


def _colours(field: StoredField, grid: Grid, cell: Mapping[str, int], frames: Sequence[int]) -> Array | None:
    """Only a cell's frames share components. Those of several records would mainly tell the records apart."""
    shown = [patches for frame in frames if (patches := _patches(field, grid, cell, frame)) is not None]
    if len(shown) < len(frames):
        return None
    tokens = np.stack(shown).reshape(-1, shown[0].shape[-1])
    tokens = unit(tokens) if tokens.shape[1] > 32 else tokens / (np.abs(tokens).max() or 1)
    scores = _components(tokens - tokens.mean(axis=0))
    low, high = np.quantile(scores, [0.02, 0.98], axis=0)
    colours = ((scores - low) / np.where(high > low, high - low, 1)).clip(0, 1)
    return np.asarray(colours.reshape(len(frames), grid.height, grid.width, 3))


def _components(tokens: Array) -> Array:
    """[token, 3]: the scores on the leading components, by subspace iteration, which needs no covariance."""
    basis = np.random.default_rng(0).standard_normal((tokens.shape[1], 12), np.float32)
    for _ in range(8):
        basis = np.linalg.qr(tokens.T @ (tokens @ basis))[0]
    scores = tokens @ basis
    scores = scores @ np.linalg.eigh(scores.T @ scores)[1][:, :-4:-1]
    return np.asarray(scores * np.where((scores**3).sum(axis=0) < 0, -1, 1))
