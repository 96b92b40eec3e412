"""The files below a folder."""

import os
from collections.abc import Iterator

from prefeat.common.errors import InputError
from prefeat.processing.inputs.lines import input_errors
from prefeat.store import is_store


def list_files(folder: str | os.PathLike[str], suffixes: tuple[str, ...] = ()) -> list[str]:
    """The sorted paths from `folder`, with forward slashes. Hidden files and stores are passed over."""
    if is_store(str(folder)):
        raise InputError(f"{folder}: expected a folder of inputs, found a store. Check the arguments' order.")
    with input_errors():
        names = list(_walk(str(folder), "", frozenset()))
    kept = sorted(name for name in names if name.lower().endswith(suffixes or ""))
    if not kept:
        ending = f" ending in {', '.join(suffixes)}" if suffixes else ""
        others = ", ".join(sorted({os.path.splitext(name)[1].lower() for name in names} - {""})[:8])
        advice = "Hidden files are skipped."
        if others:
            advice = f"It has {others}: check the teacher's kind, which --frames makes video."
        raise InputError(f"{folder}: expected files{ending}, found none. {advice}")
    return kept


def _walk(folder: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back to a folder above.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif not is_store(entry.path):  # A rerun would take a store among its inputs for more inputs.
                yield from _walk(entry.path, f"{prefix}{entry.name}/", parents | {real})
