"""A handle on a store that was deleted or replaced raises, and writes nothing."""

import shutil

import pytest
import runs
from faults import hooked

import prefeat as pf
from prefeat.store import consistently, keep_table

OTHER = runs.STAGE.replace(name="other", fields={"z": pf.Field("case", {}, "int8")})
USES = {
    "append": lambda store: store.append("case", ["new"]),
    "the same stage": lambda store: store.writer(runs.STAGE),
    "a new stage": lambda store: store.writer(OTHER),
    "table": lambda store: keep_table(store, "s", {"case": ["c0"], "text": ["a"]}),
    "drop": lambda store: store.drop(stage="s"),
    "done": lambda store: store.done(),
    "read": lambda store: store["x"].at(case="c0").numpy(),
}


def snapshot(path):
    return {name: (path / name).read_bytes() for name in runs.files(path)}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_old_handle_raises_and_changes_nothing(tmp_path, use):
    runs.build(path := tmp_path / "store")
    store = pf.open(path)
    store.append("case", ["c5"])
    assert runs.run_of(store, "c0") == 1
    shutil.rmtree(path)
    with pytest.raises(pf.FormatError, match="was deleted"):
        use(store)
    assert not path.exists()
    runs.build(path, run=2)
    before = snapshot(path)
    with pytest.raises(pf.ContractError, match="another store"):
        use(store)
    assert snapshot(path) == before


def test_a_warm_reader_stops_once_its_commit_has_aged(tmp_path):
    runs.build(path := tmp_path / "store")
    store = pf.open(path)
    assert runs.run_of(store, "c0") == 1
    shutil.rmtree(path)
    runs.build(path, run=2)
    with pytest.raises(pf.ContractError, match="another store"):
        consistently(lambda: runs.run_of(store, "c0"), max_age_s=1e-6)


@pytest.mark.parametrize("step", range(12))
def test_a_writer_whose_store_is_replaced_at_any_step_commits_nothing_to_the_new_one(tmp_path, step):
    runs.create(path := tmp_path / "store")
    runs.write(path, ["c0"])
    runs.create(new := tmp_path / "new")
    runs.write(new, ["c2"], run=2)
    writer, calls = pf.open(path).writer(runs.STAGE), []

    def replace(*_):
        calls.append(1)
        if len(calls) == step + 1:
            path.rename(tmp_path / "old")
            new.rename(path)

    with pytest.raises(pf.PrefeatError), hooked(replace, ["mkdir", "open", "link"]), writer:
        runs.put(writer, "c1")
        writer.flush()
        runs.put(writer, "c3")
    assert runs.contents(path) == {"c2": 2} and runs.damage(path) == []
