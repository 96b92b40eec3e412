"""Checks on a table's keys, texts and files. Each gives a paragraph for each kind of fault that it finds."""

from __future__ import annotations

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from prefeat.common.errors import InputError
from prefeat.processing.inputs.columns import Choice
from prefeat.processing.inputs.lines import is_unicode
from prefeat.processing.inputs.raw import Columns, RawTable

OFFENDERS_SHOWN = 5
LIST_FOLDER_FROM_NAMES = 64


def checked_keys(table: RawTable, choice: Choice, files: Sequence[str], root: Path | None) -> Columns:
    """Each key dimension's labels, once all that is read has passed. Without `root`, files need not exist."""
    texts = {source for name, source in choice.declared.items() if name == "text" or name in files}
    texts |= {choice.hashed} if choice.hashed else set()
    faults = {
        source: list(
            _check_column(table, source, is_text=source in texts, is_key=source in choice.keys.values())
        )
        for source in dict.fromkeys([*choice.keys.values(), *choice.declared.values()])
    }
    found = [fault for listed in faults.values() for fault in listed]
    keys = {}
    if not any(faults[source] for source in choice.keys.values()):
        for name, source in choice.keys.items():
            values = table.columns[source]
            keys[name] = list(map(_text_id, values)) if source == choice.hashed else values
        found += _check_repeats(table, choice, keys)
    for source in dict.fromkeys(choice.declared[name] for name in files):
        if root is not None and not faults[source]:
            found += _check_files(table, source, root)
    if found:
        raise InputError("\n".join(found))
    return keys


def _text_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _listing(
    table: RawTable, bad: list[int], show: Callable[[int], str], fault: str, advice: str
) -> list[str]:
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


def _check_column(table: RawTable, source: str, *, is_text: bool, is_key: bool) -> Iterator[str]:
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


def _check_repeats(table: RawTable, choice: Choice, keys: Columns) -> list[str]:
    labels = list(zip(*keys.values(), strict=True)) if len(keys) > 1 else next(iter(keys.values()))
    if len(set(labels)) == len(labels):
        return []
    first: dict[Any, int] = {}
    bad = [index for index, label in enumerate(labels) if first.setdefault(label, index) != index]

    def show(index: int) -> str:
        written = ", ".join(_brief(table.columns[source][index]) for source in choice.keys.values())
        return f"{written}, as on {table.place(first[labels[index]])}"

    fault = f"the id ({', '.join(choice.keys.values())}) is repeated"
    advice = "Remove the repeats, or give each row its own id in a column named by id_column (--id-column)."
    return _listing(table, bad, show, fault, advice)


def _check_files(table: RawTable, source: str, root: Path) -> list[str]:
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
