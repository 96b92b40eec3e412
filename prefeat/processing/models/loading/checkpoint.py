"""A transformers or timm model on disk: its config, its weights, and perhaps a LoRA adapter on top."""

from __future__ import annotations

import os
from typing import Any

from safetensors import SafetensorError, safe_open

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.files import Files

TIMM = "timm_wrapper"
"""The model type under which transformers runs timm's models."""

_ADAPTER = "adapter_config.json"
_ADAPTER_PLACES = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping")
_PRECISIONS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}

# These say where a config came from or how to run it; none changes what a block computes here.
_INCIDENTAL = frozenset(
    {
        "architectures",
        "attn_implementation",
        "auto_map",
        "dtype",
        "experts_implementation",
        "id2label",
        "label2id",
        "label_descriptions",
        "label_names",
        "task_specific_params",
        "torch_dtype",
        "transformers.js_config",
        "transformers_version",
        "use_cache",
    }
)


class Checkpoint(Files):
    """For an adapter, these are the files of the model that it was trained on, and `adapter` has its own."""

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None) -> None:
        super().__init__(model, revision=revision)
        self.adapter: Files | None = None
        self.adapter_config = self.settings(_ADAPTER)
        if self.adapter_config:
            self.adapter = Files(model, revision=self._commit)
            self.adapter.pin([_ADAPTER])
            super().__init__(self._base_model(), revision=self.adapter_config.get("revision"))
        self.config = self._read_config()

    def holder(self, *names: str) -> Files:
        """The adapter's files if they have one of these, as when it brings a tokenizer, else the model's."""
        return self.adapter if self.adapter and any(map(self.adapter.has, names)) else self

    def describe(self) -> dict[str, Any]:
        """For a contract. This downloads the weights."""
        found = {"weights_sha256": self.pin_weights(), "config": self.config}
        if self.adapter:
            config = {key: value for key, value in self.adapter_config.items() if key not in _ADAPTER_PLACES}
            weights = self.adapter.pin_weights("adapter_model.safetensors")
            found["adapter"] = {"weights_sha256": weights, "config": config}
        return found

    def precision(self) -> str:
        """As `from_pretrained` has it: the config's type, or else that of the first float weight."""
        config = self.settings("config.json")
        if (stated := config.get("dtype") or config.get("torch_dtype")) in _PRECISIONS.values():
            return str(stated)
        try:
            with safe_open(self.folder / self.weight_files()[0], "numpy") as file:
                types = [file.get_slice(name).get_dtype() for name in file.keys()]  # noqa: SIM118
        except SafetensorError as error:
            raise UsageError(f"The weights of {self.name} cannot be read: {error}") from error
        return next((_PRECISIONS[name] for name in types if name in _PRECISIONS), "float32")

    def verify(self) -> None:
        super().verify()
        if self.adapter:
            self.adapter.verify()

    def _base_model(self) -> str:
        config = self.adapter_config
        # Prompt tuning and activated LoRA live in peft's own forward pass, and not in the model's layers.
        if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens"):
            raise UsageError(f"The adapter {self.name} is no plain LoRA. Write a teacher of your own for it.")
        if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
            raise UsageError(f"{self.folder / _ADAPTER} must name its model in base_model_name_or_path.")
        return base

    def _read_config(self) -> dict[str, Any]:
        config = self.settings("config.json")
        if "pretrained_cfg" in config:
            config = {"model_type": TIMM} | config
        if "model_type" not in config:
            raise UsageError(
                f"{self.name} is not a transformers model: expected a config.json with a model_type."
            )
        # Each of these makes transformers load weights or kernels that the hash does not cover.
        refused = [key for key in ("quantization_config", "transformers_weights") if config.get(key)]
        refused += filter(self.has, [_ADAPTER])
        if refused:
            raise UsageError(
                f"The model {self.name} has {refused[0]}. Save plain, merged weights and use those."
            )
        return _essential(config)


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _essential(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _INCIDENTAL and not key.startswith("_")
    }
