"""safetensors and HDF5 files as plain containers: laid out first, then filled at known offsets."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from prefeat.common.arrays import BFLOAT16, Array, Shape, as_bytes
from prefeat.common.errors import UsageError
from prefeat.common.files import release_pages, whole_file, write_all
from prefeat.store.schema import FLOATS, INTEGERS

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
SAFETENSORS_TYPES = {
    "bool": "BOOL",
    **{name: name.replace("bfloat", "BF").replace("float", "F") for name in FLOATS},
    **{name: name.replace("uint", "U").replace("int", "I") for name in INTEGERS},
}

Shapes = Mapping[str, tuple[np.dtype[Any], Shape]]
Append = Callable[[str, Array], None]

_MAGIC_BYTES = 8
_WRITE_ITEMS = 1 << 20


def _widen(array: Array) -> Array:
    """bf16 as float32. Moving the bits keeps NaN payloads, which a cast need not."""
    return (array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def _lay_out_safetensors(path: Path, shapes: Shapes, notes: Mapping[str, str]) -> dict[str, int]:
    header: dict[str, Any] = {"__metadata__": dict(notes)}
    end = 0
    widest_first = sorted(shapes.items(), key=lambda item: -item[1][0].itemsize)  # keeps each aligned
    for name, (dtype, shape) in widest_first:
        start, end = end, end + prod(shape) * dtype.itemsize
        header[name] = {"dtype": SAFETENSORS_TYPES[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + header[name]["data_offsets"][0] for name in shapes}


def _lay_out_hdf5(path: Path, shapes: Shapes, notes: Mapping[str, str]) -> dict[str, int]:
    import h5py

    with h5py.File(path, "w", locking=False) as file:
        file.attrs.update(notes)
        offsets = {}
        for name, (dtype, shape) in shapes.items():
            options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            stored = np.float32 if dtype == BFLOAT16 else dtype
            offsets[name] = file.create_dataset(name, shape, stored, dcpl=options).id.get_offset() or 0
        return offsets


def check_target(path: Path, *, overwrite: bool) -> None:
    if path.suffix.lower() not in (".safetensors", *HDF5_SUFFIXES):
        raise UsageError(f"cannot tell the format of {path}: end its name in .safetensors or .h5")
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: expected the name of a file in a folder that exists")
    if os.path.lexists(path) and not overwrite:
        raise UsageError(
            f"{path} exists. Choose another name, or give --overwrite (overwrite=True in Python)"
        )


@contextmanager
def new_container(
    path: Path, shapes: Shapes, notes: Mapping[str, str], *, overwrite: bool
) -> Iterator[Append]:
    """Gives a function that appends items to an array. The file gets its name once all are written."""
    is_hdf5 = path.suffix.lower() in HDF5_SUFFIXES
    partial = path.with_name(f".prefeat-export-{secrets.token_hex(8)}.partial")

    def append(name: str, array: Array) -> None:
        items, widened = array.reshape(-1), is_hdf5 and array.dtype == BFLOAT16
        for start in range(0, len(items), _WRITE_ITEMS):
            part = items[start : start + _WRITE_ITEMS]
            content = as_bytes(_widen(part) if widened else part)
            write_all(descriptor, [content.data], offsets[name])
            release_pages(descriptor, offsets[name], len(content))
            offsets[name] += len(content)

    try:
        with whole_file(str(path), str(partial), overwrite=overwrite) as descriptor:
            offsets = (_lay_out_hdf5 if is_hdf5 else _lay_out_safetensors)(partial, shapes, notes)
            # Without its first bytes no library opens the file, should a kill leave it behind.
            magic = os.pread(descriptor, _MAGIC_BYTES, 0)
            write_all(descriptor, [bytes(_MAGIC_BYTES)], 0)
            yield append
            os.fsync(descriptor)
            write_all(descriptor, [magic], 0)
    except FileExistsError:
        check_target(path, overwrite=False)
        raise
