"""A real S3 server on loopback, and a proxy that counts its requests and adds latency and faults."""

import functools
import os
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

KEY, SECRET = "dummy-access-key", "dummy/secret+key"
BUCKET = "stores"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "no_proxy": "127.0.0.1",
}


def own_environment():
    """The caller's, without settings that could lead a client to a real account."""
    return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | ENVIRONMENT


def find_weed():
    tools = Path(__file__).resolve().parents[1] / ".tools" / "seaweedfs" / "bin"
    return shutil.which("weed") or shutil.which("weed", path=tools)


def options(port):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}


@functools.cache
def client(port):
    import s3fs

    return s3fs.S3FileSystem(**options(port), skip_instance_cache=True, use_listings_cache=False)


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def seaweed():
    """Yields the port of an S3 server that has the bucket BUCKET."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    names.append("s3.port.iceberg")
    ports = free_ports(len(names))
    command = [find_weed(), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        command += [f"-dir={folder}", f"-filer.localSocket={folder}/f", f"-s3.localSocket={folder}/s"]
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        server = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT | keys, stdout=log, stderr=log)
        try:
            _wait_for(server, ports[0], Path(log.name))
            yield ports[0]
        finally:
            server.kill()
            server.wait()
            for port in ports:  # its gRPC sockets, whose place no option sets
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def _wait_for(server, port, log):
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.05)
    else:
        raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
    client(port).mkdir(BUCKET)


class Request(NamedTuple):
    method: str
    path: str


class Proxy(socketserver.ThreadingTCPServer):
    """Forwards HTTP to a loopback port, each request after `delay_s`.

    `fault(request)` may return a status to answer with, "drop" to close the connection, "cut" to close it
    within the answer's body, "flip" to change a byte of that body, or "swallow" to lose an upload silently.
    """

    daemon_threads, request_queue_size = True, 1024

    def __init__(self, upstream, *, delay_s=0.0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.delay_s, self.port = upstream, delay_s, self.server_address[1]
        self.requests, self.fault = [], lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def take(self):
        """The requests since the last call."""
        taken, self.requests = self.requests, []
        return taken


def _read_head(stream):
    lines = []
    while (line := stream.readline()) not in (b"\r\n", b""):
        lines.append(line)
    if not line:
        raise EOFError
    return b"".join([*lines, line])


def _length(head):
    return int(head.lower().partition(b"\ncontent-length:")[2].partition(b"\r")[0] or 0)


def _read_body(stream, head):
    if b"\ntransfer-encoding: chunked" not in head.lower():
        return stream.read(_length(head))
    parts = []
    while size := int((line := stream.readline()).partition(b";")[0], 16):
        parts += [line, stream.read(size + 2)]
    return b"".join([*parts, line, _read_head(stream)])


class _Relay(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, EOFError), socket.create_connection(("127.0.0.1", self.server.upstream)) as up:
            up.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.buffer = memoryview(bytearray(256 << 10))
            with up.makefile("rb") as answers:
                while True:
                    self.relay(up, answers)

    def relay(self, up, answers):
        head = _read_head(self.rfile)
        if b"\nexpect: 100-continue" in head.lower():
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = _read_body(self.rfile, head)
        request = Request(*head.decode().split()[:2])
        self.server.requests.append(request)
        time.sleep(self.server.delay_s)
        fault = self.server.fault(request)
        if fault == "drop":
            raise EOFError
        if type(fault) is int or fault == "swallow":
            status = 200 if fault == "swallow" else fault
            self.wfile.write(b'HTTP/1.1 %d Fault\r\nETag: "0"\r\nContent-Length: 0\r\n\r\n' % status)
            return
        up.sendall(head + body)
        while (head := _read_head(answers)).startswith(b"HTTP/1.1 100"):
            pass
        self.wfile.write(head)
        if request.method != "HEAD":
            self.answer(answers, head, fault)

    def answer(self, answers, head, fault):
        if (left := _length(head)) and not fault:
            while left and (count := answers.readinto(self.buffer[:left])):
                self.wfile.write(self.buffer[:count])
                left -= count
            return
        body = bytearray(_read_body(answers, head))
        if fault == "flip" and body:
            body[len(body) // 2] ^= 1
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        if fault == "cut":
            raise EOFError
