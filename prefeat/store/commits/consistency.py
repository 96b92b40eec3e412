"""Reading all of a record from one version, while writers may replace it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from prefeat.common.errors import StorageError
from prefeat.store.commits.ledger import Ledger
from prefeat.store.format.layout import Shard

T = TypeVar("T")

_MAX_RESTARTS = 1000


class Restart(Exception):
    """A read met files that are not its commit's. `error` is raised if no newer commit explains that."""

    def __init__(self, error: Exception, *, superseded: bool) -> None:
        self.error, self.superseded = error, superseded


class _Attempt(threading.local):
    ledgers: dict[tuple[str, Shard], Ledger] | None = None
    max_age_s = 0.0


attempt = _Attempt()


def consistently(read: Callable[[], T], *, max_age_s: float = 0.0) -> T:
    """Run `read` so that all it reads of a record comes from one version, starting over if that one goes.

    A shard's commit is trusted for `max_age_s` before the reader looks for a newer one.
    """
    if attempt.ledgers is not None:
        return read()
    unexplained = 0
    for _ in range(_MAX_RESTARTS):
        attempt.ledgers, attempt.max_age_s = {}, max_age_s
        try:
            return read()
        except Restart as restart:
            unexplained += not restart.superseded
            if unexplained > 1:  # the second try opened the file anew
                raise restart.error from None
        finally:
            attempt.ledgers = None
    raise StorageError(f"a shard was rewritten during each of {_MAX_RESTARTS} tries to read it")


def is_trusted(checked_at: float) -> bool:
    """Whether the running `consistently` call takes what was looked at then for the newest."""
    return attempt.ledgers is not None and time.monotonic() - checked_at < attempt.max_age_s
