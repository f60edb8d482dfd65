"""Codex learns of a full context only from a `response.failed` event, and not from a 400."""

from starlette.types import Send

from gateway.api.core.connection import stream_start
from gateway.api.core.context import RequestContext
from gateway.api.core.reply import EventStream
from shared.errors import TOO_LONG, RequestError


def is_codex(context: RequestContext) -> bool:
    names = b"originator", b"user-agent"
    return any(name in names and b"codex" in value.lower() for name, value in context.headers)


class CodexStream(EventStream):
    async def send_to(self, send: Send) -> None:
        try:
            await super().send_to(send)
        except RequestError as error:
            if error.failure.code not in TOO_LONG:
                raise
            await send(stream_start(self.content_type))
            body = self._encoder.opening() + self._encoder.failure(error.failure)
            await send({"type": "http.response.body", "body": body})
