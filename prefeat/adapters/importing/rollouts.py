"""The hand-written layout of rollouts. A chunk counts only if a manifest's line says that it is finished."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prefeat.adapters.importing.collect import EXTRA, Collector, Hint, counted, make_plan
from prefeat.adapters.importing.folder import Folder, endings
from prefeat.adapters.importing.general import find_cells, gather
from prefeat.adapters.importing.patterns import Pattern
from prefeat.adapters.importing.plan import ImportPlan, Labels, Options
from prefeat.adapters.importing.sources import Handles, Json, Source
from prefeat.adapters.workloads.rollouts import context_problem
from prefeat.adapters.workloads.stages import rollout_stage, text_stage
from prefeat.common.errors import InputError
from prefeat.store.schema import Field, Ragged

_CASE = Pattern("cases/case_{case:d}.safetensors")
_CHUNK = "case_{case:d}/action_{action:d}/chunk_{chunk:d}.safetensors"
_STEPS, _CONTEXT = Pattern(f"steps/{_CHUNK}"), Pattern(f"context_prefeature/block_{{block:d}}/{_CHUNK}")
_VIDEO = Pattern("videos/case_{case:d}_action_{action:d}.mp4")
_STEP_TENSORS = ("step_{step:d}_{field}", "{field}_step_{step:d}")
_FILE_KEYS = ("step_tensor_file", "case_tensor_file", "context_tensor_files", "context_block_ids")
_OUR_KEYS = (*_FILE_KEYS, "context_frames", "schema_version", "padding")
_CONTEXT_EXTRAS = (
    "context_valid_mask",
    "selected_frame_indices",
    "rope_temporal_size",
    "start_rope_start_idx",
)


@dataclass(frozen=True)
class _Line:
    manifest: str
    where: str
    labels: dict[str, Any]
    files: dict[str, dict[str, Any]]
    """The step file and then the context files, each with its labels."""
    context_frames: Any
    metadata: Json


def plan_rollouts(folder: Folder, options: Options) -> ImportPlan:
    stage = rollout_stage(contract={}, targets={})
    rollout, fields = Collector(stage.name, stage.per, Hint(), drop_batch_axis=True), stage.fields
    # Nothing says that the files' masks are as long as their contexts.
    fields["context_valid_mask"] = Field(fields["context"].dims, {"context_mask_item": Ragged(0)}, "bool")
    rollout.expect("preview", fields["preview"], dtype="bytes", optional=lambda _: True)
    for name in ("metadata", "context", *_CONTEXT_EXTRAS):
        rollout.expect(name, fields[name], optional=rollout.unkept("block"))
    lines = _last_lines(folder)
    listed = {name: labels for line in lines.values() for name, labels in line.files.items()}
    _check_listed(folder, rollout, listed)
    for line in lines.values():
        rollout.add("metadata", line.labels, line.metadata)
    steps = {name: at for name, at in listed.items() if name in folder.files and "block" not in at}
    contexts = {name: at for name, at in listed.items() if name in folder.files and "block" in at}
    _add_contexts(folder, rollout, contexts, lines)
    gather(rollout, folder, steps, [*(options.tensors or _STEP_TENSORS), "{field}"])
    gather(rollout, folder, folder.matching(_VIDEO), ["{field}"], features="preview")
    known = {"chunk": _fit_chunks(folder, rollout, lines, options)}
    return make_plan("rollouts", [_text(folder, rollout), rollout], options, folder.report, known=known)


def _fit_chunks(folder: Folder, rollout: Collector, lines: Mapping[Labels, _Line], options: Options) -> range:
    """Tell each rollout which chunks it must have, and give those of all."""
    begun: defaultdict[Labels, set[int]] = defaultdict(set)
    for at in (*folder.matching(_STEPS).values(), *(line.labels for line in lines.values())):
        begun[at["case"], at["action"]].add(at["chunk"])
    seen = {int(chunk) for chunks in (*begun.values(), folder.stored.get("chunk", ())) for chunk in chunks}
    chunks = counted("chunk", seen, options, first=min(seen, default=0))
    ends = {key: max(found) + 1 for key, found in begun.items()}
    finished = set() if options.counts.get("chunk") else _finished(folder, lines, ends)
    fewer = []
    for key, end in ends.items():
        if end < chunks.stop and key not in finished and not options.allow_missing:
            problem = (
                f"it seems unfinished: it lacks chunk={end}. If it is only shorter, give --allow-missing"
            )
            rollout.spoil(dict(zip(rollout.per, key, strict=True)), problem)
        elif (own := range(min(begun[key]), end)) != chunks and not rollout.records[key].problem:
            rollout.narrow(key, "chunk", own)
            fewer.append(f"case={key[0]}, action={key[1]} with {own.start} to {end - 1}")
    if fewer:
        folder.report.notes.append(
            f"{len(fewer):,} rollout(s) have fewer chunks than others, such as {fewer[0]}"
        )
    return chunks


def _finished(folder: Folder, lines: Mapping[Labels, _Line], ends: Mapping[Labels, int]) -> set[Labels]:
    """The rollouts that show some sign of having come to their end, which no file states.

    One has a preview, or its worker went on to begin another, or it is as long as such a one of its case,
    or as all others of its action.
    """
    over: set[Labels] = {(at["case"], at["action"]) for at in folder.matching(_VIDEO).values()}
    begun, last_beginning = set(), {}
    for number, (key, line) in enumerate(lines.items()):
        if (line.manifest, key[:2]) not in begun:
            begun.add((line.manifest, key[:2]))
            last_beginning[line.manifest] = number
    for number, (key, line) in enumerate(lines.items()):
        if line.labels["chunk"] + 1 == ends[key[:2]] and number < last_beginning[line.manifest]:
            over.add(key[:2])
    of_case = {(case, ends.get((case, action))) for case, action in over}
    of_action = Counter(action for _, action in ends)
    alike = Counter((action, end) for (_, action), end in ends.items())
    return {
        (case, action)
        for (case, action), end in ends.items()
        if (case, end) in of_case or 1 < alike[action, end] == of_action[action]
    }


def _text(folder: Folder, rollout: Collector) -> Collector:
    stage = text_stage(contract={})
    text = Collector(stage.name, stage.per, EXTRA, drop_batch_axis=True)
    for name, field in stage.fields.items():
        text.expect(name, field, optional=text.unkept("block", stage.fields))
    gather(text, folder, folder.matching(_CASE), ["block_{block:d}_{field}", "{field}"])
    for case, _ in rollout.records:
        if (case,) not in text.records:
            text.spoil({"case": case}, "it has rollouts, but no file in cases/")
    return text


def _last_lines(folder: Folder) -> dict[Labels, _Line]:
    """The last line of each chunk, in the order of those lines."""
    lines: dict[Labels, _Line] = {}
    for manifest in folder.require(Pattern("manifests/{name}.jsonl")):
        for where, row in folder.lines(manifest):
            try:
                line = _read_line(manifest, where, row, folder.report.notes)
            except InputError as error:
                folder.report.problems.append(f"{where}: {error}")
                continue
            if earlier := lines.pop(key := tuple(line.labels.values()), None):
                folder.report.notes.append(f"{earlier.where} gives way to {where}, which repeats its key")
            lines[key] = line
    return lines


def _read_line(manifest: str, where: str, row: Mapping[str, Any], notes: list[str]) -> _Line:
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
    return _Line(manifest, where, labels, files, row.get("context_frames"), Json.of(theirs))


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
        if name not in listed:
            rollout.spoil(labels, f"it is unfinished: no line of a manifest lists {name}")
    for name, labels in folder.matching(_CONTEXT).items():
        record = rollout.records.get((labels["case"], labels["action"]))
        if name not in listed and not (record and record.problem):
            folder.report.problems.append(f"no line of a manifest lists {name}")


def _add_contexts(
    folder: Folder, rollout: Collector, files: Mapping[str, Mapping[str, Any]], lines: Mapping[Labels, _Line]
) -> None:
    """The prefeature is a file's one tensor beside the four whose names are fixed."""
    tensors: defaultdict[Labels, dict[str, Source]] = defaultdict(dict)
    for name, labels, source in find_cells(folder, files, ["{field}"], folder.report.problems):
        rollout.add(field := name if name in _CONTEXT_EXTRAS else "context", labels, source)
        if isinstance(source, Source):
            tensors[tuple(labels.values())][field] = source
    chunks: defaultdict[Labels, dict[Any, tuple[int, Any]]] = defaultdict(dict)
    for (case, action, chunk, block), found in tensors.items():
        context, indices = found.get("context"), found.get("selected_frame_indices")
        try:
            if indices and "int" not in indices.dtype:
                raise InputError(f"the frame indices of chunk {chunk} are {indices.dtype}, not integers")
            if indices and context and context.shape:
                chunks[case, action, chunk][block] = context.shape[-2:][0], indices.read(Handles()).ravel()
        except InputError as error:
            rollout.spoil({"case": case, "action": action}, error)
    ratios = Counter(
        tokens // len(x) for blocks in chunks.values() for tokens, x in blocks.values() if len(x)
    )
    frame_tokens = max(ratios, key=ratios.__getitem__, default=0)
    for key, blocks in chunks.items():
        line, (_, frames) = lines[key], next(iter(blocks.values()))
        if problem := context_problem(blocks, frame_tokens):
            rollout.spoil(line.labels, f"in chunk {line.labels['chunk']}, {problem}")
        elif line.context_frames != len(frames):
            problem = f"{line.where} has context_frames {line.context_frames!r}, its files {len(frames)}"
            rollout.spoil(line.labels, problem)
