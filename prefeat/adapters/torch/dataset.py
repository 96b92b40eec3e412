"""A torch Dataset whose samples are described by lazy views."""

# ruff: noqa: SLF001 - the functions at the end are how the Sampler and the loaders reach into a Dataset

from __future__ import annotations

import hashlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch

from prefeat.adapters.keys import AnyKeys, PlacedKeys, check_keys, finished
from prefeat.adapters.torch.buffers import Allocate, BufferPool
from prefeat.adapters.torch.collate import (
    MASK,
    Batch,
    Gathered,
    Sample,
    Uneven,
    check_not_empty,
    columns,
    gather_samples,
    mask,
    pad_tensors,
    read_batch,
    read_views,
    stack_values,
    uneven_axes,
    value_shapes,
    views_in,
)
from prefeat.adapters.torch.columns import Columns
from prefeat.common.arrays import Array, Shape
from prefeat.common.errors import MissingError, UsageError
from prefeat.common.fingerprints import fingerprint
from prefeat.common.threads import default_threads
from prefeat.store import (
    Join,
    Keys,
    Picks,
    Snapshot,
    Stack,
    Store,
    StoredStage,
    consistently,
    find_joins,
    first_view,
)
from prefeat.store.schema import ENCODED, Field

T = TypeVar("T")

COMMIT_MAX_AGE_S = 5.0
"""How long training may go on reading a record that another process has replaced."""

_PROBES = 1024
_RUN_CELLS = 1 << 17
_RUN_CALLS = 64
"""Of a sample function, whose plain values may be large."""


