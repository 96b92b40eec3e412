import itertools
import os
import pickle

import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from stores import noise, write_cells

import prefeat as pf
from prefeat.adapters import xarray as backend
from prefeat.adapters.blocks import MAX_BLOCK_CELLS
from prefeat.store.access import keep_table
from prefeat.store.read import plan as reader

CASES = ["cat", "dog", "eel", "fox", "gnu"]
STAGE = pf.Stage(
    "run",
    per=("case", "action"),
    contract={"model": "m", "steps": 3},
    records_per_shard=2,
    fields={
        "hidden": pf.Field(("case", "action", "step"), {"token": 6, "width": 8}, "bfloat16"),
        "half": pf.Field(("step", "action", "case"), {"width": 8}, "float16"),
        "context": pf.Field(("action", "step", "case"), {"seen": pf.Ragged(50), "width": 8}, "bfloat16"),
        "ids": pf.Field(("case", "action", "step"), {"pair": 2, "seen": pf.Ragged(50)}, "int64"),
        "valid": pf.Field(("case", "action"), {}, "bool"),
        "note": pf.Field(("case", "action"), dtype="json"),
    },
)
NUMERIC = ["hidden", "half", "context", "ids", "valid"]


def lazy(location, **options):
    return xr.open_dataset(location, **{"engine": "prefeat", "chunks": {}, **options})


def put_record(writer, case, action, expected=None, longest=9):
    with writer.record(case=CASES[case], action=action) as record:
        record.put("note", {"case": case})
        cells = [("valid", 0, np.array(case > 0))]
        for step in range(3):
            seed, seen = case * 100 + action * 10 + step, (case + action + 4 * step) % (longest + 1)
            cells += [("hidden", step, noise((6, 8), seed=seed) + 3), ("half", step, noise(8, "f2", seed))]
            cells += [
                ("context", step, noise((seen, 8), seed=seed)),
                ("ids", step, noise((2, seen), "i8", seed)),
            ]
        for name, step, value in cells:
            field, at = STAGE.fields[name], {"case": case, "action": action, "step": step}
            labels = {"step": step} if "step" in field.dims else {}
            if (case, step) == (1, 2) and name in ("hidden", "ids"):
                record.skip(name, **labels)
                continue
            value = value.astype(field.dtype)
            record.put(name, value, **labels)
            if expected:
                expected[name][(*(at[dim] for dim in field.dims), *map(slice, value.shape))] = value


def build(path):
    """A partly built store, and its values in float64 with NaN where it has none."""
    store = pf.create(path, {"case": CASES, "action": range(2), "step": range(3)})
    sizes = {"case": 5, "action": 2, "step": 3, "token": 6, "width": 8, "seen": 9, "pair": 2}
    names = {name: (*STAGE.fields[name].dims, *STAGE.fields[name].axes) for name in NUMERIC}
    expected = {name: np.full([sizes[dim] for dim in dims], np.nan) for name, dims in names.items()}
    with store.writer(STAGE) as writer:
        for case, action in [(0, 0), (0, 1), (1, 0), (1, 1), (3, 1), (4, 0)]:
            put_record(writer, case, action, expected)
        writer.record(case="eel", action=1).fail("no good")
    return store, xr.Dataset({name: (names[name], expected[name]) for name in NUMERIC})


@pytest.fixture(scope="module")
def partial(tmp_path_factory):
    return build(tmp_path_factory.mktemp("xarray") / "s.zarr")


@pytest.mark.parametrize("chunk_bytes", [None, 1, 400, 1 << 20])
def test_values_and_statistics_equal_a_float64_reference(partial, chunk_bytes, monkeypatch):
    store, expected = partial
    monkeypatch.setattr(backend, "CHUNK_BYTES", chunk_bytes or 1)
    found = lazy(store.location, chunks={} if chunk_bytes else None)[NUMERIC].reset_coords(drop=True)
    assert [found[name].dtype.name for name in NUMERIC] == ["float32"] * 3 + ["float64"] * 2
    plain = found.drop_vars(list(found.coords))
    xr.testing.assert_equal(plain, expected)
    for statistic in ("mean", "std", "count"):
        xr.testing.assert_allclose(getattr(plain, statistic)(), getattr(expected, statistic)(), atol=1e-6)


