"""Reading bytes from where a store lies. Paths are relative to its root, with forward slashes."""

from __future__ import annotations

import errno
import os
import resource
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from prefeat.store.errors import DamageError, StorageError, UsageError

if TYPE_CHECKING:
    from prefeat.store.reader import Job
    from prefeat.store.shards import ShardIndex

A = TypeVar("A")
B = TypeVar("B")

ABSENT = (FileNotFoundError, NotADirectoryError)

_PROBES = 4


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def descriptor_limit() -> int:
    """How many files this process may have open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 30 if limit == resource.RLIM_INFINITY else limit


@contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    """Report a failure of the operating system as a StorageError."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = ". Committed records are safe: free some space and run again to resume" if full else ""
        raise StorageError(f"cannot {doing}: {error}{advice}") from error


class File(ABC):
    """An open file, safe to share between threads."""

    scarce = False
    """Whether it has one of the process's last descriptors, and so must not be kept open."""

    @abstractmethod
    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        """Fill the buffers in order from `offset`. Returns the bytes read: fewer at the file's end."""

    def load_index(self, files: str, load: Callable[[File], ShardIndex | None]) -> ShardIndex | None:
        """`load` this file as that of the commit with the id `files`, from a cache if there is one."""
        return load(self)


class Storage(ABC):
    """The root of a store."""

    location: str
    """An absolute path, or a URL without credentials."""

    is_local: bool
    """Whether requests are so cheap that a reader may look for newer commits as it goes."""

    can_list = True
    """Plain HTTP cannot, and its folders all seem empty."""

    @abstractmethod
    def read(self, path: str, limit_bytes: int) -> bytes | None:
        """A whole file, or None if it is absent."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def list(self, folder: str) -> Sequence[str]:
        """The names in a folder, or none if it is absent."""

    @abstractmethod
    def open(self, path: str, size: int) -> File | None:
        """The file, or None if it is known to be absent or of another size."""

    def holds(self, path: str, content: bytes) -> bool:
        """Whether the file has exactly this content."""
        try:
            return self.read(path, len(content)) == content
        except DamageError:
            return False

    def refuse_inside(self, output: Path) -> None:
        if self.is_local and output.resolve().is_relative_to(Path(self.location).resolve()):
            raise UsageError(
                f"{output} is inside the store, where Zarr readers expect only arrays. Write it elsewhere"
            )

    def uncached(self) -> Storage:
        """The same storage, read past any cache of ours, where damage would not show."""
        return self

    def map(self, function: Callable[[A], B], items: Iterable[A]) -> Iterable[B]:
        """Apply a function that mostly waits for this storage, as many at once as pays."""
        return map(function, items)

    @abstractmethod
    def prefetch(self, jobs: Sequence[Job]) -> Mapping[File, File]:
        """Ask for all these tiles at once. Returns any stand-ins for files that serve them from memory."""


class LocalFile(File):
    """Closes when the last reader lets go of it, so that a cache may drop it at any time."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return os.preadv(self.descriptor, buffers, offset)

    def is_cached(self, offset: int) -> bool:
        """Whether a byte is known to be in memory. Some file systems cannot tell."""
        try:
            return bool(os.preadv(self.descriptor, [bytearray(1)], offset, os.RWF_NOWAIT))
        except OSError:
            return False

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


class LocalStorage(Storage):
    """A folder on a local or shared file system."""

    is_local = True

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.location = os.path.abspath(os.path.expanduser(root))

    def _open(self, path: str) -> tuple[LocalFile, int] | None:
        with storage_errors(f"read {self.location}/{path}"):
            try:  # without O_NONBLOCK, a pipe in the file's place would hang
                file = LocalFile(os.open(f"{self.location}/{path}", os.O_RDONLY | os.O_NONBLOCK))
            except ABSENT:
                return None
            status = os.fstat(file.descriptor)
        return (file, status.st_size) if stat.S_ISREG(status.st_mode) else None

    def read(self, path: str, limit_bytes: int) -> bytes | None:
        if (opened := self._open(path)) is None:
            return None
        file, size = opened
        if size > limit_bytes:
            raise DamageError(f"{self.location}/{path} has {size:,} bytes, over the limit of {limit_bytes:,}")
        with storage_errors(f"read {self.location}/{path}"):
            return os.pread(file.descriptor, size, 0)

    def exists(self, path: str) -> bool:
        try:
            os.lstat(f"{self.location}/{path}")
        except ABSENT:
            return False
        except OSError as error:
            raise StorageError(f"cannot look for {self.location}/{path}: {error}") from error
        return True

    def list(self, folder: str) -> Sequence[str]:
        with storage_errors(f"list {self.location}/{folder}"):
            try:
                return os.listdir(f"{self.location}/{folder}")
            except ABSENT:
                return []

    def open(self, path: str, size: int) -> File | None:
        opened = self._open(path)
        if opened is None or opened[1] != size:
            return None
        file = opened[0]
        file.scarce = file.descriptor >= descriptor_limit() * 3 // 4  # a new one is the lowest that is free
        return file

    def prefetch(self, jobs: Sequence[Job]) -> Mapping[File, File]:
        """A disk serves many requests at once. Asking is not free, so a few tiles tell if there is need."""
        if len(jobs) < _PROBES or not hasattr(os, "RWF_NOWAIT"):
            return {}
        probes = ((job[0], job[1] + job[2] // 2) for job in jobs[:: len(jobs) // _PROBES])
        if not all(file.is_cached(middle) for file, middle in probes if isinstance(file, LocalFile)):
            with suppress(OSError):  # the read itself reports it
                for file, offset, size, *_ in jobs:
                    if isinstance(file, LocalFile):  # a batch may read a store at a URL too
                        os.posix_fadvise(file.descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        return {}
