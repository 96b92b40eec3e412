"""Small stores and values for tests."""

import ml_dtypes
import numpy as np

import prefeat as pf

BF16 = np.dtype(ml_dtypes.bfloat16)


def noise(shape, dtype=BF16, seed=0):
    """Finite values that use the type's whole mantissa."""
    values = np.random.default_rng(seed).standard_normal(shape)
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(values > 0)
    return np.asarray(np.abs(values * 20) if dtype.kind in "iu" else values).astype(dtype)


def same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    return (found.dtype, found.shape) == (
        expected.dtype,
        expected.shape,
    ) and found.tobytes() == expected.tobytes()


def write_cells(path, cells, axes, *, dtype=None, finite=True, **options):
    """A store whose field `x`, in stage `s`, has cell i at case=i."""
    field = pf.Field(("case",), axes, dtype or cells[0].dtype, finite=finite)
    store = pf.create(path, {"case": range(len(cells))})
    with store.writer(pf.Stage("s", per=("case",), fields={"x": field}, **options)) as writer:
        for case, cell in enumerate(cells):
            with writer.record(case=case) as record:
                record.put("x", cell)
    return store
