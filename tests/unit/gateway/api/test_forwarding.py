"""A request on its way from a front that has been replaced to the one that serves."""

import asyncio
from types import SimpleNamespace

import uvloop
from starlette.responses import PlainTextResponse

from gateway.api.middleware.forwarding import Forwarding, take_forwarded

SCOPE = {
    **{"type": "http", "http_version": "1.1", "method": "GET", "scheme": "http", "path": "/"},
    **{"raw_path": b"/", "query_string": b"", "root_path": "", "headers": []},
    **dict.fromkeys(("client", "server"), ("127.0.0.1", 1)),
}


def forward(address, serve):
    """The status and the body that a slow client gets."""
    sent = []

    async def receive():
        await asyncio.sleep(0.02)
        return {"type": "http.request", "body": b"x", "more_body": True}

    async def send(message):
        sent.append(message)
        await asyncio.sleep(0.1)

    async def run():
        supervisor = SimpleNamespace(is_released=True, is_stopping=False, successor=str(address))
        async with await asyncio.start_unix_server(serve, address):
            await Forwarding(None, supervisor)(SCOPE, receive, send)

    uvloop.run(run())
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def test_a_reply_that_comes_before_the_body_arrives_whole(tmp_path):
    assert forward(tmp_path / "s", take_forwarded(PlainTextResponse("early"))) == (200, b"early")


def test_a_request_that_a_front_never_took_is_offered_again(tmp_path):
    async def hang_up(reader, writer):
        writer.close()

    fronts = iter([hang_up, take_forwarded(PlainTextResponse("second"))])

    async def serve(reader, writer):
        await next(fronts)(reader, writer)

    assert forward(tmp_path / "s", serve) == (200, b"second")
