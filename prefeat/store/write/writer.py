"""The writer of a stage: which records are left, and where each begins."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from types import TracebackType
from typing import Any, Self

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import LabelError, StaleError, UsageError
from prefeat.common.files import storage_errors
from prefeat.common.fingerprints import UNBOUND, file_version, fingerprint, paths_in
from prefeat.common.signals import exit_on_sigterm
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.stage import StoredStage
from prefeat.store.schema.labels import Key, describe
from prefeat.store.schema.status import Binding, Status
from prefeat.store.write.drafts import Drafts
from prefeat.store.write.pending import find_stale, in_part, shard_order
from prefeat.store.write.record import Record

RecordInputs = Mapping[Any, Any] | Callable[..., Any]

_KEYS_WITHOUT_FILES = 1000
"""Inputs whose first so many name no file are taken to name none."""


class Writer:
    """Writes one stage's records. Get one from `Store.writer`. Threads may share it, but not processes.

    Example:
        with store.writer(stage) as writer:
            for key in writer.missing():
                with writer.record(**key) as record:
                    record.put("hidden", model(key["case"]))
    """

    def __init__(
        self,
        catalog: Catalog,
        stored: StoredStage,
        *,
        inputs: RecordInputs | None = None,
        refresh: bool = False,
    ) -> None:
        if refresh and inputs is None:
            raise UsageError("refresh=True needs inputs=, to tell which records are stale")
        self._catalog, self._stored, self._inputs = catalog, stored, inputs
        self._versions: dict[str, str] = {}
        self._drafts, self._exit = Drafts(catalog.disk, stored), ExitStack()
        if inputs is not None:
            done = np.argwhere(stored.status() == Status.DONE)
            stale = find_stale(
                stored, done, lambda rows: map(self._input, done[rows].tolist()), allowed=refresh
            )
            self._drafts.stale.update(map(tuple, done[stale].tolist()))
            self._note_files()

    def _note_files(self) -> None:
        """A value may be computed long before its record begins, from a file that is then edited."""
        named = False
        for number, at in enumerate(np.argwhere(self._left())):
            if number == _KEYS_WITHOUT_FILES and not named:
                return
            with suppress(Exception):  # it is for `record` to report an input that cannot be had
                for path in paths_in(self._value(self._stored.key(at.tolist()))):
                    named = True
                    self._versions[path] = file_version(os.stat(path))[0]

    def _check_files(self, key: Key, paths: Sequence[str]) -> None:
        for path in paths:
            with storage_errors(f"read {path}"):
                now = file_version(os.stat(path))[0]
            if self._versions.setdefault(path, now) != now:
                raise StaleError(
                    f"{path} changed while this writer was open, so the values for {describe(key)} may be "
                    "those of its earlier content. Run again"
                )

    def _left(self) -> Array:
        """bool [*per]: the records that are yet to be written."""
        left = self._stored.gather(lambda x: (x.status == Status.DONE) | x.dropped, bool) == 0
        left = np.asarray(left)
        for at in self._drafts.stale:
            left[at] = True
        return left

    def _value(self, key: Key) -> Any:
        inputs = self._inputs
        return inputs[_input_key(key)] if isinstance(inputs, Mapping) else inputs and inputs(**key)

    def _has_input(self, key: Key) -> bool:
        return not isinstance(self._inputs, Mapping) or _input_key(key) in self._inputs

    def _input(self, positions: Sequence[int]) -> bytes | None:
        """The fingerprint of a record's input, or None if the inputs have nothing for it."""
        if self._inputs is None:
            return UNBOUND
        if not self._has_input(key := self._stored.key(positions)):
            return None
        return fingerprint(self._value(key))

    def missing(self, *, part: tuple[int, int] | None = None) -> list[Key]:
        """The keys left to write, shard by shard: failed ones too, and stale ones if refreshing.

        Args:
            part: `(rank, world_size)`, for one rank's share.
        """
        self.flush()
        self._catalog.reload()
        stored, size = self._stored, self._stored.layout.records_per_shard
        left = self._left()
        positions = np.argwhere(np.ones_like(left))
        order = shard_order(positions, size)
        order = order[in_part(len(order), size, part)]
        return list(filter(self._has_input, stored.keys(positions[order[left.reshape(-1)[order]]])))

    def record(self, /, **key: Any) -> Record:
        """Begin a record. If it is already done, that one stands.

        Args:
            key: One label of each of the stage's `per` dimensions.
        """
        positions = self._catalog.key_positions(self._stored, key)
        if self._inputs is None:
            return begin_record(self, positions)
        if not self._has_input(key := self._stored.key(positions)):
            raise LabelError(f"the writer's inputs have nothing for {describe(key)}")
        found = fingerprint(value := self._value(key))
        check = partial(self._check_files, key, list(paths_in(value)))
        check()
        record = begin_record(self, positions, found, replace=positions in self._drafts.stale)
        record._check_input = check
        return record

    def flush(self) -> None:
        """Commit every record that has ended. When this returns, they are durable and visible."""
        self._drafts.flush()

    def discard(self, keys: Iterable[Mapping[str, Any]]) -> None:
        """Drop records, or the notes of their failure, so that they are missing again.

        Args:
            keys: Those of the records, such as `[{"case": "cat"}]`.
        """
        keys = [keys] if isinstance(keys, Mapping) else keys
        self._drafts.discard(self._catalog.key_positions(self._stored, key) for key in keys)

    def close(self) -> None:
        """Flush, and stop the writer's threads. `with` does this for you."""
        self._drafts.close()

    def __enter__(self) -> Self:
        self._exit.enter_context(exit_on_sigterm())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._exit:
            self.close()


def begin_record(
    writer: Writer,
    positions: Sequence[int],
    made_from: Binding | bytes = UNBOUND,
    *,
    replace: bool = False,
    force: bool = False,
) -> Record:
    """`Writer.record` by position and binding, or fingerprint.

    `replace` supersedes a record of another input, and `force` any record.
    """
    binding = Binding(made_from) if isinstance(made_from, bytes) else made_from
    draft, change = writer._drafts.begin(positions, binding, replace=replace, force=force)
    return Record(writer._catalog, writer._drafts, draft, positions, change)


def _input_key(key: Key) -> Any:
    """Inputs are keyed by a label, or by a tuple of them if a stage runs per several dimensions."""
    labels = tuple(key.values())
    return labels[0] if len(labels) == 1 else labels


def at_once(writer: Writer) -> AbstractContextManager[None]:
    """A block for beginning a batch of records, which then look at each shard's commits only once."""
    return writer._drafts.at_once()
