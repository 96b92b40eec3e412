"""Find the files that a table names."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from prefeat.processing.inputs.vectors import Vector, hashes, joined, runs, vector

LIST_FOLDER_FROM_NAMES = 64


def find_files(names: Vector, root: Path) -> Vector:
    """Each name as the file system spells it, or null if there is no such file."""
    # One listing replaces a call for each file, which on a shared file system is a round trip each.
    folders = Counter(name[: name.rfind("/") + 1] for name in chain.from_iterable(runs(names)) if name)
    large = (folder for folder, count in folders.items() if count >= LIST_FOLDER_FROM_NAMES)
    listed = np.sort(hashes(chain([""], (name for folder in large for name in _files_in(root, folder)))))
    finder = _Finder(str(root))
    parts: list[Vector] = []
    for run in runs(names):
        found = hashes(run)
        unlisted = listed.take(np.searchsorted(listed, found), mode="clip") != found
        spelled = list(run)
        for index in np.flatnonzero(unlisted).tolist():
            spelled[index] = run[index] and finder.find(run[index])
        start = sum(map(len, parts))
        parts.append(names[start : start + len(run)] if spelled == run else vector(spelled, names.type))
    return joined(parts)


def _files_in(root: Path, folder: str) -> Iterator[str]:
    # Files can be opened in a folder that may not be listed.
    with suppress(OSError, ValueError), os.scandir(os.path.join(root, folder)) as entries:
        yield from (folder + entry.name for entry in entries if entry.is_file())


class _Finder:
    """Windows writes backslashes, and macOS may keep an accent apart from its letter (NFD)."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._spellings = cache(self._list)

    def find(self, name: str) -> str | None:
        """The file system has the last word, since some ignore letter case."""
        if os.path.isfile(os.path.join(self._root, name)):
            return name
        parts: list[str] = []
        for part in name.replace("\\", "/").split("/"):
            if not part.isascii():
                found = self._spellings("/".join([*parts, ""])).get(unicodedata.normalize("NFC", part), [])
                part = found[0] if len(found) == 1 else part
            parts.append(part)
        other = "/".join(parts)
        return other if other != name and os.path.isfile(os.path.join(self._root, other)) else None

    def _list(self, folder: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        with suppress(OSError, ValueError):
            for name in os.listdir(os.path.join(self._root, folder)):
                if not name.isascii():
                    found.setdefault(unicodedata.normalize("NFC", name), []).append(name)
        return found
