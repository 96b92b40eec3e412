"""Find a model's files, in a folder or on the hub, and hold them to the hashes that a contract quotes."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from prefeat.common.errors import ContractError, UsageError
from prefeat.common.fingerprints import file_sha256

_SETTINGS_FILES = ("*.json", "*.model", "*.codes", "vocab.txt", "merges.txt")
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"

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
        "task_specific_params",
        "torch_dtype",
        "transformers.js_config",
        "transformers_version",
        "use_cache",
    }
)


class Checkpoint:
    """The files of one model. A hub name is resolved to one commit, which every later download uses."""

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self._hashes: dict[str, str] = {}
        self._commit: str | None = None
        if self.name and os.path.isdir(self.name):
            if revision is not None:
                raise UsageError(
                    f"{self.name} is a folder, so it has no revision {revision!r}. Leave it out."
                )
            self.folder = Path(self.name).absolute()
        else:
            self.folder = self._download(_SETTINGS_FILES, revision)
            self._commit = self.folder.name
        self.config = self._read_config()

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def settings(self, name: str) -> dict[str, Any]:
        """The JSON object in a file of the model, or an empty one if there is no such file."""
        if not self.has(name):
            return {}
        self.pin([name])
        try:
            # A contract is strict JSON, which has no Infinity.
            found = json.loads((self.folder / name).read_bytes(), parse_constant=str)
        except ValueError as error:
            raise UsageError(f"{self.folder / name} is not valid JSON: {error}") from error
        if not isinstance(found, dict):
            raise UsageError(f"{self.folder / name} must hold a JSON object, found {type(found).__name__}.")
        return found

    def pin(self, names: Iterable[str]) -> str:
        """Remember these files' hashes for `verify`.

        Returns the SHA-256 of a single file, or else of the lines that `sha256sum` prints for them by name.
        """
        hashes = {name: file_sha256(self.folder / name) for name in sorted(names)}
        self._hashes.update(hashes)
        if len(hashes) == 1:
            return next(iter(hashes.values()))
        return hashlib.sha256(
            "".join(f"{sha}  {name}\n" for name, sha in hashes.items()).encode()
        ).hexdigest()

    def pin_weights(self) -> str:
        """Download the weights if needed, and return their hash."""
        shards = sorted(set(self.settings(_WEIGHTS_INDEX).get("weight_map", {}).values()))
        if not self.has(_WEIGHTS):
            self._fetch([*filter(_is_safetensors, shards)] or [_WEIGHTS])
        names = shards if shards and not self.has(_WEIGHTS) else [_WEIGHTS]
        for name in names:
            if not (_is_safetensors(name) and self.has(name)):
                raise UsageError(
                    f"The model {self.name} has no safetensors file {name}. Pickled weights are never "
                    "loaded: if you trust them, load them yourself and write a folder with save_pretrained."
                )
        return self.pin(names)

    def verify(self) -> None:
        """Make sure that this machine has every pinned file, with the content that was hashed."""
        self._fetch(list(self._hashes))
        for name, expected in self._hashes.items():
            found = file_sha256(self.folder / name) if self.has(name) else "no such file"
            if found != expected:
                raise ContractError(
                    f"{self.folder / name} is not the file that the contract describes: expected SHA-256 "
                    f"{expected}, found {found}. Every worker needs the same model folder, unchanged."
                )
        if self.has(_WEIGHTS) and _WEIGHTS not in self._hashes:
            raise ContractError(f"{self.folder / _WEIGHTS} has appeared beside the weights that were hashed.")

    def _fetch(self, names: Sequence[str]) -> None:
        if self._commit is not None and not all(map(self.has, names)):
            self.folder = self._download(names, self._commit)

    def _download(self, patterns: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class FileBar(tqdm):
            """Silent for the small files, which are checked on every run."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                quiet = {"disable": True} if patterns is _SETTINGS_FILES else {}
                super().__init__(*args, **kwargs | quiet)  # type: ignore[no-untyped-call]

        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=revision,
                    allow_patterns=list(patterns),
                    ignore_patterns="*/*",
                    tqdm_class=FileBar,
                )
            )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The model {self.name!r} is no folder, and cannot be fetched from the Hugging Face hub. "
                f"Check the name, your access to it and the network. The hub client said: {error}"
            ) from error

    def _read_config(self) -> dict[str, Any]:
        config = self.settings("config.json")
        if "model_type" not in config:
            raise UsageError(
                f"{self.name} is not a transformers model: expected a config.json with a model_type."
            )
        # Each of these makes transformers load weights or kernels that the hash does not cover.
        refused = [key for key in ("quantization_config", "transformers_weights") if config.get(key)]
        refused += filter(self.has, ["adapter_config.json"])
        if refused:
            raise UsageError(
                f"The model {self.name} has {refused[0]}. Save plain, merged weights and use those."
            )
        return _essential(config)


def _is_safetensors(name: str) -> bool:
    return name.endswith(".safetensors") and Path(name).name == name


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _essential(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _INCIDENTAL and not key.startswith("_")
    }
