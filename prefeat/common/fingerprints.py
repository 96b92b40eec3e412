"""Fingerprints of a record's input: its values, and the content of the files that they name."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from prefeat.common.arrays import from_torch
from prefeat.common.errors import InputError, UsageError

FINGERPRINT_BYTES = 16
UNBOUND = bytes(FINGERPRINT_BYTES)
"""The fingerprint of a record that was written without inputs."""

# File times are coarse: an edit right after an earlier one can leave them as they were.
_SETTLED_NS = 2_000_000_000


def cache_folder() -> Path:
    """Where prefeat keeps what only saves time, and may be deleted at any moment."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "prefeat")
    return Path(os.path.expanduser(os.environ.get("PREFEAT_CACHE") or default))


def _signature(status: os.stat_result) -> str:
    """Includes the change time, which no tool can set back."""
    facts = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def file_version(status: os.stat_result) -> tuple[str, bool]:
    """Text that changes with a file, and whether the file is old enough for that to be certain."""
    return _signature(status), time.time_ns() - status.st_ctime_ns > _SETTLED_NS


def _line(signature: str, digest: str) -> str:
    """Checks itself, since appends to a shared file can tear."""
    return f"{signature} {digest} {hashlib.sha256((signature + digest).encode()).hexdigest()[:8]}\n"


def _recall(signature: str) -> str | None:
    with suppress(OSError, ValueError):
        lines = (cache_folder() / "hashes" / signature[:3]).read_text("ascii")
        start = lines.rindex(signature)
        digest = lines[start + 33 : start + 97]
        if lines.startswith(_line(signature, digest), start):
            return digest
    return None


def _remember(signature: str, digest: str) -> None:
    with suppress(OSError):
        folder = cache_folder() / "hashes"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / signature[:3]).open("a") as file:
            file.write(_line(signature, digest))


def file_sha256(path: str | os.PathLike[str]) -> str:
    """The SHA-256 of a file's content, in hex. It is hashed again whenever its status has changed."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a file")
        signature, settled = file_version(status)
        # Inode numbers repeat between disks and machines, and some file systems make them up.
        place = f"{status.st_dev} {os.path.abspath(path)!a} {signature}"
        name = hashlib.sha256(place.encode()).hexdigest()[:32]
        if digest := _recall(name):
            return digest
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            unchanged = _signature(os.fstat(file.fileno())) == signature
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if unchanged and settled:
        _remember(name, digest)
    return digest


def remembered_flag(question: object, answer: Callable[[], bool]) -> bool:
    """`answer()`, asked once on this machine. `question` is any input, so a file counts by its content."""
    name = fingerprint(question).hex()
    if not (found := _recall(name)):
        _remember(name, found := str(int(answer())) * 64)
    return found[0] == "1"


def is_file(value: object) -> bool:
    """Whether an input's value counts by a file's content: a path, or a file that is packed in another."""
    return isinstance(value, os.PathLike) or hasattr(value, "content_sha256")


def hashed(value: Any) -> Any:
    """A value with the same fingerprint that names no file any more, so that the file is read once."""
    if isinstance(value, os.PathLike):
        return {"$file": file_sha256(value)}
    return {"$file": value.content_sha256()} if is_file(value) else value


def paths_in(value: Any) -> Iterator[str]:
    """The files that an input names."""
    if isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from paths_in(inner)


def _plain(value: Any) -> object:
    if is_file(value):
        return hashed(value)
    if isinstance(value, bytes | bytearray):
        return {"$bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    array = from_torch(value) if hasattr(value, "detach") else value
    if isinstance(array, np.ndarray) and not array.dtype.hasobject:
        return {"$array": [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]}
    raise TypeError(f"it holds a {type(value).__name__}")


_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_plain)


def fingerprint(value: object) -> bytes:
    """Hash JSON values, bytes and arrays. A `Path` counts by its file's content, and not by its name."""
    try:
        return hashlib.sha256(_ENCODER.encode(value).encode()).digest()[:FINGERPRINT_BYTES]
    except TypeError as error:
        raise UsageError(f"an input must be made of JSON values, bytes, arrays and paths: {error}") from error
