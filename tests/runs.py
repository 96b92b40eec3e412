"""A small store whose values name the run that wrote them, so that a spliced record shows."""

import json
import os

import numpy as np
import pytest
import zarr

import prefeat as pf
from prefeat.store.check import repair
from prefeat.store.check.schema import check_schema, repair_schema
from prefeat.store.check.shard import check_shard, gap_files, repair_shard
from prefeat.store.check.store import shard_tasks
from prefeat.store.commits import log as commits
from prefeat.store.commits.consistency import consistently

STEPS = range(2)
STAGE = pf.Stage(
    "s",
    per="case",
    records_per_shard=3,
    contract={"model": "m"},
    fields={
        "x": pf.Field(("case", "step"), {"n": 3}, "int32"),
        "y": pf.Field("case", {"m": pf.Ragged(300)}, "float32"),
    },
)


def strides(stride):
    """Try one step in `stride`, and every step in the long runs."""
    return pytest.mark.parametrize("stride", [stride, pytest.param(1, marks=pytest.mark.long)])


def cases(count):
    return [f"c{number}" for number in range(count)]


def create(path, count=5):
    return pf.create(path, {"case": cases(count), "step": STEPS})


def x_of(case, run):
    return np.array([[run, int(case[1:]), step] for step in STEPS], np.int32)


def y_of(case, run):
    return np.full(1 + (7 * int(case[1:]) + run) % 300, run, np.float32)


def put(writer, case, run=1):
    with writer.record(case=case) as record:
        for step in STEPS:
            record.put("x", x_of(case, run)[step], step=step)
        record.put("y", y_of(case, run))


def write(path, chosen, run=1):
    with pf.open(path).writer(STAGE) as writer:
        for case in chosen:
            put(writer, case, run)


def discard(path, chosen):
    with pf.open(path).writer(STAGE) as writer:
        writer.discard([{"case": case} for case in chosen])


def build(path, count=5, run=1, part=None):
    """Write what is missing, and return those cases."""
    with create(path, count).writer(STAGE) as writer:
        missing = [key["case"] for key in writer.missing(part=part)]
        for case in missing:
            put(writer, case, run)
    return missing


def run_of(store, case):
    """The run that all of a record is from."""
    x, y = consistently(lambda: [store[name].at(case=case).numpy() for name in "xy"])
    run = int(x[0, 0])
    assert np.array_equal(x, x_of(case, run)) and np.array_equal(y, y_of(case, run)), (case, x, y)
    return run


def contents(path):
    """The run of each finished record."""
    store = pf.open(path)
    return {key["case"]: run_of(store, key["case"]) for key in store.done("s")} if store.stages else {}


def zarr_contents(path):
    """The same, as zarr-python sees it."""
    group = zarr.open_group(path, mode="r")
    labels, status, x, y, lengths = (group[name][:] for name in ["case", "s_status", "x", "y", "s_m_length"])
    found = {}
    for at in np.flatnonzero(status == 1):
        case, run = str(labels[at]), int(x[at, 0, 0])
        assert np.array_equal(x[at], x_of(case, run)) and np.array_equal(
            y[at, : lengths[at]], y_of(case, run)
        )
        found[case] = run
    return found


def _tasks(store):
    return [task for stage in store._catalog.stages.values() for task in shard_tasks(stage)]


def damage(path):
    """The damaged files, from verify's own checks but without Dask."""
    store = pf.open(path)
    found = check_schema(store._catalog)
    for task in _tasks(store):
        shard = check_shard(store, task)
        found += [*shard.bad_slots, *shard.bad_files, *shard.unreadable, *gap_files(store._catalog, shard)]
    return sorted({bad.file for bad in found})


def mend(path):
    """A repair, without Dask."""
    store = pf.open(path)
    if check_schema(store._catalog):
        repair_schema(store._catalog)
    for task in _tasks(store):
        repair_shard(store, task)


def clean(path):
    repair.clean_staging(pf.open(path)._catalog)


def staging(path):
    return [str(folder.relative_to(path)) for folder in path.glob("commits/_staging/*/*")]


def files(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())


def flip(file, offset, bit=0):
    with open(file, "r+b") as stream:
        offset %= os.path.getsize(file)
        byte = os.pread(stream.fileno(), 1, offset)[0]
        os.pwrite(stream.fileno(), bytes([byte ^ 1 << bit]), offset)


def flip_record(path, case):
    """Flip a bit in a record's first tile of `x`."""
    file = path / f"x/c.{int(case[1:]) // 3}.0.0"
    flip(file, file.read_bytes().index(x_of(case, contents(path)[case])[0].tobytes()))


def edit_commit(file, edit):
    """Change a commit's JSON, and give it a right checksum."""
    body = json.loads(file.read_bytes()[:-9])
    edit(body)
    file.write_bytes(commits.seal(body))
