"""Putting prefeat's Loader and torch's DataLoader behind the harness's one interface."""

import torch
from harness import consumer

import prefeat as pf


def prefeat_loader(data, names):
    batches = []
    return _over(pf.Loader(data, batches), batches, names)


class _Batches(torch.utils.data.Dataset):
    def __init__(self, read):
        self.read = read

    def __getitem__(self, samples):
        return self.read(samples)


def data_loader(read, names, workers):
    """`read(samples)` gives a batch. Workers are started once, outside the timings."""
    batches = []
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    loader = torch.utils.data.DataLoader(_Batches(read), batch_size=None, sampler=batches, **options)
    return _over(loader, batches, names)


def _over(loader, held, names):
    def read(batches):
        held[:] = batches
        return loader

    return consumer(read, names)


def stack(tensors):
    """As torch's own collate does it: in a worker, straight into shared memory."""
    return torch.utils.data.default_collate(tensors)
