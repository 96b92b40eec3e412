"""What users declare: stages, their fields and their contracts."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import orjson

from prefeat.common.arguments import check_count
from prefeat.common.errors import ContractError, UsageError
from prefeat.store.schema.dtypes import ENCODED, FLOATS, dtype_name

MAX_RANK = 32
DEFAULT_ENCODED_BYTES = {"text": 1 << 20, "json": 1 << 20, "bytes": 1 << 28}

_NAME = re.compile(r"(?!_)\w[\w.-]{0,63}", re.ASCII)
_RESERVED = ("commits", "zarr.json")


def check_name(name: object, kind: str) -> str:
    """Names become folders and keyword arguments, so they are kept plain."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.lower() in _RESERVED:
        raise UsageError(
            f"{name!r} cannot name {'an' if kind == 'axis' else 'a'} {kind}: "
            "use up to 64 ASCII letters, digits, '_', '.' and '-', "
            f"starting with a letter or digit, other than {' and '.join(_RESERVED)}"
        )
    return name


def _check_bits(bits: int, dtype: str) -> int:
    if dtype not in FLOATS:
        raise UsageError(f"keep_bits rounds floats, and this field is {dtype}")
    return check_count(bits, f"keep_bits of {dtype}", 0, ml_dtypes.finfo(dtype).nmant)


def _dimension_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(check_name(name, "dimension") for name in ([names] if isinstance(names, str) else names))


@dataclass(frozen=True)
class Ragged:
    """A tensor axis whose length differs between cells, from 0 to `maximum`.

    Args:
        maximum: The longest that a cell may be.

    Example:
        pf.Field("case", {"token": pf.Ragged(4096), "width": 768}, "bfloat16")
    """

    maximum: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "maximum", check_count(self.maximum, "a ragged maximum", low=0))


