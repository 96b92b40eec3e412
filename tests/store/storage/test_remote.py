"""Stores on a real S3 server, behind a proxy that counts requests and spoils some, and over plain HTTP."""

import functools
import http.server
import itertools
import logging
import multiprocessing
import os
import pickle
import random
import secrets
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
import s3
import xarray as xr
from stores import noise, same_bits, write_cells

import prefeat as pf
from prefeat.cli import main
from prefeat.processing.copy import copy
from prefeat.store.commits.catalog import Catalog
from prefeat.store.copy import files as copy_files
from prefeat.store.storage.remote import connection, storage as remote
from prefeat.store.storage.remote.connection import without_credentials
from prefeat.store.storage.remote.storage import RemoteStorage

CELLS = {"small": noise((2000, 1024)), "large": noise((24, 100_000))}
SHARDS = 4


@pytest.fixture(scope="module", autouse=True)
def settings():
    with (
        mock.patch.dict(os.environ, s3.own_environment(), clear=True),
        mock.patch.dict(fsspec.config.conf, clear=True),
        mock.patch.object(connection, "FIRST_WAIT_S", 0.001),
    ):
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("remote")
    for name, cells in CELLS.items():
        write_cells(root / name, cells, {"width": cells.shape[1]}, records_per_shard=len(cells) // SHARDS)
    return root


@pytest.fixture(scope="module")
def server(settings, folders):
    if not s3.find_weed():
        pytest.skip("SeaweedFS is not installed: run .ci/install-seaweedfs")
    with s3.seaweed() as port:
        for name in CELLS:
            upload(port, folders / name, name)
        yield port


@pytest.fixture
def proxy(server):
    with s3.Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def scratch(server, folders):
    """The name of a copy of the large store that a test may spoil."""
    name = secrets.token_hex(4)
    upload(server, folders / "large", name)
    return name


def upload(port, folder, name):
    s3.client(port).pipe({f"{at(name)}/{path}": content for path, content in tree(folder).items()})


def at(name):
    return f"s3://{s3.BUCKET}/{name}"


def open_via(proxy, name, **options):
    return pf.open(at(name), storage_options=s3.options(proxy.port), **options)


def data_requests(proxy):
    return [request for request in proxy.take() if "/x/c." in request.path]


def sample(store, case):
    return {"x": store["x"].at(case=case)}


def shuffled(name):
    return np.random.default_rng(0).permutation(len(CELLS[name])).reshape(8, -1).tolist()


def check_epoch(store, name):
    """Reads each record on its own or with strangers, so that merging cannot hide requests."""
    for batch in shuffled(name):
        assert same_bits(store["x"].at(case=batch).numpy(), CELLS[name][batch])


def everything_said(error):
    chain = itertools.takewhile(bool, itertools.accumulate(range(9), _behind, initial=error))
    return "".join(f"{link!r}{vars(link)}{traceback.format_exception(link)}" for link in chain)


def _behind(error, _):
    return error and (error.__cause__ or error.__context__)


def test_round_trips_of_a_first_epoch(proxy):
    proxy.delay_s = 0.02
    store = open_via(proxy, "small")
    assert len(proxy.take()) <= 4
    data = pf.Dataset(store, sample, store.keys(case=...))
    assert len(proxy.take()) <= SHARDS + 2
    for indices, batch in zip(shuffled("small"), pf.Loader(data, shuffled("small")), strict=True):
        assert batch["x"].float().numpy().tolist() == CELLS["small"][indices].astype("float32").tolist()
    assert len(proxy.take()) <= 3 * SHARDS  # an index and a block each, and a few that threads race for


def test_near_tiles_share_a_request_and_far_ones_do_not(proxy):
    field = open_via(proxy, "large")["x"]
    assert same_bits(field.at().numpy(), CELLS["large"])
    assert len(data_requests(proxy)) == 2 * SHARDS
    assert same_bits(field.at(case=[0, 5]).numpy(), CELLS["large"][[0, 5]])
    assert len(proxy.take()) == 2


def test_requests_are_concurrent(proxy):
    field, together, met = open_via(proxy, "large")["x"], threading.Barrier(SHARDS, timeout=12), []
    proxy.fault = lambda request: met.append(together.wait()) if "/x/c." in request.path else None
    assert same_bits(field.at().numpy(), CELLS["large"])
    assert len(met) == 2 * SHARDS


def test_small_tiles_come_alone_if_blocks_cannot_be_kept(proxy):
    storage = RemoteStorage(at("small"), storage_options=s3.options(proxy.port), memory_bytes=1000)
    field = pf.Store(Catalog(storage))["x"]
    assert same_bits(field.at(case=[0, 400]).numpy(), CELLS["small"][[0, 400]])
    assert len(data_requests(proxy)) == 3


@pytest.mark.parametrize("signed", [True, False])
def test_passing_faults_are_retried(proxy, signed):
    faults, seen, lock = itertools.cycle([500, "drop", 503, "cut", 429]), {}, threading.Lock()

    def spoil(request):
        with lock:  # the first three requests for each object
            path = request.path.partition("?")[0]
            seen[path] = seen.get(path, 0) + 1
            return next(faults) if seen[path] <= 3 else None

    proxy.fault = spoil
    options = s3.options(proxy.port) | ({} if signed else {"config_kwargs": {"read_timeout": 9}})
    check_epoch(pf.open(at("large"), storage_options=options), "large")
    assert any("X-Amz-Signature" in request.path for request in proxy.take()) == signed


def test_a_server_that_refuses_signed_urls_is_soon_spared_them(proxy):
    proxy.fault = lambda request: 403 if "X-Amz-Signature" in request.path else None
    field = open_via(proxy, "large")["x"]
    for case in range(24):
        assert same_bits(field.at(case=case).numpy(), CELLS["large"][case])
    assert not any("X-Amz-Signature" in request.path for request in proxy.take()[-5:])


def test_a_byte_changed_on_the_way_is_fetched_again(proxy, tmp_path):
    field, faults = open_via(proxy, "large", cache_dir=tmp_path)["x"], ["flip"]
    field.at(case=0).numpy()
    proxy.fault = lambda request: faults and faults.pop()
    assert same_bits(field.at(case=1).numpy(), CELLS["large"][1])
    assert not faults


def test_an_outage_is_neither_damage_nor_a_missing_record(proxy):
    field = open_via(proxy, "large")["x"]
    field.at(case=0).numpy()
    proxy.fault = lambda request: 500
    for case in (1, 23):
        with pytest.raises(pf.StorageError, match=r"in 9 tries.*HTTP 500"):
            field.at(case=case).numpy()
    proxy.fault = lambda request: None
    assert same_bits(field.at().numpy(), CELLS["large"])


def test_replaced_lost_and_longer_objects_are_damage(proxy, server, scratch, tmp_path):
    store, bucket = open_via(proxy, scratch, cache_dir=tmp_path), s3.client(server)
    store["x"].at(case=[0, 6]).numpy()
    paths = [f"{s3.BUCKET}/{scratch}/x/c.{shard}.0" for shard in range(SHARDS)]
    bucket.pipe(paths[0], bucket.cat(paths[3]))
    bucket.rm_file(paths[1])
    bucket.pipe(paths[2], bucket.cat(paths[2]) + b"more")
    for case in (1, 7, 12):
        with pytest.raises(pf.DamageError, match=f"case={case}"):
            store["x"].at(case=case).numpy()
    assert same_bits(store["x"].at(case=18).numpy(), CELLS["large"][18])


def test_verify_looks_past_the_cache(proxy, server, scratch, tmp_path):
    store, bucket = open_via(proxy, scratch, cache_dir=tmp_path), s3.client(server)
    check_epoch(store, "large")
    assert pf.verify(store, progress=False).ok
    content = bytearray(bucket.cat(path := f"{s3.BUCKET}/{scratch}/x/c.0.0"))
    content[100] ^= 1
    bucket.pipe(path, bytes(content))
    assert len(pf.verify(store, progress=False).bad_records) == 1


def test_the_second_epoch_makes_no_data_requests(proxy, tmp_path):
    stores = {name: open_via(proxy, name, cache_dir=tmp_path, cache_bytes=20 << 20) for name in CELLS}
    proxy.take()
    for requests_expected in (True, False):
        for name, store in stores.items():
            check_epoch(store, name)
            assert bool(proxy.take()) == requests_expected
    script = "import pickle, sys; sys.stdout.buffer.write(b''.join(s['x'].at().numpy().tobytes() for s in"
    script += " pickle.load(sys.stdin.buffer).values()))"
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(stores), capture_output=True)
    assert (done.stdout, done.stderr) == (b"".join(cells.tobytes() for cells in CELLS.values()), b"")
    assert not data_requests(proxy)