class Dataset(torch.utils.data.Dataset[Batch]):
    """Samples of a store. `data[i]` is one, as a dict with its views read, and `data[[i, j]]` a batch.

    Args:
        store: From `open`.
        sample: A dict of views, fields, table columns' names and `Classes`, whose open dimensions each key
            fills in. By default it is every field. For samples that span cells, a function of the store and a
            key's labels, which returns a dict of views and plain values. It reads nothing itself, and may run
            more than once for a key, in several threads at a time.
        keys: Those of the samples, as `store.keys` gives them. By default they are the finished records.
        check: Look for missing records now, and for stages that read different inputs.

    Example:
        data = pf.Dataset(store, {"x": store["hidden"].at(block=7), "y": "label"})
    """

    _short: Columns | None = None

    def __init__(
        self,
        store: Store,
        sample: Mapping[str, Any] | Callable[..., Sample] | None = None,
        keys: Iterable[Mapping[str, Any]] | None = None,
        *,
        check: bool = True,
    ) -> None:
        if not isinstance(store, Store):
            raise UsageError(f"a Dataset takes a store from `prefeat.open`, not {store!r}")
        given = None if keys is None else check_keys(keys)
        self.store, self._buffers, self._joins = store, BufferPool(), _Joins()
        self.keys: AnyKeys
        if callable(sample):
            self.sample, self.keys = sample, finished(store, store.stages) if given is None else given
        elif isinstance(sample, Mapping | None):
            self._short = Columns(store, sample, given)
            self.keys = self._short.keys
        else:
            raise UsageError(f"a sample is a dict of views and columns, or a function, not {sample!r:.200}")
        self._uneven: Uneven = {}
        if len(self) and (check or self._short):
            self._survey(check, finished_keys=given is None)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def classes(self) -> dict[str, list[Any]]:
        """For each name that is a `Classes`, the classes by id."""
        return self._short.classes if self._short else {}

    def views(self, index: int) -> Sample:
        """One sample, with nothing read."""
        if not self._short:
            return self.sample(self.store, **self.keys[index])
        return {
            name: first_view(self.store[x.first.field.name], x) if isinstance(x, Picks) else _first(x)
            for name, x in recently(partial(self._gather, [index])).items()
        }

    def _gather(self, indices: Sequence[Any]) -> Gathered:
        """Use it inside `consistently`."""
        check_not_empty(indices)
        if self._short:
            gathered, tables = self._short.gather(indices), self._short.tables_read(indices)
        else:
            gathered, tables = gather_samples(list(map(self.views, indices))), []
        parts = [part for picks in views_in(gathered).values() for part in picks.parts]
        self._joins.check([*((part.field.stage, part.by_dimension()) for part in parts), *tables])
        return gathered

    def __getitem__(self, index: Any) -> Any:
        if is_batch(index):
            return self.batch(index)

        def read() -> Batch:
            values = self._gather([operator.index(index)])
            tensors = read_views(values, self._buffers.for_batch(), _threads(), always_mask=False)
            return {name: _first(rows) for name, rows in (values | tensors).items()}

        return recently(read)

    def batch(
        self, indices: Sequence[Any], *, allocate: Allocate | None = None, threads: int | None = None
    ) -> Any:
        """Samples stacked along a new first axis. Ragged axes are padded with zeros, and get a mask.

        The Loader calls this, so a subclass that overrides it passes the options on.
        """
        allocate, threads = allocate or self._buffers.for_batch(), threads or _threads()
        return recently(lambda: read_batch(self._gather(indices), self._uneven, allocate, threads))

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """A `collate_fn` for torch's DataLoader, which gives the batches that the Loader does."""
        values, allocate = columns(samples), self._buffers.for_batch()
        batch: Batch = {}
        for name, rows in values.items():
            field = self._fields.get(name)
            if field and field.dtype in ENCODED:
                batch[name] = rows
            elif field and field.ragged:
                batch[name] = pad_tensors(rows, allocate)
                if masks := values.get(MASK.format(name)):
                    batch[MASK.format(name)] = pad_tensors(masks)
                else:
                    lengths = np.array([row.shape for row in rows])[:, field.ragged_places]
                    batch[MASK.format(name)] = mask(lengths, lengths.max(axis=0).tolist())
            elif name not in batch:
                batch |= stack_values(name, rows, values, self._uneven.get(name, 0), allocate)
        return batch

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return {name: x.first.field.layout.field for name, x in views_in(first_sample(self)).items()}

    def lengths(self, name: str | None = None) -> Array:
        """int64 [sample]: the ragged length of a view, from commits alone. Its ragged axes multiply.

        Args:
            name: The view's. It may be left out if all ragged views have the same ragged axes.
        """
        return np.asarray(ragged_sizes(self, name).prod(axis=1))

    def _survey(self, check: bool, *, finished_keys: bool) -> None:
        """Learn from evenly spread samples. Try them all if what those read has any gap or mismatch."""
        probes = np.unique(np.linspace(0, len(self) - 1, min(len(self), _PROBES)).astype(np.int64)).tolist()
        plain: defaultdict[str, set[Shape]] = defaultdict(set)
        fields: defaultdict[StoredStage, set[str]] = defaultdict(set)
        short, sound = self._short, False
        with suppress(MissingError):
            for gathered in scan(self, lambda gathered: gathered, probes):
                for name, values in gathered.items():
                    plain[name] |= value_shapes(values) if isinstance(values, list) else set()
                    for part in values.parts if isinstance(values, Picks) else ():
                        fields[part.field.stage].add(part.field.name)
            self._uneven = {name: uneven_axes(found) for name, found in plain.items()}
            if check and (len(probes) < len(self) or not self.store.is_local):
                whole = _skips_none if short and finished_keys else StoredStage.is_complete
                sound = all(itertools.starmap(whole, fields.items())) and not self._joins.any_mismatch()
        if check and (not sound or (short and short.has_gaps)):
            self._check_all()

    def _check_all(self) -> None:
        def find(gathered: Gathered) -> None:
            for picks in views_in(gathered).values():
                Stack(picks)

        def absences() -> Iterator[str]:
            for run in _runs(self, range(len(self))):
                try:
                    recently(partial(_use, self, find, run))
                except (MissingError, UsageError):  # samples that cannot share a batch may each be sound
                    for index in run:
                        try:
                            recently(partial(_use, self, find, [index]))
                        except MissingError as error:
                            yield f"sample {index}: {error}"

        if first := list(itertools.islice(absences(), 1001)):
            count = "over 1,000" if len(first) > 1000 else f"{len(first):,}"
            lines = "".join(f"\n  {problem}" for problem in first[:5])
            raise MissingError(
                f"{count} of the {len(self):,} samples need records that are missing, such as:{lines}\n"
                "Finish the build, or take the keys from `store.done()`"
            )

    # What a Mixture does in its own way.

    @property
    def _parts(self) -> Sequence[Dataset]:
        return [self]

    def _epoch_samples(self, seed: int | None, epoch: int) -> Array | None:
        """The indices that an epoch reads, or None for each once. A seed of None keeps their order."""
        return None

    @cached_property
    def _listed_keys(self) -> bytes:
        keys = self.keys
        if isinstance(keys, PlacedKeys):
            return fingerprint([list(keys.positions.items()), list(self.classes.items())])
        # As pairs, since a fingerprint forgets the order of a dict.
        return fingerprint(
            [(x, list(y)) for x, y in keys.labels.items()] if isinstance(keys, Keys) else list(keys)
        )


