"""The files that make a store plain Zarr: metadata, labels, record status and lengths.

All of them are derived from the commits. prefeat writes and verifies them, and reads the commits instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from numcodecs import VLenUTF8

from prefeat.store.commits.dimensions import SEGMENT_LABELS
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.log import Commit
from prefeat.store.format.layout import FieldLayout, StageLayout, chunk_path
from prefeat.store.schema.dtypes import FLOATS
from prefeat.store.schema.labels import Label
from prefeat.store.schema.status import STATUS_FLAGS
from prefeat.store.storage.file import with_crc

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}

Json = dict[str, Any]


def _array(
    axes: Mapping[str, int], chunk: Sequence[int], dtype: str, codecs: Sequence[Json], **attributes: Any
) -> Json:
    fills: dict[str, object] = {"string": "", "bool": False, **dict.fromkeys(FLOATS, "NaN")}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(axes.values()),
        "dimension_names": list(axes),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": fills.get(dtype, 0),
        "codecs": codecs,
        "attributes": attributes,
    }


def _group(members: Json, **attributes: Any) -> Json:
    consolidated = {"kind": "inline", "must_understand": False, "metadata": members}
    kind = {"zarr_format": 3, "node_type": "group"}
    return {**kind, "attributes": attributes, "consolidated_metadata": consolidated}


def _field(layout: FieldLayout, stage: str, sizes: Mapping[str, int]) -> Json:
    field = layout.field
    settings = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "typesize": layout.dtype.itemsize}
    blosc = {"name": "blosc", "configuration": {**settings, "blocksize": 0}}
    sharding = {
        "chunk_shape": [*[1] * len(field.dims), *layout.tile],
        "codecs": [_BYTES, blosc, _CRC] if layout.compress else [_BYTES, _CRC],
        "index_codecs": [_BYTES, _CRC],
        "index_location": "end",
    }
    axes = {dim: sizes[dim] for dim in field.dims} | dict(zip(field.axes, field.sizes, strict=True))
    shard = [
        *layout.shard_cells,
        *(count * step for count, step in zip(layout.grid, layout.tile, strict=True)),
    ]
    # A scale makes xarray widen half precision. NumPy would add in it, where 4,096 ones sum to 256.
    widen = {"scale_factor": 1.0} if field.dtype in ("bfloat16", "float16") else {}
    codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    return _array(axes, shard, layout.dtype.name, codecs, stage=stage, **widen)


def _stage_arrays(layout: StageLayout, sizes: Mapping[str, int]) -> dict[str, Json]:
    stage = layout.stage
    arrays = {name: _field(field, stage.name, sizes) for name, field in layout.fields.items()}
    per = {dim: sizes[dim] for dim in stage.per}
    arrays[layout.status_name] = _array(per, layout.record_shape(), "uint8", [_BYTES, _CRC], **STATUS_FLAGS)
    for lengths in layout.lengths.values():
        axes = {dim: sizes[dim] for dim in lengths.dims}
        arrays[lengths.name] = _array(axes, layout.record_shape(lengths.inner_shape), "int64", [_BYTES, _CRC])
    return arrays


def _label_array(name: str, labels: Sequence[Label], step: int) -> Json:
    axes = {name: len(labels)}
    if labels and isinstance(labels[-1], str):
        return _array(axes, [step], "string", [{"name": "vlen-utf8", "configuration": {}}, _CRC])
    return _array(axes, [step], "int64", [_BYTES, _CRC])


def _label_chunk(labels: Sequence[Label], step: int) -> bytes:
    padding = [type(labels[0])()] * (step - len(labels))
    if isinstance(labels[0], str):
        return with_crc(bytes(VLenUTF8().encode(np.array([*labels, *padding], object))))
    return with_crc(np.array([*labels, *padding], "<i8").tobytes())


def schema_files(
    commit: Commit,
    labels: Mapping[str, Sequence[Label]],
    stages: Mapping[str, StageLayout],
    unchanged: Mapping[str, int],
) -> Iterator[tuple[str, bytes]]:
    """Path and content of the files that follow from a schema, less the chunks of `unchanged` labels."""
    members: dict[str, Json] = {"commits": _group({})}
    version = commit.body["format"]
    for name, values in labels.items():
        step = max(1, len(values) if version == 1 else min(len(values), SEGMENT_LABELS))
        members[name] = _label_array(name, values, step)
        first = unchanged.get(name, 0)
        for start in range(first // step * step, len(values) if first < len(values) else 0, step):
            yield chunk_path(name, [start // step]), _label_chunk(values[start : start + step], step)
    for layout in stages.values():
        members |= _stage_arrays(layout, {name: len(values) for name, values in labels.items()})
    contracts = {name: layout.stage.contract for name, layout in stages.items()}
    root = _group(
        members, prefeat={"format": version, "generation": commit.generation, "contracts": contracts}
    )
    for name, member in members.items():
        yield f"{name}/zarr.json", orjson.dumps(member)
    yield "zarr.json", orjson.dumps(root)


def ledger_files(ledger: Ledger) -> dict[str, bytes]:
    """Path and content of a shard's part of the status and length arrays."""
    layout = ledger.layout
    files = {chunk_path(layout.status_name, ledger.shard): with_crc(ledger.status.tobytes())}
    for axis, lengths in layout.lengths.items():
        path = chunk_path(lengths.name, [*ledger.shard, *[0] * len(lengths.inner)])
        files[path] = with_crc(ledger.lengths[axis].tobytes())
    return files
