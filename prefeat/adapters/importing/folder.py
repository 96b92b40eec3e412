"""A folder that is being imported: its files, the headers of their tensors, and its manifests' lines."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prefeat.adapters.importing.patterns import Pattern
from prefeat.adapters.importing.plan import ImportReport
from prefeat.adapters.importing.sources import SourceFile, Span, list_tensors, reading
from prefeat.common.errors import InputError
from prefeat.common.threads import default_threads, map_in_threads
from prefeat.common.turns import Turns
from prefeat.processing.inputs.folders import list_files
from prefeat.processing.inputs.lines import is_unicode, json_lines
from prefeat.store.schema import Label

TENSOR_SUFFIXES = (".safetensors", ".npy")

_LEFTOVER = re.compile(r"\.tmp\.[0-9]+$")
_FILES_PER_TASK = 256

Tensors = dict[str, Span] | InputError
"""A file's tensors, or why it has none."""


class Folder:
    """Files are known by their paths from the root, with forward slashes. Hidden ones are passed over."""

    def __init__(self, root: Path, report: ImportReport, stored: Mapping[str, Sequence[Label]]) -> None:
        self.root, self.report, self.stored = root, report, stored
        """`stored` has the dimensions of an earlier import's store."""
        self.files: dict[str, None] = {}
        self._used: set[str] = set()
        self._is_earlier_root = {"": True}
        for name in list_files(root):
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
        if (root := tails[0].removesuffix(name)) not in self._is_earlier_root:
            # In a folder that the source has, the file is missing, and its namesake is another one.
            self._is_earlier_root[root] = not any(file.startswith(root) for file in self.files)
            if self._is_earlier_root[root]:
                self.report.notes.append(f"paths like {written!r} are taken to mean this folder's {name!r}")
        if not self._is_earlier_root[root]:
            return None
        self._used.add(name)
        return name

    def scan(self, names: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
        """Each file's tensors, in the order given."""
        runs = (names[start : start + _FILES_PER_TASK] for start in range(0, len(names), _FILES_PER_TASK))
        turns = Turns()

        def scan(run: Sequence[str]) -> list[Tensors]:
            with turns.take():
                return list(map(self._tensors, run))

        found = map_in_threads("scan", scan, runs, default_threads())
        return zip(names, itertools.chain.from_iterable(found), strict=True)

    def _tensors(self, name: str) -> Tensors:
        try:
            return list_tensors(self.path(name))
        except InputError as error:
            return InputError(str(error))  # without the traceback, which would hold the file's frames

    def lines(self, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The place and the object of each line of a manifest. A torn one is reported, and the rest go on."""

        def torn(number: int, fault: str) -> None:
            self.report.problems.append(f"{name}, line {number} is torn or damaged: {fault}")

        with reading(path := SourceFile.at(self.path(name)).path):
            for number, row in json_lines(Path(path), torn):
                yield f"{name}, line {number}", row


def endings(written: str) -> list[str]:
    """A path with none, one and more of its leading folders taken off."""
    parts = [part for part in re.split(r"[/\\]", written) if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))]