class _Joins:
    """The pairs of stages that a Dataset reads together, and that were built from the same inputs."""

    def __init__(self) -> None:
        self._found: dict[frozenset[StoredStage], list[tuple[Join, list[Snapshot] | None]]] = {}
        """Each with snapshots of its stages, if it had no mismatch then."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Joins, ()

    def _of(self, stages: Iterable[StoredStage]) -> list[tuple[Join, list[Snapshot] | None]]:
        if (chosen := frozenset(stages)) not in self._found:
            joins = [(join, list(map(Snapshot, join.stages))) for join in find_joins(chosen)]
            self._found[chosen] = [(join, None if len(join.mismatches()) else x) for join, x in joins]
        return self._found[chosen]

    def any_mismatch(self) -> bool:
        """Anywhere in the stages that were read together so far."""
        return any(sound is None for joins in list(self._found.values()) for _, sound in joins)

    def check(self, read: Sequence[tuple[StoredStage, Mapping[str, Array]]]) -> None:
        for join, sound in self._of(stage for stage, _ in read):
            seen = {
                tuple(at[dim].tobytes() for dim in join.dims if dim in at): at
                for x, at in read
                if x is join.stages[0]
            }
            for positions in seen.values():
                if not (sound and all(map(Snapshot.holds, sound, join.stages, [positions] * 2))):
                    join.check(positions)


def _skips_none(stage: StoredStage, fields: Collection[str]) -> bool:
    return not any(ledger.skipped.keys() & fields for ledger in stage.scan())


def recently(read: Callable[[], T]) -> T:
    """`consistently`, with commits that may be a few seconds old."""
    return consistently(read, max_age_s=COMMIT_MAX_AGE_S)


def is_batch(index: Any) -> bool:
    """Whether an index names several samples. A mask is refused, since it would pass for 0s and 1s."""
    if not isinstance(index, list) and not getattr(index, "ndim", 0):
        return False
    if len(index) and str(getattr(index[0], "dtype", type(index[0]).__name__)).endswith("bool"):
        raise UsageError("expected the indices of a batch, found a mask. Give `np.flatnonzero(mask)`")
    return True


def _first(values: Any) -> Any:
    return values[0].item() if isinstance(values, np.ndarray) else values[0]


def _threads() -> int:
    worker = torch.utils.data.get_worker_info()
    return max(1, default_threads() // (worker.num_workers if worker else 1))


def _runs(data: Dataset, indices: Sequence[int]) -> Iterator[Sequence[int]]:
    step = max(1, _RUN_CELLS // data._short.cells_per_sample) if indices and data._short else _RUN_CALLS
    return (indices[start : start + step] for start in range(0, len(indices), step))


def _use(data: Dataset, use: Callable[[Gathered], T], indices: Sequence[int]) -> T:
    short = isinstance(indices, range) and data._short
    return use(data._gather(np.arange(indices[0], indices[-1] + 1) if short else indices))  # type: ignore[arg-type]


def scan(data: Dataset, use: Callable[[Gathered], T], indices: Sequence[int] | None = None) -> Iterator[T]:
    """`use` on runs of the samples in turn, or on one at a time where those of a run cannot share a batch."""
    for part in data._parts if indices is None else [data]:
        for run in _runs(part, range(len(part)) if indices is None else indices):
            try:
                yield recently(partial(_use, part, use, run))
            except UsageError:
                yield from (recently(partial(_use, part, use, [index])) for index in run)


def gather(data: Dataset, indices: Sequence[Any] | Array) -> Gathered:
    """Samples with nothing read. Use it inside `consistently`."""
    return data._gather(indices)  # type: ignore[arg-type]


def first_sample(data: Dataset) -> Gathered:
    return recently(partial(data._gather, [0])) if len(data) else {}


def check_plain(data: Any, user: str) -> Dataset:
    """Refuse a Dataset whose batches are more than its views and values."""
    if not isinstance(data, Dataset) or type(data).batch is not Dataset.batch:
        raise UsageError(f"{user} takes a Dataset of views and plain values, not a {type(data).__name__}")
    return data


def parts_of(data: Dataset) -> Sequence[Dataset]:
    """The Datasets of a Mixture, or this one."""
    return data._parts


def uneven_in(data: Dataset) -> Uneven:
    return data._uneven


def epoch_samples(data: Dataset, seed: int | None, epoch: int) -> Array | None:
    return data._epoch_samples(seed, epoch)


def keys_hash(data: Dataset) -> str:
    return data._listed_keys.hex()


def identity(data: Dataset) -> str:
    """A hash of the stores' ids and the keys, by which a saved position refuses other data."""
    stores = "".join(part.store.id for part in data._parts)
    return hashlib.sha256(stores.encode() + data._listed_keys).hexdigest()[:32]


