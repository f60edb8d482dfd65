"""An answer as a response, or as the numbered events that build one."""

import itertools
import time
from typing import Any

import msgspec
from msgspec.json import encode

from gateway.api.core import logprobs
from gateway.api.core.chat.blocks import Block, BlockEncoder
from gateway.api.core.chat.tools import free_text
from gateway.api.core.errors import status_of
from gateway.api.dialects.responses.request import ResponseRequest
from gateway.api.dialects.responses.tools import Callee, Toolbox
from gateway.requests.generation import ValidRequest
from gateway.requests.records.cursor import Facts
from gateway.scheduler.events import Delta
from gateway.storage.record_schema import Entry
from shared.errors import TOO_LONG, ErrorCode, Failure
from shared.outputs import Position

Json = dict[str, Any]

_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_LAST_EVENTS = {"completed": "completed", "failed": "failed"}  # any other is "incomplete"


def response_id_in(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponseHead(msgspec.Struct):
    """All of a response but its output. It is stored, so it may gain only fields with defaults."""

    settled: dict[str, msgspec.Raw]  # fields of the API's object
    callees: dict[str, Callee]
    shows_reasoning: bool
    prompt_tokens: int = 0
    ended_at: int | None = None


def head_of(
    response_id: str, model: str, body: ResponseRequest, toolbox: Toolbox, request: ValidRequest
) -> ResponseHead:
    settled = {
        "id": response_id,
        "object": "response",
        "created_at": request.queue_context.created_at,
        "model": model,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": toolbox.offered,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": body.text.format or {"type": "text"}},
        "reasoning": body.reasoning,
        "max_output_tokens": body.max_output_tokens,
        "truncation": body.truncation,
        "top_logprobs": body.top_logprobs,
        "store": body.store,
        "background": body.background,
        "metadata": body.metadata,
        "user": body.user,
        "service_tier": "flex" if request.queue_context.is_bulk else "default",
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
    }
    encoded = {name: msgspec.Raw(encode(value)) for name, value in settled.items()}
    return ResponseHead(encoded, toolbox.callees, body.include_reasoning)


class ResponseEncoder(BlockEncoder):
    def __init__(self, head: ResponseHead, facts: Facts) -> None:
        super().__init__(facts, head.shows_reasoning)
        self.failure_met: Failure | None = None
        self._key = msgspec.json.decode(head.settled["id"]).removeprefix("resp_")
        self._callees = head.callees
        self._settled = head.settled
        self._numbers = itertools.count()

    @property
    def status(self) -> str:
        if self.failure_met:
            return "cancelled" if self.failure_met.code == ErrorCode.CLIENT_LEFT else "failed"
        if self._finish:
            return "incomplete" if self._finish.reason == "length" else "completed"
        return "in_progress"

    def response(self) -> Json:
        status, ended_at = self.status, self._facts.ended_at or int(time.time())
        return {
            **self._settled,
            "status": status,
            "completed_at": ended_at if status == "completed" else None,
            "error": _error(self.failure_met) if self.failure_met and status == "failed" else None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(block, self._status_of(block)) for block in self._blocks],
            "usage": None if status == "in_progress" else self._usage(),
        }

    def whole(self, deltas: list[Delta]) -> bytes:
        self.chunks(deltas)
        return encode(self.response())

    def opening(self) -> bytes:
        response = msgspec.Raw(encode(self.response()))
        return b"".join(self._event(name, response=response) for name in ("created", "in_progress"))

    def closing(self) -> bytes:
        return self._event(_LAST_EVENTS.get(self.status, "incomplete"), response=self.response())

    def failure(self, failure: Failure) -> bytes:
        self.failure_met = failure
        return self.closing()

    def _began(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        [part], item["content"] = item["content"], []
        added = self._event("output_item.added", output_index=block.index, item=item)
        return added + self._about(block, "content_part.added", part=part)

    def _grew(self, block: Block, piece: str) -> bytes:
        if block.kind == "text":
            scores = _logprobs(self._new_logprobs)
            return self._about(block, "output_text.delta", delta=piece, logprobs=scores)
        if block.kind == "reasoning":
            return self._about(block, "reasoning_text.delta", delta=piece)
        if self._callee(block).is_custom:  # its text is known only when its JSON is whole
            return b""
        return self._about(block, "function_call_arguments.delta", delta=piece)

    def _ended(self, block: Block) -> bytes:
        item = self._item(block, "incomplete" if self.status == "incomplete" else "completed")
        if item["type"] == "function_call":
            done = {"arguments": item["arguments"], "name": item["name"]}
            events = self._about(block, "function_call_arguments.done", **done)
        elif item["type"] == "custom_tool_call":
            events = self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            events += self._about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            [part] = item["content"]
            extra: Json = {"logprobs": part["logprobs"]} if block.kind == "text" else {}
            events = self._about(block, f"{part['type']}.done", text=part["text"], **extra)
            events += self._about(block, "content_part.done", part=part)
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        kind = f"response.{name}"
        data = encode({"type": kind, **fields, "sequence_number": next(self._numbers)})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)

    def _about(self, block: Block, event: str, /, **fields: Any) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(event, item_id=self._id(block), output_index=block.index, **fields)

    def _id(self, block: Block) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _status_of(self, block: Block) -> str:
        if block is not self._blocks[-1]:
            return "completed"
        return self.status if self.status in ("in_progress", "completed") else "incomplete"

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name) or Callee(block.name)

    def _item(self, block: Block, status: str) -> Json:
        item, text = {"id": self._id(block), "status": status}, block.text
        if block.kind == "text":
            part: Json = {"type": "output_text", "text": text, "annotations": []}
            part["logprobs"] = _logprobs(block.logprobs)
            return {"type": "message", **item, "role": "assistant", "content": [part]}
        if block.kind == "reasoning":
            part = {"type": "reasoning_text", "text": text}
            return {"type": "reasoning", **item, "summary": [], "content": [part]}
        callee = self._callee(block)
        item |= {"call_id": block.call_id, "name": callee.name}
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.is_custom:
            return {"type": "custom_tool_call", **item, "input": free_text(text)}
        return {"type": "function_call", **item, "arguments": text}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }


class _WithoutEvents(ResponseEncoder):
    def _began(self, block: Block) -> bytes:
        return b""

    _ended = _began

    def _grew(self, block: Block, piece: str) -> bytes:
        return b""


def response_of(head: ResponseHead, entries: list[Entry]) -> Json:
    """As it stands after these entries of its record."""
    encoder = _WithoutEvents(head, head)
    for entry in entries:
        encoder.chunks([Delta(index, output) for index, output in entry.outputs])
        encoder.failure_met, head.ended_at = entry.failure, entry.ended_at
    return encoder.response()


def _logprobs(positions: list[Position]) -> list[Json]:
    return list(logprobs.for_chat(positions, logprobs.token_text)["content"]) if positions else []


def _error(failure: Failure) -> Json:
    """The API has few codes, so Headrace's own goes in `type`."""
    code = "rate_limit_exceeded" if status_of(failure) == 429 else "server_error"
    code = ErrorCode.CONTEXT_LENGTH_EXCEEDED if failure.code in TOO_LONG else code
    return {"code": code, "type": failure.code, "message": failure.message}
