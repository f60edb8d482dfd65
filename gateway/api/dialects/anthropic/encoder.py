"""An answer as a message or as the events that build one, and a failure as an error."""

from typing import Any

from msgspec import Struct
from msgspec.json import encode

from gateway.api.core.chat.blocks import Block, BlockEncoder
from gateway.api.core.errors import ErrorFormat, status_of
from gateway.api.dialects.anthropic.prompt import Thinking, signature_for
from gateway.api.dialects.anthropic.tool_input import InputStream, as_object
from gateway.requests.generation import Generation
from gateway.scheduler.events import Delta
from shared.errors import TOO_LONG, Failure

PING = b'event: ping\ndata: {"type":"ping"}\n\n'

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessageEncoder(BlockEncoder):
    def __init__(
        self,
        generation: Generation,
        request_id: str,
        model: str,
        thinking: Thinking,
        stop_sequences: list[str],
        applied_edits: list[dict[str, Any]] | None,
    ) -> None:
        super().__init__(generation, shows_reasoning=thinking.is_on)
        self._generation = generation
        self._request_id = request_id
        self._model = model
        self._hides_thinking = thinking.display == "omitted"
        self._stop_sequences = stop_sequences
        self._edits = (
            {}
            if applied_edits is None
            else {"context_management": {"applied_edits": applied_edits}}
        )
        self._input = InputStream()  # of the open call

    def whole(self, deltas: list[Delta]) -> bytes:
        self.chunks(deltas)
        return encode(self._message())

    def opening(self) -> bytes:
        return _event("message_start", message=self._message())

    def closing(self) -> bytes:
        last = _event("message_delta", delta=self._stop(), usage=self._usage(), **self._edits)
        return last + _event("message_stop")

    def failure(self, failure: Failure) -> bytes:
        return ERRORS.event(ERRORS.body(failure, self._request_id))

    def _began(self, block: Block) -> bytes:
        return _event("content_block_start", index=block.index, content_block=self._shown(block))

    def _grew(self, block: Block, piece: str) -> bytes:
        if block.kind == "call":
            piece = self._input.push(piece) if block is self._blocks[-1] else ""
        if not piece or (block.kind == "reasoning" and self._hides_thinking):
            return b""
        return _delta(block, *_DELTAS[block.kind], piece)

    def _ended(self, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind == "text":
            return stop
        if block.kind == "call":
            rest, self._input = self._input.close(block.text), InputStream()
            return _delta(block, *_DELTAS["call"], rest) + stop
        return _delta(block, "signature_delta", "signature", self._shown(block)["signature"]) + stop

    def _message(self) -> dict[str, Any]:
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(self._shown, self._blocks)),
            **self._stop(),
            "usage": self._usage(),
            **self._edits,
        }

    def _shown(self, block: Block) -> dict[str, Any]:
        text = block.text
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "call":
            arguments = as_object(text)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        shown, hidden = ("", text) if self._hides_thinking else (text, "")
        return {"type": "thinking", "thinking": shown, "signature": text and signature_for(hidden)}

    def _stop(self) -> dict[str, str | None]:
        finish, reason, sequence = self._finish, None, None
        if finish and finish.reason == "length":
            prepared = self._generation.prepared_for(0)
            is_cut = prepared.max_tokens < (prepared.sampling.max_tokens or 0)
            reason = "model_context_window_exceeded" if is_cut else "max_tokens"
        elif finish and self._calls:
            reason = "tool_use"
        elif finish and finish.stop_reason in self._stop_sequences:
            reason, sequence = "stop_sequence", str(finish.stop_reason)
        elif finish:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> dict[str, Any]:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _event(name: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


def _delta(block: Block, kind: str, field: str, piece: str) -> bytes:
    return _event("content_block_delta", index=block.index, delta={"type": kind, field: piece})


class AnthropicError(Struct):
    type: str
    message: str


class AnthropicErrorBody(Struct, tag="error"):
    error: AnthropicError
    request_id: str


class AnthropicErrors(ErrorFormat):
    schema = AnthropicErrorBody

    def body(self, failure: Failure, request_id: str) -> bytes:
        status, message = status_of(failure), failure.message
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        if failure.code in TOO_LONG:  # there is no code for it, so clients look for these words
            counts = "{} tokens > {} maximum. ".format(*failure.tokens) if failure.tokens else ""
            message = f"prompt is too long: {counts}{message}"
        return encode(AnthropicErrorBody(AnthropicError(kind, message), request_id))

    def event(self, body: bytes) -> bytes:
        return b"event: error\ndata: %b\n\n" % body


ERRORS = AnthropicErrors()
