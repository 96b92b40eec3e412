"""Inputs that are edited, removed, moved and added between builds."""

import json
import shutil

import numpy as np
import pytest

import prefeat as pf
from prefeat.cli import main


class Echo(pf.Teacher):
    """Stores what it read. It stops the build at a text in `stop_at`, and notes each text in `seen`."""

    def __init__(self, column="text", name="s", per=("case",), stop_at=(), seen=None):
        self.columns, self.stop_at, self.seen = (column,), stop_at, [] if seen is None else seen
        self.stage = pf.Stage(name, per=per, fields={f"{name}_read": pf.Field(per, dtype="text")})

    def extract(self, batch, records):
        for row, record in zip(batch, records, strict=True):
            value = row[self.columns[0]]
            text = value if isinstance(value, str) else value.read_text()
            if text in self.stop_at:
                raise KeyboardInterrupt
            self.seen.append(text)
            record.put(f"{self.stage.name}_read", text)


def build(path, inputs, teacher=None, **options):
    return pf.build(path, teacher or Echo(), inputs, workers=0, progress=False, **options)


def rows(count, word="old", **more):
    return [{"id": f"c{at}", "text": f"{word} {at}", **more} for at in range(count)]


def contents(path, stage="s"):
    store = pf.open(path)
    return {key["case"]: store[f"{stage}_read"].at(**key).value() for key in store.done(stage)}


def assert_rows_are_their_records(path):
    table, read = pf.open(path).table(), contents(path)
    assert {case: table.row(case=case)["text"] for case in read} == read
    assert dict(zip(table["case"], table["text"], strict=True)) == read


def write_files(folder, count, word="picture"):
    folder.mkdir(parents=True, exist_ok=True)
    for at in range(count):
        (folder / f"{at}.png").write_text(f"{word} {at}")
    return folder


def test_a_refresh_that_is_broken_off_leaves_old_rows_beside_old_records(tmp_path):
    build(tmp_path, rows(40))
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, rows(40, "new"), Echo(stop_at=["new 20"]), refresh=True)
    assert {text.split()[0] for text in contents(tmp_path).values()} == {"old", "new"}
    assert_rows_are_their_records(tmp_path)
    build(tmp_path, rows(40, "new"), refresh=True)
    assert pf.open(tmp_path).table()["text"] == [row["text"] for row in rows(40, "new")]


def test_an_edit_under_a_part_changes_only_that_parts_rows(tmp_path):
    build(tmp_path, rows(40))
    assert 0 < build(tmp_path, rows(40, "new"), refresh=True, part=(0, 2)).built < 40
    assert_rows_are_their_records(tmp_path)


def test_a_column_that_the_teacher_does_not_read_is_corrected_without_it(tmp_path):
    build(tmp_path, rows(3, label="cat"))
    assert build(tmp_path, rows(3, label="dog")).built == 0
    assert pf.open(tmp_path).table()["label"] == ["dog"] * 3


def test_a_caption_waits_for_the_record_of_its_new_picture(tmp_path):
    write_files(tmp_path, 1)
    build(tmp_path / "store", [{"id": "a", "media": tmp_path / "0.png", "caption": "old"}], Echo("media"))
    (tmp_path / "0.png").write_text("another")
    with pytest.raises(KeyboardInterrupt):
        inputs = [{"id": "a", "media": tmp_path / "0.png", "caption": "new"}]
        build(tmp_path / "store", inputs, Echo("media", stop_at=["another"]), refresh=True)
    assert pf.open(tmp_path / "store").table()["caption"] == ["old"]


def both(store, case):
    return {name: store[f"{name}_read"].at(case=case) for name in "ab"}


