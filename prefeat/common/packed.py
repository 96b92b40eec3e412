"""Files that lie inside a table or an archive, and so have no path."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import SpooledTemporaryFile
from typing import IO, Literal


@dataclass(frozen=True)
class PackedFile(ABC):
    """A file inside a table's column or a tar, which a teacher gets in place of a `Path`.

    It is read as a `Path` is, by `open("rb")` or `read_bytes()`, and has the fingerprint of a file with
    its bytes. It always gives the same bytes, or raises `InputError`.

    Args:
        name: Its name in the table or the archive, if any, or else its place.

    Example:
        with row["media"].open("rb") as file:
            image = PIL.Image.open(file).convert("RGB")
    """

    name: str

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        """The ending of its name. Empty if the table gives it no name."""
        return "" if "#" in (suffix := PurePosixPath(self.name).suffix) else suffix

    @abstractmethod
    def read_bytes(self) -> bytes:
        """Its content."""

    def open(self, mode: Literal["rb"] = "rb") -> IO[bytes]:
        """A copy in memory, which moves to a temporary file if its `fileno()` is asked for."""
        content = self.read_bytes()
        file = SpooledTemporaryFile()  # noqa: SIM115
        file.write(content)
        file.seek(0)
        return file

    def content_sha256(self) -> str:
        """The SHA-256 of its content, in hex."""
        return hashlib.sha256(self.read_bytes()).hexdigest()


@dataclass(frozen=True, repr=False)
class HeldFile(PackedFile):
    """One whose bytes came from Python."""

    content: bytes

    def read_bytes(self) -> bytes:
        return self.content


AnyFile = str | os.PathLike[str] | PackedFile


def as_file(file: AnyFile) -> Path | PackedFile:
    """Something with `open("rb")`, `read_bytes()` and `suffix`, whose `str` names it in a message."""
    return file if isinstance(file, PackedFile) else Path(os.fsdecode(file))
