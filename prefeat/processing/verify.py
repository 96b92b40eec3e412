"""Verifying a store: one task for each shard, run through Dask."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from prefeat.processing.cluster.tasks import run_tasks
from prefeat.store import Location, Store, open
from prefeat.store.check import Verification, check_store

if TYPE_CHECKING:
    from distributed import Client


def verify(
    store: Store | Location,
    *,
    repair: bool = False,
    clean: bool = False,
    partial: bool = False,
    client: Client | str | None = None,
    progress: bool = True,
) -> Verification:
    """Read every record and every file that describes the store, and report what is wrong.

    Without `repair` and `clean`, nothing is written.

    Args:
        store: A `Store`, a folder or a URL.
        repair: Drop the damaged records, and restore other files.
        clean: Delete all that is staged but not committed, which stops live writers.
        partial: Missing and failed records do not keep the result from being `ok`. `repair` implies it.
        client: A Dask client or a scheduler's address. Without one, threads are used.
        progress: Show a progress bar.

    Example:
        report = pf.verify("features.zarr")
        assert report.ok, str(report)
    """
    opened = store if isinstance(store, Store) else open(store)

    def run(work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        return run_tasks(work, tasks, store=opened, client=client, title="verify", progress=progress)

    return check_store(opened, run, repair=repair, clean=clean, partial=partial)
