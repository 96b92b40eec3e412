"""Running independent tasks, on threads here or on the user's Dask cluster."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from prefeat.common.progress import progress_bar
from prefeat.common.threads import default_threads, map_in_threads
from prefeat.store import Store

if TYPE_CHECKING:
    from distributed import Client

A = TypeVar("A")
B = TypeVar("B")

_GRAPH_TASKS = 4096


def run_tasks(
    task: Callable[[A], B],
    items: Sequence[A],
    *,
    store: Store,
    client: Client | str | None,
    title: str,
    progress: bool,
) -> Iterator[B]:
    """Yield `task(item)` for each item, in any order, holding a few thousand items at a time.

    On a cluster, whose workers must all see `store`, the task, items and results are pickled.
    """
    here = map_in_threads("task", task, items, default_threads())
    with progress_bar(title, len(items), "task", shown=progress) as bar:
        for result in here if client is None else _on_cluster(client, store, task, items):
            yield result
            bar.update()


def _on_cluster(
    client: Client | str, store: Store, task: Callable[[A], B], items: Sequence[A]
) -> Iterator[B]:
    from distributed import as_completed

    from prefeat.processing.cluster.clients import connected, require_visible

    with connected(client) as cluster:
        require_visible(cluster, store)
        for start in range(0, len(items), _GRAPH_TASKS):
            # Dask looks into tuples and lists for keys and tasks; it leaves a partial alone.
            calls = [partial(task, item) for item in items[start : start + _GRAPH_TASKS]]
            for future in as_completed(cluster.map(operator.call, calls, pure=False), loop=cluster.loop):
                yield future.result()
