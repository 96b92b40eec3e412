"""Shards, quoting, folders with captions, and rows that are skipped."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import random
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import prefeat as pf
from prefeat.processing.inputs import Inputs, lines, load_rows, peek
from prefeat.processing.inputs.formats import delimited, texts

TEXT, MEDIA = {"columns": ("text",)}, {"columns": ("media",), "suffixes": (".jpg", ".png")}


@pytest.fixture
def write(tmp_path):
    def write(name, content=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def taken(source, **options):
    rows = load_rows(source, **options)
    return rows.take(range(len(rows)))


def captions(source):
    return [row["text"] for row in taken(source, **TEXT)]


def refusal(source, **options):
    with pytest.raises(pf.InputError) as error:
        load_rows(source, **options)
    return str(error.value)


# Quoting

FOUR = ['"Wait, she said', "a red car", 'a screen of 27"', "a dog"]


@pytest.mark.parametrize("ids", [False, True])
def test_quotes_that_would_join_rows_of_a_tsv_are_named(write, ids):
    body = "".join(f"{i}\t{text}\n" if ids else f"{text}\n" for i, text in enumerate(FOUR))
    path = write("t.tsv", ("id\tcaption\n" if ids else "caption\n") + body)
    message = refusal(path, **TEXT)
    assert "line 2: a quote opens a cell" in message
    assert "--no-quotes" in message
    assert captions(Inputs(path, quotes=False)) == FOUR
    assert len(captions(Inputs(path, quotes=True))) == 2


def test_quotes_that_would_join_rows_of_a_csv_are_named(write):
    path = write("t.csv", 'id,caption\n1,"Wait\n2,a red car\n3,27"\n')
    assert "--no-quotes" in refusal(path, **TEXT)
    assert captions(Inputs(path, quotes=False)) == ['"Wait', "a red car", '27"']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "caption\n" + "\n".join(FOUR)),
        ("t.csv", 'id,caption\n0,"a cat, asleep"\n1,"Wait, she said\n2,a red car\n3,27"\n'),
        ("t.tsv", 'id\tcaption\nbroken\n1\t"Wait\n2\t27"\n'),
    ],
)
def test_no_other_line_hides_quotes_that_join_rows(write, name, content):
    assert "a quote opens a cell" in refusal(Inputs(write(name, content), skip_invalid=True), **TEXT)


def test_a_tsv_without_quoting_is_read_as_it_is(write):
    rows = load_rows(write("t.tsv", 'id\tcaption\n1\t"Stop" sign at night\n2\ta 27" screen\n'), **TEXT)
    assert rows.table()["caption"] == ['"Stop" sign at night', 'a 27" screen']
    assert "quotes are read as text" in rows.notes[0]
    assert "--no-quotes" in refusal(write("u.tsv", 'id\tcaption\n1\t"Stop" sign\n2\t"a ""b"""\n'), **TEXT)
    assert "--no-quotes" in refusal(write("v.tsv", 'id\tcaption\n1\ta 27" screen\n2\t"Hello"\n'), **TEXT)


def test_title_lines_are_counted(write):
    [note] = load_rows(write("t.csv", "Clips\n# March\n\nid,caption\n1,a\n"), **TEXT).notes
    assert "2 line(s) above the header on line 4" in note


def test_the_empty_prompt_is_written_in_quotes_and_a_bare_cell_is_blank(write):
    for source in [
        ["", "a"],
        write("a.jsonl", jsonl([{"text": ""}, {"text": "a"}])),
        write("b.csv", 'id,text\nnone,""\n1,a\n'),
        write("c.csv", 'id, text\nnone, ""\n1, a\n'),
        write("d.csv", 'text\n""\n\na\n'),
    ]:
        assert captions(source) == ["", "a"]
        assert "1 row(s) have the empty prompt" in load_rows(source, **TEXT).notes[0]
    for content in ["id,text\nnone,\n", 'id, text, x\nnone, , ""\n', 'id,text\nnone," "\n']:
        assert "'text' is blank" in refusal(write("t.csv", content), **TEXT)