@pytest.mark.parametrize("name", CELLS)
def test_a_damaged_cache_is_refilled(proxy, tmp_path, name):
    storage = open_via(proxy, name, cache_dir=tmp_path, cache_bytes=20 << 20)._catalog.storage
    check_epoch(pf.Store(Catalog(storage)), name)
    [file] = tmp_path.iterdir()
    content = file.read_bytes()
    spotted = np.frombuffer(content, np.uint8).copy()
    spotted[4096::1009] ^= 1
    noisy = content[:4096] + random.Random(0).randbytes(len(content))
    for spoiled in (spotted.tobytes(), content[: len(content) // 2], noisy, b"junk"):
        store = pf.Store(Catalog(storage))
        file.write_bytes(spoiled)
        for requests_expected in (True, False):
            proxy.take()
            check_epoch(store, name)
            assert bool(data_requests(proxy)) == requests_expected


def test_a_cache_smaller_than_the_store(proxy, tmp_path):
    store = open_via(proxy, "large", cache_dir=tmp_path, cache_bytes=1 << 20)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check_epoch, [store] * 3, ["large"] * 3))
    assert 0 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1 << 20


def test_the_cache_never_serves_an_earlier_store_at_the_url(proxy, server, scratch, tmp_path):
    check_epoch(open_via(proxy, scratch, cache_dir=tmp_path / "cache"), "large")
    write_cells(tmp_path / "new", -CELLS["large"], {"width": 100_000}, records_per_shard=6)
    upload(server, tmp_path / "new", scratch)
    assert same_bits(
        open_via(proxy, scratch, cache_dir=tmp_path / "cache")["x"].at().numpy(), -CELLS["large"]
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_read_while_the_parent_does(server, tmp_path):
    store = pf.open(at("large"), storage_options=s3.options(server), cache_dir=tmp_path, cache_bytes=1 << 20)
    store["x"].at(case=[0, 6]).numpy()
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=check_epoch, args=(store, "large"), daemon=True) for _ in range(2)]
    for child in children:
        child.start()
    check_epoch(store, "large")
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0, 0]
    check_epoch(store, "large")


