"""The shards that a writer is adding to. Tiles stream into spools, and full shards commit behind it."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from math import prod

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.common.files import storage_errors
from prefeat.common.fingerprints import UNBOUND
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.log import settle_stage
from prefeat.store.commits.stage import StoredStage
from prefeat.store.format.layout import FieldLayout, Shard
from prefeat.store.format.shards import StagedFile
from prefeat.store.schema.status import Binding, Status
from prefeat.store.storage.disk import Disk
from prefeat.store.write.device import Coming
from prefeat.store.write.encoder import CellTiles, Encoder, Queue
from prefeat.store.write.pending import stale_error
from prefeat.store.write.rewrite import Change, Rewrite, Spool, staging_gone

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


class _Looks(threading.local):
    def __init__(self) -> None:
        self.shared = False
        self.seen: dict[Shard, Ledger] = {}


class Drafts:
    """One writer's drafts, and the threads that encode and commit them."""

    def __init__(self, disk: Disk, stored: StoredStage) -> None:
        self._disk, self.stored = disk, stored
        self.stale: set[tuple[int, ...]] = set()
        """The positions of finished records that are to be replaced."""
        stored.check_present()
        with self.writing():
            settle_stage(disk, stored.store_id, stored.folder)
        self._encoder, self._gpu_queue = Encoder(), Queue(1, _GPU_QUEUE_BYTES)
        self._committer = ThreadPoolExecutor(1, "prefeat-commit")
        self._commits: deque[Future[None]] = deque()
        self._drafts: dict[Shard, Draft] = {}
        self._lock = threading.RLock()
        self._committed_at, self._closed = time.monotonic(), False
        self._commit_count, self._looks = 0, _Looks()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with storage_errors(f"write stage {self.stored.name!r} of {self._disk.location}"):
            try:
                yield
            except (FileNotFoundError, NotADirectoryError) as error:
                self.stored.check_present()
                raise staging_gone(error) from error

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """The records that this thread begins in the block share one look at each shard's commits."""
        self._looks.shared = True
        try:
            yield
        finally:
            self._looks.shared, self._looks.seen = False, {}

    def begin(
        self, positions: Sequence[int], binding: Binding, *, replace: bool, force: bool
    ) -> tuple[Draft, Change]:
        """Make room for a record. See `begin_record`."""
        if self._closed:
            raise UsageError("this writer is closed")
        self._collect(_QUEUED_COMMITS)
        shard, slot = self.stored.layout.locate(positions)
        with self._lock:
            draft = self._drafts.get(shard) or self._open_draft(shard)
            draft.open_records += 1
        # An older ledger would make a record that was dropped before this one began look like a lost race.
        if (seen := self._looks.seen.get(shard)) is None:
            seen = self.stored.latest(shard, draft.base.commit.generation)
            if self._looks.shared:
                self._looks.seen[shard] = seen
        replace = force or (replace and seen.fingerprint(slot) != binding.fingerprint)
        return draft, Change(slot, seen, Status.DONE, replace, binding)

    def _open_draft(self, shard: Shard) -> Draft:
        stored = self.stored
        base = stored.latest(shard)
        slots = stored.slots(shard)
        wanted = {
            slot for slot in slots if not base.done[slot] or stored.layout.key_at(shard, slot) in self.stale
        }
        with self.writing():
            draft = self._drafts[shard] = Draft(Spool(self._disk, stored, base), base, wanted)
        return draft

    def store(
        self, layout: FieldLayout, array: Array, file: StagedFile, *, checked: bool = False
    ) -> CellTiles:
        """Queue one cell's tiles."""
        if self._closed:
            raise UsageError("this writer is closed")
        try:
            if error := self._encoder.error:
                self._encoder.error = None
                raise error
            return self._encoder.store(layout, array, file, checked=checked)
        except OSError:
            with self.writing():
                raise

    def store_from_gpu(self, layout: FieldLayout, coming: Coming, file: StagedFile) -> Future[CellTiles]:
        """Queue a cell's tiles once it has reached the host."""

        def store() -> CellTiles:
            array, finite = coming.wait()
            return self.store(layout, array, file, checked=finite)

        return self._gpu_queue.submit(store, prod(coming.shape) * layout.dtype.itemsize)

    def end(self, draft: Draft, change: Change | None) -> None:
        """Take a finished or failed record, or None for one that was abandoned."""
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
            with self.writing():
                self._commit_changes(draft, changes, in_place=alone)
        finally:
            if last:
                draft.spool.drop()

    def _commit_changes(self, draft: Draft, changes: Sequence[Change], *, in_place: bool) -> None:
        errors = [change.write_error() for change in changes]
        whole = [change for change, error in zip(changes, errors, strict=True) if error is None]
        if whole:
            self._commit_count += 1
            rewrite = Rewrite(self._disk, self.stored, draft.base.shard, whole)
            self._check_winners(rewrite.commit(draft.spool, in_place=in_place), whole)
        if error := next(filter(None, errors), None):
            raise error

    def _check_winners(self, ledger: Ledger, changes: Sequence[Change]) -> None:
        """Losing a race is no error, unless the record that won came from another input."""
        differing = []
        for change in changes:
            at = self.stored.layout.key_at(ledger.shard, change.slot)
            self.stale.discard(at)
            bound = change.status == Status.DONE and change.binding.fingerprint != UNBOUND
            if bound and ledger.state(change.slot).is_stale(change.binding.fingerprint):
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
        """Commit every record that has ended, and wait for that."""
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

    def discard(
        self, records: Iterable[Sequence[int]], *, dropped: bool = False, finished: bool = True
    ) -> None:
        """Remove the records at these positions, or the notes of their failure.

        They are missing again or, if `dropped`, not wanted any more. Without `finished`, one that a writer
        has finished by now stays.
        """
        slots: dict[Shard, list[int]] = {}
        for shard, slot in map(self.stored.layout.locate, records):
            slots.setdefault(shard, []).append(slot)
        self.flush()
        for shard, chosen in slots.items():
            seen = self.stored.latest(shard)
            changes = [Change(slot, seen, Status.MISSING, finished, dropped=dropped) for slot in chosen]
            with self.writing():
                Rewrite(self._disk, self.stored, shard, changes).commit()

    def close(self) -> None:
        """Flush, and stop the threads."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            self.flush()
            self.stored.renew_bundle(self._disk, self._commit_count)
        except (KeyboardInterrupt, SystemExit):
            self._queue_commits()  # the signal may have come before all were queued
            raise
        finally:
            self._committer.shutdown()
            self._gpu_queue.close()
            self._encoder.close()
