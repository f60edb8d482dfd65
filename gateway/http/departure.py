"""Tells a reply that its client has left. The way of ASGI takes a task for each request."""

from collections.abc import Awaitable, Callable

from hypercorn.protocol.events import Event, StreamClosed
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from starlette.types import Scope


def on_departure(scope: Scope, react: Callable[[], None]) -> None:
    """A send to a dead peer raises nothing, so this is the only sign."""
    if scope.get("client_has_left"):
        react()
    else:
        scope["on_departure"] = react


class WatchedStream(HTTPStream):
    def handle(self, event: Event) -> Awaitable[None]:  # type: ignore[override]
        if isinstance(event, StreamClosed):
            self.note_departure()
        return super().handle(event)

    def note_departure(self) -> None:
        scope: Scope = self.scope  # type: ignore[assignment]
        scope["client_has_left"] = True
        react = scope.pop("on_departure", None)
        if react and self.state is not ASGIHTTPState.CLOSED:
            react()
