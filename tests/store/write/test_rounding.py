"""keep_bits, against ml_dtypes' own narrow types and numcodecs' BitRound."""

import ml_dtypes
import numpy as np
import pytest
import zarr
from numcodecs import BitRound
from stores import BF16, noise, same_bits

import prefeat as pf
from prefeat.store import try_roundings


def stored(path, values, dtype, bits, **options):
    store = pf.create(path, {"case": [0]})
    field = pf.Field("case", {"n": len(values)}, dtype, keep_bits=bits, **options)
    with (
        store.writer(pf.Stage("s", per="case", fields={"x": field})) as writer,
        writer.record(case=0) as record,
    ):
        record.put("x", values)
    return store["x"].at(case=0).numpy()


@pytest.mark.parametrize("source", [BF16, np.float16, np.float32])
@pytest.mark.parametrize(("bits", "narrow"), [(3, ml_dtypes.float8_e4m3fn), (2, ml_dtypes.float8_e5m2)])
def test_values_are_rounded_once_to_nearest_even(tmp_path, source, bits, narrow):
    values = (
        np.arange(1 << 16, dtype=np.uint16).view(source)
        if source != np.float32
        else noise(1 << 18, source) * 30
    )
    with np.errstate(invalid="ignore"):
        values = values[(abs(values) >= 2.0**-6) & (abs(values) <= 448)]
    found = stored(tmp_path, values, "bfloat16", bits)
    assert same_bits(found, values.astype(np.float32).astype(narrow).astype(BF16))
    assert abs(found.astype(np.float64) / values.astype(np.float64) - 1).max() <= 2.0 ** -(bits + 1)
    assert same_bits(np.asarray(zarr.open_array(tmp_path / "x")[0]).view(BF16), found)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("bits", [0, 1, 5, 10])
def test_other_types_equal_bitround(tmp_path, dtype, bits):
    values = noise(5000, dtype)
    assert same_bits(stored(tmp_path, values, dtype, bits), BitRound(bits).encode(values.copy()).view(dtype))


def test_nothing_overflows_silently_and_nan_stays(tmp_path):
    with pytest.raises(pf.RefusedError, match="overflows float16"):
        stored(tmp_path / "a", np.float16([1, 65504]), "float16", 3, finite=False)
    odd = np.uint16([0x7FFF, 0xFFFF, 0x7F81, 0x7F80, 0x8000]).view(BF16)
    assert same_bits(stored(tmp_path / "b", odd, "bfloat16", 1, finite=False), odd)
    with pytest.raises(pf.RefusedError, match="NaN or Inf"):
        stored(tmp_path / "c", odd[:1], "bfloat16", 1)


def test_it_is_part_of_the_stage_and_its_size_can_be_foreseen(tmp_path):
    stored(tmp_path, values := noise(1 << 19), "bfloat16", 3)
    store = pf.open(tmp_path)
    about = store.info()["stages"]["s"]
    exact, _, three, _ = try_roundings([values])
    assert about["stored_bytes"] / about["raw_bytes"] == pytest.approx(three.size, abs=0.005)
    assert three.size < 0.45 < exact.size and exact.error == 0 < three.error < 0.03
    assert "bfloat16 of 3 mantissa bits" in str(store)
    with pytest.raises(pf.ContractError, match="keep_bits: the store has 3, this run has nothing"):
        stored(tmp_path, values, "bfloat16", None)


@pytest.mark.parametrize(("dtype", "bits"), [("int32", 3), ("bfloat16", 8), ("float32", -1)])
def test_wrong_bits_are_refused(dtype, bits):
    with pytest.raises(pf.UsageError, match="keep_bits"):
        pf.Field("case", {}, dtype, keep_bits=bits)
