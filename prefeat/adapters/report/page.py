"""From a store to the page: a section for each stage, and in it one for each field."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from math import isfinite, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from prefeat.adapters.blocks import corner, stage_lengths
from prefeat.adapters.report import figures, findings, pca, sample
from prefeat.adapters.report.grid import Grid, channel_axis, possible_grids, stated_grid
from prefeat.adapters.report.measure import measure
from prefeat.adapters.report.tally import Likeness, Tally
from prefeat.common.arguments import check_count
from prefeat.common.arrays import is_float
from prefeat.common.errors import LabelError, UsageError
from prefeat.common.files import storage_errors
from prefeat.common.progress import format_bytes
from prefeat.common.results import JsonResult
from prefeat.store import Store, StoredField, refuse_inside, stored_stage, wanted
from prefeat.store.schema import ENCODED, Key, Status, describe

if TYPE_CHECKING:
    from distributed import Client

Json = dict[str, Any]

_MAX_TEXT = 160
_MAX_COLUMNS = 4
_MAX_GROUP = 32


def write_report(
    store: Store,
    path: str | os.PathLike[str],
    *,
    records: sample.Records = None,
    seed: int = 0,
    grids: Mapping[str, Sequence[int]] | None = None,
    client: Client | str | None = None,
    progress: bool = True,
) -> JsonResult:
    """Write one HTML page about a store's values, and return its main figures.

    Args:
        store: From `open`.
        path: The page to write.
        records: The size of each stage's random sample, or "all". The default is 256, or fewer if those
            hold over 1 GiB.
        seed: Of the sample.
        grids: A field's patches as (height, width) or (frames, height, width), by its name.
        client: A Dask client or a scheduler's address. Without one, threads are used.
        progress: Show progress bars.

    Example:
        pf.write_report(store, "report.html")
    """
    path = Path(path).expanduser()
    _check_output(store, path)
    if records not in (None, "all"):
        records = check_count(records, "records")
    seed = check_count(seed, "seed", low=0, high=1 << 64)
    stated = {name: stated_grid(name, store[name].declared, shape) for name, shape in (grids or {}).items()}
    info, tally = store.info(), partial(measure, store, seed=seed, client=client, progress=progress)
    # Sums of huge values may overflow, and are then shown as unknown.
    with np.errstate(all="ignore"):
        stages = {
            name: StageSection(store, name, about, records, seed).compose(stated, tally)
            for name, about in info["stages"].items()
        }
    # A page is passed around, and the rest of a path or URL is nobody else's business.
    title = store.location.rstrip("/").rpartition("/")[2]
    page = _template().render(title=title, info=info, stages=stages, seed=seed, now=datetime.now(UTC))
    with storage_errors(f"write {path}"):
        path.write_text(page, "utf-8", "backslashreplace")
    lines = [
        f"stage {name}: read {stage['sampled']:,} of {stage['records']['done']:,} done records"
        for name, stage in stages.items()
    ]
    figures = {"report": str(path), "seed": seed, "stages": {n: _summary(s) for n, s in stages.items()}}
    return JsonResult(figures, "\n".join([*lines, f"wrote {path}"]))


def _check_output(store: Store, path: Path) -> None:
    """Before the work, not after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"cannot write the report to {path}: give a file in a folder that exists")
    refuse_inside(store, path)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prefeat.adapters", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=format_bytes, count="{:,}".format, number=_number, key=_key, json=_json)
    return environment.get_template("page.html.jinja")


def _number(value: float | None) -> str:
    if value is None or not isfinite(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short(value: object) -> str:
    text = value if isinstance(value, str) else _json(value)
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}\N{HORIZONTAL ELLIPSIS}"


def _key(key: Key) -> str:
    return ", ".join(f"{dim} {_short(label)}" for dim, label in key.items()) or describe(key)


def _finite(value: float) -> float | None:
    return float(value) if isfinite(value) else None


def _summary(stage: Json) -> Json:
    kept = ("values", "neighbours", "unrelated", "outsized_channels", "odd_records")
    fields = {name: {key: field[key] for key in kept} for name, field in stage["fields"].items()}
    return {"records": stage["records"], "sampled": stage["sampled"], "fields": fields}


