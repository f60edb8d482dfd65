"""The envelope that chat and completions put round their choices, streamed or not."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from msgspec.json import encode

from gateway.api.core import logprobs
from gateway.api.core.errors import error_body
from gateway.api.core.reply import StreamEncoder
from gateway.api.dialects.openai.request import GenerationRequest, StreamOptions
from gateway.config.schema import RequestConfig
from gateway.requests.generation import Generation, TokenUsage
from gateway.scheduler.events import Delta, join_versions
from shared.errors import Failure
from shared.outputs import Finish, Output

_DONE = b"data: [DONE]\n\n"
_MARK = "<text>"

Json = dict[str, Any]


class ChoiceEncoder(StreamEncoder):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        generation: Generation,
        body: GenerationRequest,
        config: RequestConfig,
        request_id: str,
        model: str,
    ) -> None:
        self._generation = generation
        self._body = body
        self._header = {
            "id": request_id,
            "created": generation.queue_context.created_at,
            "model": model,
        }
        if body.service_tier or generation.queue_context.is_bulk:
            self._header["service_tier"] = "flex" if generation.queue_context.is_bulk else "default"
        asked = body.stream_options or StreamOptions()
        forced = config.enable_force_include_usage
        self._final_usage = forced or asked.include_usage
        self._running_usage = forced or (asked.include_usage and asked.continuous_usage_stats)
        as_ids = body.return_tokens_as_token_ids
        as_ids = config.return_tokens_as_token_ids if as_ids is None else as_ids
        self._token_name = logprobs.token_id if as_ids else logprobs.token_text
        self._tokens_sent: dict[int, int] = {}  # by choice
        self._has_plain_events = not (self._running_usage or body.return_token_ids)
        self._text_frames: dict[int, tuple[bytes, bytes]] = {}
        self._cached_tokens = 0
        self._reasoning_tokens: dict[int, int] = {}
        self._versions: dict[int, list[tuple[str, int]]] = {}

    @abstractmethod
    def content(self, index: int, output: Output, is_first: bool) -> Json:
        """The fields of a choice that are the dialect's own."""

    def beside_choices(self, first: Output) -> Json:
        """Top-level fields of the whole reply, or of the chunk with the first choice's start."""
        return {}

    def finish_reason(self, finish: Finish) -> str:
        return finish.reason

    def whole(self, deltas: list[Delta]) -> bytes:
        choices = [self._choice(delta) for delta in deltas]
        reply = {**self._header, "object": self.whole_object, "choices": choices}
        return encode({**reply, "usage": self._usage(), **self.beside_choices(deltas[0].output)})

    def chunks(self, deltas: list[Delta]) -> bytes:
        if self._generation.is_buffered:
            choices = [self._choice(delta) for delta in deltas]
            usage = {"usage": self._usage()} if self._running_usage else {}
            return self.event(choices, usage | self.beside_choices(deltas[0].output))
        events = []
        for delta in deltas:
            index, output = delta.index, delta.output
            if self._has_plain_events and index in self._tokens_sent and _is_only_text(output):
                self._tokens_sent[index] += len(output.token_ids)
                frame = self._text_frames.get(index) or self._make_text_frame(index)
                events.append(encode(output.text).join(frame))
                continue
            opens = index == 0 and 0 not in self._tokens_sent
            beside = self.beside_choices(output) if opens else {}
            if choice := self._choice(delta):
                events.append(self.event([choice], beside | self.running_usage(index)))
        return b"".join(events)

    def event(self, choices: list[Any], beside: Json) -> bytes:
        if self._final_usage and "usage" not in beside:
            beside = {"usage": None, **beside}
        return self._event_start + encode({"choices": choices, **beside})[1:] + b"\n\n"

    def running_usage(self, index: int) -> Json:
        """As in vLLM, a chunk's usage is that of its own choice."""
        if not self._running_usage:
            return {}
        prompt_tokens = len(self._generation.prepared_for(index).prompt_ids)
        return {"usage": _counts(prompt_tokens, self._tokens_sent.get(index, 0))}

    def closing(self) -> bytes:
        return self.event([], {"usage": self._usage()}) + _DONE if self._final_usage else _DONE

    def failure(self, failure: Failure) -> bytes:
        """No [DONE] follows, so that even a client that skips the error sees a cut stream."""
        return b"data: %b\n\n" % error_body(failure)

    def usage(self) -> TokenUsage:
        generated = sum(self._tokens_sent.values())
        reasoning = sum(self._reasoning_tokens.values())
        return TokenUsage(self._generation.prompt_tokens, self._cached_tokens, generated, reasoning)

    def _make_text_frame(self, index: int) -> tuple[bytes, bytes]:
        """Nearly all of a choice's events differ only in their text. This is what is round it."""
        marked = self._choice(Delta(index, Output(0, 0, [], _MARK)))
        before, _, after = self.event([marked], {}).rpartition(encode(_MARK))
        return self._text_frames.setdefault(index, (before, after))

    def _choice(self, delta: Delta) -> Json | None:
        """None for tokens that the client would see no trace of."""
        index, output = delta.index, delta.output
        sent = self._tokens_sent.get(index)
        self._tokens_sent[index] = (sent or 0) + len(output.token_ids)
        if sent is None and index % self._generation.choices_per_prompt == 0:
            self._cached_tokens += output.cached_tokens
        if output.reasoning_tokens:
            self._reasoning_tokens[index] = output.reasoning_tokens
        if output.versions:
            self._versions[index] = join_versions(self._versions.get(index, []) + output.versions)
        content = self.content(index, output, sent is None)
        has_news = (
            output.text or output.finish or output.logprobs or output.calls or output.reasoning
        )
        if not (has_news or sent is None or self._body.return_token_ids):
            return None
        choice = {"index": index, "logprobs": None, "finish_reason": None, **content}
        if finish := output.finish:
            choice.update(finish_reason=self.finish_reason(finish), stop_reason=finish.stop_reason)
            if runs := self._versions.get(index):
                choice["weight_versions"] = [{"version": v, "tokens": n} for v, n in runs if n]
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    @cached_property
    def _event_start(self) -> bytes:
        return b"data: " + encode({**self._header, "object": self.chunk_object})[:-1] + b","

    def _usage(self) -> Json:
        prompt, cached, generated, reasoning = self.usage()
        usage = {**_counts(prompt, generated), "prompt_tokens_details": {"cached_tokens": cached}}
        if reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage


def _is_only_text(output: Output) -> bool:
    has_more = output.finish or output.logprobs or output.calls or output.reasoning
    return not (has_more or output.reasoning_tokens or output.versions) and output.text != ""


def _counts(prompt: int, completion: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
