"""What the image, video and text teachers share: options, names, the contract and the loaded model."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar

from prefeat.common.arguments import check_count
from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.survey import outline
from prefeat.processing.teacher import Teacher
from prefeat.store.schema import Field, Ragged, Stage, check_name

if TYPE_CHECKING:
    from torch import Tensor

    from prefeat.processing.models.outputs.network import Network
    from prefeat.store import Record

DEFAULT_STAGE = "features"
_FLOATS = ("bfloat16", "float16", "float32")
_USES = {
    "image": "an image model, which takes images or videos",
    "video": "a video model, which takes videos",
    "language": "a language model, which takes text",
}


class ModelTeacher(Teacher):
    """A teacher that stores the outputs of some blocks of a Hugging Face model, one record a case.

    Args:
        model: A hub name or a folder.
        blocks: Those whose outputs are stored, counting from 0. By default it is the last.
        dtype: The type that is stored.
        precision: The type that the model computes in.
        stage: The name of the stage.
        batch_size: The most records in one pass.
        revision: A branch, tag or commit on the hub.
    """

    _modality: ClassVar[str]
    _kinds: ClassVar[Collection[str]]
    _input: ClassVar[str]

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        blocks: Iterable[int] | None = None,
        dtype: str = "bfloat16",
        precision: str = "float32",
        stage: str = DEFAULT_STAGE,
        batch_size: int | None = None,
        revision: str | None = None,
    ) -> None:
        self.dtype, self.precision = _float_type("dtype", dtype), _float_type("precision", precision)
        self.batch_size = check_count(self.batch_size if batch_size is None else batch_size, "batch_size")
        self._stage_name = check_name(stage, "stage")
        self._loaded: Network | None = None
        self._checkpoint = Checkpoint(model, revision=revision)
        self._outline = outline(self._checkpoint, self._modality)
        self._check_kind()
        self.blocks = self._choose_blocks(blocks)
        self.dimensions = {self.name("block"): self.blocks}

    def name(self, word: str) -> str:
        """The stored name of a field, an axis or "block": `word`, or `<stage>_<word>` in another stage."""
        return word if self._stage_name == DEFAULT_STAGE else f"{self._stage_name}_{word}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy sent to another process, such as a DataLoader worker, carries no weights."""
        return self.__dict__ | {"_loaded": None}

    @property
    def _network(self) -> Network:
        if self._loaded is None:
            raise self._not_loaded()
        return self._loaded

    def _not_loaded(self) -> UsageError:
        return UsageError(f"The model {self._checkpoint.name} is not loaded. Call load(device) first.")

    def _load_network(self, device: str, *, head: bool = False) -> Network:
        from prefeat.processing.models.outputs.network import Network

        return Network(
            self._checkpoint,
            modality=self._modality,
            blocks=self.blocks,
            precision=self.precision,
            device=device,
            head=head,
        )

    def _describe_model(self) -> dict[str, Any]:
        """The contract's part about the model. Call it after all checks, since it downloads the weights."""
        return {
            "weights_sha256": self._checkpoint.pin_weights(),
            "config": self._checkpoint.config,
            "precision": self.precision,
            "blocks": list(self.blocks),
        }

    def _make_stage(self, fields: Mapping[str, Field], contract: Mapping[str, Any]) -> Stage:
        named = {self.name(word): field for word, field in fields.items()}
        return Stage(self._stage_name, per=("case",), contract=contract, fields=named)

    def _case_field(self, axes: Mapping[str, int | Ragged], dtype: str) -> Field:
        return Field(("case",), self._named(axes), dtype)

    def _block_field(self, axes: Mapping[str, int | Ragged]) -> Field:
        return Field(("case", self.name("block")), self._named(axes), self.dtype, round=True)

    def _named(self, axes: Mapping[str, int | Ragged]) -> dict[str, int | Ragged]:
        return {self.name(axis): size for axis, size in axes.items()}

    def _put_blocks(self, record: Record, word: str, tensors: Iterable[Tensor]) -> None:
        for block, tensor in zip(self.blocks, tensors, strict=True):
            record.put(self.name(word), tensor, **{self.name("block"): block})

    def _check_kind(self) -> None:
        kind = self._outline.kind
        if kind not in self._kinds:
            use = _USES.get(kind, f"a model that takes {kind}")
            raise UsageError(f"{self._checkpoint.name} is {use}, but the inputs are {self._input}.")

    def _choose_blocks(self, blocks: Iterable[int] | None) -> Sequence[int]:
        depth = self._outline.depth
        if blocks is None:
            return (depth - 1,)
        chosen = list(blocks) if isinstance(blocks, Iterable) else []
        if not chosen or not all(_is_int(block) and 0 <= block < depth for block in chosen):
            raise UsageError(
                f"{self._checkpoint.name} has {depth} blocks, so blocks must be a list of numbers from 0 to "
                f"{depth - 1}; found {blocks!r}."
            )
        return tuple(sorted(set(map(int, chosen))))


def _is_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _float_type(option: str, value: str) -> str:
    if value not in _FLOATS:
        raise UsageError(f"{option} must be one of {', '.join(map(repr, _FLOATS))}; found {value!r}.")
    return value
