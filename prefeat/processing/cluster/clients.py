"""Dask clusters: our own on this machine, set up for teachers, or the user's."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

import dask.config
from distributed import Client, LocalCluster, Nanny, Scheduler, Security, SpecCluster

from prefeat.common.errors import PrefeatError, StorageError, UsageError
from prefeat.store import Store

TASKS_PER_WORKER = 2
"""While one task holds the teacher, the other prepares its inputs or commits."""

# Dask closes a nanny whose worker is away 15 s after a death, even if that is for another death.
_PATIENCE = {"distributed.deploy.lost-worker-timeout": "1000d"}

_TEACHER_SETTINGS: dict[str, Any] = {
    "distributed.worker.daemon": False,  # or a teacher could start no processes
    "distributed.scheduler.worker-ttl": None,  # a teacher may hold the interpreter for minutes
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    **_PATIENCE,
    "logging": {"distributed": "error"},
}


@contextmanager
def _caller_untouched(variables: Sequence[str]) -> Iterator[None]:
    """Keep workers from running the caller's script again, and Dask from leaving these variables behind.

    What the script defines reaches the workers by value, so it needs no `if __name__ == "__main__"`.
    """
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def local_cluster(environments: Sequence[dict[str, str]]) -> Iterator[Client]:
    """A worker process for each environment. Everything listens on loopback only.

    Whoever reaches Dask can run code through it, so a key made for this cluster keeps other users out.
    """
    security = Security.temporary()
    private = {"host": "127.0.0.1", "protocol": "tls", "security": security}
    loopback = {**private, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    # NumPy reads this before a worker gets its own environment. It replaces Dask's defaults, which give the
    # teacher one thread and make the allocator return memory at once.
    threads = {"OMP_NUM_THREADS": environments[0]["OMP_NUM_THREADS"]}
    with (
        _caller_untouched(["PYTHONHASHSEED", "__DASK_PARENT_PID", *threads]),
        dask.config.set(_TEACHER_SETTINGS | {"distributed.nanny.pre-spawn-environ": threads}),
        tempfile.TemporaryDirectory(prefix="prefeat-") as scratch,
    ):
        worker = {
            **loopback,
            "nthreads": TASKS_PER_WORKER,
            "memory_limit": 0,  # Dask would pause or kill a worker for the weights that it has mapped
            "local_directory": scratch,
            "silence_logs": logging.CRITICAL,
        }
        specs = {at: {"cls": Nanny, "options": {**worker, "env": env}} for at, env in enumerate(environments)}
        scheduler = {"cls": Scheduler, "options": {**loopback, "port": 0}}
        with (
            SpecCluster(specs, scheduler, security=security, silence_logs=logging.CRITICAL) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client


@contextmanager
def connected(client: Client | str) -> Iterator[Client]:
    """The user's client, which stays open, or one of our own for a scheduler's address."""
    if isinstance(client, Client):
        with dask.config.set(_PATIENCE if isinstance(client.cluster, LocalCluster) else {}):
            yield client
        return
    try:
        own = Client(client, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {client}: {error}") from error
    with own:
        yield own


def require_visible(client: Client, store: Store, workers: list[str] | None = None) -> None:
    """Raise unless every worker finds this very store at its location."""
    found = client.run(_look_for, pickle.dumps(store), workers=workers, on_error="return")
    for address, problem in found.items():
        if problem and not isinstance(problem, OSError):  # a worker that is just leaving is no obstacle
            raise StorageError(
                f"the Dask worker {address} cannot see the store at {store.location} ({problem}). "
                "Workers need prefeat installed, and the store on a shared file system at the same path"
            )


def _look_for(packed_store: bytes) -> str | None:
    try:
        pickle.loads(packed_store)
    except PrefeatError as error:
        return str(error)
    return None