def shapes(data: Dataset, name: str) -> Array:
    """int64 [sample, axis]: the shape of a view in each sample, from commits alone."""

    def measure(gathered: Gathered) -> Array:
        stack = Stack(picks := views_in(gathered)[name])
        sizes = stack.boxes()["count"].max(axis=tuple(range(1, 1 + len(stack.kept))), initial=0)
        for axis, size in (picks.first.sizes or {}).items():
            sizes[:, list(stack.layout.field.axes).index(axis)] = size
        return np.hstack([np.tile(np.array(stack.kept, np.int64), (picks.count, 1)), sizes])

    return np.concatenate(list(scan(data, measure)))


def ragged_sizes(data: Dataset, name: str | None) -> Array:
    """int64 [sample, factor]: how many labels a ragged view keeps, and the sizes of its ragged axes."""
    if not len(data):
        return np.zeros((0, 1), np.int64)
    ragged = {
        key: field for key, field in data._fields.items() if field.ragged and field.dtype not in ENCODED
    }
    shared = len({field.ragged for field in ragged.values()}) == 1
    if name not in ragged and (name is not None or not shared):
        raise UsageError(
            f"name the ragged view whose lengths count (by_length= of a Sampler), out of {list(ragged)}"
        )
    labels, lengths = np.full(len(data), np.iinfo(np.int64).max), 0
    for key in [name] if name else ragged:
        kept, sizes = np.hsplit(found := shapes(data, key), [found.shape[1] - len(ragged[key].axes)])
        labels = np.minimum(labels, kept.prod(axis=1))
        lengths = np.maximum(lengths, sizes[:, ragged[key].ragged_places])
    return np.column_stack([labels, lengths])
