"""Random writes, discards, appends, refreshes, crashes, damage and reopens, against a plain dict."""

import itertools
import random
from collections import Counter

import pytest
import runs
from faults import die, stopped_at

import prefeat as pf


class Machine:
    """`done` maps each finished case to its run. A run's number is also the input that it was made from."""

    def __init__(self, path, seed):
        self.path, self.chance, self.runs = path, random.Random(seed), itertools.count(1)
        self.labels, self.done, self.failed = runs.cases(4), {}, set()
        self.reader = self.store = runs.create(path, 4)
        self.store.writer(runs.STAGE).close()

    def some(self):
        return self.chance.sample(self.labels, self.chance.randint(1, 4))

    def writer(self, run, store=None, replacing=()):
        inputs = dict.fromkeys(self.labels, run) | self.done | dict.fromkeys(replacing, run)
        return (store or self.store).writer(runs.STAGE, inputs=inputs, refresh=bool(replacing))

    def write(self):
        with self.writer(run := next(self.runs)) as writer:
            assert [key["case"] for key in writer.missing()] == [x for x in self.labels if x not in self.done]
            for case in self.some():
                action = self.chance.choice(["put", "put", "put", "flush", "fail", "abandon"])
                if action in ("put", "flush"):
                    runs.put(writer, case, run)
                    self.done.setdefault(case, run)
                else:
                    record = writer.record(case=case)
                    record.put("y", [run])
                    record.fail("no") if action == "fail" else record.abandon()
                self.failed |= {case} if action == "fail" else set()
                if action == "flush":
                    writer.flush()

    def replace(self, chosen, run, store=None):
        with self.writer(run, store, chosen) as writer:
            for case in chosen:
                runs.put(writer, case, run)

    def refresh(self):
        self.replace(chosen := self.some(), run := next(self.runs))
        self.done |= dict.fromkeys(chosen, run)

    def forget(self, chosen):
        self.done = {case: run for case, run in self.done.items() if case not in chosen}
        self.failed -= set(chosen)

    def discard(self):
        chosen = self.some()
        with self.store.writer(runs.STAGE) as writer:
            writer.discard([{"case": case} for case in chosen])
        self.forget(chosen)

    def append(self):
        if len(self.labels) < 11:
            self.labels.append(f"c{len(self.labels)}")
        self.store.append("case", self.labels[-2:])

    def crash(self):
        """Each record that the dead writer touched is its own or as it was."""
        chosen, run = self.some(), next(self.runs)
        child = stopped_at(
            self.chance.randrange(90), die, lambda: self.replace(chosen, run, pf.open(self.path))
        )
        killed, found = child.result() == "killed", runs.contents(self.path)
        self.done |= {case: run for case in chosen if not killed or found.get(case) == run}

    def crash_in_append(self):
        case = f"c{min(10, len(self.labels))}"
        stopped_at(self.chance.randrange(60), die, self.store.append, "case", [case]).result()
        if case not in self.labels and case in self.store.dimensions["case"]:
            self.labels.append(case)

    def damage(self):
        if self.done:
            runs.clean(self.path)
            runs.flip_record(self.path, case := self.chance.choice(sorted(self.done)))
            runs.mend(self.path)
            self.forget([case])

    def clean(self):
        runs.clean(self.path)
        assert runs.staging(self.path) == []

    def reopen(self):
        self.store = pf.open(self.path)

    def check(self):
        """Through a handle that has been open all along, and through the one that writes."""
        self.failed -= set(self.done)
        for store in (self.reader, self.store):
            for case in self.labels:
                if case in self.done:
                    assert runs.run_of(store, case) == self.done[case]
                else:
                    with pytest.raises(pf.MissingError):
                        runs.run_of(store, case)
            assert list(store.dimensions["case"]) == self.labels
            assert {key["case"] for key in store.done()} == set(self.done)
            assert {key["case"] for key, _ in store.failures()} == self.failed


STEPS = Counter(
    write=4, refresh=1, discard=3, append=1, crash=3, crash_in_append=1, damage=1, clean=1, reopen=1
)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 28))]
)
def test_a_store_behaves_as_a_dict(scratch, seed):
    machine = Machine(scratch, seed)
    for step in machine.chance.choices(list(STEPS.elements()), k=50):
        getattr(machine, step)()
        machine.check()
    machine.clean()
    assert (runs.zarr_contents(scratch), runs.damage(scratch)) == (machine.done, [])
