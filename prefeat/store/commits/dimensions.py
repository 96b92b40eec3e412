"""A dimension's labels, in segments that are read when they are needed.

Up to a million labels are a list and a dict. More stay in compact arrays, and are found by their hashes.
"""

from __future__ import annotations

import base64
import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array, groups
from prefeat.common.errors import DamageError
from prefeat.store.commits.log import parsing
from prefeat.store.commits.twins import LISTS, Twins, read_list, write_list
from prefeat.store.schema.labels import MAX_LABELS, Label
from prefeat.store.storage.base import Storage
from prefeat.store.storage.disk import Disk

SEGMENT_LABELS = 1 << 16
MANY_LABELS = 1 << 20

_HASHED_FROM = 1024
_FOUND_LABELS = 1 << 18


def _hashes(labels: Iterable[Label]) -> Array:
    """uint32 [label]: the CRC-32C of each one's text."""
    texts = (str(label).encode(errors="surrogatepass") for label in labels)
    return np.fromiter(map(crc32c, texts), "<u4")


def write_segments(disk: Disk, labels: Sequence[Label]) -> Iterator[dict[str, Any]]:
    """Describe labels for the schema. Counting ints need no file."""
    if isinstance(labels[0], int) and all(map(operator.eq, labels, itertools.count(labels[0]))):
        yield {"count": len(labels), "start": labels[0]}
        return
    for start in range(0, len(labels), SEGMENT_LABELS):
        part = list(labels[start : start + SEGMENT_LABELS])
        saved = {"count": len(part), "list": write_list(disk, part)}
        if len(labels) >= _HASHED_FROM:
            saved["hashes"] = write_list(disk, [base64.b64encode(_hashes(part).tobytes()).decode()])
        yield saved


class _Segment:
    """A run of labels that were added together."""

    def __init__(self, storage: Storage, saved: Mapping[str, Any]) -> None:
        self._storage, self.saved = storage, saved
        self._array: Array | None = None
        self.count = check_count(saved["count"], "a count of labels")
        self.twins = [Twins(LISTS, saved[part]) for part in ("list", "hashes") if part in saved]
        for twins in self.twins:
            twins.paths()
        if "list" not in saved:
            check_count(saved["start"], "a first label", -(1 << 63), (1 << 63) - self.count)

    def read(self) -> Sequence[Label]:
        if "list" not in self.saved:
            return range(self.saved["start"], self.saved["start"] + self.count)
        labels = read_list(self._storage, self.saved["list"], self.count)
        if set(map(type, labels)) not in ({int}, {str}):
            raise ValueError("they are not all ints or all strings")
        return labels

    def array(self, *, keep: bool) -> Array:
        if (found := self._array) is None:
            labels = self.read()
            found = np.array(labels, np.int64 if isinstance(labels[0], int) else np.dtypes.StringDType())
            self._array = found if keep else None
        return found

    def hashes(self) -> Array:
        if "hashes" not in self.saved:
            return _hashes(self.read())
        (text,) = read_list(self._storage, self.saved["hashes"], 1)
        return np.frombuffer(base64.b64decode(text), "<u4").reshape(self.count)


class _ManyLabels(Sequence[Label]):
    """Labels that would take gigabytes as Python objects."""

    def __init__(self, segments: Sequence[_Segment], what: str) -> None:
        self._segments, self._what = segments, what
        self._starts = [0, *itertools.accumulate(segment.count for segment in segments)]
        self._searches = 0

    def __len__(self) -> int:
        return self._starts[-1]

    def _array(self, number: int, wanted: int = 1) -> Array:
        """A segment is not kept for one who wants much of it at once, and so is passing through all."""
        with parsing(self._what):
            return self._segments[number].array(keep=wanted < SEGMENT_LABELS // 4)

    @overload
    def __getitem__(self, index: int) -> Label: ...
    @overload
    def __getitem__(self, index: slice) -> list[Label]: ...
    def __getitem__(self, index: int | slice) -> Label | list[Label]:
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(len(self))))
        position = range(len(self))[index]
        number = bisect.bisect_right(self._starts, position) - 1
        label: Label = self._array(number).item(position - self._starts[number])
        return label

    def __iter__(self) -> Iterator[Label]:
        for start in range(0, len(self), SEGMENT_LABELS):
            yield from self[start : start + SEGMENT_LABELS]

    def take(self, positions: Array) -> list[Label]:
        labels = np.empty(len(positions), object)
        for number, rows in groups(np.searchsorted(self._starts, positions, side="right") - 1):
            labels[rows] = self._array(number, len(rows))[positions[rows] - self._starts[number]]
        return list(labels)

    def _all_hashes(self) -> Array:
        with parsing(self._what):
            return np.concatenate([segment.hashes() for segment in self._segments])

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        """All hashes in order, and the position of each."""
        hashes = self._all_hashes()
        order = np.argsort(hashes).astype(np.uint32)
        return hashes[order], order

    def _candidates(self, wanted: Array) -> tuple[Array, Array]:
        """Sorted hashes that include these, and their positions. One append is not worth the index."""
        self._searches += 1
        if self._searches > 2 or len(wanted) > _HASHED_FROM:
            return self._index
        hashes, sieve = self._all_hashes(), np.zeros(1 << 16, bool)
        sieve[wanted.astype(np.uint16)] = True
        positions = np.flatnonzero(sieve[hashes.astype(np.uint16)])
        positions = positions[np.argsort(hashes[positions])]
        return hashes[positions], positions

    def find_all(self, labels: Sequence[Label]) -> Array:
        wanted, found = _hashes(labels), np.full(len(labels), -1)
        hashes, positions = self._candidates(wanted)
        rows = np.argsort(wanted)  # sorted searches stay in the processor's cache
        places = np.searchsorted(hashes, wanted[rows])
        while len(rows):  # once more for each further label with the same hash
            alike = places < len(hashes)
            alike[alike] = hashes[places[alike]] == wanted[rows[alike]]
            rows, places = rows[alike], places[alike]
            candidates = positions[places].astype(np.int64)
            asked = map(labels.__getitem__, rows.tolist())
            same = np.fromiter(map(operator.eq, self.take(candidates), asked), bool)
            found[rows[same]] = candidates[same]
            rows, places = rows[~same], places[~same] + 1
        return found


