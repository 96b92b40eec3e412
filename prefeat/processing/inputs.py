"""Turn what users have (a folder, a table, Python rows) into checked rows with keys."""

from __future__ import annotations

import datetime
import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from prefeat.processing.tables import Columns, Table, is_unicode, loose, read_path, read_python
from prefeat.store.errors import InputError, UsageError

USUAL_NAMES = {
    "id": ("id", "case_id", "sample_id", "prompt_id", "example_id", "uid", "uuid"),
    "media": (
        *("media", "media_path", "path", "file", "file_name", "file_path"),
        *("video", "video_name", "video_path", "video_file"),
        *("image", "image_name", "image_path", "image_file"),
    ),
    "text": ("text", "caption", "prompt", "sentence"),
}
ROLES = ("media", "text")
OFFENDERS_SHOWN = 5
LIST_FOLDER_FROM_NAMES = 64


@dataclass(frozen=True, eq=False)
class Inputs:
    """Where a build's rows come from. Nothing is read until they are needed.

    `source` is the path of a folder or of a CSV, TSV, JSONL, Parquet or text file; an iterable of dicts,
    strings or paths; a dict of columns; or a pyarrow or pandas table. The options name columns whose names
    are not the usual ones. Relative file names start from `root`: by default the table's folder, or the
    current folder for rows from Python.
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
    _source: Table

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
        return {**self.keys, **{name: _json_column(values) for name, values in self._kept.items()}}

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
    plan = _Plan(table, inputs, per, columns)
    declared = {name: table.columns[source] for name, source in plan.declared.items()}
    named = tuple(name for name in declared if name in (*files, "media") or _has_paths(declared[name]))
    if clash := [name for name in named if name in per]:
        raise UsageError(f"{clash[0]!r} is both a dimension and a file column. Rename the dimension.")
    for source in {*plan.keys.values(), *(plan.declared[name] for name in named)} - {plan.hashed}:
        _tidy_names(table, source)
    keys = _checked_keys(table, plan, named, root if check_files else None)
    kept, roles = plan.kept()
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
) -> tuple[Table, Path]:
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


class _Plan:
    """Which of the table's columns serves as each key, role and declared column."""

    def __init__(self, table: Table, inputs: Inputs, per: Sequence[str], columns: Sequence[str]) -> None:
        self.table, self.columns = table, columns
        self.options = {"id": inputs.id_column, "media": inputs.media_column, "text": inputs.text_column}
        self.roles = {role: name for role in ROLES if (name := self._role(role, needed=role in columns))}
        self.hashed: str | None = None
        """The text column, if the ids are its hashes."""
        self.keys = {per[0]: self._id(per[0])}
        self.keys |= {name: self._column(name) for name in per[1:] if self._matches([name])}
        self.declared = {
            name: source for name in columns if (source := self._declared(name, per)) is not None
        }

    def kept(self) -> tuple[Columns, dict[str, str]]:
        """The columns to keep beside the keys, and the roles, under names that no key dimension has."""
        labels = {source: name for name, source in self.keys.items() if source != self.hashed}
        names = {}
        for source in self.table.columns:
            if source in labels and (source not in self.roles.values() or source == labels[source]):
                continue
            names[source] = source
            while names[source] in self.keys or names[source] in self.table.columns.keys() - {source}:
                names[source] += "_column"
        kept = {name: self.table.columns[source] for source, name in names.items()}
        return kept, {role: (labels | names)[source] for role, source in self.roles.items()}

    def _matches(self, names: Iterable[str]) -> list[str]:
        wanted = set(map(loose, names))
        return [name for name in self.table.columns if loose(name) in wanted]

    def _column(self, name: str) -> str:
        found = [name] if name in self.table.columns else self._matches([name])
        if len(found) != 1:
            raise self._error(f"expected one column named {name!r}", "Add it, or correct the name.")
        return found[0]

    def _role(self, role: str, *, needed: bool) -> str | None:
        if (option := self.options[role]) is not None:
            return self._column(option)
        found = self._matches(USUAL_NAMES[role])
        # A column that the teacher reads under its own name has another job, if that leaves a choice.
        others = self._matches(name for name in self.columns if name not in ROLES)
        found = [name for name in found if name not in others] or found
        if needed and len(found) != 1:
            raise self._no_single(role, found)
        return found[0] if len(found) == 1 else None

    def _id(self, dimension: str) -> str:
        if (option := self.options["id"]) is not None:
            return self._column(option)
        found = self._matches([dimension]) or self._matches([f"{dimension}_id"])
        found = found or self._matches(USUAL_NAMES["id"])
        if len(found) > 1:
            raise self._no_single("id", found)
        return found[0] if found else self._id_from_content()

    def _id_from_content(self) -> str:
        if "media" in self.roles:
            return self.roles["media"]
        if found := self._matches(USUAL_NAMES["media"]):
            raise self._no_single("media", found)
        first, *others = self.table.columns
        if not others and (self.table.is_folder or _has_paths(self.table.columns[first])):
            return first
        if "text" not in self.roles and (found := self._matches(USUAL_NAMES["text"])):
            raise self._no_single("text", found)
        if "text" not in self.roles and (others or first not in self._matches(self.columns)):
            raise self._no_single("id", [])
        self.hashed = self.roles.get("text", first)
        return self.hashed

    def _declared(self, name: str, per: Sequence[str]) -> str | None:
        if name in per and name not in ROLES and not self._matches([name]):
            return None  # The label itself, which comes with the key.
        source = self.roles[name] if name in ROLES else self._column(name)
        if name in self.keys and (self.keys[name] != source or source == self.hashed):
            raise self._error(
                f"{name!r} is a column that the teacher reads, and a dimension labelled by another",
                "Rename the dimension, or make that column the id with id_column.",
            )
        return source

    def _no_single(self, role: str, found: list[str]) -> InputError:
        advice = f"Name it with {role}_column (--{role}-column)."
        if found:
            return self._error(f"expected one {role} column, and any of {found} could be it", advice)
        return self._error(f"expected the {role} column, such as {', '.join(USUAL_NAMES[role][:4])}", advice)

    def _error(self, problem: str, advice: str) -> InputError:
        table = self.table
        if table.is_folder:
            return InputError(f"{table.name}: {problem}, but a folder gives only files. Use a table.")
        found = f"found {[name[:40] for name in table.columns][:30]}"
        if table.header_line is not None:
            found += f" on line {table.header_line}"
            advice += " If that line is not the header, put the header first."
        return InputError(f"{table.name}: {problem}; {found}. {advice}")


