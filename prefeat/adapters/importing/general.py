"""Any folder of safetensors or .npy files, by a pattern for their paths and one for their tensors' names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from prefeat.adapters.importing.collect import Collector, Hint, make_plan
from prefeat.adapters.importing.folder import TENSOR_SUFFIXES, Folder
from prefeat.adapters.importing.patterns import FIELD, Pattern, as_labels
from prefeat.adapters.importing.plan import ImportPlan, Options
from prefeat.adapters.importing.sources import Source
from prefeat.common.errors import InputError, UsageError
from prefeat.store.schema import Label

Found = tuple[str, dict[str, Any], Source | InputError]
"""A field's name, a cell's labels, and its tensor or the fault of the file that should hold it."""

_UNNAMED = "features"


def find_cells(
    folder: Folder, files: Mapping[str, Mapping[str, Any]], names: Sequence[str], unmatched: list[str]
) -> Iterator[Found]:
    """The tensors of these files, which come with their paths' labels, by the first of `names` that fits.

    A line for those that fit none goes to `unmatched`.
    """
    patterns = [Pattern(text, slashes=True) for text in names]
    others: dict[str, str] = {}
    fits = lru_cache(4096)(
        lambda name: [(x, at) for x in patterns if (at := x.match(name) if name else {}) is not None]
    )
    for file, tensors in folder.scan(list(files)):
        if isinstance(tensors, InputError):
            yield "", {dim: x for dim, x in files[file].items() if dim != FIELD}, tensors
            continue
        for name, source in sorted(tensors.items()):
            if (cell := _match(name, files[file], fits(name))) is None:
                others.setdefault(name, file)
            else:
                yield *cell, source
    unmatched += [no_place(name, file) for name, file in others.items()]


def gather(
    collector: Collector, folder: Folder, files: Mapping[str, Any], names: Sequence[str], **fields: str
) -> None:
    """Collect a layout's tensors. Those that `fields` does not rename become fields of their own names."""
    for name, labels, source in find_cells(folder, files, names, folder.report.problems):
        collector.add(fields.get(name, name), labels, source)


def no_place(tensor: str, file: str) -> str:
    return f"the tensor {tensor!r} of {file} has no place in the store"


def _match(
    name: str, path: Mapping[str, Any], fits: Sequence[tuple[Pattern, Mapping[str, Any]]]
) -> tuple[str, dict[str, Any]] | None:
    """`fits` has the patterns that fit the tensor's name, each with the labels that it reads there."""
    for pattern, named in fits:
        both = named.keys() & path.keys()
        if not both or all(path[x] == named[x] or _agree(path[x], named[x], pattern.kinds[x]) for x in both):
            labels = {**path, **named, **path}  # the path's order, and its spelling
            return str(labels.pop(FIELD, (name and pattern.stem) or _UNNAMED)), labels
    return None


def _agree(in_path: Label, in_name: Label, kind: str) -> bool:
    """A number may be padded with zeros in only one of them."""
    if kind == "s":
        return str(in_path) == str(in_name)
    return as_labels([in_path])[in_path] == as_labels([in_name])[in_name]


def plan_patterns(folder: Folder, options: Options) -> ImportPlan:
    paths = [Pattern(text.removeprefix("./")) for text in options.pattern]
    patterns = (*paths, *map(Pattern, options.tensors))
    kinds = {name: kind for pattern in patterns for name, kind in pattern.kinds.items()}
    per = list(options.per) or [name for name in kinds if name != FIELD][:1]
    if not per:
        raise UsageError("a pattern needs a dimension that names the records, as in '{case}.npy'")
    if FIELD in per or not set(per) <= set(kinds):
        raise UsageError(
            f"records need a dimension in a pattern, such as {{case}}: {per} is not among {list(kinds)}"
        )
    files = {name: labels for pattern in reversed(paths) for name, labels in folder.require(pattern).items()}
    for name in files:
        if not name.lower().endswith(TENSOR_SUFFIXES):
            raise InputError(
                f"{name} is no .safetensors or .npy file. Pickles, such as .pt files, are never read"
            )
    any_name = "{any.name}" if FIELD in kinds else "{field}"  # a path that names the field has the say
    cells = list(find_cells(folder, files, options.tensors or [any_name], folder.report.notes))
    hint = Hint(ragged=None, optional=lambda _: options.allow_missing)
    collector = Collector(options.stage or "imported", per, hint, drop_batch_axis=options.drop_batch_axis)
    needed = set(per)
    for name, labels, source in _typed(cells, kinds):
        if labels.keys() >= needed:
            collector.add(name, labels, source)
        elif isinstance(source, InputError):
            folder.report.problems.append(str(source))
        else:
            raise UsageError(
                f"the tensor {name!r} has the labels {list(labels)}, and a record needs {list(per)}. "
                "Import it apart, with another --stage"
            )
    return make_plan("pattern", [collector], options, folder.report)


def _typed(cells: Sequence[Found], kinds: Mapping[str, str]) -> Iterator[Found]:
    """The cells with their labels in the patterns' order, and as ints where a dimension's all are."""
    free = (dim for dim, kind in kinds.items() if kind != "s")
    labels = {dim: as_labels(at[dim] for _, at, _ in cells if dim in at) for dim in free}
    for name, at, source in cells:
        yield name, {x: labels[x][at[x]] if x in labels else at[x] for x in kinds if x in at}, source
