"""Whatever happens to a file, a read gives the right data or an error that says where. Repair mends it."""

import os
import shutil

import numpy as np
import pytest
import runs
from stores import same_bits, write_cells

import prefeat as pf

RUNS = {"c0": 1, "c1": 2, "c2": 2, "c3": 1, "c4": 1}
KINDS = {
    "data": ["x/c.0.0.0", "y/c.0.0", "y/c.1.0"],
    "commit": ["commits/s/0.2", "commits/s/0.3", "commits/s/1.1"],
    "schema": ["commits/_schema/0.1", "commits/_schema/0.2", "commits/_schema/copy", "commits/_lists/*"],
    "metadata": [
        "zarr.json",
        "commits/zarr.json",
        "x/zarr.json",
        "case/c.0",
        "s_status/c.0",
        "s_m_length/c.1",
    ],
}


def fill(path):
    """Shard 0 goes through three generations, of which the first has another run of c1."""
    runs.create(path)
    runs.write(path, ["c0", "c1", "c3", "c4"])
    shutil.copytree(path, path.with_name(f"{path.name}-earlier"))
    runs.discard(path, ["c1"])
    runs.write(path, ["c1", "c2"], run=2)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    fill(folder / "store")
    fill(folder / "other")
    return folder


def neighbour(file):
    """Another file of the same folder, of the same size if there is one."""
    others = [other for other in sorted(file.parent.iterdir()) if other.is_file() and other != file]
    others = others or [max(file.parent.rglob("*/*"))]
    return min(others, key=lambda other: abs(other.stat().st_size - file.stat().st_size))


def swap(file, _):
    other = neighbour(file)
    contents = file.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0])
    file.write_bytes(contents[1])
    return other


def make_pipe(file, _):
    file.unlink()
    os.mkfifo(file)


HARMS = {
    "flip at the start": lambda file, _: runs.flip(file, 0),
    "flip at the end": lambda file, _: runs.flip(file, -6, 3),  # in a shard, that is the index
    "cut": lambda file, _: os.truncate(file, file.stat().st_size - 1),
    "emptied": lambda file, _: os.truncate(file, 0),
    "deleted": lambda file, _: file.unlink(),
    "a pipe": make_pipe,
    "swapped": swap,
    "from another store": lambda file, twin: twin("other") and shutil.copy(twin("other"), file),
    "from earlier": lambda file, twin: twin("store-earlier") and shutil.copy(twin("store-earlier"), file),
}


def unreadable_cases(path):
    """Read every cell. One that is not right must raise, with its field, its key and a file."""
    store, lost = pf.open(path), set()
    for case, run in RUNS.items():
        for name, expected in [("x", runs.x_of(case, run)), ("y", runs.y_of(case, run))]:
            try:
                assert same_bits(store[name].at(case=case).numpy(fill=0), expected)
            except pf.DamageError as error:
                assert f"field {name!r} at case={case!r}" in str(error)
                assert f"{path}/{name}/c." in str(error) or f"{path}/commits/s/" in str(error)
                lost.add(case)
    return lost


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_damage_matrix(sources, scratch, kind, harm):
    def twin(store):
        return (sources / store / name).exists() and sources / store / name

    for number, pattern in enumerate(KINDS[kind]):
        path = shutil.copytree(sources / "store", scratch / str(number))
        file = min(path.glob(pattern))
        name, before = file.relative_to(path), file.read_bytes()
        HARMS[harm](file, twin)
        if file.is_file() and file.read_bytes() == before:
            continue
        print(name)
        lost = unreadable_cases(path)
        if kind in ("schema", "metadata") and harm != "swapped":
            assert not lost
        superseded = str(name) in ("commits/s/0.2", "commits/_schema/0.1")
        assert runs.damage(path) or (superseded and not lost and harm != "deleted")
        runs.mend(path)
        assert runs.damage(path) == []
        redone = runs.build(path, run=3)
        assert lost == set(redone)
        assert runs.contents(path) == RUNS | dict.fromkeys(redone, 3)