def test_unpickled_stores_share_their_connections(proxy):
    pickled = pickle.dumps(open_via(proxy, "small"))
    assert pickle.loads(pickled)._catalog.storage is pickle.loads(pickled)._catalog.storage


def test_xarray_reads_a_bucket(proxy):
    found = xr.open_dataset(open_via(proxy, "large"), engine="prefeat", chunks={"case": 24})
    assert same_bits(found.x.values, CELLS["large"].astype("float32"))


def test_writing_is_refused(proxy):
    store = open_via(proxy, "small")
    attempts = [
        lambda: pf.create(at("new"), {"case": [0]}),
        lambda: store.writer(store.stages["s"]),
        lambda: store.append("case", [5000]),
        lambda: pf.verify(store, repair=True),
    ]
    for attempt in attempts:
        with pytest.raises(pf.UsageError, match="prefeat copy"):
            attempt()
    assert {request.method for request in proxy.take()} == {"GET"}


def test_no_store_there(proxy, folders):
    for url in (at("absent"), "s3://no-bucket/store"):
        with pytest.raises(pf.FormatError, match="absent or empty"):
            pf.open(url, storage_options=s3.options(proxy.port))
    with pytest.raises(pf.StorageError, match=r"s3://no-bucket/store.*bucket does not exist"):
        copy(folders / "small", "s3://no-bucket/store", destination_options=s3.options(proxy.port))


def test_s3_credentials_show_nowhere(proxy, caplog):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "s3fs")
    url, endpoint = f"s3://{s3.KEY}:{s3.SECRET}@{s3.BUCKET}/large", s3.options(proxy.port)["endpoint_url"]
    store = pf.open(url, storage_options={"endpoint_url": endpoint})
    check_epoch(store, "large")
    said = [repr(store), str(store), store.location, repr(store._catalog.storage)]
    assert store.location == at("large")
    proxy.take()
    for wrong in ({"secret": "dummy-wrong"}, {"key": "dummy-wrong"}, {"dummy": s3.SECRET}):
        with pytest.raises(pf.StorageError) as caught:
            pf.open(at("large"), storage_options=s3.options(proxy.port) | wrong)
        said.append(everything_said(caught.value))
    assert len(proxy.take()) == 2  # a refusal is not retried
    assert "Check the credentials" in said[-2]
    assert not any(
        word in text for word in (s3.KEY, s3.SECRET, "dummy-wrong") for text in [*said, caplog.text]
    )


def test_copy_survives_faults_and_resumes(proxy, server, folders, tmp_path):
    options, url = s3.options(proxy.port), at("resumed")
    proxy.fault = lambda request: 403 if request.method == "PUT" and "x/c.3" in request.path else None
    with pytest.raises(pf.StorageError, match="cannot write"):
        copy(folders / "large", url, destination_options=options)
    with pytest.raises(pf.FormatError, match="only part of one"):
        pf.open(url, storage_options=options)
    faults = ["swallow", "drop"]
    proxy.fault = lambda request: (
        request.method == "PUT" and "x/c.3" in request.path and faults and faults.pop()
    )
    proxy.take()
    copy(folders / "large", url, destination_options=options)
    assert {r.path[-5:] for r in data_requests(proxy) if r.method == "PUT"} == {"c.3.0"}
    assert not faults
    faults = ["cut", None, "flip", None]
    proxy.fault = lambda request: "x/c.2" in request.path and faults and faults.pop()
    copy(url, tmp_path / "back", source_options=options)
    assert tree(tmp_path / "back") == tree(folders / "large")
    with pytest.raises(pf.FormatError, match="holds something else"):
        copy(folders / "small", url, destination_options=options)


