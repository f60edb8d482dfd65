"""The envelope that chat and completions put round their choices, streamed or not."""

import secrets
import time
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from msgspec.json import encode

from gateway.api.errors import error_body
from gateway.queue.events import Delta, Finished
from gateway.queue.generation import Generation
from shared.errors import Failure
from shared.wire import Finish

_DONE = b"data: [DONE]\n\n"


class ChoiceEncoder(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, model: str, include_usage: bool) -> None:
        self._generation = generation
        self._include_usage = include_usage
        self._header = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def whole_choice(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def chunk_choice(self, text: str) -> dict[str, Any]: ...

    def whole(self, events: list[Delta | Finished]) -> bytes:
        choices = [
            _choice(index, self.whole_choice(text), finish)
            for index, (text, finish) in sorted(_by_choice(events).items())
        ]
        return encode(
            {
                **self._header,
                "object": self.whole_object,
                "choices": choices,
                "usage": self._usage(),
            }
        )

    def opening(self) -> bytes:
        return b""

    def chunks(self, events: list[Delta | Finished]) -> bytes:
        """One event per choice, so a server that falls behind sends fewer and larger ones."""
        return b"".join(
            self.chunk(index, self.chunk_choice(text), finish)
            for index, (text, finish) in _by_choice(events).items()
        )

    def chunk(self, index: int, content: dict[str, Any], finish: Finish | None = None) -> bytes:
        return b"%b%b]}\n\n" % (self._chunk_start, encode(_choice(index, content, finish)))

    def closing(self) -> bytes:
        if not self._include_usage:
            return _DONE
        last = {**self._header, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return b"data: %b\n\n%b" % (encode(last), _DONE)

    def failure(self, failure: Failure) -> bytes:
        """No [DONE] follows, so that even a client that skips the error sees a cut stream."""
        return b"data: %b\n\n" % error_body(failure)

    @cached_property
    def _chunk_start(self) -> bytes:
        header: dict[str, Any] = {**self._header, "object": self.chunk_object}
        if self._include_usage:
            header["usage"] = None
        return b"data: " + encode({**header, "choices": []}).removesuffix(b"]}")

    def _usage(self) -> dict[str, int]:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


def _by_choice(events: list[Delta | Finished]) -> dict[int, tuple[str, Finish | None]]:
    choices: dict[int, tuple[str, Finish | None]] = {}
    for event in events:
        text, _ = choices.get(event.index, ("", None))
        if isinstance(event, Delta):
            choices[event.index] = (text + event.text, None)
        else:
            choices[event.index] = (text, event.finish)
    return choices


def _choice(index: int, content: dict[str, Any], finish: Finish | None) -> dict[str, Any]:
    choice = {"index": index, **content, "logprobs": None, "finish_reason": None}
    if finish:
        choice.update(finish_reason=finish.reason, stop_reason=finish.stop_reason)
    return choice
