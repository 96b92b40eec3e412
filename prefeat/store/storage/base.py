"""Reading bytes from where a store lies. Paths are relative to its root, with forward slashes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from prefeat.common.errors import DamageError
from prefeat.store.storage.file import File

A = TypeVar("A")
B = TypeVar("B")


class Request(Protocol):
    """A span that is about to be read."""

    file: File
    offset: int
    size: int
    crc: int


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

    def mark(self, folder: str) -> Hashable:
        """Something that changes when the folder's entries do, or it is replaced. Constant at a URL."""
        return True

    def uncached(self) -> Storage:
        """The same storage, read past any cache of ours, where damage would not show."""
        return self

    def map(self, function: Callable[[A], B], items: Iterable[A]) -> Iterable[B]:
        """Apply a function that mostly waits for this storage, as many at once as pays."""
        return map(function, items)

    def prefetch(self, requests: Sequence[Request]) -> Mapping[File, File]:
        """Ask for all these spans at once. Returns any stand-ins for files that serve them from memory."""
        return {}