class Field:
    """One array: index dimensions, then tensor axes.

    Args:
        dims: The dimensions that name a cell.
        axes: The size of each tensor axis, or a `Ragged` maximum.
        dtype: A NumPy or torch type or its name, or "text", "json" or "bytes". Those three take one ragged
            axis that limits a cell's bytes, and get a default one if `axes` is left out.
        round: Allow a rounding cast to a float type.
        finite: False allows NaN and Inf.
        keep_bits: Round floats to that many mantissa bits, to nearest even, which makes them compress better.
            A normal value is then off by at most 2^-(keep_bits + 1) of itself. It implies `round`.

    Example:
        pf.Field(("case", "block"), {"token": 257, "width": 384}, "bfloat16")
    """

    def __init__(
        self,
        dims: str | Sequence[str],
        axes: Mapping[str, int | Ragged] | None = None,
        dtype: object = None,
        *,
        round: bool = False,
        finite: bool = True,
        keep_bits: int | None = None,
    ) -> None:
        if not isinstance(axes, Mapping | None):
            raise UsageError(f"a field's axes map names to sizes, like {{'width': 768}}, not {axes!r}")
        self.dims = _dimension_names(dims)
        self.axes: dict[str, int | Ragged] = {
            check_name(name, "axis"): size if isinstance(size, Ragged) else check_count(size, repr(name), 0)
            for name, size in (axes or {}).items()
        }
        self.dtype = dtype_name(dtype)
        self.round, self.finite = bool(round) or keep_bits is not None, bool(finite)
        self.keep_bits = None if keep_bits is None else _check_bits(keep_bits, self.dtype)
        self._check()

    def _check(self) -> None:
        names = (*self.dims, *self.axes)
        if len(set(names)) != len(names):
            raise UsageError(f"a field's dimensions and axes must all differ, but they are {names}")
        if len(names) > MAX_RANK or not (names or self.dtype in ENCODED):
            raise UsageError(f"a field has 1 to {MAX_RANK} dimensions and axes in all, not {len(names)}")
        if self.dtype in ENCODED and self.axes and not len(self.axes) == len(self.ragged) == 1:
            raise UsageError(f"a {self.dtype} field takes no axes or one ragged axis, not {self.axes}")

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size of each tensor axis, ragged ones at their maximum."""
        return tuple(size.maximum if isinstance(size, Ragged) else size for size in self.axes.values())

    @property
    def ragged(self) -> tuple[str, ...]:
        """The names of the ragged axes."""
        return tuple(name for name, size in self.axes.items() if isinstance(size, Ragged))

    @property
    def ragged_places(self) -> list[int]:
        """Where the ragged axes stand among the tensor axes."""
        return [place for place, size in enumerate(self.axes.values()) if isinstance(size, Ragged)]

    def to_json(self) -> dict[str, Any]:
        axes = [[name, size, name in self.ragged] for name, size in zip(self.axes, self.sizes, strict=True)]
        options = {"dtype": self.dtype, "round": self.round, "finite": self.finite}
        rounding = {} if self.keep_bits is None else {"keep_bits": self.keep_bits}
        return {"dims": list(self.dims), "axes": axes, **options, **rounding}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Field:
        axes = {name: Ragged(size) if ragged else size for name, size, ragged in saved["axes"]}
        options = {"round": saved["round"], "finite": saved["finite"], "keep_bits": saved.get("keep_bits")}
        return cls(saved["dims"], axes, saved["dtype"], **options)

    def replace(self, **changes: Any) -> Field:
        """A copy with some arguments changed."""
        return Field(**{**vars(self), **changes})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and self.to_json() == other.to_json()

    def __repr__(self) -> str:
        options = f"round={self.round}, finite={self.finite}, keep_bits={self.keep_bits}"
        return f"Field({self.dims}, {self.axes}, {self.dtype!r}, {options})"


class Stage:
    """The fields that one teacher writes together, one record for each key of the `per` dimensions.

    Args:
        name: The stage's name in its store.
        per: The dimensions that name a record. Every field has them.
        fields: Each `Field` by its name.
        contract: JSON that says what produced the values. A writer with another contract is refused.
        compress: False stores raw bytes.
        records_per_shard: Overrides the automatic size of a shard.

    Example:
        pf.Stage("teacher", per="case", fields={"hidden": hidden}, contract={"model": "dinov2-small"})
    """

    def __init__(
        self,
        name: str,
        *,
        per: str | Sequence[str],
        fields: Mapping[str, Field],
        contract: Mapping[str, Any] | None = None,
        compress: bool = True,
        records_per_shard: int | None = None,
    ) -> None:
        self.name = check_name(name, "stage")
        self.per = _dimension_names(per)
        if not fields or len(set(self.per)) != len(self.per):
            raise UsageError(f"stage {name!r} needs at least one field, and `per` dimensions that all differ")
        self.fields = {check_name(key, "field"): self._adopt(key, field) for key, field in fields.items()}
        if not isinstance(contract, Mapping | None):
            raise UsageError(f"the contract of stage {name!r} must be a dict, not {contract!r}")
        self.contract: dict[str, Any] = as_json(contract or {}, "the contract")
        self.compress = bool(compress)
        self.records_per_shard = (
            None if records_per_shard is None else check_count(records_per_shard, "records_per_shard")
        )

    def _adopt(self, name: str, field: Field) -> Field:
        if not isinstance(field, Field):
            raise UsageError(f"field {name!r} must be a Field, not {field!r}")
        if not set(self.per) <= set(field.dims):
            raise UsageError(f"field {name!r} has {field.dims}, but its stage runs per {self.per}")
        if field.dtype in ENCODED and not field.axes:
            axes = {f"{name}_byte": Ragged(DEFAULT_ENCODED_BYTES[field.dtype])}
            return Field(field.dims, axes, field.dtype)
        return field

    @property
    def contract_hash(self) -> str:
        """The SHA-256 of the contract's canonical JSON, in hex."""
        return hashlib.sha256(
            json.dumps(self.contract, sort_keys=True, separators=(",", ":")).encode()
        ).hexdigest()

    def replace(self, **changes: Any) -> Stage:
        """A copy with some arguments changed."""
        return Stage(**{**vars(self), **changes})

    def to_json(self) -> dict[str, Any]:
        fields = {name: field.to_json() for name, field in self.fields.items()}
        return {**vars(self), "per": list(self.per), "fields": fields}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Stage:
        fields = {name: Field.from_json(field) for name, field in saved["fields"].items()}
        return cls(**{**saved, "fields": fields})

    def __repr__(self) -> str:
        return f"Stage({self.name!r}, per={self.per}, fields={list(self.fields)})"


def plain_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")


def as_json(value: object, what: str) -> Any:
    """The value as it will be once stored and read back."""
    try:
        plain = json.loads(json.dumps(value, allow_nan=False, default=plain_json))
        return orjson.loads(orjson.dumps(plain, option=orjson.OPT_SORT_KEYS))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what} must be plain JSON: {error}") from error


_ABSENT = object()


def differences(stored: Any, given: Any, path: str = "", *, subset: bool = False) -> Iterator[str]:
    """A line for each place where two JSON values differ. `subset` ignores keys that `given` leaves out."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in given if subset else {**stored, **given}:
            inner = f"{path}.{key}" if path else key
            yield from differences(stored.get(key, _ABSENT), given.get(key, _ABSENT), inner, subset=subset)
    elif _show(stored) != _show(given):
        yield f"  {path}: the store has {_show(stored)}, this run has {_show(given)}"


def _show(value: object) -> str:
    return "nothing" if value is _ABSENT else json.dumps(value, sort_keys=True, ensure_ascii=False)


def check_same_stage(stored: Stage, given: Stage) -> None:
    given = given.replace(records_per_shard=given.records_per_shard if given.per else None)
    given = given.replace(records_per_shard=given.records_per_shard or stored.records_per_shard)
    if lines := list(differences(stored.to_json(), given.to_json())):
        raise ContractError(
            "\n".join([f"the store's stage {stored.name!r} differs from this one:", *lines])
            + "\nUse the same settings, or write to another stage or store"
        )
