"""A teacher that is loaded in this process: calling it, and telling what its errors mean."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

from prefeat.common.errors import ContractError, DamageError, PrefeatError, StorageError, UsageError
from prefeat.processing.build import devices
from prefeat.processing.build.extraction.tasks import Job, Restart
from prefeat.processing.build.planning.items import Item
from prefeat.store import (
    Record,
    Store,
    add_stage,
    begin_record,
    put_batch,
    scratch_store,
    stage_writer,
    stored_stage,
)
from prefeat.store.schema import Status

ABANDONED = "the teacher abandoned it"
_NO_FAULT_OF_THE_RECORD = (ContractError, DamageError, StorageError, Restart)


class Mishap(NamedTuple):
    """An exception that a record may have caused. It keeps no traceback, and so no tensor, alive."""

    reason: str
    no_memory: bool = False


class Runner:
    """All but `mishap` belong to the teacher's thread."""

    def __init__(self, job: Job) -> None:
        self.job, self.teacher, self.device = job, job.teacher, devices.chosen_device(job.device)
        self._undo = ExitStack()

    def load(self) -> None:
        try:
            self._undo.enter_context(devices.plain_precision(self.device))
            if devices.is_gpu(self.device):
                self._undo.callback(self._let_go, dict(vars(self.teacher)))
            self.teacher.load(self.device)
        except PrefeatError:
            raise
        except Exception as error:
            raise UsageError(f"the teacher could not be loaded on {self.device}: {_reason(error)}") from error

    def _let_go(self, unloaded: dict[str, Any]) -> None:
        """The caller may hold the teacher for long, and train on the same GPU."""
        vars(self.teacher).clear()
        vars(self.teacher).update(unloaded)
        devices.free_memory(self.device)

    def close(self) -> None:
        self._undo.close()

    def mishap(self, error: Exception) -> Mishap:
        """Raises the error instead, if it is the store's or the GPU's."""
        if isinstance(error, _NO_FAULT_OF_THE_RECORD):
            raise error
        if not isinstance(error, PrefeatError) and not devices.still_works(self.device):
            raise Restart(f"the GPU failed for good in this process ({_reason(error)})") from error
        return Mishap(_reason(error), devices.is_out_of_memory(error))

    def extract(self, batch: Sequence[Any], records: Sequence[Record]) -> Mishap | None:
        try:
            with sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext():
                outputs = self.teacher.extract(batch, records)
            if isinstance(outputs, Mapping):
                for name, values in outputs.items():
                    put_batch(records, name, values)
        except Exception as error:
            return self.mishap(error)
        return None

    @contextmanager
    def scratch(self, items: Sequence[Item]) -> Iterator[tuple[Store, list[Item]]]:
        """A temporary store of the teacher's stage, and the items with their positions in it."""
        stage, keys = self.teacher.stage, [self.job.key(item.row) for item in items]
        labels = {dim: list(dict.fromkeys(key[dim] for key in keys)) for dim in stage.per}
        with scratch_store({**self.job.labels, **labels}) as store:
            stored = add_stage(store, stage.replace(records_per_shard=1))
            places = [stored.positions(key.values()) for key in keys]
            yield store, [Item(at, item.row) for at, item in zip(places, items, strict=True)]

    def trial(self, items: Sequence[Item], lifetime: ExitStack) -> Store | Mishap:
        """Make these records as one batch, in a scratch store."""
        store, items = lifetime.enter_context(self.scratch(items))
        with stage_writer(store, self.teacher.stage.name) as writer:
            records = [begin_record(writer, item.positions) for item in items]
            try:
                if mishap := self.extract([self.teacher.prepare(dict(x.row)) for x in items], records):
                    return mishap
                for record in records:
                    record.finish()
            except Exception as error:
                return self.mishap(error)
        for state in stored_stage(store, self.teacher.stage.name).states(item.positions for item in items):
            if state.status != Status.DONE:
                return Mishap(state.reason or ABANDONED)
        return store


def _reason(error: BaseException) -> str:
    """With the last line of the user's teacher that ran, since a worker's traceback is not kept."""
    if isinstance(error, PrefeatError):
        return str(error)
    called = [x for x in traceback.walk_tb(error.__traceback__) if not _module(x[0]).startswith(__package__)]
    place = ""
    if called and not _module(called[0][0]).startswith("prefeat."):
        file = called[0][0].f_code.co_filename
        line = [line for frame, line in called if frame.f_code.co_filename == file][-1]
        place = f" ({os.path.basename(file)}, line {line})"
    return f"{type(error).__name__}: {error}{place}"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