# Arrow's readers give what Python's do


def described(path):
    try:
        rows = load_rows(path, columns=("x", "y"))
    except pf.InputError as error:
        return str(error)
    return json.dumps([rows.take(range(len(rows))), [rows.where(i) for i in range(len(rows))]])


def compare_readers(module, paths, monkeypatch):
    by_arrow, used = module._by_arrow, []
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 60)
    monkeypatch.setattr(module, "_by_arrow", lambda *args: used.append(by_arrow(*args)) or used[-1])
    fast = list(map(described, paths))
    assert 0.1 < np.mean([run is not None for run in used]) < 0.9
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 1 << 20)
    monkeypatch.setattr(module, "_by_arrow", lambda *args: None)
    assert fast == list(map(described, paths))


def test_arrow_reads_a_csv_as_python_does(write, monkeypatch):
    rng, paths = random.Random(0), []
    for number in range(60):
        file = io.StringIO()
        writer = csv.writer(file, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        writer.writerow(["id", "x", "y"])
        for row in range(20):
            writer.writerow([row, *("".join(rng.choices('ab,"\n é\\', k=rng.randrange(4))) for _ in "xy")])
            if rng.random() < 0.05:
                file.write(
                    rng.choice(["\n", ",,\n", "id,x,y\n", f'{row}a,b"c,\n', f'{row}a,"b"c,d\n', "1,2\n"])
                )
        paths.append(write(f"{number}.csv", file.getvalue()))
    compare_readers(delimited, paths, monkeypatch)


def test_arrow_reads_jsonl_as_python_does(write, monkeypatch):
    rng, paths = random.Random(0), []
    kinds = [[1, 1.0, 0.1, 2**60 + 1, 1e300, float("nan"), -0.0], [0.5, 0.1], ["2025-01-02", "é\n", ""]]
    kinds += [[[1, 2], [], [None, 3]], [[1], [1.0]], [{"a": 1}, {"b": 2}, {"a": 1.0}], [True], [2, 10**30]]
    for number in range(60):
        x, y = rng.choice(kinds), rng.choice(kinds)
        rows = [{"id": i, "x": rng.choice(x), "y": rng.choice([*y, None])} for i in range(12)]
        path = write(f"{number}.jsonl", jsonl(rows))
        expected = [{"case": row.pop("id"), **row} for row in rows]
        assert json.dumps(taken(path, columns=("x", "y"))) == json.dumps(expected)
        paths.append(path)
    paths.append(write("two.jsonl", '{"id": 1, "x": 1, "y": 1}{"id": 2, "x": 1, "y": 1}\n'))
    monkeypatch.setattr(texts, "_SAMPLE_CHARACTERS", 1)
    compare_readers(texts, paths, monkeypatch)


# Shards

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstandard.compress,
}
SHARDS = [[{"id": f"{shard}-{i}", "text": f"café {shard} {i}"} for i in range(3)] for shard in range(3)]
EXPECTED = [{"case": row["id"], "text": row["text"]} for rows in SHARDS for row in rows]
FORMATS = {
    ".jsonl": jsonl,
    ".json": lambda rows: json.dumps(rows, indent=1),
    ".lines.json": jsonl,
    ".csv": lambda rows: "ID,Text\n" + "".join(f"{row['id']},{row['text']}\n" for row in rows),
}


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("codec", PACKERS)
def test_a_folder_or_pattern_of_shards_compressed_or_not(write, tmp_path, ending, codec):
    for number, rows in enumerate(SHARDS):
        last = write(f"data/part/{number}{ending}{codec}", PACKERS[codec](FORMATS[ending](rows).encode()))
    write("data/README.md")
    assert taken(tmp_path / "data", **TEXT) == taken(tmp_path / f"data/**/*{ending}*", **TEXT) == EXPECTED
    assert taken(last, **TEXT) == EXPECTED[6:]
    if codec:
        last.write_bytes(last.read_bytes()[:-9])
        assert last.name in refusal(tmp_path / "data", **TEXT)


