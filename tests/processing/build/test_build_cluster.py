"""Builds on real processes: our own cluster, `dask scheduler` with `dask worker`, and torchrun."""

import json
import os
import runpy
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import dask.config
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, Security
from teachers import (
    HERE,
    Awkward,
    Leaky,
    Scripted,
    assert_holds,
    free_port,
    rows,
    running,
    wait_until,
    write_table,
)

import prefeat as pf
from prefeat.cli import main
from prefeat.common.threads import usable_cpus
from prefeat.processing.build.devices import worker_environments
from prefeat.processing.cluster.clients import local_cluster

# Dask serves HTTP on every interface unless it is given an address.
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Cluster:
    def __init__(self, stack, folder):
        self.stack, self.folder, port = stack, folder, free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self.dask("scheduler", "--port", port)
        self.client = Client(self.address, timeout=120, set_as_default=False)

    def dask(self, *arguments):
        log = self.stack.enter_context((self.folder / "dask.log").open("a"))
        env = {"DASK_TEMPORARY_DIRECTORY": str(self.folder)}
        return self.stack.enter_context(running("-m", "dask", *arguments, *LOOPBACK, env=env, stderr=log))

    def add_worker(self, *options):
        return self.dask("worker", self.address, "--nthreads", 2, *options)

    def build(self, path, teacher, inputs, **options):
        return pf.build(path, teacher, inputs, client=self.address, progress=False, **options)

    def jobs(self):
        """The builds' plugins on the workers and the scheduler."""
        found = self.client.run(lambda dask_worker: list(dask_worker.plugins))
        found[self.address] = self.client.run_on_scheduler(
            lambda dask_scheduler: list(dask_scheduler.plugins)
        )
        return [name for names in found.values() for name in names if name.startswith("prefeat")]


