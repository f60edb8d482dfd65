"""Sends one request, and times its reply."""

import re
import time
from array import array
from dataclasses import dataclass, field

import aiohttp
import msgspec

LONGEST_EVENT_BYTES = 64 * 2**20
_MESSAGE = re.compile(r'"message": ?"((?:[^"\\]|\\.)+)')
EXAMPLE_CHARS = 200
NO_CONNECTION = "no connection"


@dataclass(slots=True)
class Record:
    """Times are of the monotonic clock, which all processes share."""

    group: str
    planned: float  # latency counts from here, so a client that is held up hides nothing
    ended: float = 0
    # When each event with part of the answer came. It may hold several tokens.
    events: "array[float]" = field(default_factory=lambda: array("d"))
    prompt_tokens: int = 0
    completion_tokens: int = 0
    vectors: int = 0
    error: str | None = None  # its kind
    detail: str = ""


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int | None = None


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Payload(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    data: list[msgspec.Raw] = []
    usage: _Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Payload).decode


class _BadReplyError(Exception):
    def __init__(self, kind: str, detail: object = "") -> None:
        self.kind, self.detail = kind, detail


async def exchange(session: aiohttp.ClientSession, url: str, body: bytes, record: Record) -> str:
    """Fills the record in, and gives the answer's text."""
    answer, detail = "", object()
    try:
        async with session.post(url, data=body, allow_redirects=False) as response:
            if response.status != 200:
                said = (await response.content.read(EXAMPLE_CHARS)).decode(errors="replace")
                message = _MESSAGE.search(said)  # the JSON may have been cut short
                raise _BadReplyError(f"HTTP {response.status}", message[1] if message else said)
            is_stream = response.content_type == "text/event-stream"
            answer = await (_read_stream if is_stream else _read_whole)(response, record)
    except _BadReplyError as error:
        record.error, detail = error.kind, error.detail
    except TimeoutError as error:
        record.error, detail = "timeout", error
    except aiohttp.ClientConnectorError as error:
        record.error, detail = NO_CONNECTION, error
    except aiohttp.ClientError as error:
        record.error, detail = "stream cut off" if record.events else "connection lost", error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        record.error, detail = "bad reply", error
    record.ended = time.monotonic()
    record.detail = str(detail)[:EXAMPLE_CHARS] if record.error else ""
    return answer


async def _read_whole(response: aiohttp.ClientResponse, record: Record) -> str:
    payload = _decode(await response.read())
    record.vectors = len(payload.data)
    _count(payload.usage, record)
    return next((c.message.content or "" for c in payload.choices if c.message), "")


async def _read_stream(response: aiohttp.ClientResponse, record: Record) -> str:
    pieces, unread, usage, has_finished, is_done = [], b"", None, False, False
    while chunk := await response.content.readany():
        now = time.monotonic()
        *lines, unread = (unread + chunk).split(b"\n")
        if len(unread) > LONGEST_EVENT_BYTES:
            raise _BadReplyError("bad reply", f"an event is over {LONGEST_EVENT_BYTES} bytes")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if line[5:].strip() == b"[DONE]":
                is_done = True
                continue
            payload = _decode(line[5:])
            if payload.error:
                raise _BadReplyError("error event", payload.error)
            usage = payload.usage or usage
            for choice in payload.choices:
                delta = choice.delta
                if text := delta.content if delta else choice.text:
                    pieces.append(text)
                more = delta and (delta.reasoning or delta.reasoning_content or delta.tool_calls)
                if text or more or (choice.finish_reason and not record.events):
                    record.events.append(now)
                has_finished = has_finished or bool(choice.finish_reason)
    # Some servers send no [DONE], and end with the usage.
    if not (has_finished and (is_done or usage)):
        raise _BadReplyError("stream cut off", "it ended before its last event")
    _count(usage, record)
    return "".join(pieces)


def _count(usage: _Usage | None, record: Record) -> None:
    if usage is None or (usage.completion_tokens is None and not record.vectors):
        raise _BadReplyError("no usage", "tokens are counted from `usage`, and the reply has none")
    record.prompt_tokens = usage.prompt_tokens
    record.completion_tokens = usage.completion_tokens or 0
