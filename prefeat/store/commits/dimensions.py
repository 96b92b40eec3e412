"""Dimensions and their labels, and the files that hold long lists of values."""

from __future__ import annotations

import hashlib
import itertools
import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson

from prefeat.common.arguments import check_count
from prefeat.common.errors import DamageError, UsageError
from prefeat.store.commits.log import parsing
from prefeat.store.schema.labels import MAX_LABELS, Label
from prefeat.store.storage.base import Storage
from prefeat.store.storage.disk import Disk

MAX_LIST_BYTES = (2 << 30) - (1 << 20)
LISTS = "commits/_lists"


def list_paths(digest: str) -> tuple[str, str]:
    """A list is kept twice, since no record can be found without its labels."""
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise ValueError(f"{digest!r} is not a SHA-256")
    return f"{LISTS}/{digest}", f"{LISTS}/{digest}.copy"


def sound_list(storage: Storage, path: str, digest: str) -> bytes | None:
    """The bytes of one copy of a list, or None if it is gone or damaged."""
    with suppress(DamageError):
        content = storage.read(path, MAX_LIST_BYTES)
        if content is not None and hashlib.sha256(content).hexdigest() == digest:
            return content
    return None


def write_list(disk: Disk, values: Sequence[Any]) -> str:
    """Keep a JSON list under its SHA-256, which is returned."""
    try:
        content = orjson.dumps(values)
    except orjson.JSONEncodeError as error:
        raise UsageError(f"labels and input tables must be plain JSON: {error}") from error
    if len(content) > MAX_LIST_BYTES:
        raise UsageError(f"a list of {len(content):,} bytes is over the limit of {MAX_LIST_BYTES:,}")
    digest = hashlib.sha256(content).hexdigest()
    for path in list_paths(digest):
        disk.place(path, content)
    return digest


def read_list(storage: Storage, digest: str, count: int) -> list[Any]:
    with parsing(f"{storage.location}/{LISTS}/{digest}"):
        content = next(filter(None, (sound_list(storage, path, digest) for path in list_paths(digest))), None)
        if content is None:
            raise ValueError("both copies are gone, or their checksums are wrong")
        values = orjson.loads(content)
        if not isinstance(values, list) or len(values) != count:
            raise ValueError(f"it is not a list of {count} values")
        return values


def write_segment(disk: Disk, labels: Sequence[Label]) -> dict[str, Any]:
    """Describe labels for the schema. Counting ints need no file."""
    first = labels[0]
    if isinstance(first, int) and all(map(operator.eq, labels, itertools.count(first))):
        return {"count": len(labels), "start": first}
    return {"count": len(labels), "list": write_list(disk, list(labels))}


class Dimension:
    """An index axis. Its labels are read on first use, and only ever grow."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.name, self._storage = name, storage
        self._segments: Sequence[Mapping[str, Any]] = ()
        self._size = 0
        self._labels: Sequence[Label] = ()
        self._positions: dict[Label, int] = {}

    def update(self, segments: Sequence[Mapping[str, Any]]) -> None:
        size = sum(check_count(segment["count"], "a count of labels") for segment in segments)
        check_count(size, f"the number of labels of {self.name!r}", 0, MAX_LABELS)
        for segment in segments:
            if "list" in segment:
                list_paths(segment["list"])
            else:
                check_count(segment["start"], "a first label", -(1 << 63), (1 << 63) - segment["count"])
        if size >= self._size:  # a slower thread may bring an older schema
            self._segments, self._size = segments, size

    def __len__(self) -> int:
        return self._size

    def lists(self) -> list[tuple[str, int]]:
        """The digest and length of each stored list of labels."""
        return [(segment["list"], segment["count"]) for segment in self._segments if "list" in segment]

    def _segment(self, segment: Mapping[str, Any]) -> Sequence[Label]:
        if "list" in segment:
            return read_list(self._storage, segment["list"], segment["count"])
        return range(segment["start"], segment["start"] + segment["count"])

    @property
    def labels(self) -> Sequence[Label]:
        """All labels in order. Not a copy."""
        if len(self._labels) < self._size:
            with parsing(f"the list of labels of {self.name!r} in {self._storage.location}"):
                parts = [self._segment(segment) for segment in self._segments]
                labels = parts[0] if len(parts) == 1 else list(itertools.chain(*parts))
                if not isinstance(labels, range) and set(map(type, labels)) not in ({int}, {str}):
                    raise ValueError("they are not all ints or all strings")
            self._labels = labels
        return self._labels

    def label(self, position: int) -> Label:
        """The label at a position. Finding it again needs no index of all labels, which is slow to make."""
        label = self.labels[position]
        self._positions[label] = position
        return label

    def find(self, label: Label) -> int | None:
        """The label's position."""
        position = self._positions.get(label)
        if position is not None:
            return position
        labels = self.labels
        if isinstance(labels, range):
            return label - labels.start if isinstance(label, int) and label in labels else None
        if len(self._positions) < len(labels):
            positions = dict(zip(labels, range(len(labels)), strict=True))
            if len(positions) < len(labels):
                raise DamageError(
                    f"the list of labels of {self.name!r} in {self._storage.location} repeats one"
                )
            self._positions = positions
        return self._positions.get(label)
