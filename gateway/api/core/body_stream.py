"""Receives a request's body, within what its key may hold in memory and the time it may take."""

import asyncio
from collections import Counter

from starlette.requests import Request

from gateway.quota import Quota
from gateway.scheduler.tenant import REVOKED, Tenant
from shared.errors import ErrorCode, RequestError

# Past this, a body that is still arriving counts toward its key's `max-concurrent-requests`. A
# smaller one may be a retry or an abort, which a key at its limit must be able to send.
SMALL_BODY_BYTES = 64 * 1024


class Bodies:
    """What all requests' bodies hold."""

    def __init__(self, quota: Quota, silence_seconds: float) -> None:
        self.quota = quota
        self.silence_seconds = silence_seconds
        self.arriving: Counter[Tenant] = Counter()


class BodyStream:
    """One request's. What it holds stays counted until `release`, as its prompt stays in memory."""

    def __init__(self, bodies: Bodies, tenant: Tenant) -> None:
        self.is_whole = False
        self._bodies = bodies
        self._tenant = tenant
        self._held = 0
        self._is_arriving = False

    async def receive(self, request: Request) -> bytes:
        """The next piece. Call it until `is_whole`."""
        try:
            async with asyncio.timeout(seconds := self._bodies.silence_seconds):
                message = await request.receive()
        except TimeoutError:
            text = f"Nothing more of the body came for {seconds:g} s."
            raise RequestError(ErrorCode.REQUEST_TIMEOUT, text) from None
        if message["type"] == "http.disconnect":
            raise RequestError(ErrorCode.CLIENT_LEFT, "The client left.")
        if self._tenant.is_revoked:
            raise RequestError.of(REVOKED)
        if not message.get("more_body"):
            self.is_whole = True
            self._stop_arriving()
        piece: bytes = message.get("body", b"")
        return piece

    def hold(self, size: int) -> None:
        quota, tenant = self._bodies.quota, self._tenant
        if not quota.has_room(tenant, size):
            raise self._no_room(size)
        quota.add(tenant, size)
        self._held += size
        if self._held > SMALL_BODY_BYTES and not (self._is_arriving or self.is_whole):
            tenant.require_fewer_requests(self._bodies.arriving[tenant])
            self._bodies.arriving[tenant] += 1
            self._is_arriving = True

    def release(self) -> None:
        if self._held:
            self._stop_arriving()
            self._bodies.quota.add(self._tenant, -self._held)
            self._held = 0

    def _stop_arriving(self) -> None:
        if self._is_arriving:
            self._bodies.arriving -= Counter([self._tenant])
            self._is_arriving = False

    def _no_room(self, size: int) -> RequestError:
        if self._held + size > (most := self._bodies.quota.most_for_one()):
            message = f"The body is larger than a key's {most} bytes of --max-request-bytes."
            return RequestError(ErrorCode.BODY_TOO_LARGE, message)
        self._tenant.note_refusal()
        message = (
            "Requests in progress fill this key's share of --max-request-bytes. Try again later."
        )
        return RequestError(ErrorCode.QUEUE_FULL, message)


def body_of(request: Request) -> BodyStream:
    coding = request.headers.get("content-encoding", "").strip().lower()
    if coding not in ("", "identity", "utf-8"):  # some clients put the character set there
        message = f"The body has the Content-Encoding {coding[:40]!r}. Send it uncompressed."
        raise RequestError(ErrorCode.UNSUPPORTED_ENCODING, message)
    body: BodyStream = request.scope["body"]
    return body
