"""Ranges of S3 objects by plain HTTP, on URLs that s3fs signs once for many requests.

Signing each request, and passing its answer through an event loop, costs more CPU than the transfer: an
epoch of 1,024 records of 200 KB takes 0.7 s of CPU this way, and 1.9 s through s3fs. obstore is no choice,
since it hangs after a fork. Whatever goes wrong here, the caller asks s3fs, which also names the fault.
"""

from __future__ import annotations

import ssl
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

import numpy as np

SIGNED_FOR_S = 900

_PLAIN_OPTIONS = {"anon", "key", "secret", "token", "profile", "endpoint_url", "region_name"}
_TIMEOUT_S = 15
_PAUSE_S = 30
_MAX_FAILURES = 16

_tls = cache(ssl.create_default_context)


def is_plain(options: Mapping[str, Any]) -> bool:
    """Other options, for TLS, proxies, encryption or billing, are for s3fs to apply to each request."""
    return {*options, *(options.get("client_kwargs") or ())} - {"client_kwargs"} <= _PLAIN_OPTIONS


@cache
def _is_proxied(scheme: str, host: str) -> bool:
    return scheme in getproxies() and not proxy_bypass(host)


def _close_all(idle: Mapping[str, deque[HTTPConnection]]) -> None:
    for connections in idle.values():
        for connection in connections:
            connection.close()


def _connect(url: SplitResult) -> HTTPConnection:
    if url.scheme == "https":
        return HTTPSConnection(url.netloc, timeout=_TIMEOUT_S, context=_tls())
    return HTTPConnection(url.netloc, timeout=_TIMEOUT_S)


def _request(
    connection: HTTPConnection, url: SplitResult, start: int, end: int, idle: deque[HTTPConnection]
) -> memoryview | None:
    content = None
    with suppress(OSError, HTTPException):
        target = url._replace(scheme="", netloc="").geturl()
        connection.request("GET", target, headers={"Range": f"bytes={start}-{end - 1}"})
        with connection.getresponse() as answer:
            if answer.status == 206 and answer.length and answer.length <= end - start:
                buffer = np.empty(answer.length, np.uint8).data
                content = buffer if answer.readinto(buffer) == len(buffer) else None
    if content is None:
        connection.close()
    else:
        idle.append(connection)
    return content


class SignedReads:
    """For one process. `sign(path)` gives a URL that is good for SIGNED_FOR_S."""

    def __init__(self, sign: Callable[[str], str]) -> None:
        self._url = lru_cache(1 << 14)(lambda path, period: urlsplit(sign(path)))
        self._idle: dict[str, deque[HTTPConnection]] = {}
        self._failures, self._paused_until = 0, 0.0
        weakref.finalize(self, _close_all, self._idle)

    def get(self, path: str, start: int, end: int) -> memoryview | None:
        """The bytes, fewer at the object's end, or None."""
        if (now := time.monotonic()) < self._paused_until:
            return None
        url = self._url(path, now // (SIGNED_FOR_S / 2))
        if _is_proxied(url.scheme, url.netloc):
            return None
        idle, content = self._idle.setdefault(url.netloc, deque()), None
        with suppress(IndexError):
            content = _request(idle.pop(), url, start, end, idle)
        if content is None:  # none was idle, or the server had closed it meanwhile
            content = _request(_connect(url), url, start, end, idle)
        return self._count(content)

    def _count(self, content: memoryview | None) -> memoryview | None:
        """A server that refuses signed URLs is not asked twice for everything."""
        self._failures = self._failures + 1 if content is None else 0
        if self._failures >= _MAX_FAILURES:
            self._paused_until = time.monotonic() + _PAUSE_S
            self._url.cache_clear()  # the credentials that signed them may have expired
        return content
