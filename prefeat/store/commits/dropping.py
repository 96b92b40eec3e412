"""Deleting the files of a dropped stage, beside paused writers and others who are deleting them too.

tests/store/commits/test_drop_protocol.py checks a model of these steps: change one only with the other.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prefeat.store.commits.log import STAGING
from prefeat.store.schema.stage import check_name
from prefeat.store.storage.disk import Disk

TABLES = "commits/_tables"

_ARRAY = re.compile(r"(?!(?i:commits|zarr\.json)$|_)\w[\w.-]*", re.ASCII)


def check_folder(folder: str) -> str:
    """A stage's folder is its name, with a number after it if any stage was dropped before it was added."""
    name, mark, number = folder.partition("~")
    if mark and not (number.isascii() and number.isdecimal()):
        raise ValueError(f"{folder!r} is not a stage's folder")
    check_name(name, "stage")
    return folder


class Dropping(NamedTuple):
    """A stage that has left the schema, and whose files may still be there."""

    folder: str
    arrays: Sequence[str]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Dropping:
        if not all(_ARRAY.fullmatch(array) for array in saved["arrays"]):
            raise ValueError("it drops something that is not an array")
        return cls(check_folder(saved["folder"]), list(saved["arrays"]))

    def finish(self, disk: Disk) -> None:
        """When this returns, nobody who started earlier can touch the arrays' names again."""
        disk.block(f"{STAGING}/{self.folder}")  # no commit can be linked or settled without its staging
        for folder in (f"commits/{self.folder}", f"{TABLES}/{self.folder}"):
            disk.remove_folder(folder)
        # An array is deleted by a move into the bin. That is blocked before its name can be used again.
        bin_ = f"{STAGING}/_bin.{self.folder}"
        with suppress(FileExistsError):
            os.mkdir(disk.path(bin_))
        for array in self.arrays:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.rename(disk.path(array), disk.path(f"{bin_}/{secrets.token_hex(8)}"))
        disk.sync("")
        disk.block(bin_)
