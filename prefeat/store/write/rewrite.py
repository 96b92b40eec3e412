"""Making a shard's next commit: new records, dropped ones and failures, with all others carried over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NoReturn

from prefeat.common.arrays import Array
from prefeat.common.errors import StorageError
from prefeat.store.commits.consistency import consistently
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.log import Staging
from prefeat.store.commits.metadata import ledger_files
from prefeat.store.commits.stage import BAD_TILE, NOT_COMMITTED, StoredStage
from prefeat.store.format.layout import FieldLayout, Shard
from prefeat.store.format.shards import StagedFile
from prefeat.store.schema.labels import describe
from prefeat.store.schema.status import Binding, RecordState, Status
from prefeat.store.storage.disk import Disk
from prefeat.store.storage.file import BadSpan, File, Span, span_contents

Tiles = list[tuple[int, Span]]


@dataclass
class Change:
    """What should become of one slot, provided that it is still as it was in `seen`."""

    slot: int
    seen: Ledger
    status: Status
    replace: bool = False
    binding: Binding = field(default_factory=Binding)
    reason: str = ""
    dropped: bool = False
    """Whether a record that becomes missing is not wanted any more."""
    raw_bytes: int = 0
    tiles: dict[str, list[tuple[int, Span | Future[Span]]]] = field(default_factory=dict)
    lengths: dict[str, Array] = field(default_factory=dict)
    skipped: dict[str, list[int]] = field(default_factory=dict)

    def written(self, name: str) -> Tiles:
        """A field's tiles, once they are in the spool."""
        return [
            (at, tile if isinstance(tile, Span) else tile.result()) for at, tile in self.tiles.get(name, ())
        ]

    def write_error(self) -> BaseException | None:
        """Wait for the tiles, and return what kept one from the spool."""
        futures = (tile for tiles in self.tiles.values() for _, tile in tiles if isinstance(tile, Future))
        return next(filter(None, [future.exception() for future in futures]), None)

    def applies_to(self, ledger: Ledger) -> bool:
        slot = self.slot
        if ledger.versions[slot] != self.seen.versions[slot] or (ledger.done[slot] and not self.replace):
            return False
        if self.status == Status.FAILED and slot in ledger.failures:  # the first new reason stands
            untouched = ledger.state(slot) == self.seen.state(slot)
            says_more = ledger.state(slot) != RecordState(self.status, self.binding.fingerprint, self.reason)
            return untouched and says_more
        return self.status != Status.MISSING or bool(
            ledger.status[slot] or ledger.dropped[slot] != self.dropped
        )

    def apply(self, ledger: Ledger, generation: int) -> None:
        slot = self.slot
        ledger.status[slot], ledger.raw_bytes[slot] = self.status, self.raw_bytes
        ledger.dropped[slot] = self.dropped
        ledger.bind(slot, self.binding)
        if self.status == Status.DONE:
            ledger.versions[slot] = generation
        elif self.status == Status.FAILED:
            ledger.failures[slot] = self.reason
        for axis, lengths in self.lengths.items():
            ledger.record_lengths(axis)[slot] = lengths
        for name, cells in self.skipped.items():
            ledger.skipped.setdefault(name, set()).update(cells)


class Spool:
    """Staged files that tiles stream into, for the generation after `base`."""

    def __init__(self, disk: Disk, stage: StoredStage, base: Ledger) -> None:
        self.staging = Staging(disk, stage.log(base.shard), base.commit.generation + 1)
        self.files: dict[str, StagedFile] = {}
        try:
            for name, layout in stage.layout.fields.items():
                self.files[name] = StagedFile(disk, self.staging.add(layout.path(base.shard)))
        except BaseException:
            self.drop()
            raise

    def drop(self) -> None:
        for file in self.files.values():
            file.drop()
        self.staging.drop()

    def can_become(self, generation: int, changes: Sequence[Change]) -> bool:
        """Whether it holds these changes' tiles and nothing else, and was named for this generation."""
        return self.staging.generation == generation and all(
            file.size == sum(tile.size for change in changes for _, tile in change.written(name))
            for name, file in self.files.items()
        )


def _copy_tiles(
    source: File, tiles: Tiles, target: StagedFile, lost: Callable[[int], NoReturn]
) -> Iterator[tuple[int, Span]]:
    """Each tile's number and new place. `lost` is told the number of one that fails its checksum."""
    numbers = {span: number for number, span in tiles}
    try:
        for span, content in span_contents(source, numbers):
            yield numbers[span], target.append(content, span.crc)
    except BadSpan as bad:
        lost(numbers[bad.span])


