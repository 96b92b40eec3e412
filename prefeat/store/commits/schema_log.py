"""The schema's commits. The newest is kept twice, since nothing in a store can be read without it."""

from __future__ import annotations

from contextlib import suppress

import orjson

from prefeat.common.errors import DamageError
from prefeat.store.commits.log import MAX_COMMIT_BYTES, SCHEMA_COPY, Commit, Log, check_format
from prefeat.store.storage.base import Storage

SCHEMA = "_schema"


class SchemaLog(Log):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage, None, SCHEMA, "0")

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
