"""Processes that race on one store. Their values name their run, so a spliced record shows."""

import itertools
import random
import shutil
import signal
from contextlib import suppress
from functools import partial

import pytest
import runs
from faults import Child, pause, stopped_at, together

import prefeat as pf


def write_one_by_one(path, chosen, run):
    """Returns the run that each record had, right after its commit."""
    store, found = pf.open(path), {}
    with store.writer(runs.STAGE) as writer:
        for case in chosen:
            runs.put(writer, case, run)
            writer.flush()
            found[case] = runs.run_of(store, case)
    return found


def read_until_complete(path, count):
    store, found = pf.open(path), {}
    while len(found) < count:
        for case in runs.cases(count):
            with suppress(pf.MissingError):
                run = runs.run_of(store, case)
                assert found.setdefault(case, run) == run
                continue
            assert case not in found
    return found


def race(path, chance, count):
    runs.create(path, count).writer(runs.STAGE).close()
    cases = runs.cases(count)
    shares = [cases, chance.sample(cases, count), cases[0::3], cases[1::3], cases[2::3]]
    writers = [partial(write_one_by_one, path, share, run) for run, share in enumerate(shares)]
    results = together(partial(read_until_complete, path, count), *writers)
    final = runs.zarr_contents(path)
    assert len(final) == count and all(found.items() <= final.items() for found in results)
    assert (runs.damage(path), runs.staging(path)) == ([], [])


@pytest.mark.parametrize("seed", range(3))
def test_on_the_same_keys_and_on_neighbours_with_a_reader(tmp_path, seed):
    race(tmp_path, random.Random(seed), 12)


def churn(path, rounds):
    """Writers replace records of one shard while others read, check, repair and clean it."""

    def replace(case, first_run):
        for run in range(first_run, first_run + rounds):
            with suppress(pf.StorageError):  # the cleaner took its staging
                runs.discard(path, [case])
                runs.write(path, [case], run)
        (path.parent / f"done{first_run}").touch()

    def meanwhile(work):
        while len(list(path.parent.glob("done*"))) < 3:
            work()

    def read():
        assert runs.run_of(store, "c2") == 1
        with suppress(pf.MissingError):
            runs.run_of(store, "c0")

    def tidy():
        assert runs.damage(path) == []
        with suppress(pf.StorageError):
            runs.mend(path)
        if chance.random() < 0.2:
            runs.clean(path)

    runs.build(path, 3)
    store, chance = pf.open(path), random.Random(0)
    writers = [partial(replace, case, 10_000 * at) for at, case in enumerate(["c0", "c0", "c1"])]
    together(*writers, partial(meanwhile, read), partial(meanwhile, tidy))
    runs.clean(path)
    assert runs.zarr_contents(path) == runs.contents(path)
    assert (runs.contents(path)["c2"], runs.damage(path), runs.staging(path)) == (1, [], [])
    return len(list(path.glob("commits/s/*")))


def test_replacing_records_beside_a_reader_and_a_cleaner(tmp_path):
    assert churn(tmp_path / "store", 12) > 5


@pytest.mark.long
def test_many_races(tmp_path):
    for seed in range(25):
        race(tmp_path / str(seed), random.Random(seed), 12)
    print(f"25 races of five writers, then {churn(tmp_path / 'store', 100)} commits to one shard")


@pytest.mark.parametrize("attempt", range(4))
def test_on_create_and_on_adding_the_stage(tmp_path, attempt):
    def work(rank):
        runs.build(tmp_path / "new", 12, rank, (rank, 4))
        return pf.open(tmp_path / "new")._catalog.store_id

    assert len(set(together(*(partial(work, rank) for rank in range(4))))) == 1
    assert len(runs.zarr_contents(tmp_path / "new")) == 12
    assert runs.damage(tmp_path / "new") == []


@pytest.mark.parametrize("attempt", range(3))
def test_of_two_contracts_one_wins_and_other_stages_all_do(tmp_path, attempt):
    def add(name, version):
        fields = {f"{name}_value": pf.Field("case", {}, "int8")}
        with suppress(pf.ContractError):
            pf.open(tmp_path).writer(
                pf.Stage(name, per="case", fields=fields, contract={"v": version})
            ).close()
            return version

    store = runs.create(tmp_path)
    first, second, *others = together(*map(partial, [add] * 4, "aabc", [1, 2, 3, 4]))
    assert (first, second) in [(1, None), (None, 2)] and others == [3, 4]
    assert {name: x.contract["v"] for name, x in store.stages.items()} == {
        "a": first or second,
        "b": 3,
        "c": 4,
    }
    assert runs.damage(tmp_path) == []


