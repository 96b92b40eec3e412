"""The hand-written layout of rollouts. A chunk counts only if a manifest's line says that it is finished."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prefeat.adapters.importing.collect import Collector, Hint, make_plan
from prefeat.adapters.importing.folder import Folder, Options, endings
from prefeat.adapters.importing.general import Found, collect, find_cells
from prefeat.adapters.importing.patterns import Pattern
from prefeat.adapters.importing.plan import ImportPlan
from prefeat.adapters.importing.sources import Handles, Json, Source, whole_file
from prefeat.adapters.workloads.axes import CONTEXT, TEXT
from prefeat.adapters.workloads.rollouts import CONTEXT_EXTRAS, ROLLOUT, context_problem
from prefeat.common.errors import InputError

_CASE = Pattern("cases/case_{case:d}.safetensors")
_CHUNK = "case_{case:d}/action_{action:d}/chunk_{chunk:d}.safetensors"
_STEPS, _CONTEXT = Pattern(f"steps/{_CHUNK}"), Pattern(f"context_prefeature/block_{{block:d}}/{_CHUNK}")
_VIDEO = Pattern("videos/case_{case:d}_action_{action:d}.mp4")
_STEP_TENSORS = ("step_{step:d}_{field}", "{field}_step_{step:d}")
_FILE_KEYS = ("step_tensor_file", "case_tensor_file", "context_tensor_files", "context_block_ids")
_OUR_KEYS = (*_FILE_KEYS, "context_frames", "schema_version", "padding")

_TEXT_HINTS = {"k_txt": Hint(TEXT), "v_txt": Hint(TEXT), "text_valid_mask": Hint(["text_token"])}
_HINTS = {
    "context": Hint(CONTEXT, ragged=[0]),
    "context_valid_mask": Hint(["context_mask_item"], ragged=[0]),
    "selected_frame_indices": Hint(["context_frame"], ragged=[0]),
    "preview": Hint(dtype="bytes", optional=lambda _: True),
}
_EXTRA = Hint(ragged=None, optional=lambda _: True)


@dataclass(frozen=True)
class _Line:
    where: str
    labels: dict[str, Any]
    files: dict[str, dict[str, Any]]
    """The step file and then the context files, each with its labels."""
    context_frames: Any
    metadata: Json


def plan_rollouts(folder: Folder, options: Options) -> ImportPlan:
    rollout = Collector("rollout", ROLLOUT, _HINTS, drop_batch_axis=True)
    rollout.expect("preview")
    lines = _last_lines(folder)
    listed = {name: labels for line in lines.values() for name, labels in line.files.items()}
    _check_listed(folder, rollout, listed)
    for line in lines.values():
        rollout.add("metadata", line.labels, line.metadata)
    steps = {name: at for name, at in listed.items() if name in folder.files and "block" not in at}
    contexts = {name: at for name, at in listed.items() if name in folder.files and "block" in at}
    context = list(_named_context(folder, contexts))
    _check_context(rollout, context, lines)
    for name in ("context", *CONTEXT_EXTRAS):
        rollout.expect(name, ["chunk", "block"])
    collect(rollout, iter(context))
    patterns = [*(options.tensors or _STEP_TENSORS), "{field}"]
    collect(rollout, find_cells(folder, steps, patterns, folder.report.problems))
    _add_previews(folder, rollout)
    return make_plan("rollouts", [_text(folder, rollout), rollout], options, folder.report, counted=["chunk"])


def _text(folder: Folder, rollout: Collector) -> Collector:
    text = Collector("text", ["case"], _TEXT_HINTS, otherwise=_EXTRA, drop_batch_axis=True)
    for name in _TEXT_HINTS:
        text.expect(name, [] if name == "text_valid_mask" else ["block"])
    patterns = ["block_{block:d}_{field}", "{field}"]
    collect(text, find_cells(folder, folder.matching(_CASE), patterns, folder.report.problems))
    for case, _ in rollout.records:
        if (case,) not in text.records:
            text.spoil({"case": case}, "it has rollouts, but no file in cases/")
    return text


def _last_lines(folder: Folder) -> dict[tuple[Any, ...], _Line]:
    lines: dict[tuple[Any, ...], _Line] = {}
    for manifest in folder.require(Pattern("manifests/{name}.jsonl")):
        for where, row in folder.lines(manifest):
            try:
                line = _read_line(where, row, folder.report.notes)
            except InputError as error:
                folder.report.problems.append(f"{where}: {error}")
                continue
            if earlier := lines.get(key := tuple(line.labels.values())):
                folder.report.notes.append(f"{earlier.where} gives way to {where}, which repeats its key")
            lines[key] = line
    return lines


def _read_line(where: str, row: Mapping[str, Any], notes: list[str]) -> _Line:
    """The paths give the key, since the caller's own entries may have overwritten the ids."""
    step_file, labels = _locate(row.get("step_tensor_file"), _STEPS, {})
    _locate(row.get("case_tensor_file"), _CASE, {"case": labels["case"]})
    blocks, ids = row.get("context_tensor_files"), row.get("context_block_ids")
    if not isinstance(blocks, dict) or not isinstance(ids, list) or set(blocks) != set(map(str, ids)):
        raise InputError(
            f"expected one of context_tensor_files for each of the context_block_ids {ids!r:.60}"
        )
    files = {step_file: labels}
    for block, path in blocks.items():
        name, found = _locate(path, _CONTEXT, labels | {"block": block})
        files[name] = labels | found
    true_ids = {f"{dim}_id": label for dim, label in labels.items()}
    theirs = {k: v for k, v in row.items() if k not in _OUR_KEYS and (k not in true_ids or true_ids[k] != v)}
    if overwritten := {key: theirs[key] for key in true_ids if key in theirs}:
        notes.append(
            f"{where} has {overwritten}, and its paths say otherwise. They stand; this is kept as metadata"
        )
    return _Line(where, labels, files, row.get("context_frames"), Json.of(theirs))


