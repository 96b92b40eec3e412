"""A NumPy teacher whose rows tell it how to misbehave, and which keeps a diary that any process can read."""

import atexit
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

import prefeat as pf

HERE = Path(__file__).parent


def value_of(text, width=4):
    return np.random.default_rng(zlib.crc32(text.encode())).standard_normal(width, np.float32)


def rows(count, **texts):
    """Cases c0, c1 and so on. `texts` replaces the text of some."""
    return [{"case": f"c{n}", "text": texts.get(f"c{n}", f"text {n}")} for n in range(count)]


def build_here(path, teacher, inputs, **options):
    return pf.build(path, teacher, inputs, workers=0, progress=False, **options)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return found


def assert_holds(path, inputs):
    """These rows are done, with the right values, and no others."""
    store = pf.open(path)
    assert sorted(key["case"] for key in store.done()) == sorted(row["case"] for row in inputs)
    for row in inputs:
        stored = store["x"].at(case=row["case"]).numpy()
        np.testing.assert_array_equal(stored, value_of(row["text"], len(stored)))


class Scripted(pf.Teacher):
    """`diary` is a folder. A row whose text is "wait" blocks until a file named "go" is in it."""

    columns = ("text",)
    repeatable = False  # so that no check shows in the diary

    def __init__(self, diary, *, batch_size=1, per_shard=4, version=1, width=4, fits=None, leak=0.0):
        self.diary, self.batch_size, self.width = Path(diary), batch_size, width
        self.fits, self.leak, self.fault = fits, leak, None
        fields = {"x": pf.Field("case", {"n": width}, "float32")}
        self.stage = pf.Stage(
            "s", per="case", fields=fields, contract={"version": version}, records_per_shard=per_shard
        )

    def log(self, kind, value):
        self.diary.mkdir(exist_ok=True)
        with (self.diary / kind).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def logged(self, kind):
        path = self.diary / kind
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def seen(self):
        return [case for batch in self.logged("batch") for case in batch]

    def load(self, device):
        self.log("load", os.getpid())

    def length(self, row):
        return 1 // 0 if row["text"] == "no length" else 0

    def prepare(self, row):
        if row["text"] == "unreadable":
            raise pf.InputError("cannot read it")
        if row["text"] == "hang in prepare":
            self.log("hanging", row["text"])
            time.sleep(3600)
        return row

    def extract(self, batch, records):
        self.log("batch", [row["case"] for row in batch])
        if self.fault:
            raise RuntimeError(self.fault)
        fits = min({"too large": 0, "large": 1}.get(row["text"], len(batch)) for row in batch)
        if len(batch) > fits or (self.fits is not None and len(batch) > self.fits):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        for row, record in zip(batch, records, strict=True):
            self.act(row["text"], record)

    def act(self, text, record):
        match text:
            case "raise":
                raise ZeroDivisionError("by design")
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                time.sleep(3600)
            case "hang with the GIL":
                self.log("hanging", text)
                sum(range(1 << 60))
            case "leak":
                self.fits = 0
            case "gpu fault":
                self.fault = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"
                raise RuntimeError(self.fault)
            case "nan":
                return record.put("x", np.full(self.width, np.nan, np.float32))
            case "forget":
                return None
            case "decline":
                return record.fail("declined")
            case "abandon":
                return record.abandon()
            case "wait":
                self.log("waiting", os.getpid())
                wait_until((self.diary / "go").exists, 250)
        return record.put("x", value_of(text, self.width))


class Leaky(Scripted):
    """Right on single records, and wrong in batches."""

    def extract(self, batch, records):
        values = np.array([value_of(row["text"]) for row in batch])
        for value, record in zip(values, records, strict=True):
            record.put("x", value + np.float32(self.leak) * (values.sum(axis=0) - value))


class Chatty(Scripted):
    """Writes to standard output in every way that a teacher can."""

    def __init__(self, diary, **options):
        super().__init__(diary, **options)
        print("said when made")

    def load(self, device):
        atexit.register(print, "said at exit")
        ctypes.CDLL(None).puts(b"said in C")
        subprocess.run(["echo", "said by a child"], check=True)

    def extract(self, batch, records):
        print("said in Python")
        super().extract(batch, records)


class OfFiles(Scripted):
    columns = ("media",)

    def prepare(self, row):
        return {"case": row["case"], "text": row["media"].read_text()}

    def length(self, row):
        return 0


class Awkward(Scripted):
    """Once loaded, it cannot be pickled, has a child process, and fills its memory to `fill_bytes`."""

    def __init__(self, diary, *, fill_bytes=0, **options):
        super().__init__(diary, **options)
        self.fill_bytes = fill_bytes

    def load(self, device):
        super().load(device)
        self.lock = threading.Lock()
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            self.log("child", pool.submit(os.getpid).result())
        self.weights = np.ones(max(0, self.fill_bytes - psutil.Process().memory_info().rss), np.uint8)
        if self.fill_bytes:
            time.sleep(0.5)  # Dask looks at the memory ten times a second


class Counting(pf.Teacher):
    """As cheap as a teacher can be."""

    columns = ("text",)
    stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", {}, "int64")})

    def extract(self, batch, records):
        for row, record in zip(batch, records, strict=True):
            record.put("x", int(row["text"].split()[1]))


def write_table(path, inputs):
    path.write_text("".join(json.dumps(row) + "\n" for row in inputs))
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(*arguments, env=None, **options):
    """Python with these arguments, able to import this module. It and its children are killed at the end."""
    env = os.environ | {"PYTHONPATH": str(HERE)} | (env or {})
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=env, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