def test_shards_keep_their_own_types_and_places(tmp_path):
    pq.write_table(pa.table({"id": [1], "text": ["a"], "x": [1], "note": [7]}), tmp_path / "test.parquet")
    large = pa.array(["b", " "], pa.large_string())
    columns = {"id": pa.array([2, 3], pa.int8()), "Text": large, "x": [1.0, 2.5], "note": ["x", "y"]}
    pq.write_table(pa.table(columns), tmp_path / "train.parquet")
    pq.write_table(pa.table({"id": pa.array([], pa.string())}), tmp_path / "empty.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert "train.parquet, row 2: ' '" in refusal(tmp_path, **TEXT)
    rows = load_rows(tmp_path, columns=("x",))
    assert json.dumps([row["x"] for row in rows.take(range(3))]) == "[1, 1.0, 2.5]"
    assert rows.table()["note"] == [7, "x", "y"]
    assert rows.table()["shard"] == ["test.parquet", "train.parquet", "train.parquet"]
    assert rows.origin == tmp_path.name
    assert "passed over 1 file(s): 1 with no ending" in rows.notes[0]
    assert "found none" in refusal(tmp_path / "*.csv")


def test_a_pattern_takes_neither_a_store_nor_captions_for_inputs(write, tmp_path):
    write("a.wav"), write("a.txt", "a dog")
    pf.create(tmp_path / "store", {"case": [0]})
    write("store/deep/b.wav")
    table = load_rows(tmp_path / "**/*.wav", columns=("media",)).table()
    assert (table["case"], table["caption"]) == (["a.wav"], ["a dog"])


def test_a_json_array_of_prompts_and_json_that_is_no_table(write):
    assert captions(write("p.json", '\ufeff ["a", "b"]')) == ["a", "b"]
    assert "line 2: expected JSON" in refusal(write("p.json", '["a",\n'))
    assert "found one object" in refusal(write("p.json", json.dumps({"data": SHARDS[0]}, indent=1)))


# Folders


def test_captions_and_classes_come_with_a_folder(write, tmp_path):
    for name in ["cat/1.jpg", "cat/2.png", "dog/1.jpg", "dog/x.heic", "dog/y.HEIC", "notes.txt"]:
        write(name)
    write("cat/1.txt", "\ufeffa cat,\r\nasleep\r\n"), write("cat/2.png.TXT", ""), write("dog/1.txt", "a dog")
    rows = load_rows(tmp_path, **MEDIA)
    assert rows.table() == {
        "case": ["cat/1.jpg", "cat/2.png", "dog/1.jpg"],
        "media": ["cat/1.jpg", "cat/2.png", "dog/1.jpg"],
        "caption": ["a cat,\nasleep", "", "a dog"],
        "class": ["cat", "cat", "dog"],
    }
    assert rows.notes == [f"{tmp_path}: passed over 3 file(s): 2 .heic, 1 .txt."]
    assert load_rows(tmp_path, **TEXT).table() == rows.table()
    assert load_rows(tmp_path / "*/1.jpg", **MEDIA).table()["caption"] == ["a cat,\nasleep", "a dog"]
    assert load_rows(tmp_path / "dog/1.jpg", **MEDIA).table()["caption"] == ["a dog"]
    assert list(load_rows(tmp_path, per=("case", "class"), **MEDIA).keys) == ["case"]


def test_a_missing_or_broken_caption_blocks_only_a_teacher_that_reads_it(write, tmp_path):
    write("a.jpg"), write("b.jpg"), write("b.txt", "café".encode("cp1252"))
    assert len(load_rows(tmp_path, **MEDIA)) == 2
    message = refusal(tmp_path, **TEXT)
    assert "file 'a.jpg': null or absent" in message
    assert "is not valid Unicode" in message


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_name_finds_its_file_across_accents_and_backslashes(write, tmp_path, on_disk, in_table):
    file = write(f"{unicodedata.normalize(in_table, 'été')}/{unicodedata.normalize(on_disk, 'café')}.jpg")
    plain = write("sub/a.jpg")
    names = [unicodedata.normalize(in_table, "été\\café.jpg"), ".\\sub\\a.jpg"]
    found = taken(Inputs(names, root=tmp_path), **MEDIA)
    assert [row["case"] for row in found] == names
    assert [row["media"].samefile(path) for row, path in zip(found, [file, plain], strict=True)] == [True] * 2


# Rows that are skipped, and columns that are not read


def test_skipping_lists_every_invalid_row_and_keeps_the_rest(write):
    write("a.jpg")
    good = {"image": "a.jpg", "text": "x"}
    rows = [{"id": 1, **good, "text": " "}, {"id": 1, **good}, {"id": 1, **good, "text": "again"}, good]
    rows += [{"id": 2, **good, "image": "gone.jpg"}, {"id": 3, **good, "text": 7}, {"id": 4, **good}]
    path, options = write("t.jsonl", jsonl(rows) + '{"id": 5, "ima'), {"columns": ("media", "text")}
    found = load_rows(Inputs(path, skip_invalid=True), **options)
    assert found.table() == {"case": [1, 4], "image": ["a.jpg"] * 2, "text": ["x"] * 2}
    assert [found.where(0), found.where(1)] == [f"{path}, line 2", f"{path}, line 7"]
    assert found.skipped["case"].to_pylist() == [2, 3]
    places = sorted(line.split(":")[0] for line in found.invalid)
    assert places == [f"{path}, line {number}" for number in (1, 3, 4, 5, 6, 8)]
    assert all(f"line {number}: " in "\n".join(found.notes) for number in (1, 3, 4, 5, 6, 8))
    assert "--skip-invalid" in refusal(rows, **TEXT)
    assert "missing file in 2 of 2" in refusal(Inputs(["x", "y"], skip_invalid=True), **MEDIA)


def test_skipping_goes_past_a_csv_row_of_another_width(write):
    rows = load_rows(Inputs(write("t.csv", "id,text\n1,a\n2,b,c\n3\n4,d\n"), skip_invalid=True), **TEXT)
    assert (rows.keys, len(rows.invalid)) == ({"case": ["1", "4"]}, 2)


def test_no_unread_column_blocks(write, tmp_path):
    odd = {
        "text": ["a", "b"],
        "far": pa.array([2**62, 0], pa.timestamp("s")).cast(pa.int64()).cast(pa.timestamp("ms")),
        "day": [datetime.date(2025, 1, 2), None],
        "broken": pa.array([b"\xff", b"ok"]).view(pa.string()),
        "images": [[{"bytes": b"x", "path": None}], []],
        "path": [0.5, None],
    }
    pq.write_table(pa.table(odd), tmp_path / "t.parquet")
    table = load_rows(tmp_path / "t.parquet", **TEXT).table()
    assert table["case"] == load_rows(["a", "b"], **TEXT).keys["case"]
    assert (table["day"], table["broken"]) == (["2025-01-02", None], ["\\udcff", "ok"])
    assert captions({"text": ["a"], "image": ["a.jpg"], "video": ["a.mp4"]}) == ["a"]
    twice = write("t.csv", "id,caption,caption\n1,a,b\n")
    assert load_rows(twice).table() == {"case": ["1"], "caption": ["a"], "caption (3)": ["b"]}
    assert "more than one column is named 'caption'" in refusal(twice, **TEXT)


def test_texts_of_one_file_or_of_none_get_ids_of_their_own():
    source = {"image": ["a.jpg", "b.jpg", "b.jpg", None], "text": ["one", "abc", "two", "abc"]}
    ids = load_rows(source, **TEXT).keys["case"]
    assert (ids[0], ids[1], ids[3]) == ("a.jpg", "b.jpg@ba7816bf8f01cfea", "ba7816bf8f01cfea")
    assert "is repeated" in refusal({"image": ["a.jpg"] * 2, "text": ["x"] * 2}, **TEXT)


def test_clips_of_one_video_are_told_apart_by_their_starts(write):
    write("a.mp4"), write("b.mp4")
    options = {"columns": ("media",), "optional": ("start",)}
    from_csv = taken(write("t.csv", "video,start\na.mp4,0.0\na.mp4,3.50\nb.mp4,\n"), **options)
    rows = [{"video": "a.mp4", "start": 0}, {"video": "a.mp4", "start": 3.5}, {"video": "b.mp4"}]
    from_json = taken(write("t.jsonl", jsonl(rows)), **options)
    for found in (from_csv, from_json):
        assert [row["case"] for row in found] == ["a.mp4@0", "a.mp4@3.5", "b.mp4"]
        assert ["start" in row for row in found] == [True, True, False]


def test_one_type_is_asked_for_only_of_a_column_that_has_several():
    assert "one type" in refusal({"id": [1, 2], "text": ["a", 1]}, **TEXT)
    for source in [{"id": [1, 2], "text": [1, 2]}, {"id": [0.5], "text": ["a"]}, {"caption": [b"a"]}]:
        assert "one type" not in refusal(source, **TEXT)


def test_large_arrays_are_kept_whole():
    arrays = [np.arange(2000, dtype=np.float32).reshape(2, 1000), np.zeros((3, 0), np.float32)]
    table = load_rows({"id": [1, 2], "x": arrays, "y": [arrays[0], None]}).table()
    assert table["x"] == [array.tolist() for array in arrays]
    assert table["y"] == [arrays[0].tolist(), None]


def test_any_rows_can_be_taken_from_many_chunks():
    table = pa.concat_tables(
        pa.table({"id": range(i, i + 7), "x": range(-i, -i - 7, -1)}) for i in range(0, 700, 7)
    )
    rows = load_rows(table, columns=("x",))
    for indices in [range(5, 400), np.array([699, 0] * 9), [30, 12] * 9, []]:
        assert rows.take(indices) == [{"case": i, "x": -i} for i in indices]


# Roles


def test_chats_and_tokens_are_roles_and_their_hash_is_the_id(write):
    chats = [[{"from": "human", "value": word}] for word in ("a", "b")]
    path = write("t.json", json.dumps([{"Conversations": chat, "prompt": "same"} for chat in chats]))
    found = taken(path, columns=("messages",), optional=("loss_mask",))
    assert [row["messages"] for row in found] == chats
    assert found[::-1] == taken({"messages": chats[::-1]}, columns=("messages",))
    assert "'messages' is blank" in refusal({"messages": [None]}, columns=("messages",))
    assert peek(path).available == {"messages", "text"}
    assert peek(Inputs(path, text_column="prompt")).available == {"text"}
    assert peek({"input_ids": [[1]], "labels": [0], "Tools": [1]}).available == {"input_ids", "tools"}
    assert peek({"input_ids": [[1]], "labels": [[-100]]}).roles == {"input_ids", "labels"}


def test_a_look_reads_one_shard_and_uses_up_nothing(write, tmp_path):
    write("0.jsonl", jsonl([{"video": "a.MP4"}])), write("1.jsonl", jsonl([{"video": "b.mp4", "start": 1}]))
    first = peek(tmp_path, [".mp4"])
    assert (first.roles, first.endings, first.first_media) == ({"media"}, {".mp4"}, tmp_path / "a.MP4")
    assert load_rows(tmp_path, check_files=False, **MEDIA).available - first.available == {"start"}
    inputs = Inputs(iter(["a", "b"]))
    assert (peek(inputs).roles, captions(inputs)) == ({"text"}, ["a", "b"])
