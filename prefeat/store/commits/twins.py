"""Files that are named by their content, and kept twice, since records cannot be found without them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from prefeat.common.errors import DamageError, UsageError
from prefeat.store.commits.log import parsing
from prefeat.store.storage.base import Storage
from prefeat.store.storage.disk import Disk

MAX_TWIN_BYTES = (2 << 30) - (1 << 20)
LISTS = "commits/_lists"


class Twins(NamedTuple):
    """Two copies of one file."""

    folder: str
    digest: str
    suffix: str = ""

    @classmethod
    def write(cls, disk: Disk, folder: str, content: bytes, suffix: str = "") -> Twins:
        if len(content) > MAX_TWIN_BYTES:
            raise UsageError(f"a list of {len(content):,} bytes is over the limit of {MAX_TWIN_BYTES:,}")
        twins = cls(folder, hashlib.sha256(content).hexdigest(), suffix)
        for path in twins.paths():
            disk.place(path, content)
        return twins

    def paths(self) -> tuple[str, str]:
        if not re.fullmatch("[0-9a-f]{64}", self.digest):
            raise ValueError(f"{self.digest!r} is not a SHA-256")
        path = f"{self.folder}/{self.digest}{self.suffix}"
        return path, f"{path}.copy"

    def sound(self, storage: Storage, path: str) -> bytes | None:
        """The bytes of one copy, or None if it is gone or damaged."""
        with suppress(DamageError):
            content = storage.read(path, MAX_TWIN_BYTES)
            if content is not None and hashlib.sha256(content).hexdigest() == self.digest:
                return content
        return None

    def read(self, storage: Storage) -> bytes:
        with parsing(f"{storage.location}/{self.folder}/{self.digest}{self.suffix}"):
            content = next(filter(None, (self.sound(storage, path) for path in self.paths())), None)
            if content is None:
                raise ValueError(BOTH_LOST)
            return content


BOTH_LOST = "both copies are gone, or their checksums are wrong"


def write_list(disk: Disk, values: Sequence[Any]) -> str:
    """Keep a JSON list under its SHA-256, which is returned."""
    try:
        return Twins.write(disk, LISTS, orjson.dumps(values)).digest
    except orjson.JSONEncodeError as error:
        raise UsageError(f"labels must be plain JSON: {error}") from error


def read_list(storage: Storage, digest: str, count: int) -> list[Any]:
    content = Twins(LISTS, digest).read(storage)
    with parsing(f"{storage.location}/{LISTS}/{digest}"):
        values = orjson.loads(content)
        if not isinstance(values, list) or len(values) != count:
            raise ValueError(f"it is not a list of {count} values")
        return values
