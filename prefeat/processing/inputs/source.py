"""A source of inputs with its options, read for a teacher, and what its first rows hold."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from prefeat.common.errors import InputError, UsageError
from prefeat.common.packed import PackedFile
from prefeat.processing.inputs.checks import FAULTS_SHOWN, paragraph
from prefeat.processing.inputs.columns import CONTENTS, ROLES, USUAL_NAMES, Options, candidates
from prefeat.processing.inputs.folders import ending
from prefeat.processing.inputs.raw import RawTable, Reading, loose
from prefeat.processing.inputs.tables import read_table
from prefeat.processing.inputs.values import has_lists, tidy_names
from prefeat.processing.inputs.vectors import (
    as_list,
)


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


@dataclass(frozen=True)
class Needs:
    """What a teacher declares about its inputs. `load_rows` describes each part."""

    per: Sequence[str]
    columns: Sequence[str]
    optional: Sequence[str]
    files: Sequence[str]
    suffixes: Sequence[str]

    def __post_init__(self) -> None:
        if strings := [names for names in vars(self).values() if isinstance(names, str)]:
            raise UsageError(f"Expected a sequence of names, found {strings[0]!r}. Write ({strings[0]!r},).")
        if not self.per:
            raise UsageError("Expected at least one `per` dimension for the rows to label, found none.")
        if undeclared := [name for name in self.files if name not in self.columns]:
            raise UsageError(f"`files` names {undeclared}, which `columns` lacks. Add them to `columns`.")


def column_options(inputs: Inputs) -> Options:
    return {role: getattr(inputs, f"{role}_column") for role in ("id", "media", "text", "messages")}


def reading_for(inputs: Inputs, needs: Needs, *, head: bool = False) -> Reading:
    per, columns, files = needs.per, needs.columns, needs.files
    declared = (*columns, *needs.optional)
    read = [name for name in columns if name not in per] or [name for name in columns if name == per[0]]
    known = [*filter(None, column_options(inputs).values()), *per, f"{per[0]}_id", *columns]
    known += [name for role in ("id", "media", "text", *declared) for name in USUAL_NAMES.get(role, ())]
    return Reading(
        known=set(map(loose, known)),
        bare=read[0] if len(read) == 1 else "text",
        bare_files=files[0] if files and "media" not in columns else "media",
        suffixes=tuple(map(str.lower, needs.suffixes)),
        whole={loose(name) for name in declared if name not in (*files, "media")},
        any_file=bool(files) or "media" in columns or set(columns) <= set(per),
        needs_media="media" in columns and not head,
        needs_text="text" in columns,
        quotes=inputs.quotes,
        skip_invalid=inputs.skip_invalid,
        head=head,
    )


def read_inputs(inputs: Inputs, reading: Reading) -> tuple[RawTable, Path]:
    table, root = read_table(inputs.source, reading)
    if not table:
        raise InputError(
            paragraph(
                f"{table.name}: expected at least one row, found none.",
                reading.invalid[:FAULTS_SHOWN],
                len(reading.invalid),
            )
        )
    if inputs.root is not None:
        if table.is_folder:
            raise UsageError(f"{table.name}: `root` is for the file names in a table. Leave it out.")
        root = Path(os.path.expanduser(inputs.root))
    return table, root.absolute()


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
    reading = reading_for(inputs, Needs(per, columns, ROLES, files, suffixes), head=True)
    table, root = read_inputs(inputs, reading)
    names: dict[int, str] = {}
    first: Path | PackedFile | None = None
    for source in (candidates(table, "media", column_options(inputs)) or list(table.packed))[:1]:
        tidy_names(table, source)
        names = {row: x for row, x in enumerate(as_list(table.arrays[source])) if isinstance(x, str) and x}
        for row, name in list(names.items())[:1]:
            entries = table.packed.get(source)
            first = (
                root / name if entries is None else reading.archives.file(entries[row].as_py(), name, root)
            )
    endings = {end for name in names.values() if (end := ending(name)) and "#" not in end}
    return Peek(available_columns(table, column_options(inputs)), frozenset(endings), first)


def available_columns(table: RawTable, options: Options) -> frozenset[str]:
    found = {role: candidates(table, role, options) for role in ROLES}
    found["media"] = found["media"] or list(table.packed)
    if any(map(options.get, CONTENTS)):
        found |= {role: [] for role in CONTENTS if not options.get(role)}
    for role in ("loss_mask", "labels"):  # A classifier's label is one number, and not one for each token.
        found[role] = [name for name in found[role] if has_lists(table.arrays[name])]
    others = table.arrays.keys() - table.matches(name for role in ROLES for name in USUAL_NAMES[role])
    return frozenset([*(role for role in ROLES if found[role]), *map(str.lower, others)])
