"""Each format stays readable: by prefeat, and by a reader that follows docs/format.md and shares no code."""

import base64
import hashlib
import itertools
import json
import runpy
import shutil
import struct
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
import runs
import zstandard
from fastcrc.crc32 import iscsi as crc32c
from faults import die, stopped_at
from stores import BF16, noise, same_bits, write_cells

import prefeat as pf

FORMAT1 = Path(__file__).parents[1] / "format1"


def checked(content):
    assert struct.pack("<I", crc32c(content[:-4])) == content[-4:]
    return content[:-4]


def decode_frame(frame):
    _, _, flags, item_bytes, tile_bytes, block_bytes, _ = struct.unpack_from("<4B3I", frame)
    if flags & 2:
        return frame[16:]
    blocks = []
    for number, start in enumerate(range(0, tile_bytes, block_bytes)):
        (at,), size = struct.unpack_from("<I", frame, 16 + 4 * number), min(block_bytes, tile_bytes - start)
        split = size == block_bytes and size >= 128 * item_bytes and not flags & 0x10
        streams, planes = item_bytes if split else 1, b""
        for _ in range(streams):
            (length,) = struct.unpack_from("<I", frame, at)
            stream, at = frame[at + 4 : at + 4 + length], at + 4 + length
            planes += stream if length == size // streams else zstandard.decompress(stream)
        blocks.append(np.frombuffer(planes, "u1").reshape(item_bytes if flags & 1 else 1, -1).T.tobytes())
    return b"".join(blocks)


def unpacked(text):
    content = base64.b64decode(text.removeprefix("zstd:"))
    return zstandard.decompress(content) if text.startswith("zstd:") else content


def row_major(positions, sizes):
    return sum(at * prod(sizes[axis + 1 :]) for axis, at in enumerate(positions))


