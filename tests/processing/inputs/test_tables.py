import csv
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.inputs.raw import Reading
from prefeat.processing.inputs.tables import read_table

CLEAN = 'id,video,caption\n007,a.mp4,"A cat, ""asleep""\nat 家"\n8,b.mp4,NA\n'
COLUMNS = {"id": ["007", "8"], "video": ["a.mp4", "b.mp4"], "caption": ['A cat, "asleep"\nat 家', "NA"]}


def read(path, content=None, suffixes=()):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    reading = Reading({"id", "video", "caption"}, "bare", "bare", tuple(suffixes), any_file=True)
    return read_table(path, reading)[0]


def line_numbers(table):
    return [int(table.places[row].removeprefix("line ")) for row in range(len(table))]


def delimited(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"cat{delimiter}", "cat,")


SAVED = {
    "clean": (CLEAN, [2, 4]),
    "semicolons": (delimited(";"), [2, 4]),
    "tabs": (delimited("\t"), [2, 4]),
    "pipes": (delimited("|"), [2, 4]),
    "typed with spaces": (delimited(", "), [2, 4]),
    "byte-order mark": ("\ufeff" + CLEAN, [2, 4]),
    "windows": (CLEAN.replace("\n", "\r\n"), [2, 4]),
    "old mac": (CLEAN.replace("\n", "\r"), [2, 4]),
    "no last line end": (CLEAN.rstrip(), [2, 4]),
    "letter case": (CLEAN.replace("id,video,caption", "ID,Video ,CAPTION"), [2, 4]),
    "empty rows": ("\n,,\n" + CLEAN.replace("8,b", "\n , ,\n8,b") + ",,\n\n", [4, 8]),
    "title": ("Clips, March\n" + CLEAN, [3, 5]),
    "title from a spreadsheet": ("Clips;;\n;;\n" + delimited(";"), [4, 6]),
    "title that is a column's name": ("Video\n" + CLEAN, [3, 5]),
    "comment": ("# one, two, three, four\n" + CLEAN, [3, 5]),
    "excel's hint": ("sep=;\n" + delimited(";"), [3, 5]),
    "empty last column": (CLEAN.replace("caption\n", "caption,\n").replace("NA", "NA,"), [2, 4]),
    "joined files": (CLEAN.replace("8,b", "\ufeffid,video,caption\n8,b"), [2, 5]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_equals_the_clean_one(tmp_path, name):
    content, lines = SAVED[name]
    table = read(tmp_path / "t.CSV", content)
    assert (table.columns, line_numbers(table)) == (COLUMNS, lines)


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("csv", ";"), ("tsv", "\t")])
def test_any_text_survives_with_its_line(tmp_path, suffix, delimiter):
    rng = random.Random(0)
    captions = ["".join(rng.choices(",;\t|\"'\n \\#é家😀\u2028\x0c", k=rng.randrange(9))) for _ in range(500)]
    path = tmp_path / f"t.{suffix}"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "caption"), *enumerate(captions)])
    table = read(path)
    assert table.columns["caption"] == captions
    assert list(np.diff(line_numbers(table))) == [1 + caption.count("\n") for caption in captions[:-1]]


def test_a_long_cell_is_read_and_the_csv_limit_is_put_back(tmp_path):
    limit = csv.field_size_limit()
    assert read(tmp_path / "t.csv", "caption\n" + "x" * (limit + 1)).columns == {
        "caption": ["x" * (limit + 1)]
    }
    assert csv.field_size_limit() == limit


def test_rows_are_not_taken_for_a_title(tmp_path):
    table = read(tmp_path / "t.csv", "clip,kind\na,still\nb,video\n")
    assert table.columns == {"clip": ["a", "b"], "kind": ["still", "video"]}


