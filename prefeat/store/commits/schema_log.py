"""The schema's commits. The newest is kept twice, since nothing in a store can be read without it."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from contextlib import suppress
from functools import partial

import orjson

from prefeat.common.errors import ContractError, DamageError, FormatError, LabelError
from prefeat.store.commits.log import MAX_COMMIT_BYTES, SCHEMA_COPY, Commit, Log, check_format, parsing
from prefeat.store.storage.base import Storage

SCHEMA = "_schema"


class SchemaLog(Log):
    first_emptied = 2  # the first tells whose store this is

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage, None, SCHEMA, "0")
        self._mark: Hashable = ()
        self._seen = 0
        self._folders: Collection[str] | None = None

    def check_present(self, folder: str | None = None) -> None:
        """Raise if the store, or the stage with this folder, is not there any more. It takes one stat."""
        if self.store_id is None or not self.storage.is_local:
            return
        unknown = folder is not None and self._folders is not None and folder not in self._folders
        if (mark := self.storage.mark(f"commits/{SCHEMA}")) != self._mark or unknown:
            self._check_identity(present=mark is not None)
            self._folders = self._stage_folders()
            self._mark = mark
        if folder is not None and self._folders is not None and folder not in self._folders:
            name = folder.partition("~")[0]
            raise LabelError(
                f"the stage {name!r} was dropped from {self.storage.location} after it was opened"
            )

    def _check_identity(self, *, present: bool) -> None:
        where = self.storage.location
        if not present:
            raise FormatError(f"the store at {where} was deleted or moved after it was opened")
        anyone, others = SchemaLog(self.storage), False
        for read in (anyone.copy, partial(anyone.original, 1), partial(anyone.original, max(1, self._seen))):
            if (commit := read()) and commit.body["store"] == self.store_id:
                return
            others |= commit is not None
        if others:
            raise ContractError(f"{where} is another store than the one that was opened there. Open it again")

    def _stage_folders(self) -> set[str] | None:
        """None if the schema cannot be read, which is for its own reader to report."""
        with suppress(DamageError), parsing("the schema"):
            commit = self.read_from(self.newest(self._seen or self.find()))
            self._seen = commit.generation
            return {saved.get("folder", saved["stage"]["name"]) for saved in commit.body["stages"]}
        return None

    def original(self, generation: int) -> Commit | None:
        """The commit in its own file, or None if that is gone or damaged."""
        with suppress(DamageError):
            return super().read(generation)
        return None

    def copy(self) -> Commit | None:
        """The copy of the last commit that was settled, or None if it is gone or damaged."""
        with suppress(DamageError):
            return self._read(SCHEMA_COPY, None)
        return None

    def read(self, generation: int) -> Commit:
        try:
            return super().read(generation)
        except DamageError:
            if (copy := self.copy()) and copy.generation == generation:
                return copy
            raise

    def find(self) -> int:
        """The newest generation, even if its file is gone: an older schema would reuse its positions."""
        copy = self.copy()
        if copy and copy != self.original(copy.generation) and (first := self.original(1)):
            self.store_id = first.body["store"]  # either of the two may have come from another store
            copy = self.copy()
        return self.newest(copy.generation if copy else self._generation_in_zarr())

    def _generation_in_zarr(self) -> int:
        """zarr.json has no checksum, so it only counts where there is nothing better."""
        try:
            root = orjson.loads(self.storage.read("zarr.json", MAX_COMMIT_BYTES) or b"")
            about = root["attributes"]["prefeat"]
            check_format(about["format"], self.storage.location)
            return max(0, int(about["generation"]))
        except (LookupError, TypeError, ValueError):
            return 0
