import threading
from types import SimpleNamespace

import pytest

from prefeat.common import turns


@pytest.mark.parametrize(("worked_s", "side_by_side"), [(1.0, False), (0.1, True)])
def test_blocks_run_side_by_side_only_if_they_mostly_wait(monkeypatch, worked_s, side_by_side):
    clock = {"elapsed": 0.0, "worked": 0.0}
    time = SimpleNamespace(perf_counter=lambda: clock["elapsed"], thread_time=lambda: clock["worked"])
    monkeypatch.setattr(turns, "time", time)
    shared, entered = turns.Turns(), threading.Event()
    with shared.take():
        clock.update(elapsed=1.0, worked=worked_s)

    def enter():
        with shared.take():
            entered.set()

    other = threading.Thread(target=enter)
    with shared.take():
        other.start()
        assert entered.wait(60 if side_by_side else 0.05) == side_by_side
    other.join()
    assert entered.is_set()
