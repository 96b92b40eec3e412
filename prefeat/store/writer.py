"""The one write path: records stream into a shard's spool, and full shards commit in the background."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, Self

import numpy as np

from prefeat.store import device
from prefeat.store.catalog import Catalog
from prefeat.store.commits import settle_stage
from prefeat.store.dtypes import Array
from prefeat.store.encoder import CellTiles, Encoder, Queue
from prefeat.store.errors import LabelError, UsageError
from prefeat.store.fingerprints import fingerprint
from prefeat.store.labels import Key, describe
from prefeat.store.layout import FieldLayout, Shard
from prefeat.store.ledger import UNBOUND, Ledger, Status
from prefeat.store.pending import in_part, shard_order, stale_error
from prefeat.store.record import Record
from prefeat.store.rewrite import Change, Rewrite, Spool, staging_gone
from prefeat.store.shards import StagedFile
from prefeat.store.signals import exit_on_sigterm
from prefeat.store.stages import StoredStage
from prefeat.store.storage import storage_errors

RecordInputs = Mapping[Any, Any] | Callable[..., Any]

COMMIT_EVERY_S = 120.0
"""A shard that takes longer to fill is committed in between, which bounds what a SIGKILL loses."""

_QUEUED_COMMITS = 4
_GPU_QUEUE_BYTES = 1 << 30


class Draft:
    """A shard that this writer is adding to."""

    def __init__(self, spool: Spool, base: Ledger, wanted: set[int]) -> None:
        self.spool, self.base, self.wanted = spool, base, wanted
        self.finished: list[Change] = []
        self.open_records = 0
        self.abandoned = False
        """Whether tiles that no record owns may be in the spool, or still on their way into it."""


class Writer:
    """Writes one stage's records. Threads may share it; each process makes its own."""

    def __init__(
        self,
        catalog: Catalog,
        stored: StoredStage,
        *,
        inputs: RecordInputs | None = None,
        refresh: bool = False,
    ) -> None:
        self.catalog, self.stored, self._disk, self._inputs = catalog, stored, catalog.disk, inputs
        if refresh and inputs is None:
            raise UsageError("refresh=True needs inputs=, to tell which records are stale")
        with self._writing():
            settle_stage(self._disk, catalog.store_id, stored.name)
        self._stale = set(self._find_stale()) if inputs is not None else set()
        if self._stale and not refresh:
            keys = [stored.key(at) for at in sorted(self._stale)[:10]]
            raise stale_error(stored.name, keys, len(self._stale))
        self._encoder, self._gpu_queue = Encoder(), Queue(1, _GPU_QUEUE_BYTES)
        self._committer = ThreadPoolExecutor(1, "prefeat-commit")
        self._commits: deque[Future[None]] = deque()
        self._drafts: dict[Shard, Draft] = {}
        self._lock = threading.RLock()
        self._committed_at, self._closed = time.monotonic(), False
        self._exit = ExitStack()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with storage_errors(f"write stage {self.stored.name!r} of {self._disk.location}"):
            try:
                yield
            except FileNotFoundError as error:
                raise staging_gone(error) from error

    def _has_input(self, key: Key) -> bool:
        return not isinstance(self._inputs, Mapping) or _input_key(key) in self._inputs

    def _fingerprint(self, positions: Sequence[int]) -> bytes:
        if self._inputs is None:
            return UNBOUND
        key = self.stored.key(positions)
        if not self._has_input(key):
            raise LabelError(f"the writer's inputs have nothing for {describe(key)}")
        return fingerprint(
            self._inputs[_input_key(key)] if isinstance(self._inputs, Mapping) else self._inputs(**key)
        )

    def _find_stale(self) -> Iterator[tuple[int, ...]]:
        for ledger in self.stored.scan():
            for slot in self.stored.slots(ledger.shard):
                at = self.stored.layout.key_at(ledger.shard, slot)
                bound = ledger.done[slot] and self._has_input(self.stored.key(at))
                if bound and ledger.fingerprint(slot) != self._fingerprint(at):
                    yield at

    def missing(self, *, part: tuple[int, int] | None = None) -> list[Key]:
        """The keys left to write, shard by shard: failed ones too, and stale ones if refreshing.

        `part=(rank, world_size)` gives one rank's share.
        """
        self.flush()
        self.catalog.reload()
        stored, size = self.stored, self.stored.layout.records_per_shard
        left = np.asarray(stored.gather(lambda ledger: ledger.status, np.uint8) != Status.DONE)
        for at in self._stale:
            left[at] = True
        positions = np.argwhere(np.ones_like(left))
        order = shard_order(positions, size)
        order = order[in_part(len(order), size, part)]
        return list(filter(self._has_input, stored.keys(positions[order[left.reshape(-1)[order]]])))

    def record(self, /, **key: Any) -> Record:
        """Begin the record at one label of each `per` dimension. If it is already done, that one stands."""
        positions = self.catalog.key_positions(self.stored, key)
        return self.begin(positions, self._fingerprint(positions), replace=positions in self._stale)

    def begin(
        self, positions: Sequence[int], fingerprint: bytes = UNBOUND, *, replace: bool = False
    ) -> Record:
        """`record` for callers that hold positions and fingerprints. `replace` supersedes another input's."""
        if self._closed:
            raise UsageError("this writer is closed")
        self._collect(_QUEUED_COMMITS)
        shard, slot = self.stored.layout.locate(positions)
        with self._lock:
            draft = self._drafts.get(shard) or self._open_draft(shard)
            draft.open_records += 1
        # An older ledger would make a record that was dropped before this one began look like a lost race.
        seen = self.stored.latest(shard, draft.base.commit.generation)
        replace = replace and seen.fingerprint(slot) != fingerprint
        return Record(self, draft, positions, Change(slot, seen, Status.DONE, replace, fingerprint))

    def _open_draft(self, shard: Shard) -> Draft:
        stored = self.stored
        base = stored.latest(shard)
        slots = stored.slots(shard)
        wanted = {
            slot for slot in slots if not base.done[slot] or stored.layout.key_at(shard, slot) in self._stale
        }
        with self._writing():
            draft = self._drafts[shard] = Draft(Spool(self._disk, stored, base), base, wanted)
        return draft

    def store(
        self, layout: FieldLayout, array: Array, file: StagedFile, *, checked: bool = False
    ) -> CellTiles:
        """For `Record`: queue one cell's tiles."""
        if self._closed:
            raise UsageError("this writer is closed")
        try:
            if error := self._encoder.error:
                self._encoder.error = None
                raise error
            return self._encoder.store(layout, array, file, checked=checked)
        except OSError:
            with self._writing():
                raise

    def store_from_gpu(self, layout: FieldLayout, tensor: Any, file: StagedFile) -> Future[CellTiles]:
        """For `Record`: queue a cell's tiles once it has reached the host."""
        arrive = device.start_copy(tensor)

        def store() -> CellTiles:
            array, finite = arrive()
            return self.store(layout, array, file, checked=finite)

        return self._gpu_queue.submit(store, tensor.nbytes)

    def end(self, draft: Draft, change: Change | None) -> None:
        """For `Record`: take a finished or failed record, or None for one that was abandoned."""
        with self._lock:
            if change and self._closed:
                raise UsageError("this writer was closed before the record ended, so it was not stored")
            draft.abandoned |= change is None or change.status != Status.DONE
            draft.open_records -= 1
            if change is None:
                return
            draft.finished.append(change)
            fills = draft.wanted == {change.slot}
            draft.wanted.discard(change.slot)
            if time.monotonic() - self._committed_at > COMMIT_EVERY_S:
                self._queue_commits()
            elif fills:
                self._commits.append(self._committer.submit(self._commit, draft))

    def _queue_commits(self) -> None:
        with self._lock:
            self._committed_at = time.monotonic()
            self._commits.extend([self._committer.submit(self._commit, d) for d in self._drafts.values()])

    def _commit(self, draft: Draft) -> None:
        shard = draft.base.shard
        with self._lock:
            if self._drafts.get(shard) is not draft:
                return
            changes, draft.finished = draft.finished, []
            alone = not draft.open_records and not draft.abandoned
            if last := not draft.open_records or self._closed:
                del self._drafts[shard]
        try:
            with self._writing():
                self._commit_changes(draft, changes, in_place=alone)
        finally:
            if last:
                draft.spool.drop()

    def _commit_changes(self, draft: Draft, changes: Sequence[Change], *, in_place: bool) -> None:
        errors = [change.write_error() for change in changes]
        whole = [change for change, error in zip(changes, errors, strict=True) if error is None]
        if whole:
            rewrite = Rewrite(self._disk, self.stored, draft.base.shard, whole)
            self._check_winners(rewrite.commit(draft.spool, in_place=in_place), whole)
        if error := next(filter(None, errors), None):
            raise error

    def _check_winners(self, ledger: Ledger, changes: Sequence[Change]) -> None:
        """Losing a race is no error, unless the record that won came from another input."""
        differing = []
        for change in changes:
            at = self.stored.layout.key_at(ledger.shard, change.slot)
            self._stale.discard(at)
            both_done = change.status == Status.DONE and ledger.done[change.slot]
            if both_done and change.fingerprint not in (UNBOUND, ledger.fingerprint(change.slot)):
                differing.append(self.stored.key(at))
        if differing:
            raise stale_error(self.stored.name, differing, len(differing))

    def _collect(self, allowed: int) -> None:
        """Wait until at most `allowed` commits are under way, and raise the error of any that failed."""
        while True:
            with self._lock:
                if not self._commits or (len(self._commits) <= allowed and not self._commits[0].done()):
                    return
                oldest = self._commits[0]
            wait([oldest])
            with self._lock:
                if self._commits and self._commits[0] is oldest:
                    self._commits.popleft()
            oldest.result()

    def flush(self) -> None:
        """Commit every record that has ended. When this returns, they are durable and visible."""
        with self._lock:
            self._queue_commits()
            queued = list(self._commits)
        wait(queued)
        with self._lock:
            self._commits = deque(
                commit for commit in self._commits if not commit.done() or commit not in queued
            )
        for commit in queued:
            commit.result()

    def discard(self, keys: Iterable[Mapping[str, Any]]) -> None:
        """Drop these records, or the notes of their failure, so that they are missing again."""
        slots: dict[Shard, list[int]] = {}
        for key in [keys] if isinstance(keys, Mapping) else keys:
            shard, slot = self.stored.layout.locate(self.catalog.key_positions(self.stored, key))
            slots.setdefault(shard, []).append(slot)
        self.flush()
        for shard, dropped in slots.items():
            seen = self.stored.latest(shard)
            changes = [Change(slot, seen, Status.MISSING, replace=True) for slot in dropped]
            with self._writing():
                Rewrite(self._disk, self.stored, shard, changes).commit()

    def close(self) -> None:
        """Flush, and stop the writer's threads. `with` does this for you."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            self.flush()
        except (KeyboardInterrupt, SystemExit):
            self._queue_commits()  # the signal may have come before all were queued
            raise
        finally:
            self._committer.shutdown()
            self._gpu_queue.close()
            self._encoder.close()

    def __enter__(self) -> Self:
        self._exit.enter_context(exit_on_sigterm())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._exit:
            self.close()


def _input_key(key: Key) -> Any:
    """Inputs are keyed by a label, or by a tuple of them if a stage runs per several dimensions."""
    labels = tuple(key.values())
    return labels[0] if len(labels) == 1 else labels
