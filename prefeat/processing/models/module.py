"""The teacher for a user's own `nn.Module`."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from prefeat.common.arguments import check_count
from prefeat.common.errors import ContractError, UsageError
from prefeat.processing.models.base import TappedTeacher, split_by
from prefeat.processing.models.taps import Taps
from prefeat.processing.teacher import Row
from prefeat.store.schema import Ragged

if TYPE_CHECKING:
    from torch import Tensor, nn

    from prefeat.processing.models.outputs.network import Network
    from prefeat.store import Record

    Input = Tensor | Mapping[str, Tensor]

_OWN_OUTPUT = "output"


class ModuleTeacher(TappedTeacher):
    """Stores outputs of your own `nn.Module`, in evaluation mode, with its weights' hash in the contract.

    With nothing asked for, what it returns is stored as `output`. Inputs are never padded: those of one
    shape are stacked and run together. An output of three axes is taken for [batch, token, width].

    Args:
        model: The module, which is copied. Or a function that makes it, so that no weights travel to workers.
        prepare: Turns a row into one record's input: a tensor, or a dict of them for keyword arguments.
        example: One such input. The model runs on it, which shows the fields' shapes.
        columns: The input columns that `prepare` reads.
        suffixes: The file endings to take from a folder of inputs.
        max_tokens: The most tokens of a record, if their number varies.
        contract: JSON for whatever else decides the values, such as the version of `prepare`.
        options: Those of all model teachers: outputs, modules, blocks, pool, dtype, keep_bits,
            precision, stage and batch_size.

    Example:
        pf.ModuleTeacher(net, load_picture, example=torch.zeros(3, 64, 64), modules=["layer3"], pool="mean")
    """

    batch_size = 16

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module],
        prepare: Callable[[Row], Input],
        *,
        example: Input,
        columns: Sequence[str] = ("media",),
        suffixes: Sequence[str] = (),
        max_tokens: int | None = None,
        contract: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        from torch import nn

        from prefeat.processing.models.outputs.network import find_blocks

        super().__init__(**options)
        # Copied now as well, since the caller may go on to train theirs.
        self._make = partial(copy.deepcopy, copy.deepcopy(model)) if isinstance(model, nn.Module) else model
        self._prepare, self.columns, self.suffixes = prepare, columns, suffixes
        module = self._make() if callable(self._make) else None
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"model must be an nn.Module, or a function that gives one; found {model!r:.80}."
            )
        self._weights_sha256 = _weights_sha256(module)
        self._float_types = [
            str(weight.dtype) for weight in module.parameters() if weight.is_floating_point()
        ]
        blocks = find_blocks(module)
        self._settle_taps(type(module).__name__, len(blocks) if blocks else None, default=_OWN_OUTPUT)

        network = self._tap(module, replace(self._taps, pool=None))
        shapes = network.trace(lambda: _run(network, [example, example])).shapes
        token = None if max_tokens is None else Ragged(check_count(max_tokens, "max_tokens"))
        own = {"weights_sha256": self._weights_sha256, "precision": self.precision} | self._taps.describe()
        self.stage = self._make_stage(self._tap_fields(shapes, token=token), {**(contract or {}), **own})

    def load(self, device: str) -> None:
        if device == "auto":
            raise UsageError("Only a transformers model can be spread over GPUs. Give each worker one.")
        module = self._make()
        if (found := _weights_sha256(module)) != self._weights_sha256:
            raise ContractError(
                f"The model's weights have the SHA-256 {found}, and had {self._weights_sha256} when the "
                "teacher was made. The function must give the same weights every time."
            )
        self._loaded = self._tap(module.to(device), self._taps)

    def prepare(self, row: Row) -> Input:
        return self._prepare(row)

    def extract(self, batch: Sequence[Input], records: Sequence[Record]) -> None:
        for places in split_by([_shapes(item) for item in batch]):
            self._put([records[at] for at in places], _run(self._network, [batch[at] for at in places]))

    def _own_precision(self) -> str:
        return self._float_types[0].removeprefix("torch.") if self._float_types else "float32"

    def _tap(self, module: nn.Module, taps: Taps) -> Network:
        import torch

        from prefeat.processing.models.outputs.network import Network, Parts, first_tensor

        dtype = getattr(torch, self.precision)
        if self.precision != self._own_precision():
            module.to(dtype)
        module.eval().requires_grad_(False)

        def forward(*args: Any, **kwargs: Any) -> dict[str, Tensor | None]:
            return {_OWN_OUTPUT: first_tensor(module(*args, **kwargs))}

        return Network(Parts(type(module).__name__, module, module, forward), taps, dtype)


def _run(network: Network, inputs: Sequence[Input]) -> dict[str, Tensor]:
    from torch.utils.data import default_collate

    stacked = default_collate(list(inputs))
    return network(**stacked) if isinstance(stacked, Mapping) else network(stacked)


def _shapes(item: Input) -> tuple[Any, ...]:
    return tuple(value.shape for value in (item.values() if isinstance(item, Mapping) else [item]))


def _weights_sha256(module: nn.Module) -> str:
    """Of each parameter's and buffer's name, type, shape and bytes."""
    import torch

    digest = hashlib.sha256()
    for name, weight in sorted(module.state_dict().items()):
        if isinstance(weight, torch.Tensor):
            digest.update(f"{name} {weight.dtype} {list(weight.shape)}\n".encode())
            digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