def _has_paths(values: list[Any]) -> bool:
    return any(issubclass(kind, os.PathLike) for kind in set(map(type, values)))


def _tidy_names(table: Table, source: str) -> None:
    """Make a column of labels or file names plain text in place, without the spaces that pad a CSV cell."""
    values = table.columns[source]
    if table.header_line is not None:
        values[:] = map(str.strip, values)
    elif _has_paths(values):
        values[:] = [_path_text(value) if isinstance(value, os.PathLike) else value for value in values]


def _path_text(path: os.PathLike[str]) -> str:
    return os.fspath(path).replace(os.sep, "/")


# Checks. Each yields one paragraph for each kind of fault that it finds.


def _checked_keys(table: Table, plan: _Plan, files: Sequence[str], root: Path | None) -> Columns:
    """Each key dimension's labels, once all that is read has passed. Without `root`, files need not exist."""
    texts = {source for name, source in plan.declared.items() if name == "text" or name in files}
    texts |= {plan.hashed} if plan.hashed else set()
    faults = {
        source: list(
            _check_column(table, source, is_text=source in texts, is_key=source in plan.keys.values())
        )
        for source in dict.fromkeys([*plan.keys.values(), *plan.declared.values()])
    }
    found = [fault for listed in faults.values() for fault in listed]
    keys = {}
    if not any(faults[source] for source in plan.keys.values()):
        for name, source in plan.keys.items():
            values = table.columns[source]
            keys[name] = list(map(_text_id, values)) if source == plan.hashed else values
        found += _check_repeats(table, plan, keys)
    for source in dict.fromkeys(plan.declared[name] for name in files):
        if root is not None and not faults[source]:
            found += _check_files(table, source, root)
    if found:
        raise InputError("\n".join(found))
    return keys


def _text_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _listing(table: Table, bad: list[int], show: Callable[[int], str], fault: str, advice: str) -> list[str]:
    if not bad:
        return []
    lines = [f"{table.name}: {fault} in {len(bad):,} of {len(table):,} rows. {advice}"]
    lines += [f"  {table.place(index)}: {show(index)}" for index in bad[:OFFENDERS_SHOWN]]
    if len(bad) > OFFENDERS_SHOWN:
        lines.append(f"  and {len(bad) - OFFENDERS_SHOWN:,} more")
    return ["\n".join(lines)]


def _brief(value: object) -> str:
    text = "null or absent" if value is None else repr(value)
    return text if len(text) <= 120 else f"{text[:70]}...{text[-47:]}"


