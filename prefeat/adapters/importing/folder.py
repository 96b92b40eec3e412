"""A folder that is being imported: its files, the headers of their tensors, and its manifests' lines."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefeat.adapters.importing.patterns import Pattern
from prefeat.adapters.importing.plan import ImportReport
from prefeat.adapters.importing.sources import SourceFile, Span, list_tensors, reading
from prefeat.common.errors import InputError
from prefeat.common.threads import default_threads, map_in_threads
from prefeat.processing.inputs.tables import BOM, is_unicode, read_path

TENSOR_SUFFIXES = (".safetensors", ".npy")

_LEFTOVER = re.compile(r"\.tmp\.[0-9]+$")
_FILES_PER_TASK = 256
_MAX_BRACES = 1000
_DECODER = json.JSONDecoder()

Tensors = dict[str, Span] | InputError
"""A file's tensors, or why it has none."""


@dataclass(frozen=True)
class Options:
    """What `import_files` was told about its source."""

    pattern: Sequence[str] = ()
    tensors: Sequence[str] = ()
    per: Sequence[str] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    stage: str | None = None
    cases: str | os.PathLike[str] | None = None
    labels: str | None = None
    drop_batch_axis: bool = False
    allow_missing: bool = False
    allow_nonfinite: bool = False


class Folder:
    """Files are known by their paths from the root, with forward slashes. Hidden ones are passed over."""

    def __init__(self, root: Path, report: ImportReport) -> None:
        self.root, self.report = root, report
        self.files: dict[str, None] = {}
        self._used: set[str] = set()
        self._earlier_roots: set[str] = set()
        for name in read_path(root, known=(), bare="file", suffixes=()).columns["file"]:
            if _LEFTOVER.search(name):
                report.notes.append(f"{name} is left over from a write that never ended")
            elif not is_unicode(name):
                report.problems.append(f"the name of {name!a} is not UTF-8")
            else:
                self.files[name] = None

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def matching(self, pattern: Pattern) -> dict[str, dict[str, Any]]:
        """The labels in the name of each file that fits the pattern."""
        found = {name: labels for name in self.files if (labels := pattern.match(name)) is not None}
        self._used.update(found)
        return found

    def take_unused(self) -> list[str]:
        """The files of tensors that no pattern or line has named, and no earlier call has given."""
        unused = [x for x in self.files if x not in self._used and x.lower().endswith(TENSOR_SUFFIXES)]
        self._used.update(unused)
        return unused

    def require(self, pattern: Pattern) -> dict[str, dict[str, Any]]:
        if not (found := self.matching(pattern)):
            some = ", ".join(list(self.files)[:3])
            raise InputError(
                f"no file of {self.root} is named like {pattern.text}. It has files such as {some}"
            )
        return found

    def find(self, written: str) -> str | None:
        """The file that a manifest names, perhaps by where the folder once lay. Never one outside it."""
        tails = endings(written)
        if (name := next((tail for tail in tails if tail in self.files), None)) is None:
            return None
        if (root := tails[0].removesuffix(name)) and root not in self._earlier_roots:
            self._earlier_roots.add(root)
            self.report.notes.append(f"paths like {written!r} are taken to mean this folder's {name!r}")
        self._used.add(name)
        return name

    def scan(self, names: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
        """Each file's tensors, in the order given."""
        runs = (names[start : start + _FILES_PER_TASK] for start in range(0, len(names), _FILES_PER_TASK))
        for found in map_in_threads("scan", self._scan, runs, default_threads()):
            yield from found

    def _scan(self, names: Sequence[str]) -> list[tuple[str, Tensors]]:
        return [(name, self._tensors(name)) for name in names]

    def _tensors(self, name: str) -> Tensors:
        try:
            return list_tensors(self.path(name))
        except InputError as error:
            return InputError(str(error))  # without the traceback, which would hold the file's frames

    def lines(self, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The place and the object of each line of a manifest. A torn one is reported, and the rest go on."""
        path = SourceFile.at(self.path(name)).path
        with reading(path), open(path, encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if not (text := line.removeprefix(BOM).strip()):
                    continue
                where = f"{name}, line {number}"
                start, row = _last_object(text) if is_unicode(text) else (0, None)
                if start or row is None:
                    self.report.problems.append(f"{where} is torn, or {_fault(text[: start or None])}")
                if row is not None:
                    yield where, row


def _fault(text: str) -> str:
    try:
        json.loads(text)
        cause = ""
    except (RecursionError, ValueError) as error:
        cause = f" ({error.msg}: character {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
    return f"not {'a JSON object' if is_unicode(text) else 'UTF-8'}{cause}: {text[:60]!a}"


def _last_object(text: str) -> tuple[int, dict[str, Any] | None]:
    """The object that ends a line, and its start: a restarted writer appends right after a torn line."""
    if text[0] not in "{\0":  # a power loss leaves zeros; anything else may be a line that was commented out
        return 0, None
    for brace in itertools.islice(re.finditer(r"\{", text), _MAX_BRACES):
        with suppress(RecursionError, ValueError):
            row, end = _DECODER.raw_decode(text, brace.start())
            if end == len(text):
                return brace.start(), row
    return 0, None


def endings(written: str) -> list[str]:
    """A path with none, one and more of its leading folders taken off."""
    parts = [part for part in re.split(r"[/\\]", written) if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))]