@pytest.mark.parametrize(("edited", "renamed"), [([2], False), ([2], True), ([0, 1, 2, 3], False)])
def test_stages_that_read_different_content_of_a_file_are_not_joined(tmp_path, edited, renamed):
    folder, path = write_files(tmp_path / "photos", 4), tmp_path / "store"
    for name in "ab":
        build(path, folder, Echo("media", name))
    store = pf.open(path)
    early = pf.Dataset(store, both, store.done())
    for at in edited:
        (folder / f"{at}.png").write_text("retouched")
    folder = folder.rename(tmp_path / "final") if renamed else folder
    build(path, folder, Echo("media", "b"), refresh=True)
    report = pf.verify(path)
    assert report.state == "stale" and [x.key for x in report.mismatched] == [
        {"case": f"{at}.png"} for at in edited
    ]
    assert "'a' and 'b' at case='2.png'" in str(report)
    for use in (lambda: pf.Dataset(store, both, store.done()), lambda: early[[2]]):
        with pytest.raises(pf.StaleError, match=r"'a' and 'b' read different content(.|\n)*case='2.png'"):
            use()
    assert len(pf.Dataset(store, lambda store, case: {"b": store["b_read"].at(case=case)}, store.done())) == 4
    build(path, folder, Echo("media", "a"), refresh=True)
    assert pf.verify(path).ok and pf.Dataset(store, both, store.done())[2] == {
        "a": "retouched",
        "b": "retouched",
    }


def test_stages_of_one_column_are_compared_and_those_of_other_inputs_are_not(tmp_path):
    build(tmp_path / "texts", rows(3), Echo(name="a"))
    build(tmp_path / "texts", rows(3, "new"), Echo(name="b"))
    assert len(pf.verify(tmp_path / "texts").mismatched) == 3
    build(tmp_path / "pairs", write_files(tmp_path / "rgb", 3), Echo("media", "a"))
    build(tmp_path / "pairs", write_files(tmp_path / "depth", 3, "depth"), Echo("media", "b"))
    assert pf.verify(tmp_path / "pairs").ok


def test_two_columns_that_often_agree_are_two_inputs(tmp_path):
    inputs = [{"id": 1, "prompt": "a", "cleaned": "a"}, {"id": 2, "prompt": "b!", "cleaned": "b"}]
    for name, column in zip("ab", ["prompt", "cleaned"], strict=True):
        build(tmp_path, pf.Inputs(inputs, text_column=column), Echo(name=name))
    assert pf.verify(tmp_path).ok


def test_plain_writers_of_the_same_inputs_are_compared_by_their_fingerprints(tmp_path):
    store = pf.create(tmp_path, {"case": range(3)})
    for name, texts in {"a": "xyz", "b": "xy?"}.items():
        with store.writer(Echo(name=name).stage, inputs=dict(enumerate(texts))) as writer:
            for case, text in enumerate(texts):
                with writer.record(case=case) as record:
                    record.put(f"{name}_read", text)
    assert [mismatch.key for mismatch in pf.verify(tmp_path).mismatched] == [{"case": 2}]


def test_removed_rows_stop_the_build_until_it_is_told_what_to_do(tmp_path):
    build(tmp_path, rows(10))
    for options in ({}, {"refresh": True}):
        with pytest.raises(
            pf.StaleError, match=r"lack 7 of its records:\n  case='c3'(.|\n)*--prune.*--append"
        ):
            build(tmp_path, rows(3), **options)
    with pytest.raises(pf.UsageError, match="give one"):
        build(tmp_path, rows(3), prune=True, append=True)
    assert build(tmp_path, rows(3), append=True).ok and len(contents(tmp_path)) == 10
    assert "dropped 7 record(s)" in str(build(tmp_path, rows(3), prune=True))
    assert list(contents(tmp_path)) == pf.open(tmp_path).table()["case"] == ["c0", "c1", "c2"]
    assert pf.verify(tmp_path).ok and build(tmp_path, rows(3)).ok
    assert build(tmp_path, rows(5)).built == 2 and pf.verify(tmp_path).ok
    assert_rows_are_their_records(tmp_path)


def test_wholly_new_inputs_are_appended(tmp_path):
    build(tmp_path / "store", write_files(tmp_path / "a", 2), Echo("media"))
    write_files(tmp_path / "b" / "more", 2, "other")
    assert build(tmp_path / "store", tmp_path / "b", Echo("media")).built == 2
    assert len(contents(tmp_path / "store")) == 4