class StageSection:
    """What the page says of one stage."""

    def __init__(self, store: Store, name: str, about: Json, records: sample.Records, seed: int) -> None:
        self.store, self.stored, self.about = store, stored_stage(store, name), about
        self.status = store.status(name)
        asked = corner(wanted(self.stored), self.status.shape)
        self.status[(self.status == Status.MISSING) & ~asked] = findings.NOT_WANTED
        self.keys = sample.choose(self.status, about["raw_bytes"], records, seed)
        self.lengths = stage_lengths(store, name, self.status)
        self.labels = store.dimensions

    def compose(self, grids: Mapping[str, Grid], measure: Callable[..., Tally]) -> Json:
        counts = {status.name.lower(): int((self.status == status).sum()) for status in Status}
        fields = [self.store[name] for name in self.stored.stage.fields]
        numeric = [field for field in fields if field.declared.dtype not in ENCODED and len(self.keys)]
        return {
            "about": self.about,
            "records": {"total": sum(counts.values()), **counts},
            "sampled": len(self.keys),
            "map": self._map(),
            "reasons": findings.reasons(self.store.failures(self.stored.name)),
            "lengths": dict(self._lengths()) if len(self.keys) else {},
            "fields": {field.name: self._field(field, grids.get(field.name), measure) for field in numeric},
        }

    def _map(self) -> Json:
        each, counts = findings.squares(self.status)
        firsts = self.stored.keys(sample.positions(np.arange(len(counts)) * each, self.status.shape))
        squares = [
            {"first": first, **{status.name.lower(): row[status] for status in Status}}
            for first, row in zip(firsts, counts.tolist(), strict=True)
        ]
        group = prod(self.status.shape[1:])
        return {"each": each, "squares": squares, "group": group if each == 1 and group <= _MAX_GROUP else 1}

    def _lengths(self) -> Iterator[tuple[str, Json]]:
        for axis, lengths in self.lengths.items():
            built = lengths[self.status == Status.DONE].reshape(-1)
            about = {"low": built.min(), "median": np.median(built), "high": built.max()}
            limit = self.stored.layout.lengths[axis].maximum
            yield axis, {**about, "limit": limit, "chart": figures.lengths(axis, built)}

    def _field(self, field: StoredField, grid: Grid | None, measure: Callable[..., Tally]) -> Json:
        sizes = dict(zip((*field.dims, *field.axes), field.shape, strict=True))
        sizes |= {axis: int(self.lengths[axis].max()) for axis in field.declared.ragged}
        tally = measure(field.name, sizes, self.keys)
        records = tally.by_record(len(self.keys))
        odd_count, odd = findings.odd_records(
            records, tally.distances(records), by_size=is_float(field.dtype)
        )
        outsized = findings.outsized_channels(tally.channels)
        return {
            "values": _values(tally, int(records.nonfinite.sum())),
            "neighbours": {
                dim: _likeness(sums) for dim, sums in tally.neighbours.items() if sums.pairs.any()
            },
            "unrelated": _likeness(tally.unrelated) if tally.unrelated.pairs.any() else None,
            "channel_axis": channel_axis(field.declared) if tally.channels.count.any() else None,
            "outsized_channels": [outlier.place for outlier in outsized],
            "channels": outsized[: findings.MAX_ROWS],
            "odd_count": odd_count,
            "odd_records": list(map(self._record, odd)),
            "judged": is_float(field.dtype) and (records.rms > 0).sum() >= findings.MIN_JUDGED_RECORDS,
            "charts": dict(self._charts(field, tally, outsized)) if tally.values.count else {},
            "sheet": self._sheet(field, grid) if tally.values.count else None,
        }

    def _record(self, outlier: findings.Outlier) -> Json:
        key = self.stored.key(self.keys[outlier.place].tolist())
        sizes = {"norm": _finite(outlier.rms), "largest": _finite(outlier.peak)}
        return {"key": key, **sizes, "why": outlier.why, "input": self._input(key)}

    def _input(self, key: Key) -> dict[str, str]:
        table = self.store.table(self.stored.name)
        try:
            row = table.row(**key)
        except LabelError:
            return {}
        columns = [name for name, value in row.items() if name not in table.dims and value is not None]
        texts_first = sorted(columns, key=lambda name: not isinstance(row[name], str))
        return {_short(name): _short(row[name]) for name in texts_first[:_MAX_COLUMNS]}

    def _charts(
        self, field: StoredField, tally: Tally, outsized: Sequence[findings.Outlier]
    ) -> Iterator[tuple[str, str]]:
        yield "Values", figures.distribution(tally.values, whole=not is_float(field.dtype))
        if tally.channels.count.any():
            axis, places = str(channel_axis(field.declared)), [outlier.place for outlier in outsized]
            yield "Channels", figures.channels(axis, tally.channels, places[: findings.MAX_ROWS])
        for dim, sums in tally.by_label.items():
            yield f"Norm by {dim}", figures.norms(dim, self.labels[dim][: len(sums.count)], sums)
        for dim, pairs in tally.neighbours.items():
            if pairs.pairs.any():
                labels = self.labels[dim][: len(pairs.pairs)]
                yield f"Similarity along {dim}", figures.likeness(dim, labels, pairs, tally.unrelated)

    def _sheet(self, field: StoredField, stated: Grid | None) -> Json | None:
        grids = [stated] if stated else possible_grids(field.declared, self.stored.stage)
        if not grids or not (sheet := pca.draw(field, grids, self.keys, self.labels)):
            return None
        return {
            "grid": sheet.grid,
            "keys": [self.stored.key(list(record.values())) for record in sheet.records],
            "frames": sheet.frames,
            "rows": [
                (_short(title), [[] if cell is None else list(map(figures.picture, cell)) for cell in row])
                for title, row in sheet.rows.items()
            ],
            "fixed": list(map(_short, sheet.fixed)),
        }


def _values(tally: Tally, nonfinite: int) -> Json:
    values = tally.values
    spread = values.moments
    found = [spread.mean, spread.deviation, values.low, values.high] if values.count else [np.nan] * 4
    named = dict(zip(("mean", "deviation", "min", "max"), map(_finite, found), strict=True))
    return {"finite": values.count, "nonfinite": nonfinite, **named}


def _likeness(sums: Likeness) -> Json:
    cosines, changes = sums.along(None).means()
    return {"pairs": int(sums.pairs.sum()), "cosine": _finite(cosines[0]), "change": _finite(changes[0])}