class Dimension:
    """An index axis. Its labels are read on first use, and only ever grow."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.name, self._storage = name, storage
        self._what = f"the list of labels of {name!r} in {storage.location}"
        self._segments: Sequence[_Segment] = ()
        self._size = 0
        self._labels: Sequence[Label] = ()
        self._positions: dict[Label, int] = {}

    def update(self, saved: Sequence[Mapping[str, Any]]) -> None:
        known = self._segments
        segments = [*known, *(_Segment(self._storage, new) for new in saved[len(known) :])]
        size = sum(segment.count for segment in segments)
        check_count(size, f"the number of labels of {self.name!r}", 0, MAX_LABELS)
        if size >= self._size:  # a slower thread may bring an older schema
            self._segments, self._size = segments, size

    def __len__(self) -> int:
        return self._size

    def twins(self) -> list[Twins]:
        """The files that its labels are kept in."""
        return [twins for segment in self._segments for twins in segment.twins]

    @property
    def labels(self) -> Sequence[Label]:
        """All labels in order. Not a copy."""
        if len(self._labels) < self._size:
            segments = self._segments
            counting = len(segments) == 1 and not segments[0].twins
            if sum(segment.count for segment in segments) > MANY_LABELS and not counting:
                self._labels = _ManyLabels(segments, self._what)
                return self._labels
            with parsing(self._what):
                parts = list(self._storage.map(_Segment.read, segments))
                if len({type(part[0]) for part in parts}) > 1:
                    raise ValueError("they are not all ints or all strings")
            self._labels = parts[0] if len(parts) == 1 else list(itertools.chain(*parts))
        return self._labels

    def take(self, positions: Array) -> list[Label]:
        """The labels at these positions."""
        labels = self.labels
        return (
            labels.take(positions)
            if isinstance(labels, _ManyLabels)
            else [labels[at] for at in positions.tolist()]
        )

    def label(self, position: int) -> Label:
        """The label at a position. Finding it again needs no index of all labels, which is slow to make."""
        labels = self.labels
        self._remember(labels, label := labels[position], position)
        return label

    def _remember(self, labels: Sequence[Label], label: Label, position: int) -> None:
        if len(self._positions) >= _FOUND_LABELS and isinstance(labels, _ManyLabels):
            self._positions = {}
        self._positions[label] = position

    def find(self, label: Label) -> int | None:
        """The label's position."""
        position = self._positions.get(label)
        if position is not None:
            return position
        labels = self.labels
        if isinstance(labels, range):
            return label - labels.start if isinstance(label, int) and label in labels else None
        if isinstance(labels, _ManyLabels):
            if (position := labels.find_all([label]).item()) < 0:
                return None
            self._remember(labels, label, position)
            return int(position)
        if len(self._positions) < len(labels):
            positions = dict(zip(labels, range(len(labels)), strict=True))
            if len(positions) < len(labels):
                raise DamageError(f"{self._what} repeats one")
            self._positions = positions
        return self._positions.get(label)

    def find_all(self, labels: Iterable[Label]) -> Array:
        """int64 [label]: the position of each, or -1."""
        known, wanted = self.labels, iter(labels)
        if not isinstance(known, _ManyLabels):
            return np.fromiter((-1 if at is None else at for at in map(self.find, wanted)), np.int64)
        found, start = [np.zeros(0, np.int64)], 0
        while run := list(itertools.islice(wanted, _FOUND_LABELS)):
            # A rebuild asks for all labels in their stored order, which needs no index.
            in_order = len(run) > _HASHED_FROM and run == known[start : start + len(run)]
            found.append(np.arange(start, start + len(run)) if in_order else known.find_all(run))
            start = found[-1].item(-1) + 1
        return np.concatenate(found)
