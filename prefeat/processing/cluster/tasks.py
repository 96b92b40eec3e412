"""Running independent tasks as Dask graphs, on threads here or on the user's cluster."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from prefeat.common.progress import progress_bar
from prefeat.common.threads import default_threads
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
    with progress_bar(title, len(items), "task", shown=progress) as bar:
        if client is None:
            for calls in _graphs(task, items):
                yield from _on_threads(calls, bar.update)
            return
        from distributed import as_completed

        from prefeat.processing.cluster.clients import connected, require_visible

        with connected(client) as cluster:
            require_visible(cluster, store)
            for calls in _graphs(task, items):
                for future in as_completed(cluster.map(_call, calls, pure=False), loop=cluster.loop):
                    yield future.result()
                    bar.update()


def _graphs(task: Callable[[A], B], items: Iterable[A]) -> Iterator[list[Callable[[], B]]]:
    # Dask looks into tuples and lists for keys and tasks; it leaves a partial alone.
    calls = (functools.partial(task, item) for item in items)
    return iter(lambda: list(itertools.islice(calls, _GRAPH_TASKS)), [])


def _call(call: Callable[[], B]) -> B:
    return call()


def _on_threads(calls: list[Callable[[], B]], tick: Callable[[], Any]) -> Iterable[B]:
    from dask.threaded import get

    graph: dict[Any, Any] = {("task", number): (call,) for number, call in enumerate(calls)}
    callbacks = [(None, None, None, lambda *_: tick(), None)]
    results: Iterable[B] = get(graph, list(graph), num_workers=default_threads(), callbacks=callbacks)
    return results
