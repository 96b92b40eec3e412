"""What a reader is asked for, and the table that it gives, with where each row came from."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from prefeat.common.errors import InputError
from prefeat.processing.inputs.archives import Archives
from prefeat.processing.inputs.lines import Report, refuse
from prefeat.processing.inputs.vectors import Column, Vector, as_list, values_at

Columns = dict[str, list[Any]]

HEAD_ROWS = 100


def loose(name: str) -> str:
    """A column's name without letter case and separators, so that `Sample ID` matches `sample_id`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclass
class Reading:
    """One reading of a source: what the teacher and the options ask for, and what the readers add."""

    known: set[str]
    """Loose names of columns that are expected, by which a header is told from a title above it."""
    bare: str = "text"
    """The column that a list of strings fills."""
    bare_files: str = "media"
    """The column that a folder's files fill."""
    suffixes: tuple[str, ...] = ()
    whole: set[str] = field(default_factory=set)
    """Loose names of columns that are read as values, even if they hold bytes."""
    any_file: bool = False
    """Without `suffixes`, every file of a folder is a row."""
    needs_media: bool = False
    needs_text: bool = False
    quotes: bool | None = None
    skip_invalid: bool = False
    head: bool = False
    """The first rows will do."""

    notes: list[str] = field(default_factory=list)
    invalid: list[str] = field(default_factory=list)
    """The lines that were skipped because they could not be parsed."""
    archives: Archives = field(default_factory=Archives)

    def report(self, path: Any) -> Report:
        if self.skip_invalid:
            return lambda number, fault: self.invalid.append(f"{path}, line {number}: {fault}")
        return refuse(path)


@dataclass(frozen=True)
class Part:
    """The rows that came from one file or folder."""

    count: int
    unit: str = "row"
    marks: Column | None = None
    """Each row's line, file or key. Without them, rows count from 1."""
    shard: str = ""


@dataclass(frozen=True)
class Places:
    parts: Sequence[Part]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(part.count for part in self.parts)]

    def __getitem__(self, index: int) -> str:
        """A row's place as an editor shows it."""
        number = bisect_right(self._starts, index) - 1
        part, row = self.parts[number], int(index) - self._starts[number]
        mark = row + 1 if part.marks is None else values_at(part.marks, [row])[0]
        return f"{part.shard}, {part.unit} {mark!r}".removeprefix(", ")


@dataclass
class RawTable:
    """Columns of equal length under their cleaned names. No value's type depends on another row."""

    name: str
    arrays: dict[str, Column]
    places: Places
    header_line: int | None = None
    """Set for CSV and TSV alone. There a bare empty cell is null, and a quoted one is the empty text."""
    is_folder: bool = False
    roles: dict[str, str] = field(default_factory=dict)
    """The columns of ids, media and texts, where the format itself says which they are."""
    repeated: set[str] = field(default_factory=set)
    """Names that several columns had. The later ones are numbered."""
    added: set[str] = field(default_factory=set)
    """Columns that say where a row lies. They are no keys unless an option names them."""
    packed: dict[str, Vector] = field(default_factory=dict)
    """Where the files of a column lie, if not on their own. Their names are in `arrays`."""

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    def values(self, name: str) -> Column:
        """A column as users get it, in which every cell of a CSV is text."""
        column = self.arrays[name]
        return column.fill_null("") if self.header_line and not isinstance(column, list) else column

    @property
    def columns(self) -> Columns:
        return {name: as_list(self.values(name)) for name in self.arrays}

    def matches(self, names: Iterable[str]) -> list[str]:
        wanted = set(map(loose, names))
        return [name for name in self.arrays if loose(name) in wanted]

    def column(self, name: str) -> str:
        found = [name] if name in self.arrays else self.matches([name])
        if len(found) != 1:
            raise self.error(f"expected one column named {name!r}", "Add it, or correct the name.")
        if found[0] in self.repeated:
            raise self.error(f"more than one column is named {found[0]!r}", "Rename or remove one.")
        return found[0]

    def error(self, problem: str, advice: str) -> InputError:
        if self.is_folder:
            return InputError(
                f"{self.name}: {problem}, but a folder gives only files, their class, and their captions "
                "from NAME.txt. Use a table."
            )
        found = f"found {[name[:40] for name in self.arrays][:30]}"
        if self.header_line is not None:
            found += f" on line {self.header_line}"
            advice += " If that line is not the header, put the header first."
        return InputError(f"{self.name}: {problem}; {found}. {advice}")


def named_table(source: Any, names: Iterable[object], columns: Iterable[Column], part: Part) -> RawTable:
    """Clean the names. Two that differ only in letter case, such as `T` and `t`, keep it."""
    tidy = [" ".join(str(name).split()) or f"column {i}" for i, name in enumerate(names, 1)]
    spellings = Counter(name.lower() for name in set(tidy))
    table = RawTable(str(source), {}, Places([part]))
    for number, (name, column) in enumerate(zip(tidy, columns, strict=True), 1):
        name = name.encode(errors="backslashreplace").decode()
        name = name if spellings[name.lower()] > 1 else name.lower()
        if name in table.arrays:
            table.repeated.add(name)
            name += f" ({number})"
        table.arrays[name] = column
    return table
