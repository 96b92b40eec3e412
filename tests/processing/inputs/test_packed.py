"""Media as bytes in a column, and in tars."""

import gzip
import hashlib
import io
import json
import os
import pickle
import random
import tarfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prefeat as pf
from prefeat.common import fingerprints
from prefeat.processing.inputs import Inputs, archives, load_rows, peek
from prefeat.processing.inputs.formats import columnar

MEDIA = {"columns": ("media",), "suffixes": (".jpg", ".png")}
CONTENTS = [random.Random(i).randbytes(300 + i) for i in range(40)]
HUB = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def hub_table(contents, start=0):
    images = pa.array([{"bytes": content, "path": None} for content in contents], HUB)
    numbers = range(start, start + len(contents))
    return pa.table(
        {"meta": [{"a": n, "b": [n]} for n in numbers], "image": images, "text": [f"t{n}" for n in numbers]}
    )


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix in (".gz", ".tgz") else "w") as tar:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def as_parquet(folder, number, table):
    pq.write_table(table, folder / f"{number}.parquet", row_group_size=7)


def as_saved(folder, number, table):
    with pa.ipc.new_stream(str(folder / f"{number}.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": f"{n}.arrow"} for n in (0, 1)]})
    )
    (folder / "dataset_info.json").write_text("{}")
    (folder / "cache-1234.arrow").write_text("left by a later map")


