"""The paths that need a GPU. They skip without one."""

import os

import numpy as np
import pytest
import torch
from teachers import Scripted, assert_holds, rows, value_of

import prefeat as pf
from prefeat.processing.build.devices import visible_gpus

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def keep_gpu_busy():
    """Queue a good while of work, so that a copy that does not wait for it gets the wrong values."""
    torch.cuda._sleep(50_000_000)


def one_field(path, field, count=1):
    return pf.create(path, {"case": range(count)}).writer(pf.Stage("s", per="case", fields={"x": field}))


def test_each_gpu_gets_one_pinned_worker(tmp_path):
    class OnGpu(Scripted):
        def load(self, device):
            self.log("load", [device, os.environ["CUDA_VISIBLE_DEVICES"], torch.cuda.device_count()])
            self.device = device

        def act(self, text, record):
            record.put("x", torch.from_numpy(value_of(text)).to(self.device))

    teacher, inputs = OnGpu(tmp_path / "diary"), rows(16 * len(visible_gpus()))
    assert pf.build(tmp_path / "store", teacher, inputs).ok
    assert sorted(teacher.logged("load")) == [["cuda:0", gpu, 1] for gpu in sorted(visible_gpus())]
    assert_holds(tmp_path / "store", inputs)


def test_real_exhaustion_of_memory_halves_the_batch(tmp_path):
    class Greedy(Scripted):
        def extract(self, batch, records):
            torch.empty(1 << 50 if len(batch) > 2 else 1, dtype=torch.uint8, device="cuda")
            super().extract(batch, records)

    teacher = Greedy(tmp_path / "diary", batch_size=8)
    assert pf.build(tmp_path / "store", teacher, rows(8), workers=0).ok
    assert list(map(len, teacher.logged("batch"))) == [2] * 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int64", "bool"])
@pytest.mark.parametrize("side_stream", [False, True])
def test_a_put_takes_the_values_of_its_moment(tmp_path, dtype, side_stream):
    values = (torch.randn(8, 300, 512, generator=torch.manual_seed(0)) * 9).round().to(getattr(torch, dtype))
    lengths = [300, 0, 1, 299, 300, 17, 300, 300]
    field = pf.Field("case", {"token": pf.Ragged(300), "width": 512}, dtype)
    with (
        one_field(tmp_path, field, 8) as writer,
        torch.cuda.stream(torch.cuda.Stream() if side_stream else None),
        torch.inference_mode(),
    ):
        source = values.cuda()
        scratch = torch.empty_like(source[0].T, memory_format=torch.contiguous_format).T
        for case, length in enumerate(lengths):
            with writer.record(case=case) as record:
                keep_gpu_busy()
                record.put("x", scratch.copy_(source[case])[:length])
                scratch.zero_()
    for case, length in enumerate(lengths):
        assert torch.equal(pf.open(tmp_path)["x"].at(case=case).torch(), values[case, :length])


@pytest.mark.parametrize(("value", "message"), [(np.nan, "(?i)nan"), (70_000, "overflows")])
def test_bad_values_on_a_gpu_are_refused(tmp_path, value, message):
    with (
        one_field(tmp_path, pf.Field("case", {"n": 2}, "float16", round=True)) as writer,
        pytest.raises(pf.RefusedError, match=message),
        writer.record(case=0) as record,
    ):
        record.put("x", torch.tensor([1.0, value], device="cuda"))
    assert not pf.open(tmp_path).done()


def test_the_loader_overwrites_no_batch_that_a_slow_step_still_needs(tmp_path):
    field = pf.Field("case", {"token": pf.Ragged(512), "width": 512}, "bfloat16")
    with one_field(tmp_path, field, 32) as writer:
        for case in range(32):
            with writer.record(case=case) as record:
                record.put("x", torch.full((480 + case, 512), case + 1, dtype=torch.bfloat16))
    store = pf.open(tmp_path)
    data = pf.Dataset(store, lambda store, case: {"x": store["x"].at(case=case)}, store.keys(case=...))
    sums, lengths = [], []
    for batch in pf.Loader(data, [[at, at + 1] for at in range(0, 32, 2)], device="cuda"):
        assert batch["x"].is_cuda and batch["x_mask"].is_cuda
        keep_gpu_busy()
        sums.append(batch["x"].double().sum(dim=(1, 2)))
        lengths.append(batch["x_mask"].sum(dim=1))
    assert torch.cat(lengths).tolist() == [480 + case for case in range(32)]
    assert torch.cat(sums).tolist() == [(480 + case) * 512 * (case + 1) for case in range(32)]
