"""An fsspec file system that retries passing faults, survives a fork and keeps credentials to itself."""

from __future__ import annotations

import base64
import os
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote, unquote_plus

import fsspec

from prefeat.common.errors import PrefeatError, StorageError, UsageError

T = TypeVar("T")

MAX_REQUESTS = 64
"""How many requests a process has under way at once."""

TRIES = 9
FIRST_WAIT_S = 0.1

# A password may hold a slash, as AWS's secrets do. Digits between a colon and a slash are a port.
_USER = re.compile(r"(?<=://)(?:[^/:?#\[]*:(?!\d+[/?#]|:).*|[^/?#]*)@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)
_URL_IN_TEXT = re.compile(r"://[^\s'\"]*")
_NOT_SECRET = ("endpoint_url", "region_name", "signature_version", "addressing_style", "mode")
_LASTING = (PermissionError, ValueError, TypeError, LookupError, ImportError, RuntimeError)
_LASTING_NAMES = re.compile("Profile|ParamValidation")
_ACCESS_NAMES = re.compile("Credential|Token|Certificate|SSL|MetadataRetrieval")
_EXPIRED = re.compile("ExpiredToken|TokenRefreshRequired|Credentials were refreshed")

_connecting = threading.Lock()


def without_credentials(url: str) -> str:
    return _QUERY.sub("", _USER.sub("", url)).rstrip("/")


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for name, item in value.items() if name not in _NOT_SECRET]
    if isinstance(value, str) and len(value) > 3:
        yield from (value, quote(value, safe=""), quote_plus(value), *value.split()[1:])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item)


def http_status(error: BaseException) -> int | None:
    """Where aiohttp and botocore keep it."""
    response = getattr(error.__cause__, "response", None)
    found = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    return found or getattr(error, "status", None)


def _is_about_access(error: Exception) -> bool:
    """Whether TLS or the credentials failed, and not the request."""
    if isinstance(error, ssl.SSLError) or _ACCESS_NAMES.search(type(error).__name__):
        return True
    return bool(_EXPIRED.search(f"{error} {error.__cause__}"))


def _may_pass(error: Exception, *, has_worked: bool) -> bool:
    """Settings that have worked are right, so then a failed handshake or renewal is a passing fault."""
    if isinstance(error, TimeoutError):
        return True
    if _is_about_access(error):
        return has_worked
    if status := http_status(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    lasting = isinstance(error, (FileNotFoundError, *_LASTING))
    return not lasting and not _LASTING_NAMES.search(type(error).__name__)


class Connection:
    """`inner_retries` leaves s3fs its own retries, which can repeat one part of a long upload."""

    def __init__(self, url: str, options: Mapping[str, Any], *, inner_retries: bool = False) -> None:
        self.location, self._inner_retries = without_credentials(url), inner_retries
        protocol = self.location.partition("://")[0]
        self.is_s3, self.is_http = protocol in ("s3", "s3a"), protocol in ("http", "https")
        self._url, self._options = url, dict(options)
        self.has_worked = False
        self._made: dict[int, tuple[Any, str]] = {}
        user = found[0][:-1] if (found := _USER.search(url)) else ""
        query = found[0][1:] if (found := _QUERY.search(_USER.sub("", url))) else ""
        login = [unquote(part) for part in user.split(":", 1)] if user else []
        pairs = [tuple(map(unquote_plus, part.partition("=")[::2])) for part in query.split("&") if part]
        self._move_credentials(login, pairs)
        hidden = [self._options, user, login, query, [value or name for name, value in pairs]]
        self._secrets = sorted(set(_secrets(hidden)), key=len, reverse=True)

    def _move_credentials(self, login: list[str], query: list[tuple[str, ...]]) -> None:
        """Out of the URL, which libraries log, and to which paths are appended."""
        if query and not self.is_http:
            raise UsageError(f"the URL {self.location} takes no query: give settings as storage_options")
        if self.is_s3 or self.is_http:
            self._url = self.location
        if query:
            self._options["params"] = [*dict(self._options.get("params", ())).items(), *query]
        if login and self.is_s3:
            self._options |= dict(zip(("key", "secret"), login, strict=False))
        elif login and self.is_http:
            basic = base64.b64encode(":".join([*login, ""][:2]).encode()).decode()
            self._options["headers"] = {"Authorization": f"Basic {basic}", **self._options.get("headers", {})}

    def _connect(self) -> tuple[Any, str]:
        options = {"use_listings_cache": False, **self._options, "skip_instance_cache": True}
        if self.is_s3:
            config: dict[str, Any] = {"max_pool_connections": MAX_REQUESTS, "signature_version": "s3v4"}
            if not self._inner_retries:  # three layers of retries would take minutes to give up
                config["retries"] = {"total_max_attempts": 1}
            options["config_kwargs"] = config | (options.get("config_kwargs") or {})
        system, root = fsspec.url_to_fs(self._url, **options)
        if self.is_s3 and not self._inner_retries:
            system.retries = 1
        return system, root.rstrip("/")

    def _system(self) -> tuple[Any, str]:
        # A forked child keeps its parent's, unused: closing it would close the parent's connections.
        if (made := self._made.get(pid := os.getpid())) is None:
            with _connecting:
                made = self._made[pid] = self._made.get(pid) or self._connect()
        return made

    def call(self, verb: str, path: str, request: Callable[[Any, str], T]) -> T:
        """`request(file system, full path)`, repeated after faults that may pass."""
        for tries in range(1, TRIES + 1):
            try:
                system, root = self._system()
                result = request(system, f"{root}/{path}" if path else root)
                self.has_worked = True
                return result
            except PrefeatError:
                raise
            except Exception as error:
                problem, again = self._explain(error), _may_pass(error, has_worked=self.has_worked)
                if again and _is_about_access(error):  # a new file system looks for credentials anew
                    self._made.pop(os.getpid(), None)
            if not again or tries == TRIES:
                break
            time.sleep(FIRST_WAIT_S * 2 ** (tries - 1) * random.SystemRandom().uniform(0.5, 1))
        # Raised out here, so that the library's error, which may hold credentials, is not chained to it.
        after = f" in {tries} tries" if tries > 1 else ""
        raise StorageError(f"cannot {verb} {f'{self.location}/{path}'.rstrip('/')}{after}: {problem}")

    def _explain(self, error: Exception) -> str:
        if self.is_s3 and isinstance(error, ImportError):
            return "this needs s3fs: install prefeat's [s3] extra"
        text = _URL_IN_TEXT.sub(lambda url: without_credentials(url[0]), str(error))
        for secret in self._secrets:
            text = text.replace(secret, "***")
        status = http_status(error)
        refused = status in (401, 403) or isinstance(error, PermissionError)
        advice = ". Check the credentials, which must allow listing too" if refused else ""
        return f"{type(error).__name__}{f' (HTTP {status})' if status else ''}: {text}{advice}"


def _after_fork() -> None:
    global _connecting
    _connecting = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
