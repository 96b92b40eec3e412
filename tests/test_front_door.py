"""What `import prefeat` offers, loads and leaves alone."""

import inspect
import subprocess
import sys

import pytest

import prefeat as pf

CALLS = [name for name in pf.__all__ if not name.endswith("Error")]
MADE_BY_PREFEAT = {"Record", "Store", "View", "Writer", "Teacher"}


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def test_names_are_listed_without_loading_their_libraries():
    wanted = [
        "ImageTeacher",
        "VideoTeacher",
        "TextTeacher",
        "copy",
        "export",
        "import_files",
        "write_report",
        "Record",
        "Writer",
    ]
    heavy = {"torch", "dask", "distributed", "pyarrow", "transformers", "av", "matplotlib", "xarray"}
    code = f"import sys, prefeat; print(set({wanted}) - set(dir(prefeat)), {heavy} & set(sys.modules))"
    assert python(code) == "set() set()\n"


def test_importing_leaves_the_settings_of_other_libraries():
    code = (
        "import multiprocessing, zarr; from numcodecs import blosc; blosc.use_threads = True; import prefeat;"
        "print(blosc.use_threads, multiprocessing.get_start_method(allow_none=True))"
    )
    assert python(code) == "True None\n"


@pytest.mark.parametrize("name", CALLS)
def test_each_name_documents_its_arguments_and_has_an_example(name):
    text = inspect.getdoc(getattr(pf, name))
    arguments = () if name in MADE_BY_PREFEAT else inspect.signature(getattr(pf, name)).parameters
    assert "Example:" in text
    assert [argument for argument in arguments if f"{argument}:" not in text] == []


@pytest.mark.parametrize("name", ["build", "verify", "copy", "export", "import_files", "write_report"])
def test_the_long_calls_take_progress_alike(name):
    assert inspect.signature(getattr(pf, name)).parameters["progress"].default is True
