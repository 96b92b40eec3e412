"""Turn what users have (a folder, a table, Python rows) into checked rows with keys."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.inputs.checks import checked_keys
from prefeat.processing.inputs.columns import USUAL_NAMES, Choice
from prefeat.processing.inputs.raw import Columns, RawTable
from prefeat.processing.inputs.tables import read_path, read_python
from prefeat.processing.inputs.values import has_paths, json_column, tidy_names


@dataclass(frozen=True, eq=False)
class Inputs:
    """Where a build's rows come from. Nothing is read until they are needed.

    Args:
        source: The path of a folder or of a CSV, TSV, JSONL, Parquet or text file; an iterable of dicts,
            strings or paths; a dict of columns; or a pyarrow or pandas table.
        id_column: The column of ids, if its name is not a usual one.
        media_column: The column of file names, likewise.
        text_column: The column of texts, likewise.
        root: Where relative file names start: by default the table's folder, or the current folder for
            rows from Python.

    Example:
        pf.Inputs("clips.csv", text_column="long_caption", root="videos")
    """

    source: Any = field(repr=False)
    _: KW_ONLY
    id_column: str | None = None
    media_column: str | None = None
    text_column: str | None = None
    root: str | os.PathLike[str] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Checked inputs in the source's order. Lists are shared, not copied: don't change them."""

    keys: Columns
    """Each row's label on each key dimension: all ints or all strings. No two rows agree on all of them."""
    roles: dict[str, str]
    """The names in `table()` of the `media` and `text` columns, for those that the table has."""
    files: tuple[str, ...]
    """The declared columns that `take` gives as paths."""
    root: Path
    """The absolute folder that relative file names start from."""
    _declared: Columns
    _kept: Columns
    _source: RawTable

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        """A new dict for each index: the key dimensions and the declared columns, files as absolute paths."""
        columns = {**self._declared, **self.keys}
        order = [*self.keys, *self._declared]
        rows = [{name: columns[name][index] for name in order} for index in indices]
        for row in rows:
            row.update({name: self.root / row[name] for name in self.files})
        return rows

    def table(self) -> Columns:
        """Every column as JSON values, the key dimensions first. File names are as written."""
        return {**self.keys, **{name: json_column(values) for name, values in self._kept.items()}}

    def where(self, index: int) -> str:
        """A row's place for a message, such as "clips.csv, line 12"."""
        return f"{self._source.name}, {self._source.place(index)}"


def load_rows(
    inputs: Any,
    *,
    per: Sequence[str] = ("case",),
    columns: Sequence[str] = (),
    files: Sequence[str] = (),
    suffixes: Sequence[str] = (),
    check_files: bool = True,
) -> Rows:
    """Read and check an `Inputs`, or a source for one. `columns`, `files` and `suffixes` are a teacher's.

    The id labels `per[0]`. Another of `per` is a key only if the table has a column of its name.
    One `InputError` lists the faults in the keys and in `columns`; other columns may hold anything.
    """
    inputs = inputs if isinstance(inputs, Inputs) else Inputs(inputs)
    _check_declaration(per, columns, files, suffixes)
    table, root = _read(inputs, per, columns, files, suffixes)
    options = {"id": inputs.id_column, "media": inputs.media_column, "text": inputs.text_column}
    choice = Choice(table, options, per, columns)
    declared = {name: table.columns[source] for name, source in choice.declared.items()}
    named = tuple(name for name in declared if name in (*files, "media") or has_paths(declared[name]))
    if clash := [name for name in named if name in per]:
        raise UsageError(f"{clash[0]!r} is both a dimension and a file column. Rename the dimension.")
    for source in {*choice.keys.values(), *(choice.declared[name] for name in named)} - {choice.hashed}:
        tidy_names(table, source)
    keys = checked_keys(table, choice, named, root if check_files else None)
    kept, roles = choice.kept()
    return Rows(keys, roles, named, root, declared, kept, table)


def _check_declaration(*lists: Sequence[str]) -> None:
    per, columns, files, _ = lists
    if strings := [names for names in lists if isinstance(names, str)]:
        raise UsageError(f"Expected a sequence of names, found {strings[0]!r}. Write ({strings[0]!r},).")
    if not per:
        raise UsageError("Expected at least one `per` dimension for the rows to label, found none.")
    if undeclared := [name for name in files if name not in columns]:
        raise UsageError(f"`files` names {undeclared}, which `columns` lacks. Add them to `columns`.")


def _read(
    inputs: Inputs, per: Sequence[str], columns: Sequence[str], files: Sequence[str], suffixes: Sequence[str]
) -> tuple[RawTable, Path]:
    read = [name for name in columns if name not in per] or [name for name in columns if name == per[0]]
    bare = read[0] if len(read) == 1 else "text"
    bare_paths = "media" if bare == "text" else bare
    if isinstance(inputs.source, str | os.PathLike):
        if not os.fspath(inputs.source):
            raise InputError("Expected the path of the inputs, found an empty string.")
        path = Path(os.path.expanduser(inputs.source))
        is_folder = os.path.isdir(path)
        options = [inputs.id_column, inputs.media_column, inputs.text_column]
        known = [*filter(None, options), *per, f"{per[0]}_id", *columns]
        known += [name for names in USUAL_NAMES.values() for name in names]
        if is_folder or path.suffix.lower() != ".txt":
            bare = files[0] if files and "media" not in columns else "media"
        table = read_path(path, known=known, bare=bare, suffixes=suffixes)
        root = path if is_folder else path.parent
    else:
        table, root = read_python(inputs.source, bare=bare, bare_paths=bare_paths), Path()
    if not table:
        raise InputError(f"{table.name}: expected at least one row, found none.")
    if inputs.root is not None:
        if table.is_folder:
            raise UsageError(f"{table.name}: `root` is for the file names in a table. Leave it out.")
        root = Path(os.path.expanduser(inputs.root))
    return table, root.absolute()
