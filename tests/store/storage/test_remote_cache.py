"""The cache file on its own: its limit, and processes that share it or die."""

import multiprocessing
import os
import random
import signal
import time

import pytest

import prefeat as pf
from prefeat.store.storage.remote.cache import MemoryCache, TileCache

MB = 1 << 20


def entry(number):
    generator = random.Random(number)
    return memoryview(generator.randbytes(generator.choice([1, 700, 4096, 50_000])))


def has(cache, number):
    return cache.get(str(number), 0, len(entry(number))) == entry(number)


def fill(folder, numbers, limit=None):
    cache = TileCache(str(folder), limit)
    for number in numbers:
        cache.put(str(number), entry(number))
    return cache


def used_bytes(folder):
    return sum(max(file.stat().st_size, file.stat().st_blocks * 512) for file in folder.iterdir())


def test_the_newest_entries_stay_within_the_limit(tmp_path):
    cache = fill(tmp_path, range(500), MB)
    kept = [number for number in range(500) if cache.get(str(number), 0, 1) is not None]
    assert kept == list(range(kept[0], 500))
    assert all(has(cache, number) for number in kept)
    assert sum(len(entry(number)) for number in kept) > 0.75 * MB
    assert used_bytes(tmp_path) <= MB
    assert len(list(tmp_path.iterdir())) == 1


def test_a_cache_full_of_tiny_entries_finds_them_all(tmp_path):
    cache = TileCache(str(tmp_path), 16 * MB)
    keys = [str(number) for number in range(cache.room_bytes // 4096)]
    for key in keys:
        cache.put(key, memoryview(key.encode()))
    assert all(cache.get(key, 0, len(key)) == key.encode() for key in keys)


def test_a_damaged_table_takes_as_many_entries_as_a_new_one(tmp_path):
    with open(TileCache(str(tmp_path), MB).path, "ab") as file:
        file.write(random.Random(0).randbytes(MB // 2))
    cache = fill(tmp_path, range(36))
    assert all(has(cache, number) for number in range(36))


def test_parts_replacements_repeats_and_entries_too_large(tmp_path):
    cache = TileCache(str(tmp_path), MB)
    cache.put("a", memoryview(b"wrong!"))
    cache.put("a", memoryview(b"abcdef"))
    for _ in range(500):
        cache.put("b", memoryview(bytes(9000)))
    cache.put("c", memoryview(bytes(MB)))
    assert cache.get("a", 2, 3) == b"cde"
    assert [cache.get("a", 2, 5), cache.get("c", 0, 1)] == [None, None]


def test_the_last_limit_given_holds_for_all(tmp_path):
    early = fill(tmp_path, range(200), 8 * MB)
    assert has(TileCache(str(tmp_path), None), 0)
    late = TileCache(str(tmp_path), MB)
    for number in range(200):
        early.put(str(number), entry(number))
    assert used_bytes(tmp_path) <= MB
    assert has(late, 199)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_share_it_and_may_be_killed(tmp_path):
    context, cache = multiprocessing.get_context("fork"), TileCache(str(tmp_path), MB)
    endless = [context.Process(target=fill, args=(tmp_path, range(n << 30, 9 << 30), MB)) for n in (1, 2, 3)]
    for process in endless:
        process.start()
    for process in endless:
        lap = cache._header()[1] + MB
        while process.is_alive() and cache._header()[1] < lap:
            time.sleep(0.01)
        process.kill()
        process.join()
    assert [process.exitcode for process in endless] == [-signal.SIGKILL] * 3
    assert used_bytes(tmp_path) <= MB
    rivals = [context.Process(target=fill, args=(tmp_path, range(n, 36, 3), MB)) for n in range(3)]
    for process in rivals:
        process.start()
    for process in rivals:
        process.join(120)
    assert all(has(TileCache(str(tmp_path), MB), number) for number in range(36))
    assert used_bytes(tmp_path) <= MB


def test_a_failing_disk_warns_once(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    cache = fill(tmp_path, [0], MB)
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.warns(UserWarning, match="No space left"):
        cache.put("1", entry(1))
    cache.put("2", entry(2))
    assert [has(cache, number) for number in range(3)] == [True, False, False]


def test_bad_settings(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pf.StorageError, match="as a cache"):
        TileCache(str(tmp_path / "file"), MB)
    with pytest.raises(pf.UsageError, match="cache_bytes"):
        TileCache(str(tmp_path), 10)
    with pytest.raises(pf.UsageError, match="give cache_dir"):
        pf.open("memory://store", cache_bytes=MB)
    with pytest.raises(pf.UsageError, match="only apply to a store at a remote URL"):
        pf.open(tmp_path, cache_dir=tmp_path)


def test_memory_keeps_what_came_first():
    cache = MemoryCache(10)
    for key in "aabc":
        cache.put(key, memoryview(b"12345"))
    assert [cache.get(key, 1, 2) for key in "abc"] == [b"23", b"23", None]
