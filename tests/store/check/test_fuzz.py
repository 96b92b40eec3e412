"""A store from a stranger, with right checksums on wrong content, is read or refused, and nothing else."""

import json
import os
import random
import resource
import shutil
import struct
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import runs
from faults import Child
from frames import decode
from stores import noise, write_cells

import prefeat as pf
from prefeat.store.access import keep_table
from prefeat.store.commits import log as commits
from prefeat.store.format import codec
from prefeat.store.storage.file import with_crc

FORMAT1 = Path(__file__).parents[1] / "format1/store"
NUMBERS = [-1, 0, 1, 2, 3, 17, 255, 1 << 16, (1 << 31) - 1, 1 << 31, 1 << 41, (1 << 63) - 1, (1 << 64) - 1]
VALUES = [*NUMBERS, None, True, 0.5, 1e300, [], {}, [[]], [0], {"0": 0}, [["case", "0" * 64]]]
VALUES += [
    "",
    "case",
    "step",
    "text",
    "object",
    "AAAA",
    "////" * 8,
    "\0",
    "../../outside",
    "/outside",
    "0" * 64,
]

rounds = pytest.mark.parametrize("scale", [1, pytest.param(8, marks=pytest.mark.long)])


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate_json(body, chance):
    holder, key = chance.choice(list(places(body)))
    old, how = holder[key], chance.random()
    if how < 0.1:
        del holder[key]
    elif how < 0.2 and isinstance(holder, dict):
        holder[str(chance.choice(VALUES))] = holder.pop(key)
    elif how < 0.3 and isinstance(holder, list):
        holder.append(old)
    elif how < 0.7 and isinstance(old, str) and old:
        at = chance.randrange(len(old))
        holder[key] = old[:at] + chance.choice("AQg/.1") + old[at + 1 :]
    else:
        holder[key] = chance.choice(NUMBERS if how < 0.7 and isinstance(old, int) else VALUES)


