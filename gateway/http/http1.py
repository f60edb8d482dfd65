"""Hypercorn's HTTP/1.1, less the search of a POST's headers for an upgrade, which it cannot be."""

import h11
from h11._state import _SWITCH_UPGRADE
from hypercorn.protocol.events import Request
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol

from gateway.http.departure import WatchedStream


class Http1(H11Protocol):
    async def _check_protocol(self, event: h11.Request) -> None:
        if event.method != b"POST":
            await super()._check_protocol(event)
            return
        # While an upgrade is on offer, h11 reads nothing after the body, not even the end.
        self.connection._cstate.pending_switch_proposals.discard(_SWITCH_UPGRADE)  # type: ignore[union-attr]

    async def _create_stream(self, request: h11.Request) -> None:
        if request.method != b"POST":
            await super()._create_stream(request)
            return
        self.stream = WatchedStream(
            self.app,
            self.config,
            self.context,
            self.task_group,
            self.ssl,
            self.client,
            self.server,
            self.stream_send,
            STREAM_ID,
        )
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        version, state = request.http_version.decode(), self.connection_state
        await self.stream.handle(
            Request(STREAM_ID, headers, version, "POST", request.target, state)
        )
