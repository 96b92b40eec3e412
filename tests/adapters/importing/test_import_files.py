"""Importing by patterns over safetensors and .npy files, and from ordinary HDF5 files."""

import os
import pickle
import sys

import h5py
import numpy as np
import pytest
import torch
from imports import assert_lines, command, cut
from layouts import assert_same, rand, save
from stores import noise, same_bits

import prefeat as pf
from prefeat.adapters.importing import import_files
from prefeat.adapters.importing.patterns import Pattern, as_labels
from prefeat.store.schema.dtypes import INTEGERS


@pytest.fixture
def root(tmp_path):
    torch.manual_seed(0)
    (tmp_path / "old").mkdir()
    return tmp_path / "old"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "store.zarr"


@pytest.mark.parametrize(
    ("pattern", "text", "labels"),
    [
        ("c_{case:04d}/{field}.npy", "c_0007/a.b.npy", {"case": 7, "field": "a.b"}),
        ("{case}.npy", "a/b.npy", None),
        ("{case}.npy", "aXnpy", None),
        ("[{case}]+{{x}}", "[a]+{x}", {"case": "a"}),
        ("{case}/{case}_x", "a/a_x", {"case": "a"}),
        ("{case}/{case}_x", "a/b_x", None),
    ],
)
def test_patterns(pattern, text, labels):
    assert Pattern(pattern).match(text) == labels


def test_labels_become_numbers_only_if_none_is_lost():
    assert as_labels(["007", "12"]) == {"007": 7, "12": 12}
    for texts in (["007", "7"], ["1", "1.0"], ["1", "9" * 30], ["1", "\u0663"]):
        assert as_labels(texts) == dict(zip(texts, texts, strict=True))


def test_paths_and_names_give_the_labels(root, target, capsys):
    cells, cases = {}, ["a.b c", "..é", "007"]
    for case in cases:
        for chunk in range(2):
            tensors = {
                f"{x}_step_{step}": rand(1, 2 + chunk, 4) for x in ("hidden", "flow") for step in (0, 10)
            }
            save(root / f"case_{case}/chunk_{chunk:02}.safetensors", tensors | {"spare": rand(1)})
            cells[case, chunk] = tensors
    options = ["--pattern", "case_{case}/chunk_{chunk}.safetensors", "--drop-batch-axis"]
    options += ["--tensors", "hidden_step_{step}", "--tensors", "flow_step_{step}"]
    code, report = command(capsys, "import", root, target, *options)
    assert (code, report["dimensions"]) == (0, {"case": 3, "chunk": 2, "step": 2})
    assert_lines(report["notes"], ("'spare'", "no place"))
    store = pf.open(target)
    assert store.dimensions["case"] == sorted(cases) and store.stages["imported"].per == ("case",)
    for (case, chunk), tensors in cells.items():
        for name, tensor in tensors.items():
            field, step = name.split("_step_")
            assert_same(store[field].at(case=case, chunk=chunk, step=int(step)).torch(), tensor[0])


def test_every_type_and_any_name_of_a_tensor(root, target):
    types = ["bool", "bfloat16", "float16", "float32", "float64", *INTEGERS]
    tensors = {name: (torch.rand(2, 3) * 100).to(getattr(torch, name)) for name in types}
    renamed = {"../up/one": "up_one", "case": "case_2", "commits": "commits_2", "bool ": "bool_"}
    tensors |= {name: rand(3) for name in renamed} | {"scalar": rand(), "empty": rand(0, 3)}
    save(root / "0.safetensors", tensors)
    report = import_files(root, target, pattern="{case}.safetensors")
    assert_lines(report.notes, *[(f"{old!r} becomes the field {new!r}",) for old, new in renamed.items()])
    store = pf.open(target)
    for name, tensor in tensors.items():
        assert_same(store[renamed.get(name, name)].at(case=0).torch(), tensor)


def test_one_file_with_a_tensor_for_each_case(root, target):
    tensors = {f"clips/{number}.mp4": rand(2) for number in range(1100)}
    save(root / "all.safetensors", tensors)
    with pytest.raises(pf.UsageError, match="--tensors"):
        import_files(root, target, pattern="{case}.safetensors")
    assert import_files(root, target, pattern="all.safetensors", tensors="{case}").ok
    found = pf.open(target)["features"].at(case=list(tensors)).torch()
    assert_same(found, torch.stack(list(tensors.values())))


