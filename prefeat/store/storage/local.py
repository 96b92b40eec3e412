"""Reading a store in a folder."""

from __future__ import annotations

import os
import resource
import stat
from collections.abc import Callable, Hashable, Sequence

from prefeat.common.errors import DamageError, StorageError
from prefeat.common.files import storage_errors
from prefeat.store.storage.base import Storage
from prefeat.store.storage.file import File

ABSENT = (FileNotFoundError, NotADirectoryError)


def descriptor_limit() -> int:
    """How many files this process may have open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 30 if limit == resource.RLIM_INFINITY else limit


def is_scarce(descriptor: int, share: float = 0.75) -> bool:
    """Whether that share of the process's descriptors is in use. A new one is the lowest that is free."""
    return descriptor >= descriptor_limit() * share


class LocalFile(File):
    """Closes when the last reader lets go of it, so that a cache may drop it at any time."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return os.preadv(self.descriptor, buffers, offset)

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

    def mark(self, folder: str) -> Hashable:
        try:
            status = os.stat(f"{self.location}/{folder}")
        except ABSENT:
            return None
        except OSError as error:
            raise StorageError(f"cannot look for {self.location}/{folder}: {error}") from error
        return status.st_ino, status.st_ctime_ns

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
        file.scarce = is_scarce(file.descriptor)
        return file