@contextmanager
def new_cluster(folder):
    with ExitStack() as stack:
        cluster = Cluster(stack, folder)
        try:
            yield cluster
        finally:
            cluster.client.close()  # while its scheduler lives


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with new_cluster(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.add_worker("--nworkers", 2, "--memory-limit", "600MB")
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.client.wait_for_workers(2, timeout=120)
    return shared_cluster


@pytest.fixture
def diary(tmp_path):
    return tmp_path / "diary"


@pytest.fixture
def background(diary):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit
        diary.mkdir(exist_ok=True)
        (diary / "go").touch()


def test_our_cluster_listens_on_loopback_and_leaks_no_environment(path, diary, background, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_", "PYTHONHASHSEED"):
        monkeypatch.delenv(name, raising=False)
    me, before, teacher = psutil.Process(), dict(os.environ), Awkward(diary, batch_size=2)
    others = {connection.laddr for connection in me.net_connections()}
    inputs = rows(40, c0="wait", c39="wait")
    build = background(pf.build, path, teacher, inputs, workers=2, progress=False)
    wait_until(lambda: build.done() or len(teacher.logged("child")) == 2)
    workers = list(map(psutil.Process, teacher.logged("load")))
    listening = [x.laddr for p in (me, *workers) for x in p.net_connections() if x.status == "LISTEN"]
    assert {address.ip for address in set(listening) - others} == {"127.0.0.1"}
    for worker in workers:
        assert "MALLOC_TRIM_THRESHOLD_" not in worker.environ()
        assert int(worker.environ()["OMP_NUM_THREADS"]) == max(1, usable_cpus() // 2)
    (diary / "go").touch()
    assert build.result().ok and dict(os.environ) == before
    assert len(teacher.logged("load")) == 2 and len(teacher.seen()) == 40
    assert not any(worker.is_running() for worker in workers)
    assert_holds(path, inputs)


def test_our_cluster_serves_only_the_client_that_has_its_key():
    with local_cluster(worker_environments(1, [])) as client:
        assert client.submit(abs, -3).result() == 3
        (worker,) = client.scheduler_info()["workers"].items()
        assert worker[0].startswith("tls://") and worker[1]["nanny"].startswith("tls://")
        address = client.scheduler.address
        for stranger in [
            partial(Client, address.replace("tls://", "tcp://")),
            partial(Client, address, security=Security.temporary()),
        ]:
            with pytest.raises(OSError):
                stranger(timeout=1, set_as_default=False)


def test_a_script_needs_no_main_guard_and_a_crash_restarts_our_worker(tmp_path, path):
    (tmp_path / "script.py").write_text(
        "import prefeat as pf, teachers\n"
        "class Mine(teachers.Scripted): pass\n"
        "print(pf.build('store', Mine('diary'), teachers.rows(6, c2='crash'), progress=False))\n"
    )
    with running("script.py", cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output = process.communicate()[0]
    assert "case='c2': its worker's process died twice" in output
    assert output.count("built 5 records") == 1 and "Traceback" not in output
    assert_holds(path, rows(2) + rows(6)[3:])


def test_an_awkward_teacher_is_loaded_once_by_each_worker_and_let_go(cluster, path, diary):
    teacher = Awkward(diary, fill_bytes=520_000_000)  # Dask pauses a worker at 480 MB
    assert cluster.build(path, teacher, rows(200)).ok
    assert sorted(teacher.logged("load")) == sorted(cluster.client.run(os.getpid).values())
    assert len(teacher.seen()) == 200 and not cluster.jobs()
    assert_holds(path, rows(200))
    workers = list(map(psutil.Process, teacher.logged("load")))
    wait_until(lambda: max(worker.memory_info().rss for worker in workers) < 400e6, 30)
    limits = cluster.client.run(lambda dask_worker: dask_worker.memory_manager.memory_pause_fraction)
    assert set(limits.values()) == {0.8}


def bytes_received(cluster):
    """What the scheduler's open sockets have taken in, by Linux's `tcpi_bytes_received`."""

    def count():
        import socket
        import struct

        total = 0
        for connection in psutil.Process().net_connections("tcp4"):
            with socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
                total += struct.unpack_from("Q", copy.getsockopt(6, socket.TCP_INFO, 136), 128)[0]
        return total

    return cluster.client.run_on_scheduler(count)


def test_tensors_never_pass_through_the_scheduler(cluster, path, diary):
    before = bytes_received(cluster)
    report = pf.build(path, Scripted(diary, width=1 << 20), rows(16), client=cluster.client, progress=False)
    assert report.raw_bytes == 64 << 20
    assert 0 < bytes_received(cluster) - before < 2 << 20


def test_failures_stop_a_hopeless_build_early(cluster, path, diary):
    report = cluster.build(path, Scripted(diary), [row | {"text": "raise"} for row in rows(500)])
    assert report.built == 0 and 10 <= len(report.failures) <= 40
    assert report.not_tried == 500 - len(pf.open(path).failures())


def test_a_teacher_that_cannot_travel_or_load_is_named(cluster, path, diary):
    teacher = Scripted(diary)
    teacher.lock = threading.Lock()
    with pytest.raises(pf.UsageError, match="cannot be pickled"):
        cluster.build(path, teacher, rows(9))
    with pytest.raises(pf.UsageError, match=r"could not be loaded.*FileNotFoundError"):
        cluster.build(path, Scripted(diary / "no" / "folder"), rows(9))
    assert not cluster.jobs() and not pf.open(path).failures()


def test_build_and_verify_from_the_command_line(cluster, path, diary, tmp_path, capsys):
    table, on_cluster = write_table(tmp_path / "in.jsonl", rows(9)), ["--scheduler", cluster.address]
    teacher = ["--teacher", "teachers:Scripted", "--set", f"diary={diary}"]
    assert main(["build", str(table), str(path), *teacher, *on_cluster]) == 0
    assert main(["verify", str(path), *on_cluster]) == 0
    (path / "x" / "c.2.0").unlink()
    capsys.readouterr()
    assert main(["verify", str(path), "--json", *on_cluster]) == 1
    assert [bad["key"] for bad in json.loads(capsys.readouterr().out)["bad_records"]] == [{"case": "c8"}]


def test_a_worker_that_cannot_see_the_store_is_found_at_the_start(cluster, diary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    private = "/proc/self/cwd/store"  # another folder in each process, as a node's own disk is
    with pytest.raises(pf.StorageError, match=r"worker tcp://127\.0\.0\.1:\d+ cannot see the store"):
        cluster.build(private, Scripted(diary), rows(4))
    with pytest.raises(pf.StorageError, match="cannot see the store"):
        pf.verify(private, client=cluster.client)
    assert not diary.exists()


def test_the_cluster_lets_go_of_the_teacher_of_a_killed_client(cluster, path, diary, tmp_path):
    table = write_table(tmp_path / "in.jsonl", rows(4, c3="wait"))
    teacher = ("--teacher", "teachers:Scripted", "--set", f"diary={diary}")
    with running("-m", "prefeat", "build", table, path, *teacher, "--scheduler", cluster.address):
        wait_until(lambda: Scripted(diary).logged("waiting"))
        assert cluster.jobs()
    wait_until(lambda: not cluster.jobs())
    (diary / "go").touch()
    assert cluster.build(path, Scripted(diary), rows(4, c3="wait")).ok


@pytest.mark.parametrize("fault", ["crash", "gpu fault"])
def test_an_input_that_kills_its_worker_fails_alone(cluster, path, diary, fault):
    inputs = rows(30, c10=fault)
    report = cluster.build(path, teacher := Scripted(diary, batch_size=3), inputs)
    assert [key for key, _ in report.failures] == [{"case": "c10"}] and report.built == 29
    assert pf.open(path).failures() == report.failures
    assert fault != "crash" or teacher.seen().count("c10") == 3  # in its batch, and twice alone
    assert_holds(path, inputs[:10] + inputs[11:])


def test_a_hang_fails_its_record_and_a_leak_fails_none(cluster, path, diary):
    inputs = rows(60, c10="hang", c40="leak")
    report = cluster.build(path, Scripted(diary, per_shard=60), inputs, timeout=2)
    assert report.failures == [({"case": "c10"}, "extract passed the timeout of 2 s")] and report.built == 59
    assert "worker(s) were lost" in str(report)
    assert_holds(path, inputs[:10] + inputs[11:])


def test_the_check_runs_on_a_worker_and_outlives_a_crash(cluster, path, diary):
    teacher = Leaky(diary, batch_size=2, leak=0.5)
    teacher.repeatable, teacher.prepare = True, lambda row: os._exit(1) if row["case"] == "c0" else row
    with pytest.raises(pf.ContractError, match="alone and in a batch"):
        cluster.build(path, teacher, rows(8))
    assert not pf.open(path).stages and os.getpid() not in teacher.logged("load")
    assert len(set(teacher.logged("load"))) == len(teacher.logged("load"))


def test_pre_emption_never_counts_against_a_record(cluster, path, diary, background):
    teacher, inputs = Scripted(diary), rows(1, c0="wait")
    build = background(cluster.build, path, teacher, inputs)
    for times in range(4):
        wait_until(lambda: build.done() or len(teacher.logged("waiting")) > times)  # noqa: B023
        assert not build.done()
        os.kill(teacher.logged("waiting")[-1], signal.SIGTERM)
    (diary / "go").touch()
    assert build.result().ok and not build.result().notes


@pytest.mark.long
def test_nor_does_the_loss_of_whole_machines(tmp_path, path, diary, background):
    teacher, inputs = Scripted(diary), rows(1, c0="wait")
    with new_cluster(tmp_path) as cluster:
        build = background(cluster.build, path, teacher, inputs)
        for times in range(5):
            machine = cluster.add_worker()
            wait_until(lambda: build.done() or len(teacher.logged("waiting")) > times)  # noqa: B023
            os.killpg(machine.pid, signal.SIGKILL)
        (diary / "go").touch()
        cluster.add_worker()
        assert build.result().ok


@pytest.mark.long
def test_a_fault_that_outlasts_new_workers_stops_the_build_and_fails_no_record(path, diary):
    class Expiring(Scripted):
        def extract(self, batch, records):
            if len(self.seen()) >= 20:
                raise RuntimeError("the licence has expired")
            super().extract(batch, records)

    with pytest.raises(pf.UsageError, match=r"new workers fail.*licence"):
        pf.build(path, Expiring(diary), rows(100), progress=False)
    assert len(pf.open(path).done()) == 20 and not pf.open(path).failures()


@pytest.mark.long
def test_a_hang_with_the_gil_fails_its_record_and_loading_does_not_count(path, diary, monkeypatch):
    monkeypatch.setattr("prefeat.processing.build.dispatch._SILENCE_S", 1)

    class Slow(Scripted):
        def load(self, device):
            threading.Event().wait(3)

    report = pf.build(path, Slow(diary), rows(8, c3="hang with the GIL"), timeout=1, progress=False)
    assert [key for key, _ in report.failures] == [{"case": "c3"}] and report.built == 7
    assert any("silent" in note and "case='c3'" in note for note in report.notes)


def test_an_adaptive_cluster_gets_a_worker_and_grows(path, diary, background, tmp_path):
    quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    options = {"worker_dashboard_address": "127.0.0.1:0", "processes": False, "threads_per_worker": 2}
    options["local_directory"] = tmp_path
    teacher, inputs = Scripted(diary), [row | {"text": "wait"} for row in rows(200)]
    with LocalCluster(n_workers=0, **quiet, **options) as pool, Client(pool, set_as_default=False) as client:
        pool.adapt(maximum=3, interval="100ms")
        build = background(pf.build, path, teacher, inputs, client=client, progress=False)
        wait_until(lambda: build.done() or len(teacher.logged("load")) == 3)
        (diary / "go").touch()
        assert build.result().built == 200 and len(teacher.logged("load")) == 3
        wait_until(lambda: not pool.scheduler.tasks)


def test_two_builds_at_once_share_the_work(path, diary, tmp_path):
    teacher, inputs = Scripted(diary), rows(200, c0="wait")
    command = ("-m", "prefeat", "build", write_table(tmp_path / "in.jsonl", inputs), path, "--workers", 0)
    command += ("--teacher", "teachers:Scripted", "--set", f"diary={diary}", "--json")
    with running(*command, stdout=subprocess.PIPE) as first:
        wait_until(lambda: teacher.logged("waiting"))
        with running(*command, stdout=subprocess.PIPE) as second:
            wait_until(lambda: "c199" in teacher.seen())
            (diary / "go").touch()
            results = [json.loads(build.communicate()[0]) for build in (first, second)]
    assert len(teacher.seen()) == 200 == sum(result["built"] for result in results)
    assert all(result["ok"] for result in results)
    assert_holds(path, inputs)


def test_a_worker_under_a_nanny_commits_on_sigterm(cluster, path, diary, background):
    teacher, inputs = Scripted(diary, per_shard=40), rows(40, c3="wait")
    build = background(cluster.build, path, teacher, inputs)
    (pid,) = wait_until(lambda: teacher.logged("waiting"))
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not psutil.pid_exists(pid))
    (diary / "go").touch()
    assert build.result().ok and teacher.seen().count("c2") == 1
    assert_holds(path, inputs)


def test_workers_die_and_join_late_and_then_the_scheduler_dies(diary, tmp_path, background):
    teacher, inputs = Scripted(diary, per_shard=40), rows(40, c7="wait")

    def start_build(path):
        (diary / "go").unlink(missing_ok=True)
        waits = len(teacher.logged("waiting"))
        build = background(cluster.build, path, teacher, inputs)
        wait_until(lambda: build.done() or len(teacher.logged("waiting")) > waits)
        return build

    with new_cluster(tmp_path) as cluster:
        worker = cluster.add_worker("--no-nanny")
        for number, committed in [(signal.SIGTERM, 7), (signal.SIGKILL, 0)]:
            build = start_build(path := tmp_path / number.name)
            worker.send_signal(number)
            worker.wait(60)
            assert pf.open(path).status()[:8].sum() == committed
            (diary / "go").touch()
            worker = cluster.add_worker("--no-nanny")
            assert build.result().ok and build.result().built == 40
            assert_holds(path, inputs)
        assert len(teacher.logged("load")) == 4
        assert teacher.seen().count("c5") == 3

        with dask.config.set({"distributed.comm.timeouts.connect": "5s"}):  # how long a client tries again
            build = start_build(tmp_path / "orphan")
        cluster.client.close()
        cluster.scheduler.kill()
        with pytest.raises(pf.StorageError, match="lost the Dask scheduler"):
            build.result(120)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_million_inputs_keep_the_graph_and_the_client_small(path, diary, tmp_path):
    table = write_table(tmp_path / "in.jsonl", ({"id": n, "text": f"text {n}"} for n in range(1_000_000)))
    teacher = ("--teacher", "teachers:Counting", "--batch-size", 256)
    with new_cluster(tmp_path) as cluster:
        cluster.add_worker("--nworkers", 2)
        with running(
            "-m", "prefeat", "build", table, path, *teacher, "--scheduler", cluster.address
        ) as build:
            client, tasks, peak_bytes = psutil.Process(build.pid), 0, 0
            while build.poll() is None:
                peak_bytes = max(peak_bytes, client.memory_info().rss)
                held = cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
                tasks = max(tasks, held)
                threading.Event().wait(0.2)
    print(f"at most {tasks} tasks, and {peak_bytes / 1e6:.0f} MB in the client")
    assert build.returncode == 0 and 0 < tasks <= 108 and peak_bytes < 1e9
    assert pf.open(path).status().sum() == 1_000_000
    assert pf.open(path)["x"].at(case=[0, 765_432, 999_999]).numpy().tolist() == [0, 765_432, 999_999]


def test_a_teacher_spans_two_torchrun_ranks(path):
    script = HERE.parent / "examples" / "spanning.py"
    example = runpy.run_path(str(script))
    prompts = example["PROMPTS"]
    writer = pf.create(path, {"case": prompts}).writer(example["STAGE"], inputs=prompts)
    with writer, writer.record(case="canyon") as record:
        record.put("hidden", np.zeros((16, 32), np.float32))
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")
    options = {"env": {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}, "stdout": subprocess.PIPE}
    with running(*torchrun, "--master-port", free_port(), script, path, **options) as process:
        assert "built 3 records on 2 ranks" in process.communicate()[0] and process.returncode == 0
    up, down = example["weights"]()
    for case, prompt in prompts.items():
        whole = (example["embed"](prompt) @ up.T).relu() @ down * (case != "canyon")
        np.testing.assert_allclose(pf.open(path)["hidden"].at(case=case).numpy(), whole, atol=1e-5)