def mutate_bytes(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(min(len(content), chance.choice([16, 48, len(content)])))
        width = min(chance.choice([1, 1, 4, 8]), len(content) - at)
        number = chance.choice([*NUMBERS, chance.randrange(len(content)), chance.getrandbits(64)])
        content[at : at + width] = (number % 256**width).to_bytes(width, "little")
    return bytes(content)


def outcome(use, *arguments):
    try:
        use(*arguments)
    except pf.PrefeatError as error:
        return type(error).__name__
    return "read"


def confined(work):
    """In a child, where a crash shows as such, and with 2 GB more memory at most."""

    def run():
        limit = psutil.Process().memory_info().vms + (2 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return Counter(work())

    outcomes = Child(run).result()
    assert outcomes["read"] and outcomes["DamageError"]
    print(f"{outcomes.total():,} cases: {dict(outcomes)}")


@contextmanager
def replaced(file, content):
    before = file.read_bytes()
    file.write_bytes(content)
    try:
        yield
    except Exception as error:
        error.add_note(f"{file.name}: {content[:3000]!r}")
        raise
    file.write_bytes(before)


def read_everything(path):
    store = pf.open(path)
    str(store)
    for name, stage in store.stages.items():
        store.failures(name), dict(store.table(name))
        for key in store.done(name):
            for field in stage.fields:
                store[field].at(**key).numpy(fill=0)


@rounds
@pytest.mark.parametrize("name", ["commits/_schema/0.5", "commits/teacher/0.2"])
def test_commits(scratch, name, scale):
    def work():
        path, chance = shutil.copytree(FORMAT1, scratch / "store"), random.Random(scale)
        for number in range(300 * scale):
            body = json.loads((path / name).read_bytes()[:-9])
            mutate_json(body, chance)
            with replaced(path / name, commits.seal(body)):
                yield (found := outcome(read_everything, path))
                if found == "read" and number % 3 == 0:
                    outcome(runs.damage, path)

    confined(work)


@rounds
def test_repairing_and_writing_after_a_bad_commit(scratch, scale):
    def work():
        source, chance = scratch / "source", random.Random(scale)
        runs.create(source)
        runs.write(source, ["c0", "c1"])
        keep_table(pf.open(source), "s", {"case": ["c0"], "prompt": ["a"]})
        for _ in range(40 * scale):
            path = shutil.copytree(source, scratch / "deep/down/store")
            file = path / chance.choice(["commits/s/0.1", "commits/_schema/0.3"])
            runs.edit_commit(file, lambda body: mutate_json(body, chance))
            yield from (outcome(use, path) for use in (runs.build, runs.mend, runs.clean))
            shutil.rmtree(path)
            assert os.listdir(scratch / "deep") == ["down"] and not os.listdir(scratch / "deep/down")

    confined(work)


@rounds
@pytest.mark.parametrize("compress", [True, False])
def test_shard_indexes(scratch, compress, scale):
    def read():
        store = pf.open(scratch)
        assert all(np.array_equal(store["x"].at(case=n).numpy(), cell) for n, cell in enumerate(cells))

    def work():
        content, chance = (file := scratch / "x/c.0.0").read_bytes(), random.Random(scale)
        for _ in range(200 * scale):
            with replaced(file, content[:-68] + with_crc(mutate_bytes(content[-68:-4], chance))):
                yield outcome(read)

    cells = [noise(length, seed=length) for length in (400, 1, 130)]
    write_cells(scratch, cells, {"n": pf.Ragged(400)}, compress=compress, records_per_shard=4)
    confined(work)


@rounds
def test_frames(scratch, scale):
    """A frame that is accepted fills the whole output: no byte of ours from before shows through."""

    def work():
        chance = random.Random(scale)
        shapes = [("bfloat16", 700, 700), ("float32", 200, 5000), ("int64", 60, 200), ("uint8", 9, 100)]
        frames = [(x := noise(n, dtype), codec.encode(x, tile), tile) for dtype, n, tile in shapes]
        for _ in range(5000 * scale):
            items, frame, tile = chance.choice(frames)
            frame = mutate_bytes(frame, chance)
            outs = [np.full(items.nbytes, n, np.uint8).view(items.dtype) for n in (1, 2)]
            if all(decode(frame, tile, out) for out in outs):
                assert outs[0].tobytes() == outs[1].tobytes(), frame[:32].hex()
                yield "read"
            else:
                yield "DamageError"

    confined(work)


def test_a_frame_that_claims_a_huge_size_is_refused(tmp_path, monkeypatch):
    real = codec.encode
    monkeypatch.setattr(codec, "encode", lambda *a: real(*a)[:4] + struct.pack("<I", 1 << 30) + real(*a)[8:])
    store = write_cells(tmp_path, [noise(1000)], {"n": 1000})
    with pytest.raises(pf.DamageError, match=r"field 'x' at case=0.*cannot be decoded"):
        store["x"].at(case=0).numpy()


@pytest.mark.parametrize("place", ["../victim", "x/../../victim", "commits/s/0.9", "{folder}/victim"])
def test_a_commit_cannot_move_a_file_out_of_its_place(tmp_path, place):
    runs.build(path := tmp_path / "store")
    place, commit = place.format(folder=tmp_path), path / "commits/s/0.1"
    runs.edit_commit(commit, lambda body: body["staged"].append(place))
    folder = path / f"commits/_staging/s/0.{json.loads(commit.read_bytes()[:-9])['files']}"
    folder.mkdir()
    (folder / place.replace("/", "+")).write_text("theirs")
    with pytest.raises(pf.DamageError, match="no place in a store"):
        runs.build(path)
    runs.mend(path)
    assert not (path / place).exists()


@pytest.mark.parametrize("folder", ["x", "commits/s", "commits/_staging", "commits/_staging/s"])
def test_nothing_is_written_or_deleted_through_a_link(tmp_path, folder):
    runs.create(path := tmp_path / "store")
    runs.write(path, ["c0"])
    (path / f"commits/_staging/s/0.1.{'0' * 32}").mkdir()
    (path / folder).symlink_to((path / folder).rename(outside := tmp_path / "outside"))
    before = {file: file.stat().st_mtime_ns for file in outside.rglob("*")}
    with pytest.raises(pf.DamageError, match="symbolic link"):
        runs.write(path, ["c1"])
    outcome(runs.mend, path), outcome(runs.clean, path)
    assert {file: file.stat().st_mtime_ns for file in outside.rglob("*")} == before


def test_a_huge_commit_is_refused_unread(tmp_path):
    runs.build(tmp_path)
    os.truncate(tmp_path / "commits/s/0.1", commits.MAX_COMMIT_BYTES + 1)
    with pytest.raises(pf.DamageError, match="over the limit"):
        runs.contents(tmp_path)
