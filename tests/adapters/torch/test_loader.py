import fcntl
import gc
import os
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from stores import noise, write_cells
from torch.utils.data import DataLoader

import prefeat as pf
from prefeat.adapters.torch import memory
from prefeat.common.arrays import to_torch
from prefeat.store.read import native

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def hidden(case, chunk):
    return to_torch(noise((300, 256), seed=10 * case + chunk))


def context(case, chunk):
    return to_torch(noise((2, 100 * chunk * case, 256), seed=case))


def sample(store, case, chunk):
    return {
        "target": store["hidden"].at(case=case, chunk=chunk),
        "context": store["context"].at(case=case, chunk=chunk),
        "caption": store["caption"].at(case=case),
        "case": case,
        "name": f"c{case}",
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    store = pf.create(tmp_path_factory.mktemp("loader"), {"case": range(5), "chunk": range(3)})
    fields = {
        "hidden": pf.Field(("case", "chunk"), {"token": 300, "width": 256}, torch.bfloat16),
        "context": pf.Field(
            ("case", "chunk"), {"head": 2, "seen": pf.Ragged(2000), "width": 256}, "bfloat16"
        ),
        "caption": pf.Field("case", dtype="text"),
    }
    with store.writer(pf.Stage("s", per="case", fields=fields, records_per_shard=2)) as writer:
        for case in range(4):
            with writer.record(case=case) as record:
                record.put("caption", "é" * case)
                for chunk in range(3):
                    record.put("hidden", hidden(case, chunk).T.contiguous().T.requires_grad_(), chunk=chunk)
                    record.put("context", context(case, chunk), chunk=chunk)
    return pf.Dataset(store, sample, store.keys(case=range(4), chunk=...))


def assert_batch(batch, keys):
    longest = max(100 * key["chunk"] * key["case"] for key in keys)
    assert set(batch) == {"target", "context", "context_mask", "caption", "case", "name"}
    assert batch["case"].tolist() == [key["case"] for key in keys]
    assert batch["name"] == [f"c{key['case']}" for key in keys]
    assert batch["caption"] == ["é" * key["case"] for key in keys]
    assert batch["context_mask"].dtype == torch.bool
    for row, key in enumerate(keys):
        expected = context(**key)
        padded = torch.nn.functional.pad(expected, (0, 0, 0, longest - expected.shape[1]))
        assert torch.equal(batch["target"][row].cpu(), hidden(**key))
        assert torch.equal(batch["context"][row].cpu(), padded)
        assert batch["context_mask"][row].tolist() == [at < expected.shape[1] for at in range(longest)]


BATCHES = [[11, 4, 0], [0, 3], [8, 8, 5], [7], [1, 10], [2, 6, 9]]


def test_one_sample(data):
    item = data[-1]
    assert list(item) == ["target", "context", "caption", "case", "name"]
    assert torch.equal(item["context"], context(3, 2))
    assert (item["caption"], item["case"]) == ("ééé", 3)
    with pytest.raises(IndexError):
        data[12]


def test_batches_are_padded_with_zeros_in_reused_buffers(data):
    for indices, batch in zip(BATCHES * 3, pf.Loader(data, BATCHES * 3), strict=True):
        assert_batch(batch, [data.keys[at] for at in indices])
        batch["context"].fill_(float("nan"))


def test_nothing_that_is_held_is_overwritten(data):
    held = [
        batch["target"][0, 5:].detach().view(torch.int16).numpy() for batch in pf.Loader(data, BATCHES * 4)
    ]
    for indices, part in zip(BATCHES * 4, held, strict=True):
        assert np.array_equal(part, hidden(**data.keys[indices[0]])[5:].view(torch.int16).numpy())


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")
@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_plain_dataloader_gives_the_same_batches(data, start, monkeypatch):
    data[BATCHES[0]]
    if start == "spawn":  # the child imports the sample function by its module's name
        monkeypatch.syspath_prepend(Path(__file__).parents[3])
    workers = {"num_workers": 1, "multiprocessing_context": start} if start else {}
    loader = DataLoader(data, batch_sampler=BATCHES, collate_fn=data.collate, **workers)
    for indices, batch in zip(BATCHES, loader, strict=True):
        assert_batch(batch, [data.keys[at] for at in indices])


def test_kept_dimensions_and_fixed_padding(data):
    def whole(store, case):
        return {
            "all": store["context"].at(case=case),
            "one": store["context"].at(case=case, chunk=1).pad(seen=512),
        }

    cases = pf.Dataset(data.store, whole, [{"case": 1}, {"case": 2}])
    for batch in (cases[[0, 1]], cases.collate([cases[0], cases[1]])):
        assert batch["all"].shape == (2, 3, 2, 400, 256)
        assert batch["all_mask"].sum(-1).tolist() == [[0, 100, 200], [0, 200, 400]]
        assert batch["one"].shape == (2, 2, 512, 256)
        assert batch["one_mask"].sum(-1).tolist() == [100, 200]
        assert torch.equal(batch["all"][0, 2, :, :200], context(1, 2))


def test_two_ragged_axes_share_one_mask(tmp_path):
    cells = [noise((1, 3), "float32"), noise((2, 1), "float32")]
    store = write_cells(tmp_path, cells, {"a": pf.Ragged(4), "b": pf.Ragged(4)})
    batch = pf.Dataset(store, lambda store, case: {"x": store["x"].at(case=case)}, store.done())[[0, 1]]
    assert batch["x_mask"].tolist() == [[[1, 1, 1], [0, 0, 0]], [[1, 0, 0], [1, 0, 0]]]
    assert torch.equal(batch["x"] != 0, batch["x_mask"])


def test_collate_runs_in_the_loaders_threads_and_errors_arrive_in_order(data):
    def finish(batch):
        if len(batch["case"]) == 1:
            raise ZeroDivisionError
        return threading.current_thread()

    batches = iter(pf.Loader(data, BATCHES, collate=finish))
    assert threading.current_thread() not in [next(batches) for _ in range(3)]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.parametrize("repeats", [1, 500])
def test_missing_records_are_reported_at_once(data, repeats):
    keys = (
        [{"case": 0, "chunk": 0}] * 7 * repeats
        + [{"case": 4, "chunk": 1}]
        + [{"case": 1, "chunk": 0}] * repeats
    )
    with pytest.raises(pf.MissingError, match=r"1 of the .* samples(.|\n)*'hidden' at case=4, chunk=1"):
        pf.Dataset(data.store, sample, keys)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda store, chunk: {"x": store["hidden"].at(case=0, chunk=range(chunk))}, "number of labels"),
        (lambda store, chunk: {"x": store["hidden"].at(case=0, token=slice(chunk))}, "token sizes"),
        (lambda store, chunk: {"x": store["context"].at(case=0), "x_mask": 1}, "name of the mask"),
        (lambda store, chunk: {"x": [store["hidden"].at(case=0)]}, "inside a list"),
        (lambda store, chunk: {f"x{chunk}": 1}, "other names"),
        (lambda store, chunk: (1, 2), "not a tuple"),
    ],
)
def test_samples_that_cannot_be_stacked(data, function, message):
    with pytest.raises(pf.UsageError, match=message):
        pf.Dataset(data.store, function, data.store.keys(chunk=[1, 2]))[[0, 1]]


