"""Middleware for vLLM, whose own key leaves its control routes open. It runs in vLLM's environment."""

import os
from collections.abc import Awaitable, Callable
from secrets import compare_digest
from typing import Any

OPEN_PATHS = ("/health", "/metrics")


class RequireKey:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['STREAMRL_SERVER_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: object, send: Callable[..., Awaitable[None]]) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
