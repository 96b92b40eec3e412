"""What can have become of a record."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from prefeat.common.fingerprints import UNBOUND

MAX_REASON_CHARACTERS = 1000


class Status(enum.IntEnum):
    MISSING = 0
    DONE = 1
    FAILED = 2


class RecordState(NamedTuple):
    """What a commit says of one record."""

    status: Status
    fingerprint: bytes
    reason: str | None
    """Why it failed."""

    def is_current(self, fingerprint: bytes) -> bool:
        """Whether it is done, and was made from this input."""
        return self.status == Status.DONE and self.fingerprint == fingerprint

    def is_stale(self, fingerprint: bytes) -> bool:
        """Whether it is done, but was made from another input."""
        return self.status == Status.DONE and self.fingerprint != fingerprint


STATUS_FLAGS: dict[str, Any] = {
    "flag_values": list(map(int, Status)),
    "flag_meanings": " ".join(status.name.lower() for status in Status),
}


class Binding(NamedTuple):
    """What a record was made from."""

    fingerprint: bytes = UNBOUND
    """That of its whole input."""
    row: int = 0
    """The edition of its row in the stage's table, as `keep_table` gives it."""
    sources: Mapping[str, int] = MappingProxyType({})
    """A digest of each column that was read, by which stages compare their inputs."""


FILE_SOURCE = "file:"
"""Begins the name of a source that is a file's content."""
