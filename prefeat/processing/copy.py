"""`copy`: an idle store, from a folder or URL to another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prefeat.common.progress import format_bytes
from prefeat.common.results import Result
from prefeat.store import Location
from prefeat.store.copy import StoreCopy, open_place


@dataclass(frozen=True)
class Copied(Result):
    """`files` counts all of the store's; the others count what this run wrote."""

    source: str
    destination: str
    files: int
    written_files: int
    written_bytes: int

    def __str__(self) -> str:
        wrote = (
            f"wrote {self.written_files:,} of its {self.files:,} files, {format_bytes(self.written_bytes)}"
        )
        return f"{self.destination} is a checked copy of {self.source}: {wrote}"


def copy(
    source: Location,
    destination: Location,
    *,
    source_options: Mapping[str, Any] | None = None,
    destination_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Copied:
    """Copy an idle store. Running it again resumes.

    What is read is checked against the store's checksums, and what is written is read back.

    Args:
        source: A folder or URL.
        destination: A folder or URL that is absent, empty, or a copy of this store.
        source_options: For a URL, the options of fsspec.
        destination_options: The same, for the other end.
        progress: Show a progress bar.

    Example:
        pf.copy("features.zarr", "s3://bucket/features.zarr")
    """
    start, end = open_place(source, source_options), open_place(destination, destination_options)
    run = StoreCopy(start, end)
    files = run.run(progress)
    return Copied(start.location, end.location, files, len(run.written), sum(run.written))
