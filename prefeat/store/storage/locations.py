"""From a path or URL to its storage."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import unquote

from prefeat.common.errors import UsageError
from prefeat.store.storage.base import Storage
from prefeat.store.storage.local import LocalStorage

Location = str | os.PathLike[str]


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def local_folder(location: Location) -> Location | None:
    """The folder that a path or a file:// URL names, and None for any other URL."""
    if not is_url(location):
        return location
    found = re.fullmatch("file://(?:localhost(?=/))?(.*)", str(location))
    return unquote(found[1]) if found else None


def connect(location: Location, **remote: Any) -> Storage:
    """The storage at a path or URL. `remote` are the options of `open` that apply to URLs."""
    if (folder := local_folder(location)) is None:
        from prefeat.store.storage.remote.storage import RemoteStorage

        return RemoteStorage(str(location), **remote)
    if given := [name for name, value in remote.items() if value is not None]:
        raise UsageError(
            f"{' and '.join(given)} only apply to a store at a remote URL, not to the local {location}"
        )
    return LocalStorage(folder)
