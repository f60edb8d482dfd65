"""Undoes what a reverse proxy does to a request's address and path."""

from collections.abc import Awaitable, Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.values import Network
from shared.errors import StartError

FORWARDING_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")


class Forwarded:
    """Believes `X-Forwarded-For` from named proxies, and then removes the signs of a proxy."""

    def __init__(self, app: ASGIApp, proxies: list[Network]) -> None:
        self._app = app
        self._proxies = proxies

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if self._is_proxy(read_address(scope["client"][0])) and (client := self._client(scope)):
            scope["client"] = str(client), 0
            scope["headers"] = [h for h in scope["headers"] if h[0] not in FORWARDING_HEADERS]
            if (scheme := dict(scope["headers"]).get(b"x-forwarded-proto")) in (b"http", b"https"):
                scope["scheme"] = scheme.decode()
        return self._app(scope, receive, send)

    def _client(self, scope: Scope) -> IPv4Address | IPv6Address | None:
        """Each proxy adds to the end, so what is before the last stranger may be made up."""
        listed = b",".join(value for name, value in scope["headers"] if name == b"x-forwarded-for")
        for hop in reversed(listed.decode("latin-1").split(",")):
            try:
                address = read_address(hop.strip())
            except ValueError:
                return None
            if not self._is_proxy(address):
                break
        return address

    def _is_proxy(self, address: IPv4Address | IPv6Address) -> bool:
        return any(address in network for network in self._proxies)


class RootPath:
    """A proxy may or may not take the prefix off, so both forms of a path are served."""

    def __init__(self, app: ASGIApp, prefix: str, paths: Iterable[str]) -> None:
        self._app = app
        self._prefix = prefix
        if clash := next((path for path in paths if f"{path}/".startswith(f"{prefix}/")), None):
            raise StartError(f"--root-path {prefix} would hide the route {clash}")

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
        elif scope["path"] == self._prefix and scope["type"] == "http":
            # The page's links are relative, so its own URL must end in a slash.
            return RedirectResponse(f"{self._prefix}/")(scope, receive, send)
        return self._app(scope, receive, send)


def read_address(text: str) -> IPv4Address | IPv6Address:
    """Some proxies add the port. A zone is dropped, as it can be any text."""
    if text.startswith("[") or text.count(":") == 1:
        text = urlsplit(f"//{text}").hostname or ""
    address = ip_address(text.partition("%")[0])
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
