"""The file-system steps of a write: synced, inside the store, and open to its group."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prefeat.common.errors import DamageError, StorageError
from prefeat.common.files import opened, sync, sync_folder, whole_file, write_all
from prefeat.store.storage.local import LocalStorage

TEMPORARY = ".new-"

_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EMLINK, errno.EINVAL)


class Disk(LocalStorage):
    """A store's folder, for writing. Methods raise OSError, which callers put into context."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        super().__init__(root)
        self.durable = True
        """False for a store that is thrown away, where nothing is worth a sync."""
        self._ready: set[str] = set()
        self._probed = False

    def path(self, path: str) -> str:
        return f"{self.location}/{path}"

    def sync(self, folder: str) -> None:
        if self.durable:
            sync_folder(self.path(folder))

    def _share(self, target: str | int, mask: int) -> None:
        """What is made in a store that its group may write is the group's too, whatever the umask."""
        root = os.stat(self.location)
        if root.st_mode & stat.S_IWGRP:
            try:
                os.chown(target, -1, root.st_gid)
            except OSError as error:  # EINVAL: a user namespace, as in Apptainer, has no id for the group
                if error.errno not in (errno.EPERM, errno.EACCES, errno.EINVAL):
                    raise
            with suppress(PermissionError):
                os.chmod(target, root.st_mode & mask)

    def make_folder(self, folder: str) -> None:
        """Make one folder if it is absent, not yet synced, in a parent that exists."""
        with suppress(FileExistsError):  # its maker may have died before sharing it
            os.mkdir(self.path(folder))
        self._share(self.path(folder), 0o2777)

    def refuse_links(self, folder: str) -> None:
        """Writing or deleting through a symbolic link could reach outside the store."""
        if folder and os.path.islink(self.path(folder)):
            raise DamageError(f"{self.path(folder)} is a symbolic link, and prefeat writes through none")
        if folder:
            self.refuse_links(os.path.dirname(folder))

    def ensure_folder(self, folder: str) -> None:
        """Make a folder and its parents durable, also if another process made them a moment ago."""
        if folder in self._ready:
            return
        if folder:
            self.refuse_links(folder)
            self.ensure_folder(os.path.dirname(folder))
            self.make_folder(folder)
            self.sync(os.path.dirname(folder))
        else:
            self._make_root()
        self._ready.add(folder)

    def _make_root(self) -> None:
        new_parents = sum(not parent.exists() for parent in Path(self.location).parents)
        os.makedirs(self.location, exist_ok=True)
        for depth in range(1, new_parents + 2):
            with suppress(PermissionError):  # a parent that we may enter but not read
                self.sync("../" * depth)

    def create(self, path: str, content: bytes = b"", *, synced: bool = True) -> None:
        with opened(self.path(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            self._share(descriptor, 0o666)
            write_all(descriptor, [content], 0)
            if synced and self.durable:
                sync(descriptor)

    def move(self, source: str, target: str) -> None:
        """Rename, unless that has happened: by another process, or by an NFS request that was retried."""
        try:
            os.rename(self.path(source), self.path(target))
        except FileNotFoundError:
            if self.exists(source):  # it is the target's folder that has gone
                raise

    def replace(self, path: str, temporary: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Write a file that appears whole and durable, or not at all."""
        with whole_file(self.path(path), self.path(temporary), durable=self.durable) as descriptor:
            self._share(descriptor, 0o666)
            write_all(descriptor, chunks, 0)

    def place(self, path: str, content: bytes) -> None:
        """Make a whole file durable in its place, unless it is. For files whose name fixes their content."""
        folder = os.path.dirname(path)
        self.ensure_folder(folder)
        if not self.holds(path, content):
            with suppress(FileNotFoundError):  # a retried NFS request reports its own success like this
                self.replace(path, f"{folder}/{TEMPORARY}{secrets.token_hex(16)}", [content])
            if not self.holds(path, content):
                raise StorageError(
                    f"{self.path(path)} was lost as it was written, perhaps to a cleaner. Run again"
                )
        self.sync(folder)

    def empty(self, path: str) -> None:
        """Put an empty file in the place of another. Cutting it would also cut any hard-linked copy."""
        temporary = f"{os.path.dirname(path)}/{TEMPORARY}{secrets.token_hex(16)}"
        self.create(temporary, synced=False)
        self.move(temporary, path)

    def block(self, folder: str) -> None:
        """Delete a folder and leave a file in its place, so that no paused process can fill it again."""
        self.ensure_folder(os.path.dirname(folder))
        while not os.path.isfile(self.path(folder)):
            self.refuse_links(folder)
            try:
                shutil.rmtree(self.path(folder))
            except OSError as error:  # others may be deleting it too, or adding to it
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY):
                    raise
            with suppress(FileExistsError):
                self.create(folder)
        self.sync(os.path.dirname(folder))

    def remove_file(self, path: str) -> None:
        self.refuse_links(os.path.dirname(path))
        with suppress(FileNotFoundError):
            os.unlink(self.path(path))

    def remove_folder(self, folder: str) -> None:
        self.refuse_links(folder)
        shutil.rmtree(self.path(folder), ignore_errors=True)

    def probe(self, folder: str) -> None:
        """Refuse storage on which commits would not be atomic, before a teacher spends time on it."""
        if self._probed:
            return
        first, second, third = (f"{folder}/.probe{number}" for number in range(3))
        self.create(first, synced=False)
        try:
            with suppress(FileExistsError):
                os.link(self.path(first), self.path(second))
            self.move(second, third)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            raise StorageError(
                f"{self.location} is on storage without hard links and renames ({error.strerror}), so "
                "commits would not be atomic. Build on a local or shared file system, then use `prefeat copy`"
            ) from error
        self.remove_file(first)
        self.remove_file(third)
        self._probed = True
