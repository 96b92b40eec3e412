"""Keeping time on a task: it names slow calls, ends overdue ones, and commits while the teacher is busy."""

from __future__ import annotations

import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from prefeat.processing.build.extraction.runner import Runner
from prefeat.processing.build.extraction.tasks import Announce, Overdue, Restart, Tally, Task
from prefeat.processing.build.planning.items import Item

_TICK_S = 0.1
_SLOW_S, _FIRST_SLOW_S = 10, 60
_SLOW_TIMES = 10
_CALM_COMMIT_S, _LATEST_COMMIT_S = 5, 120
_WASTE = 0.04
"""The share of the time that commits may take, and of the work that deaths may undo."""
_WORRIED_WASTE = 0.25
"""Commits run beside the teacher, so they may take more once workers do die."""


class Pace:
    """How long the teacher's recent calls took in this process."""

    def __init__(self, timeout_s: float | None) -> None:
        self.timeout_s = timeout_s
        self.recent: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=32))
        self.commit_s = 0.0
        self.deaths = 0
        """How many workers the build has lost."""

    def usual(self, method: str) -> float | None:
        return statistics.median(recent) if (recent := list(self.recent[method])) else None

    def allowed(self, method: str, records: int) -> float:
        """The timeout is a record's. A batch has it for each, but no more than is plausible."""
        if self.timeout_s is None:
            return float("inf")
        longest = max(list(self.recent[method]), default=float("inf"))
        return min(self.timeout_s * records, self.timeout_s + 4 * longest)


@dataclass
class _Call:
    method: str
    places: Sequence[int]
    records: int
    since: float
    named: bool = False


class Watch:
    """The state of one task that its threads share. `stop` ends all tasks of the process."""

    def __init__(
        self, runner: Runner, pace: Pace, items: Sequence[Item], announce: Announce, stop: Callable[[], None]
    ) -> None:
        self.runner, self.items, self.tally = runner, items, Tally()
        self.error: Exception | None = None
        self.ended = threading.Event()
        self._pace, self._announce, self._stop = pace, announce, stop
        self._calls: dict[int, _Call] = {}
        self._lock = threading.RLock()

    def announce(self, in_hand: Sequence[int]) -> None:
        """Say what the teacher is about to see, in case that kills the process."""
        with self._lock:
            if not self.ended.is_set():
                self.tally.in_hand = in_hand
                self._announce(self.tally)

    def abort(self, error: Exception, places: Sequence[int] | None = None) -> None:
        """End the task with this error. A `Restart` casts suspicion on `places`, or else on all in hand."""
        with self._lock:
            if self.ended.is_set():
                return
            self.error = error
            if isinstance(error, Restart):
                self.tally.restart = error
                self.tally.in_hand = self.tally.in_hand if places is None else places
            self.ended.set()
        self._stop()

    @contextmanager
    def timing(self, method: str, places: Sequence[int], records: int = 0) -> Iterator[None]:
        thread = threading.get_ident()
        call = self._calls[thread] = _Call(method, places, records or len(places), time.monotonic())
        try:
            yield
        except Restart as error:
            self.abort(error, places)
            raise
        finally:
            del self._calls[thread]
        self._pace.recent[method].append(time.monotonic() - call.since)

    def every_tick(self, look: Callable[[], None]) -> None:
        def repeat() -> None:
            try:
                while not self.ended.wait(_TICK_S):
                    look()
            except Exception as error:
                self.abort(error)

        threading.Thread(target=repeat, name="prefeat-watch", daemon=True).start()

    def look_at_calls(self) -> None:
        pace = self._pace
        for call in list(self._calls.values()):
            taken, usual = time.monotonic() - call.since, pace.usual(call.method)
            if taken > pace.allowed(call.method, call.records):
                self.abort(Overdue(f"{call.method} passed the timeout of {pace.timeout_s:g} s"), call.places)
            slow = taken > (_FIRST_SLOW_S if usual is None else max(_SLOW_S, _SLOW_TIMES * usual))
            if slow and call.places and not call.named:
                call.named, others = True, "" if usual is None else f", where others took {usual:.2g} s,"
                names = self.runner.job.name([self.items[place] for place in call.places])
                with self._lock:
                    self.tally.slow.append(f"{call.method} has taken {taken:.0f} s so far{others} on:{names}")
                    self.announce(self.tally.in_hand)

    def commit_on_time(self, task: Task, flush: Callable[[], None]) -> None:
        """The oftener workers die, the oftener to commit. A young build cannot know yet, so it is wary."""
        began = waiting_since = time.monotonic()
        pace, committed = self._pace, 0

        def look() -> None:
            nonlocal committed, waiting_since
            now, built = time.monotonic(), self.tally.built
            between_deaths = (task.seconds + now - began) / (pace.deaths + 1)
            least = (
                pace.commit_s / _WORRIED_WASTE if pace.deaths else max(_CALM_COMMIT_S, pace.commit_s / _WASTE)
            )
            wait = max(least, _WASTE * between_deaths)
            if built == committed:
                waiting_since = now
            elif now - waiting_since > min(wait, _LATEST_COMMIT_S):
                flush()
                committed, waiting_since = built, time.monotonic()
                pace.commit_s = waiting_since - now

        self.every_tick(look)