def test_memory_files_and_threads_stay_flat(data):
    loader, process = pf.Loader(data, pf.Sampler(data, batch_size=3)), psutil.Process()

    def use(epochs):
        for _ in range(epochs):
            assert sum(len(batch["case"]) for batch in loader) == 12
        gc.collect()
        return process.memory_info().rss, process.num_fds(), threading.active_count()

    before, after = use(20), use(60)
    assert after[0] - before[0] < 30e6
    assert after[1] <= before[1]
    assert after[2] <= before[2] + loader.prefetch


def test_device_moves_everything(data):
    batch = next(iter(pf.Loader(data, BATCHES, device="meta", collate=lambda b: (b, [b["case"]]))))
    assert batch[0]["context_mask"].is_meta
    assert batch[1][0].is_meta


@needs_gpu
def test_batches_arrive_on_the_gpu(data):
    for indices, batch in zip(BATCHES * 5, pf.Loader(data, BATCHES * 5, device="cuda"), strict=True):
        assert batch["target"].is_cuda
        assert_batch(batch, [data.keys[at] for at in indices])


@needs_gpu
def test_puts_from_the_gpu_are_copied_and_checked(tmp_path):
    store = pf.create(tmp_path, {"case": [0, 1], "step": range(20)})
    stage = pf.Stage("s", per="case", fields={"x": pf.Field(("case", "step"), {"n": 1 << 22}, "bfloat16")})
    tensor = torch.empty(1 << 22, dtype=torch.bfloat16, device="cuda")
    with store.writer(stage) as writer:
        with writer.record(case=0) as record:
            for step in range(20):
                record.put("x", tensor.fill_(step), step=step)
        with pytest.raises(pf.RefusedError, match="NaN"), writer.record(case=1) as record:
            record.put("x", tensor.fill_(float("nan")), step=0)
    assert (store["x"].at(case=0).torch() == torch.arange(20)[:, None]).all()


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_a_mask_is_not_taken_for_indices(data, convert):
    assert data[convert([11, 0])]["case"].tolist() == [3, 0]
    with pytest.raises(pf.UsageError, match="found a mask"):
        data[convert([False] * 11 + [True])]