def as_feather(folder, number, table):
    with pa.ipc.new_file(
        str(folder / f"{number}.feather"), table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        writer.write_table(table)


def as_tar(folder, number, table, ending=".tar"):
    files = []
    for row in table.to_pylist():
        key = f"d.1/{row['text']}"
        files += [
            (f"{key}.{'jpg' if number else 'PNG'}", row["image"]["bytes"]),
            (f"{key}.txt", row["text"].encode()),
        ]
    write_tar(folder / f"{number}{ending}", files)


def as_tgz(folder, number, table):
    as_tar(folder, number, table, ".tar.gz")


def shards(folder, write, contents=CONTENTS):
    half = len(contents) // 2
    write(folder, 0, hub_table(contents[:half]))
    write(folder, 1, hub_table(contents[half:], half))
    return folder


def media(source, **options):
    rows = load_rows(source, **MEDIA | options)
    return [row["media"] for row in rows.take(range(len(rows)))]


@pytest.mark.parametrize("write", [as_parquet, as_saved, as_feather, as_tar, as_tgz])
def test_packed_media_is_read_and_fingerprinted_as_files_are(tmp_path, write, monkeypatch):
    monkeypatch.setattr(archives, "WINDOW_BYTES", 2000)
    monkeypatch.setattr(columnar, "_MAX_BATCH_ROWS", 2)
    rows = load_rows(shards(tmp_path, write), **MEDIA)
    order = random.Random(0).sample(range(40), 40)
    files = pickle.loads(pickle.dumps([row["media"] for row in rows.take(order)]))
    assert [file.read_bytes() for file in files] == [CONTENTS[i] for i in order]
    with files[0].open("rb") as file:
        assert os.pread(file.fileno(), 1000, 0) == file.read() == CONTENTS[order[0]]
    texts = load_rows(tmp_path, columns=("text",))
    assert [row["text"] for row in texts.take(range(40))] == [f"t{n}" for n in range(40)]
    assert texts.keys == rows.keys
    assert len(json.dumps(rows.table())) < sum(map(len, CONTENTS)) / 2
    assert peek(tmp_path, MEDIA["suffixes"]).first_media.read_bytes() == CONTENTS[0]
    (tmp_path / "file").write_bytes(CONTENTS[order[0]])
    assert fingerprints.fingerprint({"media": files[0]}) == fingerprints.fingerprint(
        {"media": tmp_path / "file"}
    )


@pytest.mark.parametrize("write", [as_parquet, as_saved, as_tar, as_tgz])
def test_memory_does_not_grow_with_the_media(tmp_path, write, monkeypatch):
    monkeypatch.setattr(archives, "WINDOW_BYTES", 1 << 20)
    shards(tmp_path, write, [bytes([i]) * (1 << 18) for i in range(128)])
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        files = media(tmp_path)
        assert len(pickle.dumps(files)) < 128 * 200
        assert [file.read_bytes()[-1] for file in files] == list(range(128))
        assert tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before < 16 << 20
    finally:
        tracemalloc.stop()


def test_rows_in_order_open_each_row_group_once(tmp_path, monkeypatch):
    opened, batches = [], columnar._ParquetColumn.batches
    monkeypatch.setattr(
        columnar._ParquetColumn, "batches", lambda self, at: opened.append(at) or batches(self, at)
    )
    monkeypatch.setattr(columnar, "_MAX_BATCH_ROWS", 2)
    as_parquet(tmp_path, 0, hub_table(CONTENTS))
    for file in media(tmp_path):
        assert file.content_sha256() == hashlib.sha256(file.read_bytes()).hexdigest()
    assert opened == list(range(6))


@pytest.mark.parametrize("write", [as_parquet, as_saved, as_tar])
def test_hashes_are_remembered_until_the_shard_changes(tmp_path, write, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_NS", -(10**10))
    old = media(shards(tmp_path, write))
    expected = [hashlib.sha256(content).hexdigest() for content in CONTENTS]
    assert [file.content_sha256() for file in old] == expected
    with monkeypatch.context() as patch:
        patch.setattr(archives.Member, "read_bytes", None)
        assert [file.content_sha256() for file in media(tmp_path)] == expected
    shards(tmp_path, write, [content * 9 for content in CONTENTS])
    for call in (old[0].read_bytes, old[0].content_sha256):
        with pytest.raises(pf.InputError, match="has changed"):
            call()
    assert media(tmp_path)[0].content_sha256() == hashlib.sha256(CONTENTS[0] * 9).hexdigest()


@pytest.mark.parametrize("statistics", [True, False])
def test_a_hub_row_has_bytes_or_names_a_file_or_is_blank(tmp_path, statistics):
    (tmp_path / "b.jpg").write_bytes(b"on its own")
    images = [
        {"bytes": b"a", "path": "a.jpg"},
        {"bytes": None, "path": "b.jpg"},
        None,
        {"bytes": b"c", "path": "a.jpg"},
    ]
    table = pa.table({"img": pa.array(images, HUB), "label": [0, 1, 2, 3]})
    pq.write_table(table, tmp_path / "t.parquet", write_statistics=statistics)
    with pytest.raises(pf.InputError, match="'img' is blank in 1 of 4"):
        load_rows(tmp_path / "t.parquet", **MEDIA)
    for source in [table, table.to_pylist(), table.to_pandas(), tmp_path / "t.parquet"]:
        inputs = Inputs(source, root=tmp_path, skip_invalid=True)
        assert [file.read_bytes() for file in media(inputs)] == [b"a", b"on its own", b"c"]
    assert load_rows(inputs, **MEDIA).table() == {
        "case": ["t.parquet#0", "t.parquet#1", "t.parquet#3"],
        "img": ["a.jpg", "b.jpg", "a.jpg"],
        "label": [0, 1, 3],
    }


def test_bytes_are_values_to_a_teacher_that_does_not_declare_them_files(tmp_path):
    pq.write_table(pa.table({"id": [1], "video": [b"v"], "blob": [b"b"]}), tmp_path / "t.parquet")
    [row] = load_rows(tmp_path / "t.parquet", columns=("media", "blob")).take([0])
    assert (row["media"].read_bytes(), row["media"].suffix, row["blob"]) == (b"v", "", b"b")


def test_a_list_of_pictures_is_no_media_and_no_id(tmp_path):
    table = pa.table({"image": [[{"bytes": b"a", "path": None}]], "text": ["abc"]})
    pq.write_table(table, tmp_path / "t.parquet")
    rows = load_rows(tmp_path / "t.parquet", columns=("text",))
    assert rows.table() == {"case": ["ba7816bf8f01cfea"], "image": ["<bytes>"], "text": ["abc"]}
    with pytest.raises(pf.InputError, match="'image' is not text"):
        media(tmp_path / "t.parquet")


def test_a_saved_data_set_of_several_splits_names_them(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(pf.InputError, match=r"the splits \['train', 'test'\]"):
        load_rows(tmp_path, **MEDIA)


def test_a_tars_samples_have_their_json_class_and_other_files(tmp_path):
    files = [("./a.jpg", b"a"), ("b.png", b"b"), ("a.json", b'{"caption": "A", "id": 7}'), ("a.cls", b"3\n")]
    files += [
        ("a.mask.png", b"m"),
        ("b.mask.png", b"n"),
        ("._a.jpg", b""),
        ("b.json", b"{torn"),
        ("README", b""),
    ]
    path = write_tar(tmp_path / "0.tar", files)
    pq.write_table(pa.table({"url": ["x"]}), tmp_path / "0.parquet")
    rows = load_rows(tmp_path, columns=("media", "mask.png"), files=("mask.png",), suffixes=MEDIA["suffixes"])
    found = [
        (row["case"], row["media"].read_bytes(), row["mask.png"].read_bytes()) for row in rows.take([0, 1])
    ]
    assert found == [("a", b"a", b"m"), ("b", b"b", b"n")]
    table = rows.table()
    assert (table["cls"], table["caption"], table["media"]) == (
        [3, None],
        ["A", None],
        ["0.tar/a.jpg", "0.tar/b.png"],
    )
    write_tar(path, [("a.jpg", b"a"), ("a.png", b"p")])
    with pytest.raises(pf.InputError, match=r"sample 'a': expected one media file, found \['jpg', 'png'\]"):
        media(path)
    assert media(Inputs(path, media_column="png"))[0].read_bytes() == b"p"


def test_tars_that_were_joined_are_read_to_the_end(tmp_path):
    parts = [write_tar(tmp_path / "t.tar", [(f"{name}.jpg", name.encode())]).read_bytes() for name in "ab"]
    (tmp_path / "t.tar").write_bytes(b"".join(parts))
    assert [file.read_bytes() for file in media(tmp_path / "t.tar")] == [b"a", b"b"]


@pytest.mark.parametrize("ending", [".tar", ".tgz"])
@pytest.mark.parametrize("damage", [0, 100, 600, 1024, 1100, 2048, "header"])
def test_a_cut_or_damaged_tar_is_refused(tmp_path, ending, damage):
    whole = write_tar(tmp_path / "whole.tar", [("a.jpg", bytes(300)), ("b.jpg", bytes(300))]).read_bytes()
    content = whole[:1024] + b"?" + whole[1025:] if damage == "header" else whole[:damage]
    (tmp_path / f"t{ending}").write_bytes(content if ending == ".tar" else gzip.compress(content))
    with pytest.raises(pf.InputError, match="cannot be read as a tar"):
        media(tmp_path / f"t{ending}")


class Sizes(pf.Teacher):
    columns, suffixes = MEDIA["columns"], MEDIA["suffixes"]
    stage = pf.Stage("sizes", per="case", fields={"size": pf.Field("case", {}, "int32")})

    def extract(self, batch, records):
        for row, record in zip(batch, records, strict=True):
            record.put("size", len(row["media"].read_bytes()))


def test_the_stores_table_has_whole_arrays_and_no_media(tmp_path):
    arrays = [np.arange(4000, dtype=np.float32).reshape(2, -1) / 7, np.ones((1, 1500), np.float32)]
    pf.build(tmp_path / "store", Sizes(), {"id": ["a", "b"], "image": CONTENTS[:2], "x": arrays}, workers=0)
    table = pf.open(tmp_path / "store").table()
    assert table.row(case="a") == {"case": "a", "image": "#0", "x": arrays[0].tolist()}


def test_a_build_reads_packed_media_and_notices_other_bytes(tmp_path):
    (data := tmp_path / "data").mkdir()
    pf.build(tmp_path / "store", Sizes(), shards(data, as_parquet), workers=0)
    assert pf.open(tmp_path / "store")["size"].at(case="1.parquet#3").numpy() == len(CONTENTS[23])
    assert pf.build(tmp_path / "store", Sizes(), shards(data, as_parquet), workers=0).built == 0
    with pytest.raises(pf.StaleError, match=r"1 record"):
        pf.build(tmp_path / "store", Sizes(), shards(data, as_parquet, [*CONTENTS[:-1], b"new"]), workers=0)