class Reader:
    def __init__(self, root):
        self.root, self.schema = root, None
        self.schema = self.commit("_schema", "0")
        self.labels = {
            name: [label for segment in segments for label in self.segment(segment)]
            for name, segments in self.schema["dimensions"].items()
        }

    def commit(self, stage, shard):
        paths = (f"commits/{stage}/{shard}.{generation}" for generation in itertools.count(1))
        if not (found := list(itertools.takewhile(lambda path: (self.root / path).exists(), paths))):
            return None
        content = (self.root / found[-1]).read_bytes()
        assert int(content[-9:], 16) == crc32c(content[:-9])
        commit = json.loads(content[:-9])
        assert commit["format"] in (1, 2) and commit["commit"] == found[-1]
        assert commit["store"] == (self.schema or commit)["store"]
        return commit

    def list(self, digest):
        content = (self.root / "commits/_lists" / digest).read_bytes()
        assert hashlib.sha256(content).hexdigest() == digest
        return json.loads(content)

    def column(self, stage, name):
        """Of a table in which no row was replaced."""
        table, values = self.schema["tables"][stage], []
        for segment in table.get("segments", [table]):
            if "columns" in segment:
                values += self.list(segment["columns"][name])
            else:
                file = self.root / f"commits/_tables/{stage}/{segment['file']}.parquet"
                values += pq.read_table(file)[name].to_pylist()
        return values

    def segment(self, segment):
        if "list" in segment:
            return self.list(segment["list"])
        return range(segment["start"], segment["start"] + segment["count"])

    def tiles(self, stage, shard, commit, path, count):
        """A function from a tile's number to its stored bytes."""
        generation, token = commit["files"].split(".")
        place = hashlib.sha256(path.encode()).digest()[:8]
        stamp = b"prefeat1" + struct.pack("<Q", int(generation)) + bytes.fromhex(token) + place
        staged = f"commits/_staging/{stage}/{shard}.{commit['files']}/{path.replace('/', '+')}"
        contents = ((self.root / at).read_bytes() for at in (path, staged, path) if (self.root / at).exists())
        content = next(found for found in contents if found[: -16 * count - 8].endswith(stamp))
        assert len(content) == commit["file_bytes"][path.split("/")[0]]
        gap = checked(content[-20 * count - 48 : -16 * count - 4])
        index = checked(content[-16 * count - 4 :])

        def tile(number):
            offset, size = struct.unpack_from("<2Q", index, 16 * number)
            assert content[offset + size - 4 : offset + size] == gap[4 * number : 4 * number + 4]
            return checked(content[offset : offset + size])

        return tile

    def length(self, stage, commit, axis, slot, at):
        sharing = [f for f in stage["fields"].values() if any(a[0] == axis and a[2] for a in f["axes"])]
        inner = [d for d in sharing[0]["dims"] if d not in stage["per"]]
        inner = [d for d in inner if all(d in field["dims"] for field in sharing)]
        sizes = [stage["records_per_shard"], *(len(self.labels[dim]) for dim in inner)]
        number, packed = row_major([slot, *map(at.get, inner)], sizes), commit["lengths"][axis]
        return struct.unpack_from("<q", unpacked(packed), 8 * number)[0] if packed else 0

    def read(self, name, **key):
        """A cell, or the word for why it is absent."""
        entry = next(entry for entry in self.schema["stages"] if name in entry["tiles"])
        stage, at = entry["stage"], {dim: self.labels[dim].index(label) for dim, label in key.items()}
        field, per, records = stage["fields"][name], stage["per"], stage["records_per_shard"]
        folder = entry.get("folder", stage["name"])
        box = {dim: 1 if dim in per else len(self.labels[dim]) for dim in field["dims"]}
        box |= dict.fromkeys(per[:1], records)
        shard = "-".join(str(at[dim] // box[dim]) for dim in per) or "0"
        slot, commit = at[per[0]] % records if per else 0, self.commit(folder, shard)
        status = unpacked(commit["status"])[slot] if commit and commit.get("status") else 0
        if status != 1:
            return f"failed: {commit['failures'][str(slot)]}" if status else "missing"
        cell = row_major([at[dim] % size for dim, size in box.items()], list(box.values()))
        if cell in commit["skipped"].get(name, ()):
            return "skipped"

        tile, axes = entry["tiles"][name], field["axes"]
        shape = [self.length(stage, commit, a, slot, at) if ragged else size for a, size, ragged in axes]
        grid = [max(1, -(-size // step)) for (_, size, _), step in zip(axes, tile, strict=True)]
        coordinates = [at[dim] // size for dim, size in box.items()] + [0] * len(axes)
        path = ".".join([f"{name}/c", *map(str, coordinates)])
        stored = self.tiles(folder, shard, commit, path, prod(box.values()) * prod(grid))
        dtype = {"bfloat16": ml_dtypes.bfloat16, "text": "u1", "json": "u1", "bytes": "u1"}
        out = np.zeros(
            [n * step for n, step in zip(grid, tile, strict=True)], dtype.get(field["dtype"], field["dtype"])
        )
        for place in np.ndindex(*(-(-size // step) for size, step in zip(shape, tile, strict=True))):
            content = stored(cell * prod(grid) + row_major(place, grid))
            values = np.frombuffer(
                decode_frame(content) if stage["compress"] or name in entry.get("padded", ()) else content,
                out.dtype,
            )
            part = tuple(slice(n * step, (n + 1) * step) for n, step in zip(place, tile, strict=True))
            out[part] = values.reshape(tile)
        return out[tuple(map(slice, shape))]


def utf8(content):
    return np.frombuffer(content, np.uint8)


BITS = [[0x3F80, 0xC000, 0x3F00, 0x4450, 0x0000, 0x8000, 0x0001, 0x7F00]]
CELLS = [
    ("hidden", {"case": "cat", "step": 5}, np.array(BITS, np.uint16).view(BF16)),
    ("hidden", {"case": "cat", "step": 6}, np.arange(-80, 80).reshape(20, 8).astype(BF16)),
    ("hidden", {"case": "dog", "step": 5}, np.zeros((2, 8), BF16)),
    ("wave", {"case": "cat"}, np.uint16([0, 1000, 2000, 3000, 4000, 5000, 6000] * 21_429)),
    ("wave", {"case": "dog"}, np.zeros(0, np.uint16)),
    ("caption", {"case": "cat"}, utf8(b"a cat, \xe7\x8c\xab")),
    ("caption", {"case": "dog"}, utf8(b"")),
    ("score", {"case": "fox", "step": 6}, np.float32([0.25, -np.inf, 3])),
    ("notes", {"case": "fox", "step": 6}, utf8(b'{"best":[1,null]}')),
]
ABSENT = [
    ("hidden", {"case": "dog", "step": 6}, "skipped"),
    ("hidden", {"case": "öwl", "step": 5}, "failed: no frames"),
    ("caption", {"case": "fox"}, "missing"),
    ("score", {"case": "cat", "step": 6}, "missing"),
]
LABELS = {"case": ["cat", "dog", "öwl", "fox"], "step": [5, 6]}
PROMPTS = ["a cat", "a dog", "an owl", "a fox"]


@pytest.fixture(scope="module", params=["format1", "format2", "made now"])
def path(request, tmp_path_factory):
    if request.param != "made now":
        return FORMAT1.parent / request.param / "store"
    runpy.run_path(FORMAT1 / "make.py")["make"](made := tmp_path_factory.mktemp("format"))
    return made


def test_prefeat_reads_and_verifies_it(path):
    store = pf.open(path, expect={"teacher": hashlib.sha256(b'{"model":"tiny","steps":2}').hexdigest()})
    for name, key, expected in CELLS:
        assert same_bits(store[name].at(**key).numpy(), expected)
    for name, key, why in ABSENT:
        with pytest.raises(pf.MissingError, match=why):
            store[name].at(**key).numpy()
    assert store["caption"].at(case=["cat", "dog"]).value() == ["a cat, 猫", ""]
    assert store["notes"].at(case="fox", step=6).value() == {"best": [1, None]}
    assert {name: list(labels) for name, labels in store.dimensions.items()} == LABELS
    assert dict(store.table("teacher")) == {"case": LABELS["case"], "prompt": PROMPTS}
    assert store.status("teacher").tolist() == [1, 1, 2, 0]
    assert runs.damage(path) == []


def test_the_independent_reader_reads_it(path):
    reader = Reader(path)
    for name, key, expected in CELLS:
        assert same_bits(reader.read(name, **key), expected)
    assert [reader.read(name, **key) for name, key, _ in ABSENT] == [why for *_, why in ABSENT]
    assert reader.labels == LABELS
    assert reader.column("teacher", "prompt") == PROMPTS
    fingerprints = unpacked(reader.commit("teacher", "0")["inputs"])
    assert fingerprints[16:] == hashlib.sha256(b'"a dog"').digest()[:16]


def test_the_committed_store_can_be_added_to(tmp_path):
    made, path = runpy.run_path(FORMAT1 / "make.py"), shutil.copytree(FORMAT1 / "store", tmp_path / "store")
    with pf.open(path).writer(made["TEACHER"], inputs=made["INPUTS"]) as writer:
        assert writer.missing() == [{"case": "öwl"}, {"case": "fox"}]
        writer.discard([{"case": "dog"}])
    assert same_bits(Reader(path).read("wave", case="cat"), CELLS[3][2])
    assert (Reader(path).read("wave", case="dog"), runs.damage(path)) == ("missing", [])


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize(
    ("dtype", "axes", "shapes"),
    [
        ("float64", {}, [()]),
        ("bool", {"a": 3, "b": 0}, [(3, 0)]),
        ("bfloat16", {"a": 1500, "b": 1001}, [(1500, 1001)]),
        ("int64", {"n": pf.Ragged(1000)}, [(1,), (127,), (128,), (999,)]),
        ("float32", {"a": pf.Ragged(300), "b": pf.Ragged(500)}, [(0, 4), (17, 333), (300, 500)]),
    ],
)
def test_the_independent_reader_on_other_shapes(tmp_path, dtype, axes, shapes, compress):
    cells = [noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    write_cells(tmp_path, cells, axes, compress=compress)
    assert all(same_bits(Reader(tmp_path).read("x", case=case), cell) for case, cell in enumerate(cells))


def test_the_independent_reader_finds_files_that_are_still_staged(tmp_path):
    runs.create(tmp_path)
    runs.write(tmp_path, ["c0"])
    assert stopped_at(2, die, runs.write, tmp_path, ["c1"], names=["rename"]).result() == "killed"
    assert same_bits(Reader(tmp_path).read("x", case="c1", step=1), runs.x_of("c1", 1)[1])
    assert same_bits(Reader(tmp_path).read("y", case="c1"), runs.y_of("c1", 1))
