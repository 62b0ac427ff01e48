"""One server's connection, and what its failures mean."""

import asyncio
import os
import re
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from time import time
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec

from streamrl.config import ModelConfig
from streamrl.errors import BadReplyError, ContextOverflowError, RunFailedError, first_line

T = TypeVar("T")

CONNECT_SECONDS = 5
QUICK_SECONDS = 30
LONGEST_PAUSE_SECONDS = 600

_OVERFLOW = re.compile(r"maximum (context|model) length|context_length_exceeded")


class ServerDownError(Exception):
    """The server is away or busy, through no fault of the request, which can wait for it."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ServerFaultError(ServerDownError):
    """The server took the request and failed on it, so the request may be to blame."""


class RejectedError(BadReplyError):
    def __init__(self, message: str, parameter: str | None) -> None:
        super().__init__(message)
        self.parameter = parameter


def key_of(config: ModelConfig) -> str:
    return os.environ.get(config.key_variable, "").strip()


class Server:
    health_path: str | None = None

    def __init__(self, url: str, config: ModelConfig) -> None:
        self.url = url
        self.config = config
        self._key, self._proxy = key_of(config), _proxy(url)
        self._slots = asyncio.Semaphore(config.concurrency)
        self._quiet_until = 0.0
        # The semaphore is the limit, and servers close an idle connection after 5 s.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
        self._session = aiohttp.ClientSession(connector=connector, proxy=self._proxy)

    async def infer(self, path: str, body: dict[str, Any], reply: type[T]) -> T:
        """A request that runs the model. Its deadline starts once it has a slot."""
        async with self._slots:
            if (pause := self._quiet_until - time()) > 0:
                raise ServerDownError(f"{self.url} asked for a pause", pause)
            return self.decode(await self.request("POST", path, body, self.config.request_seconds), reply)

    async def get(self, path: str, reply: type[T]) -> T:
        # Even a question about the server can queue behind a load of weights.
        return self.decode(await self.request("GET", path, seconds=self.config.request_seconds), reply)

    async def request(
        self, method: str, path: str, body: object = None, seconds: float = QUICK_SECONDS, key: str | None = None
    ) -> bytes:
        key = key or self._key
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        try:
            async with self._session.request(
                method,
                self.url + path,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=CONNECT_SECONDS),
                allow_redirects=False,
            ) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            # The error may quote the proxy's URL, with its password.
            cause = f"{type(error).__name__}, through HTTPS_PROXY" if self._proxy else first_line(error)
            raise ServerDownError(f"cannot reach {self.url} ({cause})") from None
        except TimeoutError:
            raise ServerFaultError(f"{self.url} did not answer within {seconds:g} s") from None
        if response.status != HTTPStatus.OK:
            # Some servers quote a bad key back.
            text = content.decode(errors="replace").replace(key or "\0", "***")
            raise self._failure(path.partition("?")[0], response, text)
        return content

    def decode(self, content: bytes, reply: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=reply)
        except ValueError as error:
            raise ServerFaultError(f"{self.url} sent a reply that cannot be used: {error}") from None

    async def aclose(self) -> None:
        await self._session.close()

    def _failure(self, path: str, response: aiohttp.ClientResponse, text: str) -> Exception:
        status, error = response.status, _error_fields(text)
        message = f"{self.url}{path} answered {status}: {' '.join(str(error.get('message', text)).split())[:300]}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return RunFailedError(f"{message}; check the key in ${self.key_variable(path)}")
        if status == HTTPStatus.PAYMENT_REQUIRED or "insufficient_quota" in (error.get("type"), error.get("code")):
            return RunFailedError(f"{message}; the quota is used up, so add credit and resume")
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED) or status < HTTPStatus.BAD_REQUEST:
            return RunFailedError(f"{message}; check the engine, URL and model, and see `streamrl serve --print`")
        if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE):
            retry_after = _retry_after(response.headers.get("Retry-After"))
            self._quiet_until = max(self._quiet_until, time() + (retry_after or 0))
            return ServerDownError(message, retry_after)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT):
            return ServerFaultError(message)
        return ContextOverflowError(message) if _OVERFLOW.search(text) else RejectedError(message, error.get("param"))

    def key_variable(self, path: str) -> str:
        return self.config.key_variable


def _proxy(url: str) -> str | None:
    """Only for HTTPS, which it tunnels: a proxy would read the key in plain HTTP. `trust_env` does both, and .netrc."""
    proxy = getproxies().get("https")
    if not proxy or not url.startswith("https:") or proxy_bypass(urlsplit(url).netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _error_fields(text: str) -> dict[str, Any]:
    """An error comes as an object under `error`, as a string there, or flat."""
    try:
        body = msgspec.json.decode(text, type=dict[str, Any])
    except ValueError:
        return {}
    error = body.get("error", body)
    return error if isinstance(error, dict) else {"message": error}


def _retry_after(header: str | None) -> float | None:
    if not header:
        return None
    try:
        seconds = float(header) if header[0].isdigit() else parsedate_to_datetime(header).timestamp() - time()
    except ValueError:
        return None
    return min(max(seconds, 0), LONGEST_PAUSE_SECONDS)
