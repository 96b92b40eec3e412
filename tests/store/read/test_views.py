import multiprocessing
import pickle
import resource
import subprocess
import sys

import numpy as np
import psutil
import pytest
import runs
from hypothesis import given, settings, strategies as st
from stores import noise, same_bits, write_cells

import prefeat as pf
from prefeat.store.read import native

WHOLE = noise((2, 3, 2, 6, 4))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    labels = {"case": ["cat", "dog", "owl"], "chunk": range(3), "block": [17, 0]}
    store = pf.create(tmp_path_factory.mktemp("views"), labels)
    fields = {
        "hidden": pf.Field(("case", "chunk", "block"), {"token": 6, "width": 4}, "bfloat16"),
        "context": pf.Field(("case", "chunk"), {"seen": pf.Ragged(8), "width": 4}, "bfloat16"),
        "caption": pf.Field(("case",), dtype="text"),
        "notes": pf.Field(("case", "chunk"), dtype="json"),
        "preview": pf.Field(("case",), {"mp4_byte": pf.Ragged(100)}, "bytes"),
    }
    with store.writer(pf.Stage("s", per=("case",), fields=fields)) as writer:
        for at, case in enumerate(["cat", "dog"]):
            with writer.record(case=case) as record:
                record.put("caption", "猫, \n'x'" * at)
                record.put("preview", b"\0\xff") if at else record.skip("preview")
                for chunk in range(3):
                    record.put("context", WHOLE[at, chunk, 0, : 2 * chunk], chunk=chunk)
                    record.put("notes", [chunk, {"prior": float("-inf")}], chunk=chunk)
                    for place, block in enumerate([17, 0]):
                        record.put("hidden", WHOLE[at, chunk, place], chunk=chunk, block=block)
    return store


def test_labels_select(store):
    hidden = store["hidden"]
    assert same_bits(hidden.at(case="dog", chunk=1, block=0).numpy(), WHOLE[1, 1, 1])
    assert same_bits(hidden.at(case="dog").numpy(), WHOLE[1])
    assert same_bits(hidden.at(case=["dog", "cat"], chunk=range(1, 3), block=[0]), WHOLE[::-1, 1:, 1:])
    assert same_bits(hidden.at(case=np.str_("cat"), chunk=np.int64(2), block=np.array([17])), WHOLE[0, 2, :1])
    assert hidden.at(case="cat", chunk=[]).numpy().shape == (0, 2, 6, 4)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"block": 1}, "field 'hidden' has no block=1; the labels are 17, 0"),
        ({"chunk": -1}, "no chunk=-1"),
        ({"chunk": True}, "no chunk=True"),
        ({"chunk": 1.0}, "no chunk=1.0"),
        ({"chunk": "1"}, "no chunk='1'"),
        ({"chunk": slice(2)}, "list or range"),
        ({"layer": 0}, "has no 'layer'"),
        ({"token": 3}, "takes a forward slice"),
        ({"token": slice(None, None, -1)}, "takes a forward slice"),
    ],
)
def test_bad_selections_are_named(store, selection, message):
    with pytest.raises(pf.UsageError, match=message):
        store["hidden"].at(**selection)


def test_ragged_cells_are_padded_only_on_request(store):
    view = store["context"].at(case="dog")
    assert view.shape == (3, 4, 4)
    assert view.lengths().tolist() == [[0], [2], [4]]
    with pytest.raises(pf.UsageError, match="differ in length"):
        view.numpy()
    expected = np.zeros((3, 7, 4), WHOLE.dtype)
    expected[1, :2], expected[2, :4] = WHOLE[1, 1, 0, :2], WHOLE[1, 2, 0, :4]
    assert same_bits(view.pad().numpy(), expected[:, :4])
    assert same_bits(view.pad(seen=7).numpy(), expected)
    with pytest.raises(pf.UsageError, match="a cell has 4"):
        view.pad(seen=3).numpy()
    assert store["context"].lengths().tolist() == [[0, 2, 4], [0, 2, 4], [0, 0, 0]]


def test_text_json_and_bytes(store):
    assert store["caption"].at(case=["cat", "dog"]).value() == ["", "猫, \n'x'"]
    assert store["notes"].at(case="cat", chunk=2).value() == [2, {"prior": float("-inf")}]
    assert store["notes"].at(case="cat").value() == [[chunk, {"prior": float("-inf")}] for chunk in range(3)]
    assert store["preview"].at(case="dog").value() == b"\0\xff"


def test_absent_cells_raise_unless_a_fill_is_given(store):
    with pytest.raises(pf.MissingError, match=r"'hidden' at case='owl', chunk=0, block=17 .* not built"):
        store["hidden"].at().numpy()
    with pytest.raises(pf.MissingError, match="skipped on purpose"):
        store["preview"].at(case="cat").value()
    assert store["preview"].at().present().tolist() == [False, True, False]
    filled = store["hidden"].at().numpy(fill=np.nan)
    assert same_bits(filled[:2], WHOLE)
    assert np.isnan(filled[2]).all()


