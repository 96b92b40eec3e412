"""Reading and writing local files."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from prefeat.common.errors import StorageError


@contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_all(descriptor: int, parts: Iterable[bytes | bytearray | memoryview], offset: int) -> None:
    for part in parts:
        rest = memoryview(part)
        while len(rest):
            written = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[written:], offset + written


def release_pages(descriptor: int, offset: int, size: int) -> None:
    """Take synced bytes out of the page cache. Others start for the disk, so that the final sync is short."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


@contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    """Report a failure of the operating system as a StorageError."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = ". Committed records are safe: free some space and run again to resume" if full else ""
        raise StorageError(f"cannot {doing}: {error}{advice}") from error


def sync(descriptor: int) -> None:
    """Make a file or folder durable. On macOS, fsync leaves it in the drive's own cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # network file systems do not have it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: str) -> None:
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        sync(descriptor)


@contextmanager
def whole_file(path: str, partial: str, *, overwrite: bool = True, durable: bool = True) -> Iterator[int]:
    """The descriptor of a new file at `partial`. If the block ends well, the file is durable at `path`.

    Without `overwrite`, a file that is at `path` by then raises FileExistsError.
    """
    try:
        with opened(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL) as descriptor:
            yield descriptor
            if durable:
                sync(descriptor)
            release_pages(descriptor, 0, 0)  # all, so that a check reads the disk, not its cache
        (os.rename if overwrite else _link_or_rename)(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
    if durable:
        sync_folder(os.path.dirname(path) or ".")


def _link_or_rename(source: str, target: str) -> None:
    try:
        os.link(source, target)  # unlike a rename, it fails if the name is taken
    except OSError as error:
        no_hard_links = error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
        if not no_hard_links:
            raise
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(source, target)
