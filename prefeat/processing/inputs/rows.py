"""Turn what users have (a folder, a table, shards, Python rows) into checked rows with keys."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.common.arrays import Array
from prefeat.common.errors import InputError, UsageError
from prefeat.common.packed import PackedFile
from prefeat.processing.inputs import ids
from prefeat.processing.inputs.archives import Archives
from prefeat.processing.inputs.checks import Checks, paragraph
from prefeat.processing.inputs.columns import CONTENTS, ROLES, USUAL_NAMES, Choice, Options, candidates
from prefeat.processing.inputs.folders import ending
from prefeat.processing.inputs.raw import Columns, Places, RawTable, Reading, loose
from prefeat.processing.inputs.tables import read_table
from prefeat.processing.inputs.values import has_lists, has_paths, json_list, kept_column, tidy_names
from prefeat.processing.inputs.vectors import (
    Column,
    Vector,
    as_list,
    filtered,
    is_text,
    repeats,
    values_at,
    where,
    without,
)

_FAULTS_SHOWN = 5
_SKIPPED_SHOWN = 20


@dataclass(frozen=True, eq=False)
class Inputs:
    """Where a build's rows come from. No file is read until they are needed.

    Args:
        source: The path of a table, a tar, a saved data set, or a folder or pattern of media or shards; an
            iterable of dicts, strings or paths; a dict of columns; or a pyarrow or pandas table.
        id_column: The column of ids, if its name is not a usual one.
        media_column: The column of file names or of the files' bytes, likewise.
        text_column: The column of texts, likewise.
        messages_column: The column of chats, likewise.
        root: Where relative file names start: by default the table's folder, or the current folder for
            rows from Python.
        skip_invalid: Go on past blank, repeated and broken rows and missing files, and list them.
        quotes: Whether quotes in a CSV or TSV enclose cells, or are text. By default the file tells.

    Example:
        pf.Inputs("clips.csv", text_column="long_caption", root="videos")
    """

    source: Any = field(repr=False)
    _: KW_ONLY
    id_column: str | None = None
    media_column: str | None = None
    text_column: str | None = None
    messages_column: str | None = None
    root: str | os.PathLike[str] | None = None
    skip_invalid: bool = False
    quotes: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, Iterator):  # It is read twice where a teacher chooses its columns.
            object.__setattr__(self, "source", list(self.source))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rows:
    """Checked inputs in the source's order. Columns are shared, not copied: don't change them."""

    key_arrays: dict[str, pa.Array]
    """Each row's label on each key dimension: int64 or strings. No two rows agree on all of them."""
    kept: dict[str, Column]
    """The other columns of the store's table. File names are as written, and bytes are left out."""
    roles: dict[str, str]
    """The names in `table()` of the `media`, `text` and other roles, for those that the table has."""
    sources: dict[str, str]
    """The name in `table()` of each declared column."""
    files: tuple[str, ...]
    """The declared columns that `take` gives as files."""
    root: Path
    """The absolute folder that relative file names start from."""
    origin: str
    """The last part of the source's path. Empty for rows from Python."""
    available: frozenset[str]
    """As `Peek.available`, but of all the rows."""
    notes: list[str]
    """What the user should be told about how the source was read."""
    skipped: dict[str, pa.Array]
    """The keys of the skipped rows that have one, but for those that a row which stays has too."""
    invalid: list[str]
    """The place and the fault of every skipped row."""
    _declared: dict[str, Column]
    _optional: tuple[str, ...]
    _packed: dict[str, Vector]
    _archives: Archives
    _name: str
    _places: Places
    _numbers: Array | None
    """Each row's number in the source, if some were skipped."""

    def __len__(self) -> int:
        return len(next(iter(self.key_arrays.values())))

    @cached_property
    def keys(self) -> Columns:
        """`key_arrays` as lists."""
        return {name: as_list(labels) for name, labels in self.key_arrays.items()}

    def take(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        """A new dict for each index: the key dimensions and the declared columns.

        A file is an absolute `Path` or a `PackedFile`. An optional column is absent where it is null.
        """
        indices = indices.tolist() if isinstance(indices, np.ndarray) else list(indices)
        columns = self.key_arrays | self._declared | self.key_arrays
        values = {name: values_at(column, indices) for name, column in columns.items()}
        for name in self.files:
            if name in self._packed:
                entries = zip(values_at(self._packed[name], indices), values[name], strict=True)
                values[name] = [self._archives.file(entry, text, self.root) for entry, text in entries]
            else:
                values[name] = [self.root / text for text in values[name]]
        rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
        for name in self._optional:
            for row in rows:
                if row[name] is None:
                    del row[name]
        return rows

    def table(self) -> Columns:
        """Every column as JSON values, the key dimensions first."""
        return self.keys | {name: json_list(column) for name, column in self.kept.items()}

    def where(self, index: int) -> str:
        """A row's place for a message, such as "clips.csv, line 12"."""
        return f"{self._name}, {self._places[index if self._numbers is None else int(self._numbers[index])]}"


def load_rows(
    inputs: Any,
    *,
    per: Sequence[str] = ("case",),
    columns: Sequence[str] = (),
    optional: Sequence[str] = (),
    files: Sequence[str] = (),
    suffixes: Sequence[str] = (),
    check_files: bool = True,
) -> Rows:
    """Read and check the inputs. One `InputError` lists the faults in the keys and the declared columns.

    Args:
        inputs: An `Inputs`, or a source for one.
        per: The id labels the first. Another is a key only if the table has a column of its name.
        columns: The columns and roles that the teacher reads.
        optional: Those that it reads where the inputs have them.
        files: Those of `columns` that hold files, besides `media`.
        suffixes: The endings of the files that it takes from a folder or a tar.
        check_files: Whether the files must exist.

    Example:
        load_rows("clips.csv", columns=("media",)).take([0])
    """
    inputs = inputs if isinstance(inputs, Inputs) else Inputs(inputs)
    _check_declaration(per, columns, optional, files, suffixes)
    reading = _reading(inputs, per, columns, optional, files, suffixes)
    table, root = _read(inputs, reading)
    available = _available(table, _options(inputs))
    choice = Choice(table, _options(inputs), per, columns, optional)
    named = tuple(
        name
        for name, source in choice.declared.items()
        if name in (*files, "media") or has_paths(table.arrays[source])
    )
    if clash := [name for name in named if name in per]:
        raise UsageError(f"{clash[0]!r} is both a dimension and a file column. Rename the dimension.")
    checks = Checks(table)
    keys, declared = _check(checks, choice, named, reading)
    for source in dict.fromkeys(choice.declared[name] for name in named) if check_files else ():
        names = [name for name in named if choice.declared[name] == source]
        declared |= dict.fromkeys(names, checks.files(source, declared[names[0]], root))
    has_key = np.all([where(labels.is_valid()) for labels in keys.values()], axis=0)
    among = has_key & checks.valid if inputs.skip_invalid else has_key
    checks.repeats(list(choice.keys.values()), list(keys.values()), among=among)
    if checks.faults and not (inputs.skip_invalid and checks.valid.any()):
        found = list(checks.paragraphs(_FAULTS_SHOWN))
        if checks.valid.any():
            found.append("To go on without these rows, use --skip-invalid (skip_invalid=True in Inputs).")
        raise InputError("\n".join(found))

    def valid(column: Column) -> Column:
        return filtered(column, checks.valid) if checks.faults else column

    kept = choice.kept()
    stored = choice.labels() | kept
    return Rows(
        key_arrays={name: _array(valid(labels)) for name, labels in keys.items()},
        kept={name: kept_column(valid(table.values(source))) for source, name in kept.items()},
        roles={role: stored[source] for role, source in choice.roles.items()},
        sources={name: stored[source] for name, source in choice.declared.items()},
        files=named,
        root=root,
        origin=os.path.basename(os.path.abspath(inputs.source))
        if isinstance(inputs.source, str | os.PathLike)
        else "",
        available=available,
        notes=_notes(reading, checks, declared.get("text")),
        skipped=_skipped(keys, checks.valid, has_key),
        invalid=[*reading.invalid, *checks.lines()],
        _declared={name: valid(column) for name, column in declared.items()},
        _optional=tuple(name for name in declared if name not in columns),
        _packed={
            name: valid(table.packed[x]) for name in named if (x := choice.declared[name]) in table.packed
        },
        _archives=reading.archives,
        _name=table.name,
        _places=table.places,
        _numbers=np.flatnonzero(checks.valid) if checks.faults else None,
    )


@dataclass(frozen=True)
class Peek:
    """What the first rows of some inputs hold."""

    available: frozenset[str]
    """The roles that have a column, and the other columns' names in lower case. If an option names the
    column of texts or of chats, no other is offered."""
    endings: frozenset[str]
    """Those of the media's names, in lower case. The Hub often keeps media with no name."""
    first_media: Path | PackedFile | None

    @property
    def roles(self) -> frozenset[str]:
        return self.available & set(ROLES)


def peek(
    inputs: Any,
    suffixes: Sequence[str] = (),
    *,
    per: Sequence[str] = ("case",),
    columns: Sequence[str] | None = None,
    files: Sequence[str] = (),
) -> Peek:
    """Look at the first rows, without checking them, to choose a teacher or its columns by.

    Args:
        inputs: An `Inputs`, or a source for one. An iterator must be inside an `Inputs`.
        suffixes: The endings of the files to take for media in a folder or a tar.
        per: The teacher's, if it is known, as for `load_rows`.
        columns: Likewise. By default it reads media if there are `suffixes`, and else texts.
        files: Likewise.

    Example:
        "messages" in peek("chats/*.parquet").roles
    """
    if isinstance(inputs, Iterator):
        raise UsageError("To look at an iterator would use it up. Put it in an `Inputs`.")
    inputs = inputs if isinstance(inputs, Inputs) else Inputs(inputs)
    columns = ["media" if suffixes else "text"] if columns is None else columns
    _check_declaration(per, columns, (), files, suffixes)
    reading = replace(_reading(inputs, per, columns, ROLES, files, suffixes), head=True, needs_media=False)
    table, root = _read(inputs, reading)
    names: dict[int, str] = {}
    first: Path | PackedFile | None = None
    for source in (candidates(table, "media", _options(inputs)) or list(table.packed))[:1]:
        tidy_names(table, source)
        names = {row: x for row, x in enumerate(as_list(table.arrays[source])) if isinstance(x, str) and x}
        for row, name in list(names.items())[:1]:
            entries = table.packed.get(source)
            first = (
                root / name if entries is None else reading.archives.file(entries[row].as_py(), name, root)
            )
    endings = {end for name in names.values() if (end := ending(name)) and "#" not in end}
    return Peek(_available(table, _options(inputs)), frozenset(endings), first)


def _available(table: RawTable, options: Options) -> frozenset[str]:
    found = {role: candidates(table, role, options) for role in ROLES}
    found["media"] = found["media"] or list(table.packed)
    if any(map(options.get, CONTENTS)):
        found |= {role: [] for role in CONTENTS if not options.get(role)}
    for role in ("loss_mask", "labels"):  # A classifier's label is one number, and not one for each token.
        found[role] = [name for name in found[role] if has_lists(table.arrays[name])]
    others = table.arrays.keys() - table.matches(name for role in ROLES for name in USUAL_NAMES[role])
    return frozenset([*(role for role in ROLES if found[role]), *map(str.lower, others)])


def _check_declaration(*lists: Sequence[str]) -> None:
    per, columns, _, files, _ = lists
    if strings := [names for names in lists if isinstance(names, str)]:
        raise UsageError(f"Expected a sequence of names, found {strings[0]!r}. Write ({strings[0]!r},).")
    if not per:
        raise UsageError("Expected at least one `per` dimension for the rows to label, found none.")
    if undeclared := [name for name in files if name not in columns]:
        raise UsageError(f"`files` names {undeclared}, which `columns` lacks. Add them to `columns`.")


def _options(inputs: Inputs) -> Options:
    return {role: getattr(inputs, f"{role}_column") for role in ("id", "media", "text", "messages")}


def _reading(
    inputs: Inputs,
    per: Sequence[str],
    columns: Sequence[str],
    optional: Sequence[str],
    files: Sequence[str],
    suffixes: Sequence[str],
) -> Reading:
    read = [name for name in columns if name not in per] or [name for name in columns if name == per[0]]
    known = [*filter(None, _options(inputs).values()), *per, f"{per[0]}_id", *columns]
    known += [
        name for role in ("id", "media", "text", *columns, *optional) for name in USUAL_NAMES.get(role, ())
    ]
    return Reading(
        known=set(map(loose, known)),
        bare=read[0] if len(read) == 1 else "text",
        bare_files=files[0] if files and "media" not in columns else "media",
        suffixes=tuple(map(str.lower, suffixes)),
        whole={loose(name) for name in (*columns, *optional) if name not in (*files, "media")},
        any_file=bool(files) or "media" in columns or set(columns) <= set(per),
        needs_media="media" in columns,
        needs_text="text" in columns,
        quotes=inputs.quotes,
        skip_invalid=inputs.skip_invalid,
    )


def _read(inputs: Inputs, reading: Reading) -> tuple[RawTable, Path]:
    table, root = read_table(inputs.source, reading)
    if not table:
        lines = [f"  {line}" for line in reading.invalid[:_FAULTS_SHOWN]]
        raise InputError(
            paragraph(f"{table.name}: expected at least one row, found none.", lines, len(reading.invalid))
        )
    if inputs.root is not None:
        if table.is_folder:
            raise UsageError(f"{table.name}: `root` is for the file names in a table. Leave it out.")
        root = Path(os.path.expanduser(inputs.root))
    return table, root.absolute()


def _check(
    checks: Checks, choice: Choice, files: Sequence[str], reading: Reading
) -> tuple[dict[str, Vector], dict[str, Column]]:
    """The keys and the declared columns. Each column of the table is checked once, for all its jobs."""
    table, declared = choice.table, choice.declared
    names = {declared[name] for name in files}
    for source in {*choice.labels(), *names}:
        tidy_names(table, source)
    if in_bytes := [source for source in declared.values() if source in table.packed and source not in names]:
        raise table.error(
            f"expected values in {in_bytes[0]!r}, which holds bytes", "Convert it, or name another."
        )
    structured = {choice.roles.get("messages"), choice.roles.get("input_ids")} - {choice.roles.get("text")}
    needed = {declared[role] for role in CONTENTS if role in choice.columns} | {choice.hashed}
    first_dim, first = next(iter(choice.keys.items()))
    is_spare = (
        choice.by_media and first not in declared.values() and (first in table.packed or choice.content)
    )
    clean: dict[str, Column] = {}
    for source in dict.fromkeys([*choice.keys.values(), *declared.values()]):
        if source in names or source in choice.labels():
            own = Checks(table) if is_spare and source == first else checks
            clean[source] = own.labels(source, integers=source not in names | needed)
        elif source in needed - structured:
            clean[source] = checks.labels(source, empty=source == choice.roles.get("text"))
        else:
            clean[source] = checks.values(source, needed=source in needed)
    keys = {name: clean[source] for name, source in choice.keys.items()}
    if choice.hashed:
        keys[first_dim] = ids.hashed(clean[first])
    elif choice.by_media and first in table.packed:
        keys[first_dim] = reading.archives.places(table.packed[first])
    elif choice.by_media and len(keys) == 1:
        for start in table.matches(["start"])[:1]:
            keys[first_dim] = ids.with_starts(keys[first_dim], table.arrays[start])
        if is_spare and choice.content:
            keys[first_dim] = ids.with_hashes(keys[first_dim], clean[choice.content])
    elif is_spare:
        keys[first_dim] = checks.labels(first, integers=True)
    return keys, {
        name: _as_given(clean[source], name in choice.columns, table) for name, source in declared.items()
    }


def _as_given(column: Column, is_required: bool, table: RawTable) -> Column:
    """An empty cell of a CSV is text, but says that an optional column is absent."""
    if table.header_line is None or isinstance(column, list):
        return column
    return (
        column.fill_null("")
        if is_required
        else without(column, where(pc.equal(pc.utf8_trim_whitespace(column), "")))
    )


def _array(labels: Vector) -> pa.Array:
    return (
        labels.cast(pa.large_string()) if is_text(labels) and labels.nbytes >= 2**31 else labels
    ).combine_chunks()


def _skipped(keys: dict[str, Vector], valid: Array, has_key: Array) -> dict[str, pa.Array]:
    gone = has_key & ~valid
    if gone.any():
        rows, earlier = repeats(list(keys.values()), has_key)
        gone[rows] = False
        gone[earlier[valid[rows]]] = False
    return {name: _array(labels.filter(gone)) for name, labels in keys.items()}


def _notes(reading: Reading, checks: Checks, texts: Column | None) -> list[str]:
    notes = [*reading.notes, *checks.paragraphs(_SKIPPED_SHOWN, skipped=True)]
    name = checks.table.name
    if count := len(reading.invalid):
        lines = [f"  {line}" for line in reading.invalid[:_SKIPPED_SHOWN]]
        notes.append(paragraph(f"{name}: {count:,} line(s) cannot be read. They are skipped.", lines, count))
    if (
        texts is not None
        and is_text(texts)
        and len(empty := np.flatnonzero(where(pc.equal(texts, "")) & checks.valid))
    ):
        notes.append(
            f"{name}: {len(empty):,} row(s) have the empty prompt, from {checks.table.places[empty[0]]} on."
        )
    return notes