def test_keys_are_a_row_major_product(store):
    keys = store.keys(case=..., chunk=range(1, 3), block=0)
    assert list(keys) == [{"case": c, "chunk": n, "block": 0} for c in ("cat", "dog", "owl") for n in (1, 2)]
    assert keys[-1] == keys[5]
    assert keys.codes("case").tolist() == [0, 0, 1, 1, 2, 2]
    with pytest.raises(pf.LabelError, match="no chunk=3"):
        store.keys(chunk=range(4))


@pytest.fixture(scope="module", params=[True, False])
def tiled(request, tmp_path_factory):
    cells = [noise((3, length, 96), "float32", length) for length in (2900, 1)]
    axes = {"head": 3, "token": pf.Ragged(4000), "width": 96}
    return write_cells(tmp_path_factory.mktemp("tiled"), cells, axes, compress=request.param), cells


def forward_slices(size):
    ends = st.none() | st.integers(-size - 2, size + 2)
    return st.just(slice(None)) | st.builds(slice, ends, ends, st.sampled_from([None, None, 2, 1500]))


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(case=st.integers(0, 1), head=forward_slices(3), token=forward_slices(2900), width=forward_slices(96))
def test_slices_equal_numpy(tiled, case, head, token, width):
    store, cells = tiled
    view = store["x"].at(case=case, head=head, token=token, width=width)
    assert view.shape == cells[case][head, token, width].shape
    assert same_bits(view.numpy(), cells[case][head, token, width])


def test_a_slice_reads_only_its_tiles(tiled, monkeypatch):
    store, cells = tiled
    store["x"].at(case=0).numpy()
    sizes, run = [], native.run
    monkeypatch.setattr(native, "run", lambda reads, *rest: sizes.extend(reads["size"]) or run(reads, *rest))
    view = store["x"].at(case=0, head=slice(1, 2), token=slice(0, 10))
    assert view.shape == (1, 10, 96)
    assert not sizes
    view.numpy()
    assert 0 < sum(sizes) < cells[0].nbytes / 6


def read_in_child(store):
    return store["x"].at(case=0).numpy()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_store_survives_pickling_and_forking(tiled):
    store, cells = tiled
    assert same_bits(read_in_child(pickle.loads(pickle.dumps(store))), cells[0])
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not same_bits(read_in_child(store), cells[0]))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_import_is_light_and_leaves_the_start_method_free(tmp_path):
    write_cells(tmp_path, [noise(9000)], {"n": 9000})
    program = """
import multiprocessing, sys, prefeat
prefeat.open(sys.argv[1])["x"].at(case=0).numpy()
multiprocessing.set_start_method("spawn")
print(sorted({"torch", "dask", "distributed", "xarray", "av", "pyarrow"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "[]\n"


def test_keys_find_their_own_cells_before_and_after_other_labels_are_looked_up(tmp_path):
    runs.build(tmp_path, 5)
    store = pf.open(tmp_path)
    keys = store.keys(case=..., step=...)

    def read(key):
        return store["x"].at(**key).numpy().tolist()

    assert read(keys[7]) == [1, 3, 1]
    assert read({"case": "c1", "step": 0}) == [1, 1, 0]
    store.append("case", ["c5"])
    runs.write(tmp_path, ["c5"])
    assert [read(keys[-1]), read({"case": "c5", "step": 1})] == [[1, 4, 1], [1, 5, 1]]
    assert list(pickle.loads(pickle.dumps(keys))) == list(keys) and len(keys) == 10


def test_reordering_the_labels_of_keys_leaves_the_store_alone(tmp_path):
    runs.build(tmp_path, 3)
    store = pf.open(tmp_path)
    keys = store.keys(case=...)
    keys.labels["case"].reverse()
    assert store["x"].at(case="c0", step=1).numpy().tolist() == [1, 0, 1]
    assert [key["case"] for key in keys] == store.dimensions["case"] == ["c0", "c1", "c2"]


@pytest.mark.parametrize("compress", [True, False])
def test_reads_span_more_files_than_a_process_may_open(scratch, compress):
    limits, allowed = resource.getrlimit(resource.RLIMIT_NOFILE), 2 * psutil.Process().num_fds() + 64
    cells = noise((allowed, 1024))
    write_cells(scratch, cells, {"width": 1024}, records_per_shard=1, compress=compress)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    try:
        stores = [pf.open(scratch) for _ in range(5)]
        found = [store["x"].at().numpy() for store in stores]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(same_bits(values, cells) for values in found)


@pytest.mark.parametrize("fill", [0.5, float("nan"), 1 << 40])
def test_a_fill_that_the_type_cannot_hold_is_refused(tmp_path, fill):
    runs.create(tmp_path)
    runs.write(tmp_path, ["c0"])
    view = pf.open(tmp_path)["x"].at(case="c1", step=0)
    assert view.numpy(fill=-1).tolist() == [-1] * 3
    with pytest.raises(pf.UsageError, match="cannot fill"):
        view.numpy(fill=fill)