def test_names_that_differ_in_case_alone_stay_apart(tmp_path):
    assert list(read(tmp_path / "t.csv", ",ID,T,t\n0,a,1,2\n").columns) == ["column 1", "id", "T", "t"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'id,caption\n1,ok\n2,"open\n3,b\n', "line 3: a cell opens with a quote"),
        ("t.csv", 'id,caption\n1,"open\n2,"b"\n', "line 2: a cell opens with a quote"),
        ("t.csv", 'id,caption\n1,"Hi" she said\n', "line 2: a cell opens with a quote.*--no-quotes"),
        ("t.csv", 'id,caption\n1,"a\nb"\n2,a cat, asleep\n', "line 4: expected the 2 .* found 3.*Quote"),
        ("t.csv", "id,caption,\n1,a cat, asleep\n", "line 2: expected the 2 .* found 3"),
        ("t.csv", "caption\na cat, asleep\n", "line 2: expected the 1 .* found 2"),
        ("t.csv", "id,video,caption\n1,a.m", "line 2: expected the 3 .* found 2"),
        ("t.csv", ("id,caption\n" + "1,a\n" * 9000 + "2,café").encode("cp1252"), "line 9002: .* UTF-8"),
        ("t.csv", CLEAN.encode("utf-16"), "line 1: expected UTF-8"),
        ("t.txt", "a cat\n".encode("utf-16-le"), "line 1: expected UTF-8"),
        ("t.jsonl", '{"id": 1}\n\n{"id": 2, "cap', "line 3: expected one JSON object"),
        ("t.jsonl", '[{"id": 1}]', "line 1: expected one JSON object"),
        ("t.jsonl", "[" * 100_000, "line 1: expected one JSON object"),
        ("t.txt", "ID\tCaption\n1\ta cat\n", "line 1: .* found a header"),
        ("t.parquet", "id,caption\n", "cannot be read as Parquet"),
        ("t.xlsx", "PK", r"expected a folder, or a \.csv"),
        ("absent", None, "No such file"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path / name, content)
    assert name in str(error.value)


def test_jsonl_keeps_each_value_as_written(tmp_path):
    table = read(tmp_path / "t.jsonl", f'\ufeff{{"ID": 1, "n": {10**30}}}\r\n\r\n{{"ID": 2, "n": Infinity}}')
    assert (table.columns, line_numbers(table)) == ({"id": [1, 2], "n": [10**30, float("inf")]}, [1, 3])


def test_a_key_that_starts_late_is_null_above(tmp_path):
    rows = [{"id": i} for i in range(5000)] + [{"late": True}]
    table = read(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows)))
    assert table.columns == {"id": [*range(5000), None], "late": [None] * 5000 + [True]}


def test_a_text_file_is_split_at_line_ends_alone(tmp_path):
    table = read(tmp_path / "p.txt", '\ufeffa, "b" \r\n\r\n# c\u2028d\n')
    assert (table.columns, line_numbers(table)) == ({"bare": ['a, "b"', "# c\u2028d"]}, [1, 3])


def test_parquet(tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "t.parquet", row_group_size=1)
    table = read(tmp_path / "t.parquet")
    assert (table.columns, table.places[1]) == (COLUMNS, "row 2")


def test_a_folder_is_sorted_recursive_and_follows_links_without_looping(tmp_path):
    for name in ["in/b.MP4", "in/a/z.mp4", "in/._b.mp4", "in/.cache/x.mp4", "in/notes.md", "out/c.mp4"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/a/loop").symlink_to(tmp_path / "in")
    (tmp_path / "in/link").symlink_to(tmp_path / "out")
    assert read(tmp_path / "in", suffixes=[".mp4"]).columns == {
        "bare": ["a/z.mp4", "b.MP4", "link/c.mp4"],
        "class": ["a", None, "link"],
    }
    assert len(read(tmp_path / "in")) == 4
    with pytest.raises(InputError, match=r"ending in \.png, found none"):
        read(tmp_path / "in", suffixes=[".png"])


def python(source):
    return read_table(source, Reading(set()))[0].columns


def test_python_sources_agree():
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
    for source in [COLUMNS, rows, iter(rows), pa.table(COLUMNS), pa.record_batch(COLUMNS)]:
        assert python(source) == COLUMNS
    assert [type(value) for value in python({"id": np.arange(2)})["id"]] == [int, int]


def test_a_data_frame_gives_its_named_index_and_nulls():
    pd = pytest.importorskip("pandas")
    assert python(pd.DataFrame(COLUMNS).set_index("id")) == COLUMNS
    frame = pd.DataFrame({"n": pd.array([2**60 + 1, None]), "text": [None, "a"]})
    assert python(frame) == {"n": [2**60 + 1, None], "text": [None, "a"]}


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ({"id": [1, 2], "text": ["a"]}, InputError, "one length"),
        ({"text": "abc"}, InputError, "list of values for the column 'text'"),
        ([{"text": "a"}, ("b",)], InputError, "row 2: .* found tuple"),
        (None, UsageError, "found NoneType"),
    ],
)
def test_bad_python_sources(source, error, message):
    with pytest.raises(error, match=message):
        python(source)