def test_any_selection_gives_what_numpy_does(partial):
    store, expected = partial
    found, rng = lazy(store.location, chunks=None, cache=False), np.random.default_rng(0)

    def part(size):
        a, b = (int(at) for at in rng.integers(-size, size, 2))
        return [a, slice(None), slice(a, b), slice(a, None, 2), slice(b, None, -2), [a, b, a]][
            rng.integers(6)
        ]

    for _, name in itertools.product(range(60), NUMERIC):
        chosen = {dim: part(size) for dim, size in expected[name].sizes.items()}
        np.testing.assert_array_equal(found[name].isel(chosen), expected[name].isel(chosen), str(chosen))


def test_labels_status_lengths_and_contract(partial):
    found = lazy(partial[0].location)
    assert found.case.values.tolist() == CASES
    assert found.run_status.values.tolist() == [[1, 1], [1, 1], [0, 2], [0, 1], [1, 0]]
    assert found.run_seen_length.sel(case="fox", action=1).values.tolist() == [4, 8, 2]
    assert "run_seen_length" in found.context.coords
    assert found.attrs["contracts"] == {"run": STAGE.contract}
    assert found.hidden.attrs["contract_hash"] == STAGE.contract_hash
    assert found.note.sel(action=1).values.tolist() == [{"case": 0}, {"case": 1}, None, {"case": 3}, None]
    assert "half" not in lazy(partial[0], drop_variables="half")


def test_the_engine_is_chosen_for_a_store_and_for_nothing_else(partial, tmp_path):
    assert xr.open_dataset(partial[0].location).hidden.dtype == np.float32
    assert not any(map(backend.PrefeatBackend().guess_can_open, [tmp_path, "a\0b", b"bytes", None]))
    with pytest.raises(pf.FormatError, match="absent or empty"):
        lazy(tmp_path)


def test_table_columns_are_coordinates(tmp_path):
    store = write_cells(tmp_path, [noise(2)] * 3, {"width": 2})
    columns = {"case": [2, 0], "prompt": ["c", "a"], "score": [1, 0.5], "seed": [2**60 + 1, 7]}
    keep_table(store, "s", columns | {"x": ["p", "q"], "width": [640, 320], "tags": [[1, 2], [3, 4]]})
    found = lazy(tmp_path)
    assert found.x.prompt.values[[0, 2]].tolist() == ["a", "c"]
    assert found.prompt.isnull().values.tolist() == [False, True, False]
    np.testing.assert_array_equal(found.score, [0.5, np.nan, 1])
    assert found.seed.values.tolist() == [7, None, 2**60 + 1]
    assert found.tags.values.tolist() == [[3, 4], None, [1, 2]]
    assert (found.s_x.values[0], found.s_width.values[0], found.x.shape) == ("q", 320, (3, 2))


def test_half_precision_sums_are_right(tmp_path):
    write_cells(tmp_path, [np.ones(4096)] * 2, {"width": 4096}, dtype="bfloat16")
    assert lazy(tmp_path).x.sum().compute() == 8192
    assert xr.open_zarr(tmp_path).x.sum().compute() == 8192


def test_stock_open_zarr_gives_right_means(partial):
    store, expected = partial
    stock = xr.open_zarr(store.location, chunks=None)
    for name in ("hidden", "half", "context"):
        np.testing.assert_allclose(stock[name].mean(), expected[name].mean(), rtol=1e-5)
    assert stock.case.values.tolist() == CASES
    np.testing.assert_array_equal(stock.run_seen_length, lazy(store).run_seen_length)


@pytest.mark.parametrize("value", [np.int64(2**53 + 1), np.int64(-(2**53) - 1), np.uint64(2**64 - 1)])
def test_large_integers_are_never_rounded(tmp_path, value):
    write_cells(tmp_path, [np.array([2**60, 1], value.dtype), np.array([value])], {"n": pf.Ragged(4)})
    assert lazy(tmp_path, chunks=None).x[0].values.tolist() == [2**60, 1]
    with pytest.raises(pf.UsageError, match=r"case=1 .* mask_and_scale=\{'x': False\}"):
        lazy(tmp_path).x.compute()
    assert lazy(tmp_path, mask_and_scale={"x": False}).x.values.tolist() == [[2**60, 1], [int(value), 0]]


def test_a_dataset_shows_the_records_done_at_its_opening(tmp_path):
    store = pf.create(tmp_path, {"case": range(3)})
    stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", {"n": pf.Ragged(99)}, "int32")})

    def put(case, length):
        with store.writer(stage) as writer:
            writer.discard([{"case": case}])
            with writer.record(case=case) as record:
                record.put("x", np.ones(length, "int32"))

    put(0, 2)
    found = lazy(tmp_path)
    put(1, 5)
    assert found.x.count("n").values.tolist() == [2, 0, 0]
    put(0, 3)
    with pytest.raises(pf.StaleError, match=r"case=0 was replaced .* Open it again"):
        found.x.compute()


