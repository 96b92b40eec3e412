import os

import pytest
from stores import noise, same_bits, write_cells

import prefeat as pf
from prefeat.common import fingerprints
from prefeat.store.access import keep_table


def stage(name="s", field="x", axes=None, dims=("case", "block"), **options):
    return pf.Stage(name, per="case", fields={field: pf.Field(dims, axes or {"n": 2}, "float32")}, **options)


@pytest.fixture
def store(tmp_path):
    store = pf.create(tmp_path, {"case": ["a", "b"], "block": [0, 17]})
    store.writer(stage(contract={"model": {"sha": "1", "steps": (1, 2)}, "bits": 16})).close()
    return store


def test_create_repeats_and_extends(store, tmp_path):
    pf.create(tmp_path, {"case": ["a", "b", "c"], "block": [0, 17], "layer": range(2)})
    pf.create(tmp_path, {"case": ["a", "b"], "block": [0, 17]})
    store.append("case", ["d", "a"])
    assert store.dimensions == {"case": ["a", "b", "c", "d"], "block": [0, 17], "layer": range(2)}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"case": ["b", "a"]}, "'a' as label 0 of 'case', and this run has 'b'"),
        ({"block": [0]}, "2 labels of 'block'"),
        ({"block": [0, 17, 20]}, "each record of stage 's' spans"),
        ({"new": [1, "a"]}, "all ints or all strings"),
        ({"new": [0.5]}, "all ints or all strings"),
        ({"new": ["a", "a"]}, "'a' of 'new' is repeated"),
        ({"new": "abc"}, "must be a list or range"),
        ({"new": 4}, "must be a list or range"),
        ({"new": range(10**12)}, "at most"),
        ({"new": [2**63]}, "64 bits"),
        ({"../up": [1]}, "cannot name a dimension"),
        ({"X": [1]}, "is taken"),
    ],
)
def test_other_labels_are_refused(store, tmp_path, labels, message):
    with pytest.raises(pf.PrefeatError, match=message):
        pf.create(tmp_path, labels)
    assert store.dimensions == {"case": ["a", "b"], "block": [0, 17]}


def test_appending_rewrites_no_shard(tmp_path):
    cell = noise(5)
    store = write_cells(tmp_path, [cell], {"n": 5}, records_per_shard=2)
    before = os.stat(tmp_path / "x/c.0.0")
    pf.open(tmp_path).append("case", [7, 9])
    assert os.stat(tmp_path / "x/c.0.0").st_ino == before.st_ino
    with store.writer(store.stages["s"]) as writer, writer.record(case=9) as record:
        record.put("x", -cell)
    assert same_bits(store["x"].at(case=[0, 9]).numpy(), [cell, -cell])
    with pytest.raises(pf.UsageError, match="cannot join"):
        store.append("case", ["10"])


def test_another_contract_is_refused_with_the_difference(store):
    with pytest.raises(pf.ContractError) as refusal:
        store.writer(stage(contract={"model": {"sha": "2", "steps": [1, 2]}, "bits": 16.0, "new": None}))
    assert str(refusal.value).splitlines()[1:-1] == [
        "  contract.bits: the store has 16, this run has 16.0",
        '  contract.model.sha: the store has "1", this run has "2"',
        "  contract.new: the store has nothing, this run has null",
    ]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (stage(axes={"n": 3}), "fields.x.axes"),
        (stage("t"), "'x' is taken"),
        (stage("t", "y", {"n": 3}), "An axis name has one size"),
        (stage("t", "y", {"block": 2}, ("case",)), "'block' is taken"),
        (stage("t", "y", dims=("case", "step")), "has the dimension 'step'"),
        (stage("S", "y"), "letter case"),
        (stage("t", "y", {"m": 1 << 40}, records_per_shard=1000), "over the limits"),
    ],
)
def test_a_stage_that_does_not_fit_is_refused(store, other, message):
    with pytest.raises(pf.PrefeatError, match=message):
        store.writer(other)
    assert list(store.stages) == ["s"]


def test_expect_pins_contracts(store, tmp_path):
    pf.open(tmp_path, expect={"s": store.stages["s"].contract_hash})
    pf.open(tmp_path, expect={"s": {"model": {"steps": (1, 2)}}})
    for expect in ({"s": "0" * 64}, {"s": {"model": {"sha": "2"}}}, {"s": {"other": 1}}, {"t": {}}):
        with pytest.raises(pf.ContractError):
            pf.open(tmp_path, expect=expect)


def test_folders_that_are_no_store(tmp_path):
    with pytest.raises(pf.FormatError, match="absent or empty"):
        pf.open(tmp_path / "none")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(pf.FormatError, match="holds other files"):
        pf.create(tmp_path, {"case": [0]})
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_table_merges_by_key(store):
    assert dict(store.table()) == {}
    keep_table(store, "s", {"case": ["b", "a"], "prompt": ["B", "A"]})
    store.append("case", ["c"])
    keep_table(store, "s", {"case": ["c", "a"], "prompt": ["C", "A2"], "seed": [3, 1]})
    assert dict(store.table()) == {"case": ["a", "b", "c"], "prompt": ["A2", "B", "C"], "seed": [1, None, 3]}
    assert store.table().row(case="c", block=0) == {"case": "c", "prompt": "C", "seed": 3}


def test_file_status_only_saves_hashing(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_NS", -(10**18))
    file = tmp_path / "clip"
    file.write_text("one")
    first, status = fingerprints.file_sha256(file), file.stat()
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints.hashlib, "file_digest", None)
        assert fingerprints.file_sha256(file) == first
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_text("two")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprints.file_sha256(file) != first
