"""Reads recorded traffic: request bodies, the rows of a batch, or ShareGPT conversations."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from bench.errors import BenchError

Body = dict[str, Any]

PATHS = {"chat": "/chat/completions", "completion": "/completions", "embedding": "/embeddings"}
LARGEST_FILE_BYTES = 2**30
CHARS_PER_TOKEN = 4

_ROUTE_BY_FIELD = {"messages": "chat", "prompt": "completion", "input": "embedding"}
_ASKERS = {"system": "system", "human": "user", "user": "user"}
_ANSWERERS = {"gpt", "chatgpt", "assistant", "bard", "bing", "function_call", "observation"}


class _Saying(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str


def recorded_conversations(file: Path, ignore_eos: bool) -> list[tuple[str, list[Body]]]:
    """Each is a path and its turns."""
    conversations = []
    for place, record in _records(file):
        try:
            path, turns = _conversation(record, ignore_eos)
        except ValueError as error:
            raise BenchError(f"{file}, {place}: {error}") from None
        if turns:
            conversations.append((path, turns))
    if not conversations:
        raise BenchError(f"{file} has no requests")
    return conversations


def _records(file: Path) -> Iterator[tuple[str, Any]]:
    if file.stat().st_size > LARGEST_FILE_BYTES:
        raise BenchError(f"{file} is larger than {LARGEST_FILE_BYTES:,} bytes")
    place = "its text"
    try:
        text = file.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("["):
            for number, record in enumerate(msgspec.json.decode(text), 1):
                yield f"entry {number}", record
            return
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield (place := f"line {number}"), msgspec.json.decode(line)
    except UnicodeDecodeError:
        raise BenchError(f"{file} is not in UTF-8; save it again in that encoding") from None
    except (msgspec.DecodeError, RecursionError) as error:
        forms = "it must be a JSON array, or have one whole object on each line"
        raise BenchError(f"{file}, {place}: {error}; {forms}") from None


def _conversation(record: Any, ignore_eos: bool) -> tuple[str, list[Body]]:
    record = msgspec.convert(record, Body)
    if "conversations" in record:
        sayings = msgspec.convert(record["conversations"], list[_Saying])
        return PATHS["chat"], list(_turns(sayings, ignore_eos))
    body = msgspec.convert(record.get("body", record), Body)
    routes = [route for name, route in _ROUTE_BY_FIELD.items() if name in body]
    if not routes:
        raise ValueError("it has no `messages`, `prompt`, `input` or `conversations`")
    if not str(record.get("url", PATHS[routes[0]])).endswith(PATHS[routes[0]]):
        raise ValueError("only chats, completions and embeddings can be replayed")
    return PATHS[routes[0]], [body]


def _turns(sayings: list[_Saying], ignore_eos: bool) -> Iterator[Body]:
    """The model gives its own answers, of about the recorded length."""
    asked: list[Body] = []
    for saying in sayings:
        speaker = saying.speaker.strip().lower()
        if speaker in _ASKERS:
            asked.append({"role": _ASKERS[speaker], "content": saying.value})
        elif speaker not in _ANSWERERS:
            raise ValueError(f"`from` must be system, human or gpt, not {saying.speaker[:40]!r}")
        elif asked and asked[-1]["role"] == "user":
            length = max(1, len(saying.value) // CHARS_PER_TOKEN)
            exact = {"ignore_eos": True} if ignore_eos else {}
            yield {"messages": asked, "max_tokens": length, "temperature": 0, **exact}
            asked = []