@pytest.mark.parametrize("compress", [True, False])
@runs.strides(3)
def test_a_flip_in_any_byte_of_a_shard_or_its_commit_is_noticed(scratch, compress, stride):
    cells = [np.arange(200, dtype=np.int16) % 5, np.zeros(3, np.int16)]
    write_cells(scratch, cells, {"n": pf.Ragged(300 if compress else 200)}, compress=compress)
    for file in [scratch / "x/c.0.0", scratch / "commits/s/0.1"]:
        for offset in range(0, file.stat().st_size, stride):
            runs.flip(file, offset, offset % 8)
            with pytest.raises(pf.DamageError, match=f"field 'x' at case=.*{file}"):
                pf.open(scratch)["x"].at().pad().numpy()
            runs.flip(file, offset, offset % 8)


def test_tiles_that_changed_places_are_noticed(tmp_path):
    store = write_cells(tmp_path, [np.int32([1]), np.int32([2])], {"n": 1}, compress=False)
    content = (file := tmp_path / "x/c.0.0").read_bytes()
    file.write_bytes(content[8:16] + content[:8] + content[16:])
    with pytest.raises(pf.DamageError, match="case=0"):
        store["x"].at(case=0).numpy()


@pytest.mark.parametrize("compress", [True, False])
def test_zeros_are_data_and_their_loss_is_damage(tmp_path, compress):
    write_cells(tmp_path, [np.zeros(5000, np.int32)], {"n": 5000}, compress=compress)
    assert same_bits(pf.open(tmp_path)["x"].at(case=0).numpy(), np.zeros(5000, np.int32))
    file = tmp_path / "x/c.0.0"
    for harm in (lambda: file.write_bytes(bytes(file.stat().st_size)), file.unlink):
        harm()
        with pytest.raises(pf.DamageError, match=r"field 'x' at case=0.*x/c\.0\.0"):
            pf.open(tmp_path)["x"].at(case=0).numpy()


def test_a_writer_does_not_carry_damage_into_a_new_commit(tmp_path):
    runs.create(tmp_path)
    runs.write(tmp_path, ["c0"])
    runs.flip_record(tmp_path, "c0")
    with pytest.raises(pf.DamageError, match=r"field 'x' at case='c0'.*x/c\.0\.0\.0"):
        runs.write(tmp_path, ["c1"])
    assert pf.open(tmp_path).done() == [{"case": "c0"}]


@pytest.mark.parametrize(
    "lost", [["0.2", "copy"], ["0.1", "0.2", "copy"], ["0.1", "0.2", "copy", "../../zarr.json"]]
)
def test_a_store_that_lost_its_schema_is_not_taken_for_a_new_one(tmp_path, lost):
    runs.build(tmp_path)
    for name in lost:
        (tmp_path / "commits/_schema" / name).unlink()
    before = runs.files(tmp_path)
    for use in (pf.open, runs.create):
        with pytest.raises((pf.DamageError, pf.FormatError), match=str(tmp_path)):
            use(tmp_path)
    assert runs.files(tmp_path) == before


@pytest.mark.parametrize("pattern", ["commits/_schema/*", "commits/_schema/0.2", "commits/s/0.1"])
def test_a_newer_format_is_refused_by_name_and_never_repaired(tmp_path, pattern):
    runs.build(tmp_path)
    for file in tmp_path.glob(pattern):
        runs.edit_commit(file, lambda body: body.update(format=3))
    before = runs.files(tmp_path)
    for use in (runs.contents, runs.build, runs.mend):
        with pytest.raises(pf.FormatError, match=r"format version 3.*format versions 1 to 2\. Upgrade"):
            use(tmp_path)
    assert runs.files(tmp_path) == before


def test_a_newer_format_without_our_commits_is_refused_by_name(tmp_path):
    (tmp_path / "zarr.json").write_text('{"attributes": {"prefeat": {"format": 7}}}')
    with pytest.raises(pf.FormatError, match="format version 7"):
        pf.open(tmp_path)