def test_damage_raises(tmp_path):
    write_cells(tmp_path, [noise(4096)], {"width": 4096})
    with open(tmp_path / "x" / "c.0.0", "r+b") as file:
        file.seek(100)
        file.write(b"damage")
    with pytest.raises(pf.DamageError, match="case=0"):
        lazy(tmp_path).x.mean().compute()


def test_empty_stores_and_stages_without_records(tmp_path):
    store = pf.create(tmp_path, {"case": [], "block": [3, 7]})
    assert not lazy(tmp_path).data_vars
    store.writer(
        pf.Stage("s", per="case", fields={"x": pf.Field("case", {"n": pf.Ragged(9)}, "int8")})
    ).close()
    fields = {"mean": pf.Field((), {"m": pf.Ragged(4)}, "float32"), "about": pf.Field((), dtype="text")}
    with store.writer(pf.Stage("stats", per=(), fields=fields)) as writer:
        assert lazy(tmp_path).compute().about.item() is None
        with writer.record() as record:
            record.put("mean", np.ones(3, "float32"))
            record.put("about", "three")
    found = lazy(tmp_path).compute()
    assert (found.x.shape, found["mean"].values.tolist(), found.about.item()) == ((0, 0), [1, 1, 1], "three")


def test_chunks_join_tiny_cells_and_cut_huge_ones_between_tiles(tmp_path, monkeypatch):
    store = pf.create(tmp_path, {"case": range(1_000_000), "clip": range(3), "block": [0, 1]})
    tiny = pf.Stage("a", per="case", fields={"tiny": pf.Field(("case", "block"), {"few": 4}, "float16")})
    huge = pf.Field(("clip", "block"), {"token": 31200, "width": 2048}, "bfloat16")
    store.writer(pf.Stage("b", per="clip", fields={"huge": huge})).close()
    with store.writer(tiny) as writer, writer.record(case=999_999) as record:
        for block in (0, 1):
            record.put("tiny", np.full(4, block, "float16"), block=block)
    found = lazy(tmp_path)
    cases, blocks, _ = found.tiny.data.chunksize
    assert MAX_BLOCK_CELLS / 2 < cases <= MAX_BLOCK_CELLS
    assert blocks == 1
    *cells, tokens, width = found.huge.data.chunksize
    assert (cells, tokens % store["huge"].tile_shape[0], width) == ([1, 1], 0, 2048)
    assert backend.CHUNK_BYTES / 2 < tokens * width * 4 <= backend.CHUNK_BYTES
    assert len(pickle.dumps(found.tiny.data)) < 200_000

    plans, plan = [], reader.Stack.plan
    monkeypatch.setattr(reader.Stack, "plan", lambda *args: plans.append(1) or plan(*args))
    assert found.tiny.mean().compute() == 0.5
    assert len(plans) == 2  # chunks without a record read nothing


def test_a_result_can_be_saved_by_xarray(partial, tmp_path):
    store, expected = partial
    found = lazy(store).hidden.reset_coords(drop=True).drop_vars("case")
    found.to_zarr(tmp_path, consolidated=False)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path, consolidated=False).hidden, expected.hidden)


def test_a_worker_reduces_ten_times_its_memory_limit(tmp_path):
    limit, cell = 400_000_000, np.ones((2048, 1024), "bfloat16")
    cell[::2] = 3
    count = -(-10 * limit // cell.nbytes)
    write_cells(tmp_path / "s", [cell] * count, {"token": 2048, "width": 1024})
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, memory_limit=limit, **loopback) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.nthreads())
        assert lazy(tmp_path / "s").x.mean(skipna=False).compute() == pytest.approx(2)
        assert set(client.nthreads()) == workers  # none was killed and replaced


def test_two_openings_of_a_growing_store_differ_in_one_graph(tmp_path):
    store = write_cells(tmp_path, [noise(4), noise(4)], {"width": 4})
    with store.writer(store.stages["s"]) as writer:
        writer.discard([{"case": 1}])
        os.utime(tmp_path, (0, 0))  # file times are too coarse for a test that takes milliseconds
        before = lazy(tmp_path)
        with writer.record(case=1) as record:
            record.put("x", noise(4))
    assert (lazy(tmp_path).x.count() - before.x.count()).compute() == 4
