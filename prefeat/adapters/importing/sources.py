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
from prefeat.common.arrays import Array, Shape
from prefeat.common.errors import InputError
from prefeat.common.fingerprints import file_version
from prefeat.store.schema import stored_dtype

_TYPES = {short: name for name, short in SAFETENSORS_TYPES.items()}
_BAND_BYTES = 128 << 20
_TINY_FILE_BYTES = 16 << 10
_HEAD_BYTES = 1024
_MAX_HEADERS = 4096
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
        raise _fault(path, error, kind) from None


def _fault(path: str, error: Exception, kind: str = "") -> InputError:
    is_content = kind and not getattr(error, "errno", None)
    fault = f"is truncated, or not {kind}" if is_content else "cannot be read"
    return InputError(f"{path} {fault} ({getattr(error, 'strerror', None) or error})")


def _read_file(path: str, out: memoryview, offset: int) -> tuple[int, os.stat_result]:
    """Fill `out` as far as the file goes. Gives the count of bytes, and the file's status afterwards."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block
        try:
            count = more = os.preadv(descriptor, [out], offset)
            while more and count < len(out):  # one call reads 2 GB at most
                count += (more := os.preadv(descriptor, [out[count:]], offset + count))
            return count, os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _fault(path, error) from None


class SourceFile(NamedTuple):
    """A file as it was when the import first looked at it."""

    path: str
    size: int
    changed_ns: int
    inode: int
    version: str
    settled: bool

    @classmethod
    def at(cls, path: str, status: os.stat_result | None = None) -> SourceFile:
        status = status or _status(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a file")
        return cls(path, status.st_size, status.st_ctime_ns, status.st_ino, *file_version(status))

    def read(self, offset: int, size: int) -> memoryview:
        content = np.empty(size, np.uint8).data
        count, status = _read_file(self.path, content, offset)
        self.check_unchanged(status)
        if count != size:
            raise InputError(f"{self.path} is truncated")
        return content

    def check_unchanged(self, status: os.stat_result | None = None) -> None:
        """Follows each read, or a record could hold parts of two versions."""
        now = status or _status(self.path)
        if now.st_ctime_ns != self.changed_ns or now.st_ino != self.inode or now.st_size != self.size:
            raise InputError(f"{self.path} changed during the import. Run it again once nothing writes there")


def _status(path: str) -> os.stat_result:
    with reading(path):
        return os.stat(path)


class Handles(ExitStack):
    """The HDF5 datasets that one task has open, and the tiny file that it read last."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[tuple[str, str], Any] = {}
        self._bands: dict[tuple[str, str], tuple[int, Array]] = {}
        self._file: SourceFile | None = None
        self._content = memoryview(b"")

    def whole(self, file: SourceFile) -> memoryview:
        if file is not self._file:
            self._content, self._file = file.read(0, file.size), file
        return self._content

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


@dataclass(slots=True)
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


@dataclass(slots=True)
class Span(Source):
    """Bytes at an offset of a file. They are read and not mapped, so a file cut short is no crash."""

    file: SourceFile
    offset: int = 0
    swapped: bool = False
    fortran: bool = False

    def read(self, handles: Handles | None) -> Any:
        dtype = stored_dtype(self.dtype)
        size = prod(self.shape) * dtype.itemsize
        if handles and self.file.size <= _TINY_FILE_BYTES:
            content = handles.whole(self.file)[self.offset : self.offset + size]
        else:
            content = self.file.read(self.offset, size)
        if self.dtype == "bytes":
            return content.tobytes()
        array: Array = np.ndarray(self.shape, dtype, content, order="F" if self.fortran else "C")
        return array.byteswap() if self.swapped else array

    def place(self) -> Any:
        return self.offset, self.shape

    def part(self, index: tuple[int, ...] | slice, shape: Shape) -> Source:
        """The cell at an index of the leading axes, or in a run of the first."""
        first = (index.start,) if isinstance(index, slice) else index
        items = sum(at * prod(self.shape[axis + 1 :]) for axis, at in enumerate(first))
        return Span(self.file, self.dtype, shape, self.offset + items * np.dtype(self.dtype).itemsize)


@dataclass(slots=True)
class Slab(Source):
    """A part of an HDF5 dataset."""

    file: SourceFile
    name: str
    index: tuple[int, ...] | slice = ()

    def read(self, handles: Handles) -> Any:
        with reading(self.file.path):
            value = handles.read(self.file.path, self.name, self.index)
            self.file.check_unchanged()
            return (
                value.decode() if self.dtype == "text" else np.asarray(value, self.dtype).reshape(self.shape)
            )

    def place(self) -> Any:
        return self.name, str(self.index)

    def part(self, index: tuple[int, ...] | slice, shape: Shape) -> Source:
        return Slab(self.file, self.dtype, shape, self.name, index)


@dataclass(slots=True)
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


class _Tensor(NamedTuple):
    """What a file's header says of a tensor: a `Span` without its file."""

    dtype: str
    shape: Shape
    offset: int
    swapped: bool = False
    fortran: bool = False


_known_headers: dict[tuple[bytes, int], dict[str, _Tensor]] = {}
"""By a header and its file's size. Tiny files share few, and checking one costs more than the rest does."""


def list_tensors(path: str) -> dict[str, Span]:
    """The tensors of a safetensors file by name. Reads only the header.

    The array of a .npy file, and the bytes of an MP4 file, have the name "".
    """
    _, status = _read_file(path, head := memoryview(bytearray(_HEAD_BYTES)), 0)
    file = SourceFile.at(path, status)
    if path.endswith(".mp4"):
        return {"": Span(file, "bytes", (file.size,))}
    is_npy = path.lower().endswith(".npy")
    end = 10 + int.from_bytes(head[8:10], "little") if is_npy else 8 + int.from_bytes(head[:8], "little")
    if (tensors := _known_headers.get(key := (bytes(head[:end]), file.size))) is None:
        tensors = _npy(path) if is_npy else _safetensors(path, end)
        file.check_unchanged()
        if len(_known_headers) == _MAX_HEADERS:
            _known_headers.clear()
        if len(key[0]) == min((x.offset for x in tensors.values()), default=0):
            _known_headers[key] = tensors
    return {name: Span(file, *tensor) for name, tensor in tensors.items()}


def _safetensors(path: str, header_end: int) -> dict[str, _Tensor]:
    with reading(path, "safetensors"), open(path, "rb") as raw, safe_open(path, "numpy"):
        header = json.loads(raw.read(header_end)[8:])  # the library has checked it, but tells no offsets
    header.pop("__metadata__", None)
    return {
        name: _Tensor(
            _TYPES.get(x["dtype"], x["dtype"]), tuple(x["shape"]), header_end + x["data_offsets"][0]
        )
        for name, x in header.items()
    }


def _npy(path: str) -> dict[str, _Tensor]:
    with reading(path, "a .npy file of numbers"):
        array: Array = np.lib.format.open_memmap(path, "r")  # refuses pickled objects
    swapped, fortran = not array.dtype.isnative, not array.flags.c_contiguous
    return {"": _Tensor(array.dtype.name, array.shape, getattr(array, "offset", 0), swapped, fortran)}
