"""The commit protocol: numbered immutable commits, staged files, and settling them into place.

docs/format.md gives the protocol and why it is safe. tests/store/test_protocol.py checks a model of it
exhaustively: change one only with the other.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import orjson
from fastcrc.crc32 import iscsi as crc32c

from prefeat.store.disk import Disk
from prefeat.store.errors import DamageError, FormatError, UsageError
from prefeat.store.schema import check_name
from prefeat.store.storage import Storage

FORMAT = 1
MAX_COMMIT_BYTES = 256 << 20
STAGING = "commits/_staging"

_COMMIT_NAME = re.compile(r"(\d{1,10}(?:-\d{1,10})*)\.([1-9]\d{0,8})", re.ASCII)
_FILES_ID = re.compile(r"([1-9]\d{0,8})\.[0-9a-f]{32}", re.ASCII)
_DRAFT = ".commit"


def check_format(version: object, location: str) -> None:
    if version != FORMAT:
        raise FormatError(
            f"{location} has format version {version}, and this prefeat reads only format version {FORMAT}. "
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


NO_COMMIT = Commit(0, "", {})


def list_commits(storage: Storage, stage: str) -> dict[str, int]:
    """The newest generation of each shard that has one."""
    newest: dict[str, int] = {}
    for name in storage.list(f"commits/{stage}"):
        if match := _COMMIT_NAME.fullmatch(name):
            newest[match[1]] = max(newest.get(match[1], 0), int(match[2]))
    return newest


class Log:
    """The commits of one shard, or of the schema. `store_id` is None until the schema has told it."""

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
        if not generation:
            return NO_COMMIT
        with parsing(f"the commit {self.storage.location}/{self.path(generation)}"):
            content = self.storage.read(self.path(generation), MAX_COMMIT_BYTES)
            if content is None:
                raise ValueError("it is gone")
            body = unseal(content)
            check_format(body["format"], self.storage.location)
            if body["commit"] != self.path(generation) or body["store"] != (self.store_id or body["store"]):
                raise ValueError("it belongs to another shard or store")
            if body["files"] and not _FILES_ID.fullmatch(body["files"]):
                raise ValueError("its file id is malformed")
            return Commit(generation, str(body["files"]), body)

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
        moves = {name: _placed_path(disk, folder, name) for name in disk.list(folder) if name[0] != "."}
        for name, path in sorted(moves.items(), key=lambda move: move[1] == "zarr.json"):
            disk.ensure_folder(os.path.dirname(path))
            try:
                os.rename(disk.path(f"{folder}/{name}"), disk.path(path))
            except FileNotFoundError:
                if disk.exists(f"{folder}/{name}"):  # it is the target's folder that has gone
                    raise
        for target in {os.path.dirname(path) for path in moves.values()}:
            disk.sync(target)
        disk.remove_folder(folder)


def _placed_path(disk: Disk, folder: str, name: str) -> str:
    array, _, file = name.rpartition("+")
    with parsing(f"the staging folder {disk.path(folder)}"):
        if not re.fullmatch(r"zarr\.json|c(\.\d+)*", file):
            raise UsageError(f"it holds {name!r}")
        if array not in ("", "commits"):
            check_name(array, "field")
    return f"{array}/{file}" if array else file


class Staging:
    """A fresh folder for the files of one attempt at one generation."""

    def __init__(self, disk: Disk, log: Log, generation: int) -> None:
        self.disk, self.log, self.generation = disk, log, generation
        self.files = f"{generation}.{secrets.token_hex(16)}"
        self.folder = log.staging(self.files)
        disk.ensure_folder(f"commits/{log.stage}")
        disk.ensure_folder(f"{STAGING}/{log.stage}")
        disk.make_folder(self.folder)
        disk.probe(self.folder)

    def path(self, placed: str) -> str:
        return self.log.staged(self.files, placed)

    def offer(self, body: Mapping[str, Any], *, files: str | None = None) -> None:
        """Create the commit if its generation is free. Only reading the log tells whether it was.

        The commit is linked from inside the staging folder, so it cannot appear once that is gone.
        """
        log, disk = self.log, self.disk
        head = {"format": FORMAT, "commit": log.path(self.generation)}
        content = seal(
            {"store": log.store_id, **body, **head, "files": self.files if files is None else files}
        )
        if len(content) > MAX_COMMIT_BYTES:
            raise UsageError(f"a commit of {len(content):,} bytes is over the limit of {MAX_COMMIT_BYTES:,}")
        disk.create(f"{self.folder}/{_DRAFT}", content)
        disk.sync(self.folder)
        disk.sync(os.path.dirname(self.folder))
        with suppress(FileExistsError):  # a retried NFS request reports its own success like this
            os.link(disk.path(f"{self.folder}/{_DRAFT}"), disk.path(log.path(self.generation)))

    def drop(self) -> None:
        """Delete the folder, unless it was committed. If that cannot be told, it is left for a cleaner."""
        with suppress(OSError, DamageError):
            with suppress(FileNotFoundError):
                os.unlink(self.disk.path(f"{self.folder}/{_DRAFT}"))
            taken = self.disk.exists(self.log.path(self.generation))
            if not taken or self.log.read(self.generation).files != self.files:
                self.disk.remove_folder(self.folder)


def list_staging(disk: Disk, store_id: str, stage: str) -> Iterator[tuple[Log, int, str]]:
    """The log, generation and file id of each staging folder of a stage."""
    for name in disk.list(f"{STAGING}/{stage}"):
        shard, _, files = name.partition(".")
        if (match := _FILES_ID.fullmatch(files)) and _COMMIT_NAME.fullmatch(f"{shard}.1"):
            yield Log(disk, store_id, stage, shard), int(match[1]), files


def settle_stage(disk: Disk, store_id: str, stage: str) -> None:
    """Finish the commits of writers that died before they had moved their files."""
    for log, generation, files in list_staging(disk, store_id, stage):
        if disk.exists(log.path(generation)):
            with suppress(DamageError):  # verify reports it, and it must not stop work on other shards
                if (commit := log.read(log.newest(generation))).files == files:
                    log.settle(disk, commit)


def clean_stage(disk: Disk, store_id: str, stage: str) -> int:
    """Delete staging that no commit names, after making sure that none ever will. Returns the count."""
    removed = 0
    for log, generation, files in list_staging(disk, store_id, stage):
        if not disk.exists(log.path(generation)) and log.newest() == generation - 1:
            _repeat(disk, log, generation - 1)
        newest = log.read(log.newest())
        log.settle(disk, newest)
        if newest.generation >= generation and files != newest.files and disk.exists(log.staging(files)):
            disk.remove_folder(log.staging(files))
            removed += 1
    return removed


def _repeat(disk: Disk, log: Log, generation: int) -> None:
    """Take the next generation, so that a paused writer cannot commit files that are about to be deleted."""
    commit = log.read(generation)
    log.settle(disk, commit)
    staging = Staging(disk, log, generation + 1)
    try:
        staging.offer(commit.body, files=commit.files)
    except FileNotFoundError:
        if not disk.exists(log.path(generation + 1)):  # else another cleaner was quicker, and took ours
            raise
    finally:
        staging.drop()
