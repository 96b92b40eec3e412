"""What the built-in teachers share: stored names, taps and their fields, and a checkpoint's contract."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from prefeat.common.arguments import check_count
from prefeat.common.errors import ContractError, UsageError
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.survey import outline, survey
from prefeat.processing.models.taps import BLOCK_FIELD, POOLS, Taps, check_blocks, check_names
from prefeat.processing.teacher import Teacher
from prefeat.store import put_batch
from prefeat.store.schema import Field, Ragged, Stage, check_name, check_same_stage

if TYPE_CHECKING:
    from torch import Tensor

    from prefeat.processing.models.outputs.network import Network
    from prefeat.store import Record

Axes = Mapping[str, int | Ragged]

DEFAULT_STAGE = "features"
FLOATS = ("bfloat16", "float16", "float32")
_USES = {
    "image": "an image model, which takes images or videos",
    "video": "a video model, which takes videos",
    "language": "a language model, which takes text",
}


class NamedTeacher(Teacher):
    """A teacher whose fields and axes are named after its stage, so that several can share a store.

    Args:
        dtype: The type that is stored.
        keep_bits: Round its values to that many mantissa bits, for a smaller store.
        stage: The name of the stage.
        batch_size: The most records in one pass.
    """

    _per: tuple[str, ...] = ("case",)

    def __init__(
        self,
        *,
        dtype: str = "bfloat16",
        keep_bits: int | None = None,
        stage: str = DEFAULT_STAGE,
        batch_size: int | None = None,
    ) -> None:
        self.dtype = check_choice(dtype, "dtype", FLOATS)
        self.keep_bits = keep_bits
        self.batch_size = check_count(self.batch_size if batch_size is None else batch_size, "batch_size")
        self._stage_name = check_name(stage, "stage")

    def name(self, word: str) -> str:
        """The stored name of a field, an axis or "block": `word`, or `<stage>_<word>` in another stage."""
        return word if self._stage_name == DEFAULT_STAGE else f"{self._stage_name}_{word}"

    def adopt(self, stored: Stage) -> None:
        try:
            check_same_stage(self._as_current(stored), self.stage)
        except ContractError as error:
            weights = {stage.contract.get("weights_sha256") for stage in (stored, self.stage)}
            if len(weights) > 1:
                raise ContractError(
                    f"the store's stage {stored.name!r} holds another model's values: the two differ in "
                    "weights_sha256. Give that model, or keep both with --stage NAME (stage= in Python)"
                ) from None
            advice = " ".join(self._options_to_resume(stored))
            raise ContractError(
                f"{error}. To go on with this store, give {advice}" if advice else str(error)
            ) from None
        self.stage = stored.replace(records_per_shard=self.stage.records_per_shard)

    def _as_current(self, stored: Stage) -> Stage:
        """A store's stage as this teacher would declare it, where the two differ in no value."""
        return stored

    def _options_to_resume(self, stored: Stage) -> Iterator[str]:
        """The options whose defaults the store was not built with."""
        mine, theirs = self.stage.contract, stored.contract
        if "blocks" in theirs and self.name(BLOCK_FIELD) in stored.fields.keys() - self.stage.fields:
            yield f"--blocks {','.join(map(str, theirs['blocks']))}"
        if theirs.get("precision") not in (None, mine.get("precision")):
            yield f"--precision {theirs['precision']}"
        for bits in {field.keep_bits for field in stored.fields.values()} - {None, self.keep_bits}:
            yield f"--keep-bits {bits}"

    def _make_stage(self, fields: Mapping[str, Field], contract: Mapping[str, Any]) -> Stage:
        named = {self.name(word): field for word, field in fields.items()}
        return Stage(self._stage_name, per=self._per, contract=contract, fields=named)

    def _case_field(self, axes: Axes, dtype: str, *, round: bool = False, dims: Sequence[str] = ()) -> Field:
        """`round` is for activations, which also take `keep_bits`. `dims` follow those of a record."""
        keep_bits = self.keep_bits if round else None
        return Field((*self._per, *dims), self._named(axes), dtype, round=round, keep_bits=keep_bits)

    def _named(self, axes: Axes) -> dict[str, int | Ragged]:
        return {self.name(axis): size for axis, size in axes.items()}


