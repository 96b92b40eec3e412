"""Read any source as one table: a file, a folder or pattern of media or of shards, or Python rows."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from prefeat.common.errors import InputError
from prefeat.processing.inputs import folders
from prefeat.processing.inputs.archives import ENTRY
from prefeat.processing.inputs.formats.columnar import read_arrow, read_parquet
from prefeat.processing.inputs.formats.delimited import read_delimited
from prefeat.processing.inputs.formats.python import read_python
from prefeat.processing.inputs.formats.tars import read_tar
from prefeat.processing.inputs.formats.texts import read_json, read_jsonl, read_lines
from prefeat.processing.inputs.lines import CODECS, input_errors
from prefeat.processing.inputs.raw import HEAD_ROWS, Places, RawTable, Reading
from prefeat.processing.inputs.vectors import stacked

# Where a folder has several kinds, the first is its data: beside tars, Parquet files only describe them.
_READERS: dict[str, Callable[[Path, str, Reading], RawTable]] = {
    ".tar": read_tar,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".jsonl": read_jsonl,
    ".csv": partial(read_delimited, usual=","),
    ".tsv": partial(read_delimited, usual="\t"),
    ".json": read_json,
    ".txt": read_lines,
}
_ALIASES = {".tgz": ".tar", ".pq": ".parquet", ".feather": ".arrow", ".ndjson": ".jsonl"}


def read_table(source: Any, reading: Reading) -> tuple[RawTable, Path]:
    """The table, and the folder that its relative file names start from."""
    if not isinstance(source, str | os.PathLike):
        table, root = read_python(source, reading), Path()
    elif not os.fspath(source):
        raise InputError("Expected the path of the inputs, found an empty string.")
    else:
        with input_errors(source):
            table, root = _read_path(Path(os.path.expanduser(source)), reading)
    for name, column in table.arrays.items():
        if not isinstance(column, list) and column.type == ENTRY:
            table.packed[name], table.arrays[name] = column, reading.archives.names(column)
    return table, root


def _kind(name: str) -> str | None:
    end = folders.ending(name)
    if end in CODECS and end not in _ALIASES:
        end = folders.ending(name[: -len(end)])
    end = _ALIASES.get(end, end)
    return end if end in _READERS else None


def _read_path(path: Path, reading: Reading) -> tuple[RawTable, Path]:
    if path.is_dir():
        if shards := _saved_shards(path):
            return _read_shards(path, path, shards, reading), path
        names = folders.list_files(path)
        return _read_folder(path, names, folders.find_captions(names), reading), path
    if glob.has_magic(str(path)) and not path.exists():
        folder, names = folders.match_files(path)
        if all(map(_kind, names)):
            return _read_shards(path, folder, _of_one_kind(path, names, _READERS, reading), reading), folder
        return _read_folder(folder, names, folders.captions_beside(folder, names), reading), folder
    path.stat()  # A mistyped folder is reported as missing, not as an unknown format.
    if kind := _kind(path.name):
        return _READERS[kind](path, path.name, reading), path.parent
    if folders.ending(path.name) in reading.suffixes:
        captions = folders.captions_beside(path.parent, [path.name])
        return folders.files_table(path.parent, [path.name], captions, reading), path.parent
    raise InputError(
        f"{path}: expected a folder, or a .csv, .tsv, .jsonl, .json, .parquet, .arrow, .tar or .txt file. "
        "Save the table in one of these formats, under that ending."
    )


def _saved_shards(folder: Path) -> list[str]:
    """The files of a data set that `save_to_disk` wrote. Others may lie beside them, from a later `map`."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if len(splits) == 1:
                return [f"{splits[0]}/{name}" for name in _saved_shards(folder / splits[0])]
            raise InputError(
                f"{folder}: has the splits {splits}. Give the folder of one: {folder / splits[0]}"
            )
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return [
                file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]
            ]
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise InputError(
            f"{folder}: cannot be read as a saved data set ({error!r}). Save it again."
        ) from error
    return []


def _read_folder(folder: Path, names: list[str], captions: dict[str, str], reading: Reading) -> RawTable:
    """Its media, or else its shards."""
    if reading.suffixes:
        media = [name for name in names if name.lower().endswith(reading.suffixes)]
    elif reading.any_file:
        texts = set(captions.values()) if reading.needs_text else set()
        media = [name for name in names if name not in texts]
    else:
        endings = set(map(folders.ending, captions))
        media = [name for name in names if folders.ending(name) in endings] if endings else []
    if media:
        if len(media) < len(names):
            _note_others(folder, names, {*media, *(captions[x] for x in media if x in captions)}, reading)
        return folders.files_table(folder, _head(media) if reading.head else media, captions, reading)
    if shards := _of_one_kind(folder, names, [kind for kind in _READERS if kind != ".txt"], reading):
        return _read_shards(folder, folder, shards, reading)
    if reading.suffixes:
        found = ", ".join(sorted(set(map(folders.ending, names)) - {""})[:8]) or "no endings"
        raise InputError(
            f"{folder}: expected files ending in {', '.join(reading.suffixes)}, found none. "
            f"It has {found}: check the teacher's kind, which --frames makes video."
        )
    return folders.files_table(folder, names, {}, reading)


def _head(names: list[str]) -> list[str]:
    """The first, and one of each ending."""
    return sorted({*names[:HEAD_ROWS], *{folders.ending(name): name for name in names}.values()})


def _of_one_kind(source: Path, names: list[str], kinds: Collection[str], reading: Reading) -> list[str]:
    found = list(map(_kind, names))
    best = next((kind for kind in kinds if kind in found), "")
    if shards := [name for name, kind in zip(names, found, strict=True) if kind == best]:
        _note_others(source, names, set(shards), reading)
    return shards


def _note_others(source: Path, names: list[str], used: set[str], reading: Reading) -> None:
    if others := [name for name in names if name not in used]:
        reading.notes.append(
            f"{source}: passed over {len(others):,} file(s): {folders.count_endings(others)}."
        )


def _read_shards(source: Path, folder: Path, names: list[str], reading: Reading) -> RawTable:
    """One table, with a column that says which shard each row is from."""
    tables = {}
    for name in names:
        with input_errors(folder / name):
            if table := _READERS[_kind(name) or ".arrow"](folder / name, name, reading):
                tables[name] = table
        if tables and reading.head:
            break
    counts = list(map(len, tables.values()))
    whole = RawTable(
        str(source),
        stacked([table.arrays for table in tables.values()], counts),
        Places([replace(table.places.parts[0], shard=name) for name, table in tables.items()]),
        next((table.header_line for table in tables.values()), None),
        roles={role: name for table in tables.values() for role, name in table.roles.items()},
        repeated={name for table in tables.values() for name in table.repeated},
    )
    shards = [name.encode(errors="backslashreplace").decode() for name in tables]
    numbers = np.repeat(np.arange(len(shards), dtype=np.int32), counts)
    if tables and not whole.matches(["shard"]):
        whole.arrays["shard"] = pa.chunked_array([pa.DictionaryArray.from_arrays(numbers, shards)])
        whole.added.add("shard")
    if len(names) > 1:
        reading.notes.append(f"{source}: read {len(names):,} shards, from {names[0]} to {names[-1]}.")
    return whole