def _locate(written: Any, pattern: Pattern, expected: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    for name in endings(written) if isinstance(written, str) else ():
        if (labels := pattern.match(name)) and all(str(labels[d]) == str(x) for d, x in expected.items()):
            return name, labels
    raise InputError(
        f"expected a path like {pattern.text}{f' for {expected}' if expected else ''}, found {written!r}"
    )


def _check_listed(folder: Folder, rollout: Collector, listed: Mapping[str, Mapping[str, Any]]) -> None:
    for name, labels in listed.items():
        if name not in folder.files:
            rollout.spoil(labels, f"a manifest lists {name}, which is not there")
    for name, labels in folder.matching(_STEPS).items():
        # A begun chunk shows how long rollouts are.
        rollout.seen.setdefault("chunk", set()).add(labels["chunk"])
        if name not in listed:
            rollout.spoil(labels, f"it is unfinished: no line of a manifest lists {name}")
    for name, labels in folder.matching(_CONTEXT).items():
        planned = rollout.records.get((labels["case"], labels["action"]))
        if name not in listed and not (planned and planned.problem):
            folder.report.problems.append(f"no line of a manifest lists {name}")


def _named_context(folder: Folder, files: Mapping[str, Mapping[str, Any]]) -> Iterator[Found]:
    """The prefeature is a file's one tensor beside the four whose names are fixed."""
    for name, labels, source in find_cells(folder, files, ["{field}"], folder.report.problems):
        yield name if name in CONTEXT_EXTRAS else "context", labels, source


def _check_context(rollout: Collector, cells: list[Found], lines: Mapping[tuple[Any, ...], _Line]) -> None:
    chunks = _read_frames(rollout, cells)
    blocks = (pair for found in chunks.values() for pair in found.values())
    ratios = Counter(tokens // len(frames) for tokens, frames in blocks if frames)
    frame_tokens = max(ratios, key=ratios.__getitem__, default=0)
    for key, found in chunks.items():
        line, count = lines[key], len(next(iter(found.values()))[1])
        if problem := context_problem(found, frame_tokens):
            rollout.spoil(line.labels, f"in chunk {line.labels['chunk']}, {problem}")
        elif line.context_frames != count:
            rollout.spoil(
                line.labels, f"{line.where} has context_frames {line.context_frames!r}, its files {count}"
            )


def _read_frames(rollout: Collector, cells: list[Found]) -> dict[tuple[Any, ...], dict[Any, tuple[int, Any]]]:
    """The tokens and the frame indices of each block, by chunk."""
    tokens = {
        tuple(at.values()): x.shape[-2:][:1]
        for name, at, x in cells
        if name == "context" and isinstance(x, Source)
    }
    chunks: dict[tuple[Any, ...], dict[Any, tuple[int, Any]]] = {}
    for name, labels, source in cells:
        *key, block = whole = tuple(labels.values())
        if name == "selected_frame_indices" and isinstance(source, Source) and tokens.get(whole):
            try:
                frames = source.read(Handles()).reshape(-1).tolist() if "int" in source.dtype else None
            except InputError as error:
                rollout.spoil(labels, error)
                continue
            if frames is None:
                rollout.spoil(labels, f"the frame indices of chunk {key[2]} are {source.dtype}, not integers")
            else:
                chunks.setdefault(tuple(key), {})[block] = (tokens[whole][0], frames)
    return chunks


def _add_previews(folder: Folder, rollout: Collector) -> None:
    for name, labels in folder.matching(_VIDEO).items():
        try:
            rollout.add("preview", labels, whole_file(folder.path(name)))
        except InputError as error:
            rollout.spoil(labels, error)
