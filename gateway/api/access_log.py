"""Logs each request when its reply has ended. The query is left out, as it may hold a secret."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Receive, Scope, Send

from shared.logs import about

MAX_PATH_LENGTH = 200

log = logging.getLogger("headrace.access")


class AccessLog:
    def __init__(self, app: ASGIApp, quiet_paths: frozenset[str]) -> None:
        self._app = app
        self._quiet_paths = quiet_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        try:
            await self._app(scope, receive, send)
        finally:
            if scope["type"] == "http" and scope["path"] not in self._quiet_paths:
                _log(scope, time.monotonic() - started)


def _log(scope: Scope, seconds: float) -> None:
    fields = {
        "client": scope["client"][0],
        "key": key.tenant.name if (key := scope.get("key")) else None,
        "method": quote(scope["method"][:MAX_PATH_LENGTH]),
        "path": quote(scope["path"][:MAX_PATH_LENGTH]),
        "status": scope.get("status"),
        "seconds": round(seconds, 4),
    }
    words = ["-" if value is None else value for value in fields.values()]
    log.info("%s %s %s %s %s %s s", *words, extra=about(scope["request_id"], **fields))
