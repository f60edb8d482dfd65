"""Finds the client's key, and holds it to the `Access` that its route declares."""

import math
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.core.route import Access, refusal
from gateway.api.middleware.proxies import FORWARDING_HEADERS, read_address
from gateway.config.values import Network, networks
from gateway.keys.keyring import Key, Keyring
from gateway.scheduler.tenant import Tenant
from shared.errors import ErrorCode, Failure

RATE_LIMIT_HEADERS = [
    f"x-ratelimit-{figure}-{unit}"
    for figure in ("limit", "remaining", "reset")
    for unit in ("requests", "tokens")
]

# With any of these, the address is a proxy's or a browser's, and says nothing of who is asking.
_ON_BEHALF_OF_ANOTHER = (*FORWARDING_HEADERS, b"origin", b"sec-fetch-site")
_NO_KEY = Failure(
    ErrorCode.INVALID_API_KEY, "This server needs an API key, as `Authorization: Bearer KEY`."
)
_METRICS_ONLY = Failure(ErrorCode.FORBIDDEN, "This API key is only for GET /metrics.")
_LOOPBACK = networks("127.0.0.0/8,::1")


class AuthMiddleware:
    """Leaves the client's `Key` in the scope, and a way to tell whether the client is an admin."""

    def __init__(
        self, app: ASGIApp, keyring: Keyring, admin_networks: list[Network] | None
    ) -> None:
        self._app = app
        self._keyring = keyring
        self._admin_networks = admin_networks

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        key = self._authorize(scope)
        if isinstance(key, Failure):
            return refusal(scope, key)(scope, receive, send)
        scope["key"], scope["is_admin"] = key, self._is_admin
        if scope["route"].access is Access.PUBLIC:
            scope["identify"] = self._holder
        if key.tenant.buckets():
            send = _with_rate_limits(send, key.tenant)
        return self._app(scope, receive, send)

    def _is_admin(self, scope: Scope) -> bool:
        return scope["key"].is_admin or self._objection_to_address(scope) is None

    def _holder(self, scope: Scope) -> Key | None:
        """For a public route that tells more to a client with a key."""
        key = self._keyring.anonymous if self._keyring.is_open else self._identify(scope)
        return key if isinstance(key, Key) else None

    def _authorize(self, scope: Scope) -> Key | Failure:
        access = scope["route"].access
        is_open = self._keyring.is_open or access is Access.PUBLIC
        key = self._keyring.anonymous if is_open else self._identify(scope)
        if access is Access.KEY and isinstance(key, Key) and key.settings.metrics_only:
            return _METRICS_ONLY
        if access is not Access.ADMIN or (isinstance(key, Key) and key.is_admin):
            return key
        if (objection := self._objection_to_address(scope)) is None:
            return self._keyring.anonymous
        if isinstance(key, Failure):
            return key
        about_key = "" if is_open else f"The API key {key.name!r} is not an admin key. "
        return Failure(ErrorCode.FORBIDDEN, about_key + objection)

    def _identify(self, scope: Scope) -> Key | Failure:
        failure = _NO_KEY
        for name, value in scope["headers"]:
            if name == b"x-api-key" or (
                name == b"authorization" and value[:7].lower() == b"bearer "
            ):
                found = self._keyring.find((value if name == b"x-api-key" else value[7:]).strip())
                if isinstance(found, Key):
                    return found
                failure = found
        return failure

    def _objection_to_address(self, scope: Scope) -> str | None:
        address, trusted = read_address(scope["client"][0]), self._admin_networks
        if trusted is None:
            trusted = _LOOPBACK if self._keyring.is_open else []
        if not any(address in network for network in trusted):
            return f"This route needs an admin key, as {address} is not in --admin-networks."
        for name, _ in scope["headers"]:
            if name in _ON_BEHALF_OF_ANOTHER:
                sign = f"{name.decode()} is set"
                return f"From a proxy or a web page, this route needs an admin key ({sign})."
        return None


def _with_rate_limits(send: Send, tenant: Tenant) -> Send:
    def send_with_headers(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], *_rate_limits(tenant)]}
        return send(message)

    return send_with_headers


def _rate_limits(tenant: Tenant) -> list[tuple[bytes, bytes]]:
    headers = []
    for unit, bucket in tenant.buckets().items():
        figures = {
            "limit": bucket.per_minute,
            "remaining": max(0, int(bucket.level)),
            "reset": f"{math.ceil(bucket.seconds_until(bucket.per_minute))}s",
        }
        headers += [
            (f"x-ratelimit-{n}-{unit}".encode(), str(v).encode()) for n, v in figures.items()
        ]
    return headers