def test_on_appending_labels(tmp_path):
    def work(run):
        store = pf.open(tmp_path)
        with store.writer(runs.STAGE) as writer:
            for number in range(4):
                own, common = f"c{100 * run + number}", f"c{10 + number}"
                store.append("case", [own, common])
                runs.put(writer, own, run)
                runs.put(writer, common, run)

    runs.build(tmp_path, 2, run=0)
    together(*(partial(work, run) for run in (1, 2, 3)))
    found = runs.zarr_contents(tmp_path)
    assert list(found) == list(pf.open(tmp_path).dimensions["case"]) and len(found) == 2 + 4 + 12
    assert all(run == int(case[1:]) // 100 for case, run in found.items() if len(case) == 4)
    assert runs.damage(tmp_path) == []


def each_pause(scratch, stride, work):
    """A store, and a child that has paused in `work` there, for each step in turn."""
    source, path = scratch / "source", scratch / "store"
    runs.create(source, 3)
    runs.write(source, ["c0"])
    for step in itertools.count(0, stride):
        shutil.copytree(source, path)
        child = stopped_at(step, pause, work, path)
        if not child.paused():
            child.result()
            assert step > 30
            print(f"{step // stride} pauses")
            return
        try:
            yield path, child
        except GeneratorExit:
            with suppress(ProcessLookupError):
                child.send(signal.SIGKILL)
            raise
        assert runs.damage(path) == []
        shutil.rmtree(path)


@pytest.mark.parametrize("cleaned", [False, True])
@runs.strides(4)
def test_a_writer_that_pauses_at_any_step_and_wakes_much_later(scratch, stride, cleaned):
    for path, child in each_pause(scratch, stride, lambda path: runs.write(path, ["c1"], 5)):
        if cleaned:
            runs.clean(path)
        runs.write(path, ["c2"], 2)
        runs.discard(path, ["c0"])
        runs.write(path, ["c0"], 3)
        child.send(signal.SIGCONT)
        try:
            child.result()
            late = {"c1": 5}
        except pf.StorageError as error:
            assert cleaned and "staging is gone" in str(error)
            late = {}
        assert runs.contents(path) == {"c0": 3, "c2": 2} | late


@runs.strides(4)
def test_a_record_that_wakes_late_does_not_replace_a_newer_one(scratch, stride):
    for path, child in each_pause(scratch, stride, lambda path: runs.write(path, ["c1"], 5)):
        runs.write(path, ["c1"], 2)
        runs.discard(path, ["c1"])
        runs.write(path, ["c1"], 3)
        child.send(signal.SIGCONT)
        child.result()
        assert runs.contents(path) == {"c0": 1, "c1": 3}


@runs.strides(4)
def test_an_append_that_pauses_at_any_step_loses_no_label(scratch, stride):
    for path, child in each_pause(scratch, stride, lambda path: pf.open(path).append("case", ["c9"])):
        for case in ("c7", "c8"):
            pf.open(path).append("case", [case])
            runs.write(path, [case], 2)
        child.send(signal.SIGCONT)
        child.result()
        assert sorted(pf.open(path).dimensions["case"][3:]) == ["c7", "c8", "c9"]
        assert runs.contents(path) == {"c0": 1, "c7": 2, "c8": 2}


@runs.strides(4)
def test_a_cleaner_that_pauses_at_any_step_loses_no_record(scratch, stride):
    def clean(path):
        writer = pf.open(path).writer(runs.STAGE)
        runs.put(writer, "c1")
        runs.clean(path)

    for path, child in each_pause(scratch, stride, clean):
        with pf.open(path).writer(runs.STAGE) as writer:
            runs.put(writer, "c2", 2)
        runs.clean(path)
        child.send(signal.SIGCONT)
        with suppress(pf.StorageError):  # its own writer's staging may be gone
            child.result()
        assert runs.contents(path) == {"c0": 1, "c2": 2}


def test_a_record_begun_after_another_process_dropped_it_is_stored(tmp_path):
    runs.create(tmp_path)
    runs.write(tmp_path, ["c0"])
    with pf.open(tmp_path).writer(runs.STAGE) as writer:
        runs.put(writer, "c1", 2)
        Child(runs.discard, tmp_path, ["c0"]).result()
        runs.put(writer, "c0", 2)
    assert runs.contents(tmp_path) == {"c0": 2, "c1": 2}