def _check_column(table: Table, source: str, *, is_text: bool, is_key: bool) -> Iterator[str]:
    values = table.columns[source]

    def listing(bad: list[int], fault: str, advice: str) -> list[str]:
        return _listing(table, bad, lambda index: _brief(values[index]), f"{source!r} {fault}", advice)

    counts = Counter(map(type, values))
    kinds = {kind: _kind(kind, is_key=is_key) for kind in counts if kind is not type(None)}
    allowed = ("text",) if is_text else ("text", "an integer") if is_key else tuple(kinds.values())
    totals = {name: sum(counts[kind] for kind in kinds if kinds[kind] == name) for name in allowed}
    expected = max(totals, key=totals.__getitem__, default=None)
    if wrong := {kind for kind in kinds if kinds[kind] != expected}:
        bad = [i for i, value in enumerate(values) if type(value) in wrong]
        name = expected if expected and totals[expected] else " or ".join(allowed)
        yield from listing(bad, f"is not {name}", "Give the column one type.")
    if is_text or is_key:
        bad = [i for i, v in enumerate(values) if v is None or (isinstance(v, str) and not v.strip())]
        yield from listing(bad, "is blank", "Fill in or remove them.")
    if "text" in kinds.values() and table.header_line is None:
        bad = [i for i, v in enumerate(values) if isinstance(v, str) and not is_unicode(v)]
        yield from listing(bad, "is not valid Unicode", "Correct or remove them.")
    if is_key and int in kinds:
        bad = [i for i, v in enumerate(values) if type(v) is int and not -(2**63) <= v < 2**63]
        yield from listing(bad, "does not fit 64 bits", "Write the whole column as strings.")


def _kind(kind: type, *, is_key: bool) -> str:
    if issubclass(kind, str):
        return "text"
    if kind is int and is_key:
        return "an integer"
    return {int: "a number", float: "a number", tuple: "a list"}.get(kind, f"a {kind.__name__}")


def _check_repeats(table: Table, plan: _Plan, keys: Columns) -> list[str]:
    labels = list(zip(*keys.values(), strict=True)) if len(keys) > 1 else next(iter(keys.values()))
    if len(set(labels)) == len(labels):
        return []
    first: dict[Any, int] = {}
    bad = [index for index, label in enumerate(labels) if first.setdefault(label, index) != index]

    def show(index: int) -> str:
        written = ", ".join(_brief(table.columns[source][index]) for source in plan.keys.values())
        return f"{written}, as on {table.place(first[labels[index]])}"

    fault = f"the id ({', '.join(plan.keys.values())}) is repeated"
    advice = "Remove the repeats, or give each row its own id in a column named by id_column (--id-column)."
    return _listing(table, bad, show, fault, advice)


def _check_files(table: Table, source: str, root: Path) -> list[str]:
    names = table.columns[source]
    folders = defaultdict(list)
    for name in names:
        folders[name[: name.rfind("/") + 1]].append(name)
    missing = {name for folder, group in folders.items() for name in _missing(str(root), folder, group)}
    bad = [index for index, name in enumerate(names) if name in missing] if missing else []
    advice = f"Relative names start from {root}" + (
        "." if table.is_folder else "; root (--root) changes that."
    )
    return _listing(table, bad, lambda i: _brief(names[i]), f"{source!r} names a missing file", advice)


def _missing(root: str, folder: str, names: list[str]) -> list[str]:
    """One listing replaces a call for each file, which on a shared file system is a round trip each."""
    absent = set(names)
    if len(names) >= LIST_FOLDER_FROM_NAMES:
        try:
            with os.scandir(os.path.join(root, folder)) as entries:
                absent.difference_update(folder + entry.name for entry in entries if entry.is_file())
        except FileNotFoundError:
            return names
        except (OSError, ValueError):
            pass  # Files can be opened in a folder that may not be listed.
    # The file system has the last word, since some ignore letter case.
    return [name for name in absent if not os.path.isfile(os.path.join(root, name))]


# The table as JSON


def _json_column(values: list[Any]) -> list[Any]:
    if set(map(type, values)) == {str} and all(map(is_unicode, values)):
        return values
    return list(map(_json_value, values))


def _json_value(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        return value if is_unicode(value) else value.encode(errors="backslashreplace").decode()
    if isinstance(value, list | tuple):
        return list(map(_json_value, value))
    if isinstance(value, Mapping):
        return {_json_value(str(key)): _json_value(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return _json_value(_path_text(value))
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return str(value)
    if hasattr(value, "tolist") and hasattr(value, "shape") and math.prod(value.shape) <= 1024:
        return _json_value(value.tolist())
    return f"<{type(value).__name__}>"  # An image's bytes or pixels would swamp a table meant for reading.
