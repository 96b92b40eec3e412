"""Where a cell's value comes from. A source is small, pickles, and reads nothing until it is asked to."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import prod
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from prefeat.adapters.export.containers import SAFETENSORS_TYPES
from prefeat.common.arrays import Array, Shape, as_bytes
from prefeat.common.errors import InputError
from prefeat.common.fingerprints import file_version

_TYPES = {short: name for name, short in SAFETENSORS_TYPES.items()}
_BAND_BYTES = 128 << 20
_PARSER_FAULTS = (ArithmeticError, LookupError, RuntimeError, SyntaxError, TokenError, TypeError, ValueError)
_FILE_FAULTS = (OSError, EOFError, SafetensorError, *_PARSER_FAULTS)


@contextmanager
def reading(path: str, kind: str = "") -> Iterator[None]:
    """Report whatever a library makes of a bad file as that file's fault."""
    try:
        yield
    except InputError:
        raise
    except _FILE_FAULTS as error:
        fault = (
            "cannot be read" if getattr(error, "errno", None) or not kind else f"is truncated, or not {kind}"
        )
        raise InputError(f"{path} {fault} ({getattr(error, 'strerror', None) or error})") from None


class SourceFile(NamedTuple):
    """A file as it was when the import first looked at it."""

    path: str
    size: int
    version: str
    settled: bool

    @classmethod
    def at(cls, path: str) -> SourceFile:
        with reading(path):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a file")
        return cls(path, status.st_size, *file_version(status))

    def check_unchanged(self) -> None:
        if SourceFile.at(self.path).version != self.version:
            raise InputError(f"{self.path} changed during the import. Run it again once nothing writes there")


class Handles(ExitStack):
    """The HDF5 datasets that one task has open."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[tuple[str, str], Any] = {}
        self._bands: dict[tuple[str, str], tuple[int, Array]] = {}

    def read(self, path: str, name: str, index: tuple[int, ...] | slice) -> Any:
        """A chunk of HDF5 often spans many cases, whose rows are read together to unpack it once."""
        if (key := (path, name)) not in self._open:
            dataset = self.enter_context(open_hdf5(path))[name]
            self._open[key] = dataset, _band_rows(dataset)
        dataset, rows = self._open[key]
        if rows < 2 or isinstance(index, slice) or not index:
            return dataset[index]
        start = index[0] - index[0] % rows
        if key not in self._bands or self._bands[key][0] != start:
            self._bands[key] = start, dataset[start : start + rows]
        return self._bands[key][1][(index[0] - start, *index[1:])]


def _band_rows(dataset: Any) -> int:
    if not dataset.chunks or dataset.dtype.hasobject or not dataset.size:
        return 1
    return int(min(dataset.chunks[0], _BAND_BYTES * len(dataset) // dataset.nbytes))


def open_hdf5(path: str) -> Any:
    import h5py

    return h5py.File(path, "r", locking="best-effort")


@dataclass(frozen=True, slots=True)
class Source:
    """`dtype` is the name of a field's type, and `shape` the shape in which the value is given."""

    file: SourceFile | None
    dtype: str
    shape: Shape

    @property
    def origin(self) -> str:
        return self.file.path if self.file else "the manifest"

    def read(self, handles: Handles) -> Any:
        raise NotImplementedError

    def place(self) -> Any:
        """JSON that, with the file's version, fixes the value."""
        raise NotImplementedError

    def reshaped(self, shape: Shape) -> Source:
        return replace(self, shape=shape)


@dataclass(frozen=True, slots=True)
class Span(Source):
    """Bytes at an offset of a file. They are read and not mapped, so a file cut short is no crash."""

    file: SourceFile
    offset: int = 0
    swapped: bool = False
    fortran: bool = False

    def read(self, handles: Handles) -> Any:
        flat = np.empty(prod(self.shape), np.uint8 if self.dtype == "bytes" else self.dtype)
        with reading(self.file.path), open(self.file.path, "rb") as file:
            file.seek(self.offset)
            if file.readinto(as_bytes(flat).data) != flat.nbytes:
                raise InputError(f"{self.file.path} is truncated")
        if self.dtype == "bytes":
            return flat.tobytes()
        flat = flat.byteswap() if self.swapped else flat
        return flat.reshape(self.shape, order="F" if self.fortran else "C")

    def place(self) -> Any:
        return self.offset, self.shape

    def part(self, index: tuple[int, ...] | slice, shape: Shape) -> Source:
        """The cell at an index of the leading axes, or in a run of the first."""
        first = (index.start,) if isinstance(index, slice) else index
        items = sum(at * prod(self.shape[axis + 1 :]) for axis, at in enumerate(first))
        return Span(self.file, self.dtype, shape, self.offset + items * np.dtype(self.dtype).itemsize)


@dataclass(frozen=True, slots=True)
class Slab(Source):
    """A part of an HDF5 dataset."""

    file: SourceFile
    name: str
    index: tuple[int, ...] | slice = ()

    def read(self, handles: Handles) -> Any:
        with reading(self.file.path):
            value = handles.read(self.file.path, self.name, self.index)
            return (
                value.decode() if self.dtype == "text" else np.asarray(value, self.dtype).reshape(self.shape)
            )

    def place(self) -> Any:
        return self.name, str(self.index)

    def part(self, index: tuple[int, ...] | slice, shape: Shape) -> Source:
        return Slab(self.file, self.dtype, shape, self.name, index)


@dataclass(frozen=True, slots=True)
class Json(Source):
    """A value from a manifest, held as text because that takes a fraction of the memory."""

    text: str

    @classmethod
    def of(cls, value: Any) -> Json:
        text = json.dumps(value, separators=(",", ":"))
        return cls(None, "json", (len(text),), text)

    def read(self, handles: Handles | None = None) -> Any:
        return json.loads(self.text)

    def place(self) -> Any:
        return self.text


def list_tensors(path: str) -> dict[str, Span]:
    """The tensors of a safetensors file by name. Reads only the header.

    The array of a .npy file, and the bytes of an MP4 file, have the name "".
    """
    file = SourceFile.at(path)
    if path.endswith(".mp4"):
        return {"": Span(file, "bytes", (file.size,))}
    return {"": _npy(file)} if path.lower().endswith(".npy") else _safetensors(file)


def _safetensors(file: SourceFile) -> dict[str, Span]:
    with reading(file.path, "safetensors"), open(file.path, "rb") as raw, safe_open(file.path, "numpy"):
        # The library has checked the header, but tells no offsets.
        size = int.from_bytes(raw.read(8), "little")
        header = json.loads(raw.read(size))
    header.pop("__metadata__", None)
    return {
        name: Span(
            file, _TYPES.get(x["dtype"], x["dtype"]), tuple(x["shape"]), 8 + size + x["data_offsets"][0]
        )
        for name, x in header.items()
    }


def _npy(file: SourceFile) -> Span:
    with reading(file.path, "a .npy file of numbers"):
        array: Array = np.lib.format.open_memmap(file.path, "r")  # refuses pickled objects
    offset = getattr(array, "offset", 0)
    return Span(
        file, array.dtype.name, array.shape, offset, not array.dtype.isnative, not array.flags.c_contiguous
    )
