"""Copies of a stage's small commits in one file, which spares a scan from opening each.

A copy counts only if a listing shows that its generation is the newest, and never for reading cells.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from contextlib import suppress

import zstandard

from prefeat.common.errors import DamageError
from prefeat.store.storage.base import Storage
from prefeat.store.storage.disk import TEMPORARY, Disk

MAX_COPY_BYTES = 2048
MIN_COMMITS = 256

_MAX_BYTES = 1 << 30


def bundle_path(folder: str) -> str:
    return f"commits/{folder}/_bundle"


def read_bundle(storage: Storage, folder: str) -> dict[str, bytes]:
    """Each commit's content by its path. A damaged bundle is an empty one."""
    with suppress(DamageError, ValueError, zstandard.ZstdError):
        packed = storage.read(bundle_path(folder), _MAX_BYTES) or b""
        if not 0 <= zstandard.frame_content_size(packed) <= _MAX_BYTES:
            return {}
        parts = zstandard.decompress(packed).split(b"\0")
        return dict(zip(map(bytes.decode, parts[::2]), parts[1::2], strict=True))
    return {}


def write_bundle(disk: Disk, folder: str, newest: Iterable[str]) -> None:
    """Bundle the commits at these paths. Only those that the last bundle lacks are opened."""
    known, parts = read_bundle(disk, folder), []
    for path in newest:
        with suppress(DamageError):  # it is too large
            if (content := known.get(path) or disk.read(path, MAX_COPY_BYTES)) and b"\0" not in content:
                parts += [path.encode(), content]
    temporary = f"commits/{folder}/{TEMPORARY}{secrets.token_hex(16)}"
    if parts:
        disk.replace(bundle_path(folder), temporary, [zstandard.compress(b"\0".join(parts), 1)])