class Rewrite:
    """One set of changes on its way into one shard."""

    def __init__(self, disk: Disk, stage: StoredStage, shard: Shard, changes: Iterable[Change]) -> None:
        self._disk, self._stage, self._shard = disk, stage, shard
        self._changes = list(changes)

    def commit(self, spool: Spool | None = None, *, in_place: bool = False) -> Ledger:
        """Commit until no change applies any more, and return that ledger.

        `spool` holds the new tiles. With `in_place`, nothing else writes to it, so it can become the shard.
        """
        known = 0
        while True:
            base = self._newest(known)
            self._stage.log(self._shard).settle(self._disk, base.commit)
            first = {change.slot: change for change in reversed(self._changes) if change.applies_to(base)}
            if not first:
                return base
            self.attempt(base, list(first.values()), spool, in_place=in_place)
            known, in_place = base.commit.generation + 1, False

    def _newest(self, known: int) -> Ledger:
        """Looking for the next commit stops at a deleted one, so files of unknown origin need a listing."""
        stage, shard = self._stage, self._shard
        base = stage.latest(shard, known)
        field = next(iter(stage.layout.fields.values()))
        if (
            any(base.done)
            or not self._disk.exists(field.path(shard))
            or (base.commit.files and stage.open(field, base))
        ):
            return base
        return stage.latest(shard, stage.committed().get(shard, 0))

    def attempt(
        self, base: Ledger, changes: Sequence[Change], spool: Spool | None = None, *, in_place: bool = False
    ) -> None:
        """Offer the generation after `base`. When this returns, it or a later one exists, if not as ours."""

        def offer() -> None:
            if self._disk.exists(taken) or self._superseded(base):
                return
            usable = in_place and spool and spool.can_become(base.commit.generation + 1, changes)
            target = spool if spool and usable else Spool(self._disk, self._stage, base)
            try:
                self._fill(target, base, changes, spool)
            finally:
                if target is not spool:
                    target.drop()

        taken = self._stage.log(self._shard).path(base.commit.generation + 1)
        try:
            consistently(offer)
        except FileNotFoundError as error:
            ours_gone = spool and not self._disk.exists(spool.staging.folder)
            if ours_gone or not self._disk.exists(taken):
                raise staging_gone(error) from error

    def _superseded(self, base: Ledger) -> bool:
        return self._stage.load(self._shard, 0).commit.generation > base.commit.generation

    def _fill(self, target: Spool, base: Ledger, changes: Sequence[Change], spool: Spool | None) -> None:
        staging, ledger = target.staging, base.copy()
        ledger.clear([change.slot for change in changes], staging.generation)
        kept = ledger.status == Status.DONE
        for name, layout in self._stage.layout.fields.items():
            file = target.files[name]
            tiles = [entry for change in changes for entry in change.written(name)]
            if spool and target is not spool:
                tiles = list(_copy_tiles(spool.files[name], tiles, file, self._lost_own))
            if kept.any():
                tiles += self._copy_kept(layout, base, kept, file)
            file.seal(tiles, layout.tiles_per_file, staging.files, layout.path(self._shard))
            ledger.file_bytes[name] = file.size
        for change in changes:
            change.apply(ledger, staging.generation)
        for path, content in ledger_files(ledger).items():
            self._disk.create(staging.add(path), content)
        staging.offer(ledger.to_json(), check=self._stage.check_present)

    def _lost_own(self, number: int) -> NoReturn:
        raise StorageError(f"a tile that was just staged in {self._disk.location} did not read back")

    def _copy_kept(self, layout: FieldLayout, base: Ledger, kept: Array, target: StagedFile) -> Tiles:
        stage = self._stage

        def what(slot: int) -> str:
            key = stage.key(stage.layout.key_at(self._shard, slot))
            return f"field {layout.name!r} at {describe(key)}, to keep it in its shard"

        file, index = stage.open(layout, base) or stage.doubt(
            layout, base, what(int(kept.argmax())), NOT_COMMITTED
        )

        def lost(number: int) -> NoReturn:
            stage.doubt(layout, base, what(layout.slot_of(number // layout.tiles_per_cell)), BAD_TILE)

        numbers = index.present()
        numbers = numbers[kept[layout.slot_of(numbers // layout.tiles_per_cell)]]
        tiles = list(_copy_tiles(file, [(at, index.tile(at)) for at in numbers.tolist()], target, lost))
        stage.files.forget((layout.name, self._shard))  # an open file would keep its space once replaced
        return tiles


def staging_gone(error: OSError) -> StorageError:
    return StorageError(
        f"this writer's staging is gone ({error.filename}), as after `prefeat verify --clean`. "
        "Its uncommitted records were dropped: run it again"
    )
