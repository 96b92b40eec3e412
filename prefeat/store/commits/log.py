"""The commit protocol: numbered immutable commits, staged files, and settling them into place.

docs/format.md gives the protocol and why it is safe. tests/store/commits/test_protocol.py checks a model
of it exhaustively: change one only with the other.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import orjson
from fastcrc.crc32 import iscsi as crc32c

from prefeat.common.errors import DamageError, FormatError, PrefeatError, UsageError
from prefeat.store.storage.base import Storage
from prefeat.store.storage.disk import Disk

FORMAT = 2
"""The version that is written. All earlier ones are read."""
MAX_COMMIT_BYTES = 256 << 20
STAGING = "commits/_staging"
SCHEMA_COPY = "commits/_schema/copy"

_COMMIT_NAME = re.compile(r"(\d{1,10}(?:-\d{1,10})*)\.([1-9]\d{0,8})", re.ASCII)
_FILES_ID = re.compile(r"([1-9]\d{0,8})\.[0-9a-f]{32}", re.ASCII)
_PLACED = re.compile(
    rf"(commits/)?zarr\.json|{SCHEMA_COPY}|(?!(?i:commits)/|_)\w[\w.-]*/(zarr\.json|c(\.\d+)*)", re.ASCII
)
_DRAFT = ".commit"
_KEPT_COMMITS = 2


def check_format(version: object, location: str) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise FormatError(
            f"{location} has format version {version}, and this prefeat reads format versions 1 to {FORMAT}. "
            "Upgrade prefeat"
        )


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Whatever is wrong in a stored document, it is damage to that document."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamageError(f"{what} is damaged ({error})") from error


def seal(document: Mapping[str, Any]) -> bytes:
    """A line of JSON, then a line with its CRC-32C."""
    line = orjson.dumps(document) + b"\n"
    return line + b"%08x\n" % crc32c(line)


def unseal(content: bytes) -> dict[str, Any]:
    if b"%08x\n" % crc32c(content[:-9]) != content[-9:]:
        raise ValueError("its checksum is wrong")
    return dict(orjson.loads(content[:-9]))


@dataclass(frozen=True)
class Commit:
    """Generation 0 stands for a shard with no commit yet."""

    generation: int
    files: str
    """The id of its files, as `<generation>.<random>`. A commit that repeats another keeps that one's."""
    body: Mapping[str, Any]
    staged: tuple[str, ...] = ()
    """Where its staged files belong, in the order in which they are moved there."""


NO_COMMIT = Commit(0, "", {})


def list_generations(storage: Storage, stage: str) -> dict[str, list[int]]:
    """The generations of each shard that has any, in no order."""
    found: dict[str, list[int]] = {}
    for name in storage.list(f"commits/{stage}"):
        if match := _COMMIT_NAME.fullmatch(name):
            found.setdefault(match[1], []).append(int(match[2]))
    return found


def list_commits(storage: Storage, stage: str) -> dict[str, int]:
    """The newest generation of each shard that has one."""
    return {shard: max(generations) for shard, generations in list_generations(storage, stage).items()}


class Log:
    """The commits of one shard, or of the schema. `store_id` is None until the schema has told it.

    `stage` is the stage's folder, which is its name unless a dropped stage had that.
    """

    first_emptied = 1

    def __init__(self, storage: Storage, store_id: str | None, stage: str, shard: str) -> None:
        self.storage, self.store_id, self.stage, self.shard = storage, store_id, stage, shard

    def path(self, generation: int) -> str:
        return f"commits/{self.stage}/{self.shard}.{generation}"

    def staging(self, files: str) -> str:
        return f"{STAGING}/{self.stage}/{self.shard}.{files}"

    def staged(self, files: str, path: str) -> str:
        return f"{self.staging(files)}/{path.replace('/', '+')}"

    def newest(self, known: int = 0) -> int:
        """The newest generation, found in doubling steps from one that exists."""
        step = 1
        while self.storage.exists(self.path(known + step)):
            known, step = known + step, 2 * step
        return known if step == 1 else self.newest(known)

    def read(self, generation: int) -> Commit:
        return self._read(self.path(generation), generation) if generation else NO_COMMIT

    def read_from(self, generation: int) -> Commit:
        """That commit, or the newest if it has been emptied since it was found."""
        while True:
            try:
                return self.read(generation)
            except DamageError:
                newest = self.newest(generation)
                if newest == generation and self.storage.holds(self.path(generation), b""):
                    # A network file system may remember that the next commit was absent.
                    newest = list_commits(self.storage, self.stage).get(self.shard, 0)
                if newest <= generation:
                    raise
                generation = newest

    def _read(self, path: str, generation: int | None) -> Commit:
        """The commit in a file. Without `generation`, it may be any of this log's."""
        with parsing(f"the commit {self.storage.location}/{path}"):
            content = self.storage.read(path, MAX_COMMIT_BYTES)
        return self.parse(content, path, generation)

    def parse(self, content: bytes | None, path: str, generation: int | None) -> Commit:
        with parsing(f"the commit {self.storage.location}/{path}"):
            if content is None:
                raise ValueError("it is gone")
            body = unseal(content)
            check_format(body["format"], self.storage.location)
            shard, _, number = body["commit"].rpartition(".")
            if not _COMMIT_NAME.fullmatch(f"0.{number}") or not isinstance(body["store"], str):
                raise ValueError("its name or its store's id is malformed")
            ours = f"{shard}.{number}" == self.path(generation or int(number))
            if not ours or self.store_id not in (None, body["store"]):
                raise ValueError("it belongs to another shard or store")
            if body["files"] != "" and not _FILES_ID.fullmatch(body["files"]):
                raise ValueError("its file id is malformed")
            if not all(map(_PLACED.fullmatch, body["staged"])):
                raise ValueError("it names a file that has no place in a store")
            return Commit(int(number), body["files"], body, tuple(body["staged"]))

    def is_settled(self, commit: Commit) -> bool:
        if not commit.files or not self.storage.list(self.staging(commit.files)):
            return True
        return not any(self.storage.exists(self.staged(commit.files, path)) for path in commit.staged)

    def holds(self, commit: Commit, path: str, content: bytes) -> bool:
        """Whether a commit's file has this content: in place, still staged, or just moved into place."""
        return any(self.storage.holds(at, content) for at in (path, self.staged(commit.files, path), path))

    def settle(self, disk: Disk, commit: Commit) -> None:
        """Make a commit durable, and move what is left of its staged files into place.

        Whoever creates a commit has settled the one before, and a file can be moved only once. So a
        settler that wakes late finds nothing to move, and never puts an old file over a newer one.
        """
        if not commit.generation:
            return
        disk.sync(f"commits/{self.stage}")
        folder = self.staging(commit.files)
        if not commit.files or not disk.exists(folder):
            return
        disk.refuse_links(folder)
        for path in commit.staged:
            disk.ensure_folder(os.path.dirname(path))
            disk.move(self.staged(commit.files, path), path)
        # Also the moves of a settler that died before it had synced them.
        for target in dict.fromkeys(map(os.path.dirname, commit.staged)):
            disk.sync(target)
        disk.remove_folder(folder)
        # Each commit repeats all of its shard's records, so whole old ones would outgrow the data.
        if (old := commit.generation - _KEPT_COMMITS) >= self.first_emptied:
            with suppress(OSError):  # it only saves room
                disk.empty(self.path(old))


