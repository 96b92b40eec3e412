"""A long build in which everything goes wrong."""

import os
import random
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from teachers import Scripted, rows, value_of

import prefeat as pf

RECORDS = 20_000
POISONS = {"crash": 4, "segfault": 4, "hang": 4, "gpu fault": 2, "too large": 8, "raise": 8, "unreadable": 8}


class Unlucky(Scripted):
    """It leaks, so that a process can make 2,500 records, and now and then runs out of memory for nothing."""

    repeatable = True

    def load(self, device):
        time.sleep(1)
        self.made, self.luck = 0, random.Random(len(self.logged("load")))
        super().load(device)

    def extract(self, batch, records):
        if self.made + 20 * len(batch) > 2500 or (len(batch) > 1 and self.luck.random() < 0.005):
            raise MemoryError
        time.sleep(0.01 * len(batch))
        self.made += len(batch)
        super().extract(batch, records)


def kill_workers(teacher, over, killed):
    luck = random.Random(1)
    while not over.wait(luck.expovariate(1 / 12)):
        with suppress(ProcessLookupError):
            if alive := [pid for pid in teacher.logged("load") if os.path.exists(f"/proc/{pid}")]:
                os.kill(pid := luck.choice(alive), signal.SIGKILL)
                killed.append(pid)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_exactly_the_poisoned_records_fail_and_little_work_is_repeated(path, new):
    texts = list(Counter(POISONS).elements())
    poisoned = {
        f"c{n}": x for n, x in zip(random.Random(0).sample(range(RECORDS), len(texts)), texts, strict=True)
    }
    teacher, over, killed = new(Unlucky, batch_size=8, per_shard=None), threading.Event(), []
    threading.Thread(target=kill_workers, args=(teacher, over, killed)).start()
    try:
        report = pf.build(path, teacher, rows(RECORDS, **poisoned), workers=4, timeout=5, progress=False)
    finally:
        over.set()
    repeated = len(teacher.seen()) / RECORDS - 1
    loads = len(teacher.logged("load"))
    print(f"{report}\n{loads} loads, {len(killed)} kills, {repeated:.1%} of the work repeated")
    assert {key["case"] for key, _ in report.failures} == poisoned.keys()
    assert report.built == RECORDS - len(poisoned) and killed and repeated < 0.05
    store, good = pf.open(path), [row for row in rows(RECORDS) if row["case"] not in poisoned]
    assert {key["case"] for key, _ in store.failures()} == poisoned.keys()
    stored = store["x"].at(case=[row["case"] for row in good]).numpy()
    np.testing.assert_array_equal(stored, [value_of(row["text"]) for row in good])
    assert not pf.verify(path, partial=True).damaged
