"""A source's rows as plain columns, with where each row came from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from prefeat.common.errors import InputError

Columns = dict[str, list[Any]]


@dataclass(frozen=True)
class RawTable:
    """Columns of equal length under their cleaned names. No value's type depends on another row."""

    name: str
    columns: Columns
    lines: Sequence[int] | None = None
    """The line on which each row starts, if the source is a text file."""
    header_line: int | None = None
    """Set for CSV and TSV alone."""
    is_folder: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def place(self, index: int) -> str:
        """A row's place as an editor shows it, counted from 1. A folder's row is its file."""
        if self.is_folder:
            return f"file {next(iter(self.columns.values()))[index]!r}"
        return f"row {index + 1}" if self.lines is None else f"line {self.lines[index]}"

    def matches(self, names: Iterable[str]) -> list[str]:
        wanted = set(map(loose, names))
        return [name for name in self.columns if loose(name) in wanted]

    def column(self, name: str) -> str:
        found = [name] if name in self.columns else self.matches([name])
        if len(found) != 1:
            raise self.error(f"expected one column named {name!r}", "Add it, or correct the name.")
        return found[0]

    def error(self, problem: str, advice: str) -> InputError:
        if self.is_folder:
            return InputError(f"{self.name}: {problem}, but a folder gives only files. Use a table.")
        found = f"found {[name[:40] for name in self.columns][:30]}"
        if self.header_line is not None:
            found += f" on line {self.header_line}"
            advice += " If that line is not the header, put the header first."
        return InputError(f"{self.name}: {problem}; {found}. {advice}")


def loose(name: str) -> str:
    """A column's name without letter case and separators, so that `Sample ID` matches `sample_id`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def named(source: str, names: Iterable[object], values: Iterable[list[Any]]) -> Columns:
    """Clean the names. Two that differ only in letter case, such as `T` and `t`, keep it."""
    tidy = [" ".join(str(name).split()) or f"column {i}" for i, name in enumerate(names, 1)]
    if repeated := [name for name, count in Counter(tidy).items() if count > 1]:
        raise InputError(f"{source}: more than one column is named {repeated[0]!r}. Rename or remove one.")
    counts = Counter(name.lower() for name in tidy)
    cleaned = [name.lower() if counts[name.lower()] == 1 else name for name in tidy]
    return dict(zip(cleaned, values, strict=True))


def transpose(source: str, rows: Iterator[Mapping[str, Any]]) -> Columns:
    """Columns from dicts, a few thousand at a time. A key that a row lacks is None."""
    columns: Columns = {}
    count = 0
    while part := list(islice(rows, 4096)):
        for name in dict.fromkeys(chain.from_iterable(part)):
            if name not in columns:
                columns[name] = [None] * count
        for name, values in columns.items():
            values += [row.get(name) for row in part]
        count += len(part)
    return named(source, columns, columns.values())