def test_npy_in_any_order_of_bytes_and_axes(root, target):
    plain = noise((3, 4), "float32")
    arrays = {"c": plain, "fortran": np.asfortranarray(plain), "big": plain.astype(">f4")}
    arrays |= {"scalar": np.array(2.5, "float32"), "empty": plain[:0]}
    for name, array in arrays.items():
        np.save(root / f"a-{name}.npy", array)
    assert import_files(root, target, pattern="{clip}-{field}.npy", stage="mine").stages.keys() == {"mine"}
    for name, array in arrays.items():
        assert same_bits(pf.open(target)[name].at(clip="a").numpy(), array.astype("float32"))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_never_loaded(root, target, tmp_path):
    trap = Trap(tmp_path / "unpickled")
    np.save(root / "0.npy", np.ones(2))
    np.save(root / "1.npy", np.array([trap], object))
    np.save(root / "2.npy", np.array([1j]))
    for name in ("3.npy", "4.pt"):
        (root / name).write_bytes(pickle.dumps(trap))
    problems = import_files(root, target, pattern="{case}.npy").problems
    assert_lines(problems, ("case=1", "not a .npy file of numbers"), ("case=2", "complex128"), ("case=3",))
    for source, options in [(root, {"pattern": "{case}.pt"}), (root / "4.pt", {})]:
        with pytest.raises(pf.InputError, match="Pickles"):
            import_files(source, target, **options)
    assert not os.path.exists(trap.path)


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
def test_a_file_cut_anywhere_or_not_a_file_is_reported(root, target, suffix):
    whole, values = root / f"whole.{suffix}", torch.arange(4.0)
    np.save(whole, values.numpy()) if suffix == "npy" else save(whole, {"features": values})
    content = whole.read_bytes()
    for size in range(len(content)):
        (root / f"{size}.{suffix}").write_bytes(content[:size])
    (root / f"garbled.{suffix}").write_bytes(content.replace(b"}", b"("))
    (root / f"dangling.{suffix}").symlink_to("nowhere")
    os.mkfifo(root / f"pipe.{suffix}")
    report = import_files(root, target, pattern=f"{{case}}.{suffix}")
    assert len(report.problems) == len(content) + 3 and pf.open(target).done() == [{"case": "whole"}]


def test_gaps_and_nonfinite_values_need_permission(root, tmp_path):
    odd = np.array([0x7FC00123, 0xFF800000, 0x80000000], np.uint32).view(np.float32)
    for name, array in {"a_0": odd, "a_1": odd, "b_0": np.ones(3, "float32")}.items():
        np.save(root / f"{name}.npy", array)

    def run(name, **options):
        return import_files(root, tmp_path / name, pattern="{case}_{step}.npy", **options).problems

    assert_lines(run("strict"), ("case='a'", "NaN"), ("case='b'", "step=1"))
    assert run("lax", allow_missing=True, allow_nonfinite=True) == []
    field = pf.open(tmp_path / "lax")["features"]
    assert field.at().present().tolist() == [[True, True], [True, False]]
    assert same_bits(field.at(case="a", step=1).numpy(), odd)
    assert run("by_step", per=["case", "step"], allow_nonfinite=True) == []
    assert pf.open(tmp_path / "by_step").status().tolist() == [[1, 1], [1, 0]]


def test_an_ordinary_hdf5_file(root, target, capsys):
    ids, captions = ["a/b", "..", "é.1"], ["a cat", "", "naïve"]
    arrays = {"features": noise((3, 5, 4), "float16"), "label": np.array([7, -1, 2]), "ok": noise(3, "bool")}
    tokens = [np.arange(size, dtype="int32") for size in (2, 0, 5)]
    with h5py.File(root / "f.h5", "w") as file:
        file.update({"ids": ids, "caption": captions, "code": np.array([b"x", b"yz", b""])})
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
        file["layers/17"] = arrays["features"].astype(">f4")
        file.create_dataset("tokens", data=np.array(tokens, object), dtype=h5py.vlen_dtype("int32"))
    before = (root / "f.h5").read_bytes()
    code, report = command(capsys, "import", root / "f.h5", target, "--labels", "ids")
    assert (code, report["problems"]) == (0, [])
    store = pf.open(target)
    assert store.dimensions == {"case": ids} and store["caption"].at().value() == captions
    assert store["code"].at().value() == ["x", "yz", ""]
    for name, array in (arrays | {"layers_17": arrays["features"].astype("float32")}).items():
        assert same_bits(store[name].at().numpy(), array)
    assert all(
        same_bits(store["tokens"].at(case=case).numpy(), x) for case, x in zip(ids, tokens, strict=True)
    )
    assert import_files(root / "f.h5", target, labels="ids").stages["imported"]["kept"] == 3
    assert (root / "f.h5").read_bytes() == before


