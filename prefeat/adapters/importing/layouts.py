"""The hand-written layouts of trajectories, predictor samples and decision features."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from prefeat.adapters.importing.collect import EXTRA, Collector, Hint, counted, make_plan
from prefeat.adapters.importing.folder import Folder, Tensors
from prefeat.adapters.importing.general import find_cells, gather, no_place
from prefeat.adapters.importing.patterns import Pattern
from prefeat.adapters.importing.plan import ImportPlan, Options
from prefeat.adapters.importing.sources import Json
from prefeat.adapters.workloads.cases import read_cases
from prefeat.adapters.workloads.decisions import example_problem
from prefeat.adapters.workloads.stages import decision_stage, predictor_stage, trajectory_stage
from prefeat.common.errors import InputError
from prefeat.processing.inputs.lines import is_unicode
from prefeat.store.schema import Label


class _File(NamedTuple):
    path: str
    tensors: Sequence[str]
    fields: Mapping[str, str]


_PREDICTOR_FILES = [
    _File(
        "trajectory.safetensors",
        ["chunk_{chunk:d}_step_{step:d}_{field}", "chunk_{chunk:d}_{field}"],
        {"final_hidden": "hidden"},
    ),
    _File(
        "clean_prefeatures/block_{block:d}.safetensors",
        ["chunk_{chunk:d}", "chunk_{chunk:d}_{field}"],
        {"features": "prefeature"},
    ),
    _File("cross_attention.safetensors", ["block_{block:d}_{field}"], {"k": "cross_k", "v": "cross_v"}),
]


def plan_trajectories(folder: Folder, options: Options) -> ImportPlan:
    files = folder.require(Pattern("steps/case_{case:d}/chunk_{chunk:d}.safetensors"))
    cases = {case["case_id"]: case for case in read_cases(options.cases or _only_case_list(folder))}
    stage = trajectory_stage(contract={})
    collector = Collector(stage.name, stage.per, Hint(), drop_batch_axis=True)
    for name, field in stage.fields.items():
        collector.expect(name, field, dtype=None if name == "timestep" else field.dtype)
    for case_id, case in cases.items():
        collector.add("source", {"case": case_id}, Json.of(case))
    for labels in files.values():
        if labels["case"] not in cases:
            collector.spoil(labels, "it has files, but the case list has no such case")
    gather(collector, folder, files, ["step_{step:d}_{field}"], final_hidden="hidden")
    chunks = counted("chunk", collector.seen("chunk"), options)
    return make_plan("trajectories", [collector], options, folder.report, known={"chunk": chunks})


def _only_case_list(folder: Folder) -> str:
    if len(lists := list(folder.matching(Pattern("{name}.jsonl")))) != 1:
        raise InputError(
            f"expected one JSONL file of cases in {folder.root}, found {lists}. Name it with --cases"
        )
    return folder.path(lists[0])


def plan_predictor(folder: Folder, options: Options) -> ImportPlan:
    folder.require(Pattern("prompt_{prompt:d}/trajectory.safetensors"))
    stage = predictor_stage(contract={})
    collector = Collector(stage.name, stage.per, EXTRA, drop_batch_axis=True)
    no_prefeature, no_cross = (
        collector.unkept("block", ["prefeature"]),
        collector.unkept("block", ["cross_k", "cross_v"]),
    )

    def unread(field: str, at: Mapping[str, Any]) -> bool:
        """Whether no sample reads this cell."""
        if field == "prefeature":
            return at["chunk"] == known["chunk"][-1] or no_prefeature(at)
        return no_cross(at) or (at.get("chunk") == 0 and (field != "hidden" or at["step"] == 0))

    for name, field in stage.fields.items():
        collector.expect(name, field, optional=partial(unread, name))
    for file, apart in itertools.product(_PREDICTOR_FILES, ["", "chunk0_context/"]):
        files = folder.matching(Pattern(f"prompt_{{prompt:d}}/{apart}{file.path}"))
        for name, labels, source in find_cells(
            folder, files, [*file.tensors, "{field}"], folder.report.problems
        ):
            name = file.fields.get(name, name)
            has_twin = apart and "chunk" not in labels and not name.startswith("cross_")
            collector.add(f"chunk0_{name}" if has_twin else name, labels, source)
    known = {dim: counted(dim, collector.seen(dim), options) for dim in ("chunk", "step")}
    return make_plan("predictor", [collector], options, folder.report, known=known)


def plan_decisions(folder: Folder, options: Options) -> ImportPlan:
    folder.require(Pattern("manifest.jsonl"))
    lines = _last_lines(folder)
    stage = decision_stage(contract={}, width=1)
    collector = Collector(stage.name, stage.per, Hint(), drop_batch_axis=False)
    collector.expect("feats", stage.fields["feats"])
    claims = Counter(file for _, file, _ in lines.values())
    tensors = dict(folder.scan([file for file in claims if file in folder.files]))
    for case, (where, file, example) in lines.items():
        problem = (
            f"another line names {file} too" if claims[file] > 1 else _fault(file, tensors.get(file), example)
        )
        if problem or not isinstance(found := tensors.pop(file), dict):
            collector.spoil({"case": case}, f"{where}: {problem}")
            continue
        collector.add("feats", {"case": case}, found.pop("feats"))
        collector.add("example", {"case": case}, example)
        folder.report.problems += [no_place(name, file) for name in found]
    folder.report.problems += [f"no line of the manifest names {name}" for name in folder.take_unused()]
    return make_plan("decisions", [collector], options, folder.report, known={"case": list(lines)})


def _fault(file: str, tensors: Tensors | None, example: Json) -> str | None:
    if not isinstance(tensors, dict):
        return str(tensors or f"the folder has no file {file!r}")
    if "feats" not in tensors or len(tensors["feats"].shape) != 2:
        shapes = {name: x.shape for name, x in tensors.items()}
        return f"expected a matrix 'feats' in {file}, found {shapes}"
    return example_problem(example.read(), tensors["feats"].shape[0])


def _last_lines(folder: Folder) -> dict[Label, tuple[str, str, Json]]:
    """The place, file and example of the last line of each id, in the order of those lines."""
    lines: dict[Label, tuple[str, str, Json]] = {}
    for where, row in folder.lines("manifest.jsonl"):
        case, written = row.get("id"), row.pop("path", None)
        if not _is_label(case) or not isinstance(written, str):
            folder.report.problems.append(
                f"{where}: expected an id and a path, found {case!r} and {written!r}"
            )
            continue
        line = (where, folder.find(written) or written, Json.of(row))
        if earlier := lines.pop(row["id"], None):
            findings = folder.report.notes if earlier[1:] == line[1:] else folder.report.problems
            findings.append(f"{earlier[0]} gives way to {where}, which repeats its id {case!r}")
        lines[row["id"]] = line
    if len(set(map(type, lines))) < 2:
        return lines
    if len(as_text := {str(case): line for case, line in lines.items()}) < len(lines):
        raise InputError("manifest.jsonl has the same id as a number and as text. Change one of them")
    return dict(as_text.items())


def _is_label(value: Any) -> bool:
    return is_unicode(value) if isinstance(value, str) else type(value) is int and abs(value) < 1 << 63
