import datetime
import json
import pickle
from pathlib import Path

import numpy as np
import orjson
import pytest

import prefeat as pf
from prefeat.common.errors import InputError, UsageError
from prefeat.processing.inputs.files import LIST_FOLDER_FROM_NAMES
from prefeat.processing.inputs.rows import Inputs, load_rows

OPENVID = (
    "video,caption,aesthetic score,motion score,temporal consistency score,camera motion,frame,fps,seconds\n"
    'a.mp4,"A cat, asleep",5.2,1.5,0.99,static,100,25.0,4.0\n'
    "sub/b.mp4,A dog,5.0,2,0.98,pan_left,150,30.0,5.0\n"
)


@pytest.fixture
def write(tmp_path):
    def write(name, content=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        path.write_text(text, encoding="utf-8")
        return path

    return write


def refusal(source, **options):
    with pytest.raises(InputError) as error:
        load_rows(source, **options)
    return str(error.value)


def test_openvid_needs_no_option(write):
    _, video, table = write("a.mp4"), write("sub/b.mp4"), write("clips.csv", OPENVID)
    rows = pickle.loads(pickle.dumps(load_rows(table, columns=("media", "text"))))
    assert (len(rows), rows.keys) == (2, {"case": ["a.mp4", "sub/b.mp4"]})
    assert rows.take([1]) == [{"case": "sub/b.mp4", "media": video, "text": "A dog"}]
    assert rows.roles == {"media": "video", "text": "caption"}
    assert list(rows.table())[:4] == ["case", "video", "caption", "aesthetic score"]
    assert rows.table()["video"] == ["a.mp4", "sub/b.mp4"]
    assert rows.where(1) == f"{table}, line 3"


def test_a_manifest_needs_no_option_and_root_moves_its_files(write, tmp_path):
    video = write("videos/a.mp4")
    table = write("m.jsonl", [{"sample_id": 7, "video_name": "a.mp4", "caption": "A cat"}])
    rows = load_rows(Inputs(table, root=tmp_path / "videos"), columns=("media",))
    assert rows.take([0]) == [{"case": 7, "media": video}]
    assert rows.table() == {"case": [7], "video_name": ["a.mp4"], "caption": ["A cat"]}


def test_csv_values_are_text_whatever_the_other_rows_hold(write):
    table = write("t.csv", "Sample ID,Prompt,Seed\n007 , 42,0\n7,null,\n")
    assert load_rows(table, columns=("text", "seed")).take([0, 1]) == [
        {"case": "007", "text": " 42", "seed": "0"},
        {"case": "7", "text": "null", "seed": ""},
    ]


def test_a_folder_or_one_file(write, tmp_path, monkeypatch):
    video = write("in/sub/b.MP4")
    monkeypatch.chdir(tmp_path)
    teacher = {"columns": ("media",), "suffixes": (".mp4",)}
    assert load_rows("in", **teacher).take([0]) == [{"case": "sub/b.MP4", "media": video}]
    assert load_rows(video, **teacher).take([0]) == [{"case": "b.MP4", "media": video}]
    assert load_rows("in", columns=("wav",), files=("wav",)).take([0]) == [
        {"case": "sub/b.MP4", "wav": video}
    ]
    assert "a folder gives only files" in refusal("in", columns=("text",))
    assert "empty string" in refusal("")
    (tmp_path / "in/gone.mp4").symlink_to("nowhere")
    assert "file 'gone.mp4'" in refusal("in", **teacher)


def test_a_prompts_id_follows_its_text_and_not_its_place(write):
    def ids(source):
        rows = load_rows(source, columns=("text",))
        return {row["text"]: row["case"] for row in rows.take(range(len(rows)))}

    before = ids(write("p.txt", "abc\nA dog\n"))
    assert before["abc"] == "ba7816bf8f01cfea"  # The start of SHA-256's published test vector.
    assert before.items() < ids(["new", "A dog", "abc"]).items()
    assert ids([{"Prompt": "A dog", "note": 1}, {"Prompt": "abc", "note": 2}]) == before
    assert "line 4: 'a', as on line 1" in refusal(write("p.txt", "a\nb\n\na\n"))


def test_a_bare_list_is_the_column_that_the_teacher_reads(write, tmp_path, monkeypatch):
    video = write("a.mp4")
    monkeypatch.chdir(tmp_path)
    for source in [["a.mp4"], [Path("a.mp4")], write("list.txt", "a.mp4\n")]:
        assert load_rows(source, columns=("media",)).take([0]) == [{"case": "a.mp4", "media": video}]
    assert load_rows([Path("a.mp4")]).table() == {"case": ["a.mp4"], "media": ["a.mp4"]}
    assert load_rows(["Why?"], columns=("question",)).take([0])[0]["question"] == "Why?"
    assert load_rows(["A cat"], per=("prompt",), columns=("prompt",)).take([0]) == [{"prompt": "A cat"}]


def test_paths_from_python_are_files_without_being_declared(write, tmp_path):
    pose = write("pose.json")
    source = [{"id": 1, "pose": Path("pose.json")}]
    rows = load_rows(Inputs(source, root=tmp_path), columns=("pose",))
    assert (rows.take([0]), rows.files) == ([{"case": 1, "pose": pose}], ("pose",))
    assert rows.table()["pose"] == ["pose.json"]
    assert source == [{"id": 1, "pose": Path("pose.json")}]


@pytest.mark.parametrize(
    ("names", "option", "chosen"),
    [
        ("video id case_id case other", "OTHER", "other"),
        ("video id case_id case", None, "case"),
        ("video id case_id", None, "case_id"),
        ("video ID", None, "ID"),
        ("caption video", None, "video"),
    ],
)
def test_which_column_is_the_id(names, option, chosen):
    inputs = Inputs({name: [name] for name in names.split()}, id_column=option)
    assert load_rows(inputs).keys == {"case": [chosen]}


def test_a_column_named_like_the_dimension_is_not_lost():
    inputs = Inputs({"id": [1], "prompt": ["A cat"]}, id_column="id")
    rows = load_rows(inputs, per=("prompt",), columns=("text",))
    assert rows.table() == {"prompt": [1], "prompt_column": ["A cat"]}
    assert rows.roles == {"text": "prompt_column"}
    assert "Rename the dimension" in refusal(inputs, per=("prompt",), columns=("prompt",))


def test_a_role_can_be_the_dimension():
    rows = load_rows({"Video": ["a.mp4"]}, per=("video",))
    assert (rows.table(), rows.roles) == ({"video": ["a.mp4"]}, {"media": "video"})


def test_further_dimensions_are_keys_only_if_the_table_has_them():
    source = {"id": ["a", "a"], "Action": [0, 1]}
    rows = load_rows(source, per=("case", "action", "view"), columns=("case", "view"))
    assert rows.keys == rows.table() == {"case": ["a", "a"], "action": [0, 1]}
    assert rows.take([1]) == [{"case": "a", "action": 1}]
    assert "row 2: 'a', 0, as on row 1" in refusal({**source, "Action": [0, 0]}, per=("case", "action"))


@pytest.mark.parametrize(
    ("names", "columns", "message"),
    [
        ("id sample_id text", (), "id_column"),
        ("x y", (), "id_column"),
        ("id video path", ("media",), "media_column"),
        ("video path", (), "media_column"),
        ("id caption prompt", ("text",), "text_column"),
        ("id video", ("text",), "text_column"),
        ("id text", ("seed",), "column named 'seed'; found ['id', 'text']"),
    ],
)
def test_a_missing_or_ambiguous_column_names_the_option(names, columns, message):
    assert message in refusal({name: ["a"] for name in names.split()}, columns=columns)


def test_options_and_declared_columns_settle_ambiguity():
    source = {"id": [1], "caption": ["a"], "prompt": ["b"]}
    assert load_rows(Inputs(source, text_column="Prompt"), columns=("text",)).take([0])[0]["text"] == "b"
    assert load_rows(source, columns=("text", "prompt")).take([0])[0]["text"] == "a"
    assert "'promt'" in refusal(Inputs(source, text_column="promt"))


def test_what_is_not_read_is_not_checked():
    source = {"video": ["absent.mp4"], "caption": [None], "prompt": [3]}
    assert load_rows(source).roles == {"media": "video"}
    assert load_rows(source, columns=("media",), check_files=False).take([0])[0]["media"].is_absolute()


def test_one_error_lists_every_kind_of_fault_with_real_lines(write):
    write("a.mp4")
    table = write("t.csv", 'Title\nid,video,caption\n1,a.mp4,"x\ny"\n\n1,a.mp4,z\n2,b.mp4, \n')
    message = refusal(table, columns=("media", "text"))
    for part in ["line 6: '1', as on line 3", "line 7: ' '", "line 7: 'b.mp4'", "in 1 of 3 rows"]:
        assert part in message


def test_many_offenders_are_counted_and_the_first_listed():
    message = refusal([{"id": i, "text": None} for i in range(2000)], columns=("text",))
    assert "2,000 of 2,000" in message
    assert message.endswith("row 5: null or absent\n  and 1,995 more")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "0"}, "'id' is not an integer"),
        ({"id": 0.0}, "'id' is not an integer"),
        ({"id": False}, "'id' is not an integer"),
        ({"id": [0]}, "'id' is not an integer"),
        ({"id": None}, "'id' is blank"),
        ({"id": 2**63}, "'id' does not fit"),
        ({"text": 5}, "'text' is not text"),
        ({"text": "\ud83d"}, "'text' is not valid Unicode"),
        ({"video": {}}, "'video' is not text"),
        ({"video": "a\0b"}, "'video' names a missing file"),
        ({"seed": "x"}, "'seed' is not a number"),
    ],
)
def test_a_wrong_value_names_its_line(write, change, message):
    write("a.mp4")
    rows = [{"id": i, "text": "a", "video": "a.mp4", "seed": i} for i in range(3)]
    found = refusal(write("t.jsonl", [rows[0] | change, *rows[1:]]), columns=("media", "text", "seed"))
    assert message in found
    assert "in 1 of 3 rows" in found
    assert "\n  line 1: " in found


