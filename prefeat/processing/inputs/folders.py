"""The files below a folder or matching a pattern, and a table of them with their captions and classes."""

from __future__ import annotations

import glob
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from prefeat.common.errors import InputError
from prefeat.processing.inputs.lines import caption_text, input_errors
from prefeat.processing.inputs.raw import Part, Places, RawTable, Reading
from prefeat.processing.inputs.vectors import to_column
from prefeat.store import is_store

# What lies beside media under the same name, and is no media itself.
_COMPANIONS = {".txt", ".caption", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".tar", ".md"}
_COMPANIONS |= {".npy", ".npz", ".pt", ".safetensors", ".xml", ".yaml", ".srt", ".vtt", ".gz", ".zst", ""}


def list_files(folder: str | os.PathLike[str]) -> list[str]:
    """The sorted paths from `folder`, with forward slashes. Hidden files and stores are passed over."""
    if is_store(str(folder)):
        raise InputError(f"{folder}: expected a folder of inputs, found a store. Check the arguments' order.")
    with input_errors(folder):
        names = sorted(_walk(str(folder), "", frozenset()))
    if not names:
        raise InputError(f"{folder}: expected files, found none. Hidden files are skipped.")
    return names


def _walk(folder: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back to a folder above.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif not is_store(entry.path):  # A rerun would take a store among its inputs for more inputs.
                yield from _walk(entry.path, f"{prefix}{entry.name}/", parents | {real})


def match_files(pattern: Path) -> tuple[Path, list[str]]:
    """The folder that a pattern starts from, and the sorted paths from there of the files that match."""
    folder = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)) or parent.is_dir())
    found = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)

    @cache
    def in_store(parent: str) -> bool:
        return bool(parent) and (is_store(str(folder / parent)) or in_store(os.path.dirname(parent)))

    names = sorted({x for x in found if not os.path.isdir(folder / x) and not in_store(os.path.dirname(x))})
    if not names:
        raise InputError(f"{pattern}: expected files that match, found none.")
    return folder, names


def ending(name: str) -> str:
    stem, _, last = name.rpartition("/")[2].rpartition(".")
    return f".{last.lower()}" if stem else ""


def count_endings(names: Iterable[str]) -> str:
    counts = Counter(map(ending, names)).most_common()
    return ", ".join(f"{count:,} {end or 'with no ending'}" for end, count in counts)


def find_captions(names: Sequence[str]) -> dict[str, str]:
    """For each file that has one, the NAME.txt or NAME.ENDING.txt beside it."""
    texts = {unicodedata.normalize("NFC", name[:-4]): name for name in names if name[-4:].lower() == ".txt"}
    found = {}
    for name in names if texts else ():
        if (end := ending(name)) not in _COMPANIONS:
            usual = unicodedata.normalize("NFC", name)
            if text := texts.get(usual) or texts.get(usual[: -len(end)]):
                found[name] = text
    return found


def captions_beside(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """The same for files that were not found by listing their folder."""
    texts = {f"{stem}.txt" for name in names for stem in (name, os.path.splitext(name)[0])}
    return find_captions([*names, *(text for text in texts if os.path.isfile(os.path.join(folder, text)))])


def files_table(folder: Path, names: list[str], captions: dict[str, str], reading: Reading) -> RawTable:
    columns = {reading.bare_files: to_column(names)}
    if any(name in captions for name in names):
        texts = [_caption(folder, captions[name]) if name in captions else None for name in names]
        columns.setdefault("caption", to_column(texts))
    if any("/" in name for name in names):
        parents = [name.rpartition("/")[0].rpartition("/")[2] or None for name in names]
        columns.setdefault("class", to_column(parents))
    places = Places([Part(len(names), "file", columns[reading.bare_files])])
    roles, added = {"id": reading.bare_files}, set(columns) - {reading.bare_files}
    return RawTable(str(folder), columns, places, is_folder=True, roles=roles, added=added)


def _caption(folder: Path, name: str) -> str | None:
    """None if it cannot be read, which blocks only a teacher that reads it."""
    try:
        with open(f"{folder}/{name}", "rb", buffering=0) as file:
            return caption_text(file.read())
    except OSError:
        return None