class TappedTeacher(NamedTeacher):
    """Stores what the taps of a model give, each in a field of its own.

    Args:
        outputs: The model's own, by name.
        modules: Submodules whose outputs are stored, by name.
        blocks: Those whose outputs are stored as `hidden`, counting from 0, or from -1 for the last.
        pool: "mean", "cls" or "last" stores one vector in place of a record's tokens.
        precision: The type that the model computes in. By default it is that of its weights.
        options: Those of `NamedTeacher`.
    """

    def __init__(
        self,
        *,
        outputs: Iterable[str] | None = None,
        modules: Iterable[str] | None = None,
        blocks: Iterable[int] | None = None,
        pool: str | None = None,
        precision: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if precision is not None:
            self.precision = check_choice(precision, "precision", FLOATS)
        self._loaded: Network | None = None
        self._asked_blocks = blocks
        self._taps = Taps(
            modules=check_names(modules, "modules"),
            outputs=check_names(outputs, "outputs"),
            pool=None if pool is None else check_choice(pool, "pool", POOLS),
        )
        others = {*self._taps.outputs, *([] if blocks is None else [BLOCK_FIELD])}
        if shared := others.intersection(self._taps.modules):
            raise UsageError(f"Two fields would be named {shared.pop()!r}. Build each in a stage of its own.")

    @cached_property
    def precision(self) -> str:
        """The type that the model computes in."""
        return self._own_precision()

    @property
    def blocks(self) -> tuple[int, ...]:
        """The blocks that are stored, counting from 0."""
        return self._taps.blocks

    def __getstate__(self) -> dict[str, Any]:
        """A copy sent to another process, such as a DataLoader worker, carries no loaded model."""
        return self.__dict__ | {"_loaded": None}

    @abstractmethod
    def _own_precision(self) -> str: ...

    @property
    def _network(self) -> Network:
        if self._loaded is None:
            raise UsageError("The teacher's model is not loaded. Call load(device) first.")
        return self._loaded

    def _settle_taps(self, model: str, depth: int | None, *, default: str) -> None:
        """Check the blocks against the model. With nothing asked for, its output `default` is stored."""
        taps = replace(self._taps, blocks=check_blocks(self._asked_blocks, depth, model))
        asked = taps.blocks or taps.modules or taps.outputs or taps.next_tokens
        self._taps = taps if asked else replace(taps, outputs=(default,))
        if taps.blocks:
            self.dimensions = {**self.dimensions, self.name("block"): taps.blocks}

    def _tap_fields(
        self,
        shapes: Mapping[str, Sequence[int | Ragged]],
        leading: Axes | None = None,
        *,
        token: Ragged | None = None,
    ) -> dict[str, Field]:
        """Fields for [token, width] or [width] before pooling, each with the axes `leading` in front.

        `token` replaces the number of tokens, where that varies.
        """
        if self._taps.pool and not any(len(shape) > 1 for shape in shapes.values()):
            raise UsageError("pool needs a block, a module or an output that has tokens, and none is stored.")
        axes = {}
        for word, shape in shapes.items():
            tokens = {} if self._taps.pool or len(shape) == 1 else {"token": token or shape[0]}
            axes[word] = {**(leading or {}), **tokens, "width": shape[-1]}
        return self._float_fields(axes, by_block=[BLOCK_FIELD] if self.blocks else [])

    def _float_fields(self, axes: Mapping[str, Axes], *, by_block: Collection[str]) -> dict[str, Field]:
        """An axis has one size in a store. So where a later field's differs, it is `<field>_<axis>`."""
        fields, sizes = {}, dict[str, int | Ragged]()
        for word, own in axes.items():
            named = {
                axis if sizes.setdefault(axis, n) == n else f"{word}_{axis}": n for axis, n in own.items()
            }
            dims = [self.name("block")] if word in by_block else []
            fields[word] = self._case_field(named, self.dtype, round=True, dims=dims)
        return fields

    def _put(
        self, records: Sequence[Record], results: Mapping[str, Tensor], lengths: Sequence[int] | None = None
    ) -> None:
        """Put a batch of each field. `lengths` cut the padding off those that have a ragged axis."""
        for word, values in results.items():
            name, block = self.name(word), self.name("block")
            field = self.stage.fields[name]
            cut = lengths if field.ragged else None
            if block not in field.dims:
                put_batch(records, name, values, lengths=cut)
                continue
            # One by one, since the store's dimension may have more labels, or another order.
            for place, label in enumerate(self.blocks):
                put_batch(records, name, values[:, place], lengths=cut, **{block: label})


class ModelTeacher(TappedTeacher):
    """A teacher made from a transformers or timm model, or from a LoRA adapter for one.

    Args:
        model: A hub name or a folder.
        revision: A branch, tag or commit on the hub.
        options: Those of `TappedTeacher`.
    """

    _modality: ClassVar[str]
    _kinds: ClassVar[Collection[str]]
    _input: ClassVar[str]

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._checkpoint = Checkpoint(model, revision=revision)
        self._outline = outline(self._checkpoint, self._modality)
        if (kind := self._outline.kind) not in self._kinds:
            use = _USES.get(kind, f"a model that takes {kind}")
            raise UsageError(f"{self._checkpoint.name} is {use}, but the inputs are {self._input}.")
        self._choose_taps()

    def _choose_taps(self, default: str = "last_hidden_state") -> None:
        self._settle_taps(self._checkpoint.name, self._outline.depth, default=default)

    def _own_precision(self) -> str:
        return self._checkpoint.precision()

    def _survey(self, **inputs: Any) -> dict[str, list[int]]:
        """The taps' shapes for an input, as `survey` takes it. Call it before `_load_network`."""
        shapes, self._unused = survey(self._checkpoint, self._taps, **inputs)
        return shapes

    def _describe_model(self) -> dict[str, Any]:
        """The contract's part about the model. Call it after all checks, since it downloads the weights."""
        return self._checkpoint.describe() | {"precision": self.precision} | self._taps.describe()

    def _load_network(self, device: str, trial: Callable[[Network], Mapping[str, Tensor]]) -> Network:
        """Refuses the model if a weight that its checkpoint lacks reaches the results of `trial`."""
        from prefeat.processing.models.outputs.pretrained import load_network

        return load_network(
            self._checkpoint,
            self._modality,
            self._taps,
            trial,
            precision=self.precision,
            device=device,
            unused=self._unused,
        )


def split_by(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places of equal keys."""
    groups: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        groups.setdefault(key, []).append(place)
    return list(groups.values())


def check_choice(value: str, option: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UsageError(f"{option} must be one of {', '.join(map(repr, choices))}; found {value!r}.")
    return value