def tree(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_large_files_go_in_parts_and_never_in_part(proxy, server, tmp_path, monkeypatch):
    cells = noise((7, 1 << 18), "float32")
    write_cells(tmp_path / "big", cells, {"width": 1 << 18}, compress=False, records_per_shard=7)
    monkeypatch.setattr(copy_files, "CHUNK_BYTES", 5 << 20)
    monkeypatch.setattr(remote, "_PART_BYTES", 5 << 20)
    content = (file := tmp_path / "big/x/c.0.0").read_bytes()
    file.write_bytes(content[: 6 << 20] + b"?" * 8 + content[(6 << 20) + 8 :])
    with pytest.raises(pf.DamageError):
        copy(tmp_path / "big", at("big"), destination_options=s3.options(proxy.port))
    assert not s3.client(server).exists(f"{s3.BUCKET}/big/x/c.0.0")
    assert not s3.client(server).list_multipart_uploads(s3.BUCKET)
    file.write_bytes(content)
    proxy.take()
    copy(tmp_path / "big", at("big"), destination_options=s3.options(proxy.port))
    assert sum("partNumber" in request.path for request in proxy.take()) == 2
    assert same_bits(open_via(proxy, "big")["x"].at().numpy(), cells)


def test_the_command_line_takes_settings_from_the_environment(server, monkeypatch, capsys, tmp_path):
    names = ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    for name, value in zip(names, s3.options(server).values(), strict=True):
        monkeypatch.setenv(name, value)
    assert main(["copy", at("small"), at("second")]) == main(["info", at("second")]) == 0
    assert "2,000 done" in capsys.readouterr().out


class Files(http.server.SimpleHTTPRequestHandler):
    """Serves ranges, to those who give both a password and a token. It lists nothing."""

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if (self.headers["Authorization"], self.path.partition("?")[2]) != (
            "Basic YW5uOnBhc3N3MHJk",
            "t=t0ken",
        ):
            return self.send_error(401, f"not {self.headers['Authorization']} for {self.path}")
        if not path.is_file():
            return self.send_error(404)
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        content = path.read_bytes()[start : last + 1] if self.server.ranges else path.read_bytes()
        self.send_response(206 if self.server.ranges else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture
def web(folders):
    handler = functools.partial(Files, directory=folders)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(128)
        server.ranges, server.url = True, f"http://ann:passw0rd@127.0.0.1:{server.server_port}/large?t=t0ken"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_plain_http(web, folders, tmp_path):
    store = pf.open(web.url)
    check_epoch(store, "large")
    assert len(store.done()) == 24
    copy(web.url, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(folders / "large")
    with pytest.raises(pf.UsageError, match="only read"):
        copy(tmp_path / "back", web.url)
    web.ranges = False
    with pytest.raises(pf.StorageError, match="ignores range requests"):
        check_epoch(pf.open(web.url), "large")


def test_http_credentials_show_nowhere(web, caplog):
    caplog.set_level(logging.DEBUG)
    said = [repr(pf.open(web.url))]
    for url in (web.url.replace("ann", "bob"), web.url + "2", web.url.replace("large", "absent")):
        with pytest.raises(pf.PrefeatError) as caught:
            pf.open(url)
        said.append(everything_said(caught.value))
    assert "HTTP 401" in said[1]
    assert not any(
        word in text for word in ("passw0rd", "t0ken", "OnBhc3N3") for text in [*said, caplog.text]
    )


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:a/b+c?d#e@f@bucket/store/", "s3://bucket/store"),
        ("https://token@host:8000/a@b?sig=x@y#z", "https://host:8000/a@b"),
        ("https://host/a?sig=x:y@z", "https://host/a"),
        ("https://host?sig=x@z", "https://host"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("hf://datasets/name@main/store", "hf://datasets/name@main/store"),
        ("zip://store::ftp://user:word@host/a.zip", "zip://store::ftp://host/a.zip"),
    ],
)
def test_urls_are_shown_without_credentials(url, shown):
    assert without_credentials(url) == shown


def test_bad_urls():
    with pytest.raises(pf.StorageError, match="Protocol not known"):
        pf.open("unheard-of://store")
    with pytest.raises(pf.UsageError, match="the URL memory://store takes no query"):
        pf.open("memory://store?token=secret")
