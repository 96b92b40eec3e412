"""What a store holds, at a glance: as JSON for scripts, and as text for people."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prefeat.common.progress import format_bytes
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.stage import StoredStage
from prefeat.store.schema.status import Status
from prefeat.store.tables.history import missing_count

Json = dict[str, Any]


def summarize(catalog: Catalog) -> Json:
    """Reads no labels, and no tensor data."""
    sizes = {name: len(dimension) for name, dimension in catalog.dimensions.items()}
    stages = {name: _stage(stage, sizes) for name, stage in catalog.stages.items()}
    return {
        "location": catalog.storage.location,
        "format": catalog.schema.commit.body["format"],
        "dimensions": sizes,
        "stages": stages,
    }


def _stage(stored: StoredStage, sizes: Mapping[str, int]) -> Json:
    stage = stored.stage
    counts, raw_bytes, file_bytes = np.zeros(len(Status), np.int64), 0, dict.fromkeys(stage.fields, 0)
    for ledger in stored.scan():
        counts += np.bincount(ledger.status[: len(stored.slots(ledger.shard))], minlength=len(Status))
        raw_bytes += int(ledger.raw_bytes.sum())
        for name in file_bytes:
            file_bytes[name] += ledger.file_bytes.get(name, 0)
    done, failed = int(counts[Status.DONE]), int(counts[Status.FAILED])
    total = done + failed + missing_count(stored)
    fields = {
        name: {
            "dtype": field.dtype,
            "shape": {dim: sizes[dim] for dim in field.dims}
            | dict(zip(field.axes, field.sizes, strict=True)),
            "ragged": list(field.ragged),
            **({} if field.keep_bits is None else {"keep_bits": field.keep_bits}),
            "stored_bytes": file_bytes[name],
        }
        for name, field in stage.fields.items()
    }
    return {
        "per": list(stage.per),
        "records": {"total": total, "done": done, "failed": failed, "missing": total - done - failed},
        "raw_bytes": raw_bytes,
        "stored_bytes": sum(file_bytes.values()),
        "compress": stage.compress,
        "records_per_shard": stage.records_per_shard,
        "fields": fields,
        "contract": stage.contract,
        "contract_hash": stage.contract_hash,
    }


def as_text(summary: Json) -> str:
    dimensions = ", ".join(f"{name} {size:,}" for name, size in summary["dimensions"].items())
    lines = [f"{summary['location']} (format {summary['format']})", f"dimensions  {dimensions}"]
    for name, stage in summary["stages"].items():
        lines += ["", f"stage {name}, per {' and '.join(stage['per']) or 'store'}", *_stage_lines(stage)]
    return "\n".join(lines)


def _stage_lines(stage: Json) -> Iterator[str]:
    yield "  records   {done:,} done, {failed:,} failed, {missing:,} missing".format(**stage["records"])
    raw, stored = stage["raw_bytes"], stage["stored_bytes"]
    ratio = f" ({stored / raw:.2f} of raw)" if raw else ""
    yield f"  size      {format_bytes(raw)} raw, {format_bytes(stored)} stored{ratio}"
    width = max(map(len, stage["fields"]))
    for place, (name, field) in enumerate(stage["fields"].items()):
        axes = (f"{axis} {'<=' * (axis in field['ragged'])}{size}" for axis, size in field["shape"].items())
        bits = f" of {field['keep_bits']} mantissa bits" if "keep_bits" in field else ""
        about = f"{field['dtype']}{bits} [{', '.join(axes)}], {format_bytes(field['stored_bytes'])}"
        yield f"  {'' if place else 'fields':8}  {name:{width}}  {about}"
    yield f"  contract  {stage['contract_hash']}"
    for key, value in stage["contract"].items():  # as JSON, so that a stranger's text cannot steer a terminal
        yield f"            {json.dumps(key)[1:-1]}: {json.dumps(value)}"