class Staging:
    """A fresh folder for the files of one attempt at one generation."""

    def __init__(self, disk: Disk, log: Log, generation: int) -> None:
        self.disk, self.log, self.generation = disk, log, generation
        self.files = f"{generation}.{secrets.token_hex(16)}"
        self.folder = log.staging(self.files)
        disk.ensure_folder(f"commits/{log.stage}")
        disk.ensure_folder(f"{STAGING}/{log.stage}")
        self._staged: dict[str, None] = {}
        disk.make_folder(self.folder)
        try:
            disk.probe(self.folder)
        except BaseException:
            self.drop()
            raise

    def add(self, placed: str) -> str:
        """Where to stage a file that the commit will move to `placed`."""
        self._staged[placed] = None
        return self.log.staged(self.files, placed)

    def offer(
        self,
        body: Mapping[str, Any],
        *,
        check: Callable[[], None],
        repeat: Commit | None = None,
        copy: str | None = None,
    ) -> None:
        """Create the commit if its generation is free. Only reading the log tells whether it was.

        The commit is linked from inside the staging folder, so it cannot appear once that is gone.
        `check` raises if the store or stage is gone. Should it go later, that folder goes with it.
        It names the files of `repeat` if that is given, and places a `copy` of itself if that is.
        """
        log, disk = self.log, self.disk
        copies = [self.add(copy)] if copy else []
        files, staged = (repeat.files, repeat.staged) if repeat else (self.files, list(self._staged))
        head = {"format": FORMAT, "commit": log.path(self.generation), "files": files, "staged": staged}
        content = seal({"store": log.store_id, **body, **head})
        if len(content) > MAX_COMMIT_BYTES:
            raise UsageError(f"a commit of {len(content):,} bytes is over the limit of {MAX_COMMIT_BYTES:,}")
        for path in [*copies, f"{self.folder}/{_DRAFT}"]:
            disk.create(path, content)
        disk.sync(self.folder)
        disk.sync(os.path.dirname(self.folder))
        check()
        with suppress(FileExistsError):  # a retried NFS request reports its own success like this
            os.link(disk.path(f"{self.folder}/{_DRAFT}"), disk.path(log.path(self.generation)))
        with suppress(OSError):  # xarray names its Dask chunks by the root's time, and would reuse older ones
            os.utime(disk.location)

    def drop(self) -> None:
        """Delete the folder, unless it was committed. If that cannot be told, it is left for a cleaner."""
        with suppress(OSError, PrefeatError):
            with suppress(FileNotFoundError):
                os.unlink(self.disk.path(f"{self.folder}/{_DRAFT}"))
            taken = self.disk.exists(self.log.path(self.generation))
            if not taken or self.log.read_from(self.generation).files != self.files:
                self.disk.remove_folder(self.folder)


def list_staging(storage: Storage, store_id: str, stage: str) -> Iterator[tuple[Log, int, str]]:
    """The log, generation and file id of each staging folder of a stage."""
    for name in storage.list(f"{STAGING}/{stage}"):
        shard, _, files = name.partition(".")
        if (match := _FILES_ID.fullmatch(files)) and _COMMIT_NAME.fullmatch(f"{shard}.1"):
            yield Log(storage, store_id, stage, shard), int(match[1]), files


def settle_stage(disk: Disk, store_id: str, stage: str) -> None:
    """Finish the commits of writers that died before they had moved their files."""
    for log, generation, files in list_staging(disk, store_id, stage):
        if disk.exists(log.path(generation)):
            with suppress(DamageError):  # verify reports it, and it must not stop work on other shards
                if (commit := log.read_from(log.newest(generation))).files == files:
                    log.settle(disk, commit)