@pytest.mark.parametrize("count", [1, LIST_FOLDER_FROM_NAMES])
def test_listing_a_folder_finds_what_asking_for_each_file_does(write, tmp_path, count):
    names = [f"d/{i}.mp4" for i in range(count)]
    target, *_ = [write(name) for name in names]
    (tmp_path / "d/link").symlink_to(target)
    (tmp_path / "d/broken").symlink_to("nowhere")
    (tmp_path / "d/folder").mkdir()
    names += ["d/link", str(target), "d/broken", "d/folder", "d/absent", *(f"e/{i}" for i in range(count))]
    message = refusal(Inputs(names, root=tmp_path), columns=("media",))
    assert f"in {count + 3} of" in message
    assert f"row {count + 3}: 'd/broken'" in message


@pytest.mark.parametrize(
    ("name", "content"), [("t.csv", ""), ("t.csv", "id,text\n,\n"), ("t.jsonl", "\n"), ("t.txt", " \n")]
)
def test_an_empty_table_is_refused(write, name, content):
    assert f"{name}: expected at least one row" in refusal(write(name, content))


def test_the_table_is_json_while_the_teacher_gets_the_values():
    value = [float("nan"), b"\xff", datetime.date(2025, 1, 2), {1: np.arange(2)}, 10**30, Path("a"), "\ud83d"]
    rows = load_rows([{"id": np.int64(1), "extra": value}], columns=("extra",))
    extra = [None, "<bytes>", "2025-01-02", {"1": [0, 1]}, str(10**30), "a", "\\ud83d"]
    assert orjson.loads(orjson.dumps(rows.table())) == {"case": [1], "extra": [extra]}
    assert rows.take([0])[0]["extra"] is value


@pytest.mark.parametrize("declaration", [{"per": ()}, {"columns": "text"}, {"files": ("pose",)}])
def test_a_wrong_declaration_is_the_programs_fault(declaration):
    with pytest.raises(UsageError):
        load_rows(["a"], **declaration)


def test_a_folder_of_the_wrong_kind_is_named_as_what_it_is(tmp_path):
    (tmp_path / "a.JPG").touch()
    with pytest.raises(pf.InputError, match=r"found none\. It has \.jpg"):
        load_rows(tmp_path, columns=("media",), suffixes=(".mp4",))
    with pytest.raises(pf.InputError, match="found a store"):
        load_rows(pf.create(tmp_path / "store", {"case": [0]}).location, columns=("media",))