def test_faults_of_an_hdf5_file(root, target):
    with h5py.File(root / "other.h5", "w") as file:
        file["x"] = np.ones(3)
    np.ones(3).tofile(root / "raw")
    with h5py.File(root / "f.h5", "w") as file:
        file.update({"x": [[1.0, 2], [np.inf, 0], [3, 4]], "mean": np.ones(2), "z": np.ones(3, complex)})
        file.update({"link": h5py.ExternalLink(root / "other.h5", "x"), "group/loop": file, "ids": [1, 1, 2]})
        file.create_dataset("outside", 3, "float64", external=str(root / "raw"))
        file.attrs["model"] = "m"
    with pytest.raises(pf.InputError, match="repeated"):
        import_files(root / "f.h5", target, labels="ids")
    report = import_files(root / "f.h5", target, per="clip")
    assert_lines(
        report.problems,
        ("'link' is a link",),
        ("'outside'", "other files"),
        ("'mean'", "3 cases"),
        ("'z'", "complex128"),
        ("clip=1", "Inf"),
    )
    assert_lines(report.notes, ("attributes",))
    assert pf.open(target)["x"].at(clip=[0, 2]).numpy().tolist() == [[1, 2], [3, 4]]
    cut(root / "f.h5", 2000)
    with pytest.raises(pf.InputError, match="truncated, or not HDF5"):
        import_files(root / "f.h5", target)


def test_the_command_names_the_extra_that_hdf5_needs(root, target, capsys, monkeypatch):
    (root / "f.h5").touch()
    monkeypatch.setitem(sys.modules, "h5py", None)
    code, result = command(capsys, "import", root / "f.h5", target)
    assert code == 1 and "[hdf5] extra" in result["message"]


def test_an_hdf5_chunk_that_spans_many_cases_is_unpacked_once(root, target, monkeypatch):
    values, reads, read = noise((10, 6), "float32"), [], h5py.Dataset.__getitem__
    with h5py.File(root / "f.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(4, 2), compression="gzip")
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda self, at: reads.append(at) or read(self, at))
    assert import_files(root / "f.h5", target).ok
    assert same_bits(pf.open(target)["x"].at().numpy(), values) and len(reads) == 3


@pytest.mark.parametrize("in_path", ["{block}", "{block:d}"])
@pytest.mark.parametrize("in_name", ["{block}", "{block:d}"])
def test_a_number_may_be_padded_in_the_path_or_the_name_alone(root, target, in_path, in_name):
    tensors = {"block_7_k": rand(2), "block_07_v": rand(2), "block_8_q": rand(2)}
    save(root / "block_07" / "a.safetensors", tensors)
    patterns = {"pattern": f"block_{in_path}/{{case}}.safetensors", "tensors": f"block_{in_name}_{{field}}"}
    report = import_files(root, target, per="case", **patterns)
    assert report.notes == ["the tensor 'block_8_q' of block_07/a.safetensors has no place in the store"]
    found = [pf.open(target)[name].at(case="a", block=7).torch() for name in "kv"]
    assert_same(found, [tensors["block_7_k"], tensors["block_07_v"]])


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
def test_files_of_one_size_are_told_apart_by_their_headers(root, target, suffix):
    """Headers are remembered, and those of safetensors here differ only past their first kilobyte."""
    tensors, name = [rand(*shape, dtype=torch.float32) for shape in [(2, 6), (6, 2), (2, 6)]], "x" * 1100
    for case, tensor in enumerate(tensors):
        path = root / f"{case}.{suffix}"
        np.save(path, tensor.numpy()) if suffix == "npy" else save(path, {name: tensor})
    assert import_files(root, target, pattern=f"{{case}}.{suffix}").ok
    (field,) = store = pf.open(target)
    assert_same([store[field].at(case=case).torch() for case in range(3)], tensors)