def test_a_position_refuses_the_same_keys_in_another_order(data):
    turned = pf.Dataset(data.store, sample, data.store.keys(chunk=..., case=range(4)))
    with pytest.raises(pf.ContractError, match="other data"):
        pf.Sampler(turned).load_state_dict(pf.Sampler(data).state_dict())


def test_every_thread_decodes_at_once(tmp_path, monkeypatch):
    store = write_cells(tmp_path, [noise(1 << 20, "uint8")] * 16, {"n": 1 << 20}, compress=False)
    meeting, run = threading.Barrier(32), native.run
    monkeypatch.setattr(native, "run", lambda *arguments: (meeting.wait(60), run(*arguments))[1])
    assert len(list(pf.Loader(pf.Dataset(store), [range(16)] * 2, threads=32))) == 2


@pytest.mark.parametrize("compress", [True, False])
def test_what_exceeds_memory_is_read_past_the_page_cache(tmp_path, monkeypatch, compress):
    cells = [noise((300 + case, 999), seed=case) for case in range(6)]
    data = pf.Dataset(write_cells(tmp_path, cells, {"token": pf.Ragged(400), "n": 999}, compress=compress))
    flags, run = set(), native.run

    def spy(reads, *rest):
        descriptors = reads["descriptor"][reads["size"] > 0].tolist()
        flags.update(bool(fcntl.fcntl(x, fcntl.F_GETFL) & os.O_DIRECT) for x in descriptors)
        return run(reads, *rest)

    def uncached(room_bytes, **options):
        monkeypatch.setattr("prefeat.adapters.torch.memory.cache_room_bytes", lambda: room_bytes)
        flags.clear()
        (batch,) = pf.Loader(data, pf.Sampler(data, batch_size=6, shuffle=False, **options))
        assert torch.equal(batch["x"][batch["x_mask"]], to_torch(np.concatenate(cells)))
        return flags

    try:
        os.close(os.open(tmp_path / "zarr.json", os.O_RDONLY | os.O_DIRECT))
    except (AttributeError, OSError):
        pytest.skip("this file system has no direct reads")
    assert memory.cache_room_bytes() <= psutil.virtual_memory().total
    monkeypatch.setattr(native, "run", spy)
    assert uncached(1 << 20) == {True}
    assert uncached(1 << 30) == uncached(1 << 20, locality=2) == {False}
