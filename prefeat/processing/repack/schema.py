"""The stages and labels of a repacked store, from those of its sources."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from prefeat.common.errors import ContractError, LabelError, UsageError
from prefeat.store import Store, find_labels, labels_of
from prefeat.store.schema import FLOATS, Field, Label, Ragged, Stage, as_label, check_labels, check_same_stage

Dimensions = dict[str, Sequence[Label]]
KeepBits = int | Mapping[str, int] | None

_ACTIVATION_AXES = ("width", "channel")


class Schema:
    """Raises if the sources do not fit together.

    Attributes:
        dimensions: Each one's labels, in the order of the sources.
        stages: Each stage by name, with no size of shard yet.
        holders: For a stage's name, the sources that have it.
    """

    def __init__(
        self,
        sources: Sequence[Store],
        fields: Iterable[str] | None,
        select: Mapping[str, Any],
        keep_bits: KeepBits,
    ) -> None:
        known = list(dict.fromkeys(itertools.chain(*sources)))
        chosen = known if fields is None else [fields] if isinstance(fields, str) else list(fields)
        if not chosen or not set(chosen) <= set(known):
            raise LabelError(f"cannot repack the fields {chosen}: the sources have {known}")
        self._bits = _bits_by_field(keep_bits, {x: s[x].declared for s in sources for x in s if x in chosen})
        self.holders: dict[str, list[Store]] = {}
        users: dict[str, dict[Store, None]] = {}
        for store in sources:
            for stage in (x for x in store.stages.values() if x.fields.keys() & chosen):
                self.holders.setdefault(stage.name, []).append(store)
                for dim in (
                    dim for name in stage.fields if name in chosen for dim in stage.fields[name].dims
                ):
                    users.setdefault(dim, {})[store] = None
        if unused := [dim for dim in select if dim not in users]:
            raise UsageError(
                f"cannot select by {unused[0]!r}: the chosen fields have the dimensions {list(users)}"
            )
        order = dict.fromkeys(dim for store in sources for dim in labels_of(store) if dim in users)
        self.dimensions: Dimensions = {dim: _labels(users[dim], dim, select.get(dim, ...)) for dim in order}
        self.stages = {name: self._joined(name, chosen) for name in self.holders}

    def _joined(self, name: str, fields: Collection[str]) -> Stage:
        stores = self.holders[name]
        stages = [self._narrowed(store, store.stages[name], fields) for store in stores]
        ragged = _ragged_axes([field for stage in stages for field in stage.fields.values()])
        first, *others = (
            stage.replace(fields={n: _widened(x, ragged) for n, x in stage.fields.items()})
            for stage in stages
        )
        for store, other in zip(stores[1:], others, strict=True):
            try:
                check_same_stage(first, other.replace(compress=first.compress))
            except ContractError as error:
                differences = "\n".join(str(error).splitlines()[1:-1])
                raise ContractError(
                    f"cannot join stage {name!r} of {stores[0].location} (the store) and of {store.location} "
                    f"(this run):\n{differences}\nLeave the stage out with --field, or one of the sources"
                ) from None
        return first

    def _narrowed(self, store: Store, stage: Stage, names: Collection[str]) -> Stage:
        """The stage as a teacher would declare it that was asked for only these fields and labels."""
        fields = {
            name: _rounded(name, x, self._bits.get(name)) for name, x in stage.fields.items() if name in names
        }
        spanned, contract = _spanned(fields.values(), stage), dict(stage.contract)
        for dim in spanned:
            labels = self.dimensions[dim]
            if lacking := list(itertools.compress(labels, find_labels(store, dim, labels) < 0)):
                raise ContractError(
                    f"each record of stage {stage.name!r} spans {dim!r}, and {store.location} lacks its "
                    f"labels {lacking[:10]}. Choose those that all sources have with --select"
                )
        for key, listed in stage.contract.items():
            if not isinstance(listed, list) or not listed:
                continue
            for dim in _spanned(stage.fields.values(), stage):
                if dim.endswith(key.removesuffix("s")) and listed == list(labels_of(store)[dim]):
                    contract[key] = [x for x in listed if dim in spanned and x in self.dimensions[dim]]
            if all(_is_field(item, stage.fields, stage) for item in listed):
                contract[key] = [item for item in listed if _is_field(item, fields, stage)]
            if not contract[key]:
                del contract[key]
        return stage.replace(fields=fields, contract=contract, records_per_shard=None)


def _bits_by_field(keep_bits: KeepBits, fields: Mapping[str, Field]) -> Mapping[str, int]:
    """A bare number is for activations alone, since it would spoil timesteps and log-probabilities."""
    if keep_bits is None:
        return {}
    if not isinstance(keep_bits, Mapping):
        floats = {name: x for name, x in fields.items() if x.dtype in FLOATS}
        names = [
            name for name, x in floats.items() if any(axis.endswith(_ACTIVATION_AXES) for axis in x.axes)
        ]
        if not names:
            raise UsageError(
                f"no float field has an axis like {' or '.join(_ACTIVATION_AXES)}, so name those to round, "
                f"out of {list(floats)}: --keep-bits FIELD=N (a dict in Python)"
            )
        return dict.fromkeys(names, keep_bits)
    if unknown := [name for name in keep_bits if name not in fields]:
        raise LabelError(f"cannot round {unknown[0]!r}: the chosen fields are {list(fields)}")
    return keep_bits


def _rounded(name: str, field: Field, bits: int | None) -> Field:
    if bits is None:
        return field
    if field.keep_bits is not None and field.keep_bits < bits:
        raise UsageError(
            f"field {name!r} has only {field.keep_bits} mantissa bits left, so it cannot keep {bits}"
        )
    return field.replace(keep_bits=bits)


def _spanned(fields: Iterable[Field], stage: Stage) -> set[str]:
    return {dim for field in fields for dim in field.dims} - set(stage.per)


def _is_field(item: Any, fields: Collection[str], stage: Stage) -> bool:
    return isinstance(item, str) and (item in fields or f"{stage.name}_{item}" in fields)


def _ragged_axes(fields: Sequence[Field]) -> dict[str, Ragged]:
    """The axes that are ragged in any of the fields, each with room for all."""
    sizes = [(axis, size) for field in fields for axis, size in zip(field.axes, field.sizes, strict=True)]
    ragged = {axis for field in fields for axis in field.ragged}
    return {axis: Ragged(size) for axis, size in sorted(sizes) if axis in ragged}


def _widened(field: Field, ragged: Mapping[str, Ragged]) -> Field:
    return field.replace(axes={axis: ragged.get(axis, size) for axis, size in field.axes.items()})


def _labels(stores: Iterable[Store], dim: str, wanted: Any) -> Sequence[Label]:
    first, *others = (labels_of(store)[dim] for store in stores)
    labels = first
    if any(len(other) != len(first) or other[:] != first[:] for other in others):
        labels = check_labels(dim, dict.fromkeys(itertools.chain(first, *others)))
    if wanted is ...:
        return labels
    chosen = set(check_labels(dim, wanted if as_label(wanted) is None else [wanted]))
    if not chosen:
        raise UsageError(f"no label of {dim!r} is selected")
    found = [label for label in labels if label in chosen]
    if len(found) < len(chosen):
        raise LabelError(f"no source has {dim}={min(chosen - set(found))!r}")
    return found
