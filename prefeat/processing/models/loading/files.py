"""Find a model's files, in a folder or on the hub, and hold them to the hashes that a contract quotes."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from prefeat.common.errors import ContractError, UsageError
from prefeat.common.fingerprints import file_sha256

_SETTINGS_FILES = ("*.json", "*.model", "*.codes", "vocab.txt", "merges.txt")


class Files:
    """The files of one model. A hub name is resolved to one commit, which every later download uses."""

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self._hashes: dict[str, str] = {}
        self._displaced: set[str] = set()
        """Single files of weights that transformers would load in place of the shards that were hashed."""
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

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read_json(self, name: str) -> Any:
        self.pin([name])
        try:
            # A contract is strict JSON, which has no Infinity.
            return json.loads((self.folder / name).read_bytes(), parse_constant=str)
        except ValueError as error:
            raise UsageError(f"{self.folder / name} is not valid JSON: {error}") from error

    def settings(self, name: str) -> dict[str, Any]:
        """The JSON object in a file of the model, or an empty one if there is no such file."""
        found = self.read_json(name) if self.has(name) else {}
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

    def pin_weights(self, name: str = "model.safetensors") -> str:
        """Download the weights if needed, and return their hash."""
        return self.pin(self.weight_files(name))

    def weight_files(self, whole: str = "model.safetensors") -> list[str]:
        """The file `whole`, or the shards that its index names, downloaded if needed."""
        folder, index = PurePosixPath(whole).parent, f"{whole}.index.json"
        if folder.name and not self.has(whole):  # Only the top folder's settings come unasked.
            self.fetch([index])
        listed = set(self.settings(index).get("weight_map", {}).values())
        names = [str(folder / name) for name in sorted(listed)]
        if not self.has(whole):
            self.fetch([name for name in names if _is_safetensors(name, folder)] or [whole])
        if self.has(whole) or not names:
            names = [whole]
        else:
            self._displaced.add(whole)
        for name in names:
            if not (_is_safetensors(name, folder) and self.has(name)):
                raise UsageError(
                    f"The model {self.name} has no safetensors file {name}. Pickled weights are never "
                    "loaded: if you trust them, load them yourself and write a folder with save_pretrained."
                )
        return names

    def verify(self) -> None:
        """Make sure that this machine has every pinned file, with the content that was hashed."""
        self.fetch(list(self._hashes))
        for name, expected in self._hashes.items():
            found = file_sha256(self.folder / name) if self.has(name) else "no such file"
            if found != expected:
                raise ContractError(
                    f"{self.folder / name} is not the file that the contract describes: expected SHA-256 "
                    f"{expected}, found {found}. Every worker needs the same model folder, unchanged."
                )
        for name in filter(self.has, self._displaced):
            raise ContractError(f"{self.folder / name} has appeared beside the weights that were hashed.")

    def fetch(self, names: Sequence[str]) -> None:
        """Download those of these files that a model on the hub has."""
        if self._commit is not None and not all(map(self.has, names)):
            # The hub's client warns if no name matches, and some of these files are optional.
            self.folder = self._download([*names, "config.json"], self._commit)

    def _download(self, patterns: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class FileBar(tqdm):
            """Silent for the small files, which are checked on every run."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                quiet = {} if any(name.endswith(".safetensors") for name in patterns) else {"disable": True}
                super().__init__(*args, **kwargs | quiet)  # type: ignore[no-untyped-call]

        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=revision,
                    allow_patterns=list(patterns),
                    ignore_patterns="*/*" if patterns is _SETTINGS_FILES else None,
                    tqdm_class=FileBar,
                )
            )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The model {self.name!r} is no folder, and cannot be fetched from the Hugging Face hub. "
                f"Check the name, your access to it and the network. The hub client said: {error}"
            ) from error


def _is_safetensors(name: str, folder: PurePosixPath) -> bool:
    return name.endswith(".safetensors") and PurePosixPath(name).parent == folder
