"""What is known of a whole stream, kept so that its other windows need not find it again."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prefeat.processing.video.index import Index
from prefeat.processing.video.rule import Timeline

_KEPT_FRAMES = 4_000_000  # about 110 MB
_OVERHEAD_FRAMES = 50


@dataclass(eq=False)
class Survey:
    """Each pass over the stream is made once, under the lock."""

    timeline: Timeline | None = None
    """By the packets, or by the full decode once there was one."""
    index: Index | None = None
    damaged: list[range] | None = None
    """The frames that do not decode cleanly. None until there was a full decode."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    weight: int = 0


class _Kept:
    """The surveys that were used last."""

    def __init__(self) -> None:
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # Another thread may have held a lock.

    def clear(self) -> None:
        self._lock, self._weight = threading.Lock(), 0
        self._surveys: OrderedDict[Hashable, Survey] = OrderedDict()

    @contextmanager
    def survey(self, key: Hashable) -> Iterator[Survey]:
        """`key` must stand for the file's content and the stream."""
        with self._lock:
            survey = self._surveys.setdefault(key, Survey())
            self._surveys.move_to_end(key)
        try:
            yield survey
        finally:
            with self._lock:
                if self._surveys.get(key) is survey and not survey.weight:
                    survey.weight = _OVERHEAD_FRAMES + (survey.timeline.count if survey.timeline else 0)
                    self._weight += survey.weight
                while self._weight > _KEPT_FRAMES and len(self._surveys) > 1:
                    self._weight -= self._surveys.popitem(last=False)[1].weight


KEPT = _Kept()
