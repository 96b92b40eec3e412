"""What can have become of a record."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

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