def test_files_that_moved_stop_the_build_and_keep_their_records_under_prune(tmp_path):
    folder, path = write_files(tmp_path / "clips", 5), tmp_path / "store"
    build(path, folder, Echo("media"))
    (folder / "4.png").unlink()
    (folder / "train").mkdir()
    for file in list(folder.glob("*.png")):
        shutil.move(file, folder / "train")
    with pytest.raises(pf.StaleError, match="files under other names"):
        build(path, folder, Echo("media"))
    report = build(path, folder, teacher := Echo("media"), prune=True)
    assert teacher.seen == []
    assert report.built == 0 and "dropped 1 record(s); kept 4 whose files only moved" in str(report)
    assert contents(path) == {f"train/{at}.png": f"picture {at}" for at in range(4)}
    assert pf.open(path).table()["case"] == list(contents(path)) and pf.verify(path).ok
    assert build(path, folder, Echo("media")).built == 0


class Letters(Echo):
    """Stores the letter of its file that the key's `clip` names."""

    def extract(self, batch, records):
        for row, record in zip(batch, records, strict=True):
            record.put("s_read", row["media"].read_text()[row["clip"]])


@pytest.mark.parametrize(("name", "clips", "built"), [("moved", [0, 1, 2], 0), ("first", [0, 1, 3], 1)])
def test_a_record_that_moves_keeps_its_other_labels(tmp_path, name, clips, built):
    def prune(name, clips):
        (tmp_path / f"{name}.png").write_text("abcd")
        inputs = [{"case": name, "clip": clip, "media": tmp_path / f"{name}.png"} for clip in clips]
        return build(tmp_path / "store", inputs, Letters("media", per=("case", "clip")), prune=True)

    prune("first", [0, 1, 2])
    report = prune(name, clips)
    assert report.store["s_read"].at(case=name, clip=clips).value() == ["abcd"[clip] for clip in clips]
    assert report.built == built


def test_keys_that_no_input_asked_for_are_not_missing(tmp_path):
    inputs = [
        {"case": case, "clip": clip, "text": f"{case}{clip}"}
        for case, n in {"a": 5, "b": 5, "c": 1}.items()
        for clip in range(n)
    ]
    build(tmp_path, inputs, Echo(per=("case", "clip")))
    report = pf.verify(tmp_path)
    assert report.ok and (report.stages["s"].done, report.missing) == (11, 0)


def test_a_second_stage_breaks_no_script_that_names_none(tmp_path):
    build(tmp_path, rows(4, label=1), Echo(name="a"))
    store = pf.open(tmp_path)
    assert len(store.done()) == len(store.table()["label"]) == 4
    build(tmp_path, rows(3), Echo(name="b"))
    assert [key["case"] for key in store.done()] == store.table()["case"] == ["c0", "c1", "c2"]
    assert store.table()["label"] == [1] * 3 and pf.verify(tmp_path).ok


class Tokens(pf.Teacher):
    columns = ("text",)
    stage = pf.Stage(
        "s", per="case", fields={"x": pf.Field("case", {"token": pf.Ragged(32768), "width": 2048}, "int16")}
    )

    def extract(self, batch, records):
        for record in records:
            record.put("x", np.ones((2, 2048), np.int16))


def test_shards_are_sized_from_real_cells_and_an_outgrown_size_is_pointed_out(tmp_path):
    build(tmp_path, rows(4), Tokens())
    assert pf.open(tmp_path).stages["s"].records_per_shard == 64
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prefeat.processing.build.planning.work._SMALL_SHARDS", 1)
        assert "prefeat repack" in str(build(tmp_path, rows(1100), Tokens(), part=(0, 100)))


def test_the_drop_command(tmp_path, capsys):
    build(tmp_path, [{"id": at, "text": "a"} for at in range(3)])
    assert main(["drop", str(tmp_path), "--case", "1", "--case", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["records"] == 2 and list(contents(tmp_path)) == [0]
    assert main(["drop", str(tmp_path)]) == main(["drop", str(tmp_path), "--case", "7"]) == 1
    assert main(["drop", str(tmp_path), "--stage", "s"]) == 0 and pf.open(tmp_path).stages == {}
