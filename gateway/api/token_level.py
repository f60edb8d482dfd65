"""POST /generate and /abort. They take token ids, and tell of errors by a code in a 200."""

import struct
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.body import convert_exactly, read_fields
from gateway.api.caller import Caller
from gateway.api.errors import retry_headers, status_of
from gateway.api.openai.request import Count, Int32, Phrase, SamplingRequest
from gateway.api.openai.ruled_out import refuse_disabled
from gateway.api.options import logprob_count
from gateway.api.order import Order, check_copies
from gateway.api.reply import Reply, Stream
from gateway.queue.events import Delta
from gateway.queue.traced import Traced
from gateway.queue.usage import Usage
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, RequestError, invalid, unsupported
from shared.outputs import IMPOSSIBLE, Output
from shared.prompts import Audio, TokenPrompt

PATHS = frozenset({"/generate", "/abort"})
DEFAULT_MAX_TOKENS = 16  # vLLM's
SUCCESS, FIELD_MISSING, BAD_PARAMETER, SERVER_ERROR = 0, 4001, 4002, 500


class TokenRequest(SamplingRequest, kw_only=True):
    prompt_token_ids: Annotated[list[Int32], Meta(min_length=1)]
    prompt_embeds: Any = None  # `_audio` checks it as it packs it
    stream: bool = False
    trace_id: Phrase | int | None = None
    logprobs: Count | None = None


async def generate(caller: Caller, fields: dict[str, Any]) -> Reply:
    service, model = caller.resolve_for("completion", fields.pop("model", None))
    _require(fields, "prompt_token_ids")
    refuse_disabled(fields, service.settings.disabled_options)
    body = convert_exactly(fields, TokenRequest)
    engine = service.dispatcher.require_engine()
    prompt = TokenPrompt(body.prompt_token_ids, _audio(body, engine))
    options = token_level_options(body)
    if body.logprobs is not None:
        logprob_count("logprobs", body.logprobs, engine)
        options["logprobs"] = 0  # the reply has only their sum
    trace_id = "" if body.trace_id is None else str(body.trace_id)
    request_id = trace_id or body.request_id or caller.request_id
    order = Order(caller, service, model, request_id, body, [prompt], body.n)
    generation = order.generation(Traced, options, body.stream)
    generation.trace_id = trace_id
    return (Stream if body.stream else Reply)(generation, _Encoder(generation))


async def abort(caller: Caller, request: Request) -> Response:
    is_in_query = "trace_id" in request.query_params or request.method != "POST"
    fields = dict(request.query_params) if is_in_query else await read_fields(request)
    _require(fields, "trace_id")
    aborts = list(caller.key.tenant.traces.get(str(fields["trace_id"]), ()))
    for stop in aborts:
        stop()
    body = encode({"code": SUCCESS, "msg": "success", "aborted": len(aborts)})
    return Response(body, media_type="application/json")


def token_level_options(body: SamplingRequest) -> dict[str, Any]:
    """As vLLM's offline engine has it, an answer ends where the context does."""
    options = {"max_tokens": max(DEFAULT_MAX_TOKENS, body.min_tokens or 0), **body.options()}
    if options["max_tokens"] == 0:
        raise invalid("max_tokens", "`max_tokens` must be at least 1.")
    return options | {"stops_at_context": True}


def refusal(failure: Failure) -> Response:
    return Response(_coded(failure), headers=retry_headers(failure), media_type="application/json")


def _coded(failure: Failure) -> bytes:
    status = status_of(failure)
    code = SERVER_ERROR if status >= 500 or status == 429 else BAD_PARAMETER
    if failure.code == ErrorCode.MISSING_FIELD:
        code = FIELD_MISSING
    return encode({"code": code, "msg": failure.message, "text": ""})


def _require(fields: dict[str, Any], name: str) -> None:
    if name not in fields:
        raise RequestError(ErrorCode.MISSING_FIELD, f"`{name}` is required.", name)


def _audio(body: TokenRequest, engine: Capabilities) -> Audio | None:
    name, rows = "prompt_embeds", body.prompt_embeds
    if rows is None or rows == []:
        return None
    if "audio" not in engine.options:
        raise unsupported(
            name,
            f"This model on the {engine.engine} engine takes no `{name}`. They need an audio "
            "model on the vllm engine, with --enable-mm-embeds.",
        )
    if not (isinstance(rows, list) and isinstance(rows[0], list) and rows[0]):
        raise invalid(name, f"`{name}` must be a list of rows of numbers, one for each frame.")
    pack = struct.Struct(f"<{len(rows[0])}f").pack
    try:
        data = b"".join([pack(*row) for row in rows])
    except (struct.error, TypeError):
        raise invalid(name, f"Each row of `{name}` must be {len(rows[0])} numbers.") from None
    except OverflowError:
        raise invalid(name, f"`{name}` has a number that is not finite in float32.") from None
    check_copies(name, len(data), body.n)
    return Audio(data, len(rows[0]))


@dataclass(slots=True)
class _Choice:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str = "false"
    logprob: float = 0.0
    is_finite: bool = True

    def add(self, output: Output) -> None:
        self.text += output.text
        self.token_ids += output.token_ids
        for place in output.logprobs or ():
            self.logprob += place.chosen.logprob or 0
            self.is_finite &= place.chosen.logprob != IMPOSSIBLE
        if output.finish:
            self.finish_reason = output.finish.reason


class _Encoder:
    def __init__(self, generation: Traced) -> None:
        self._generation = generation
        self._choices = [_Choice() for _ in range(generation.choice_count)]
        self._cached_tokens = 0

    def whole(self, deltas: list[Delta]) -> bytes:
        self._cached_tokens = deltas[0].output.cached_tokens
        for delta in deltas:
            self._choices[delta.index].add(delta.output)
        return self._body([choice.token_ids for choice in self._choices])

    def opening(self) -> bytes:
        return b""

    def chunks(self, deltas: list[Delta]) -> bytes:
        frames = []
        for delta, following in zip(deltas, [*deltas[1:], None], strict=True):
            self._choices[delta.index].add(delta.output)
            if following is None or following.index <= delta.index:  # a round ends
                newest = [c.token_ids[-1] if c.token_ids else None for c in self._choices]
                frames.append(self._body(newest) + b"\0")
        return b"".join(frames)

    def closing(self) -> bytes:
        return b""

    def failure(self, failure: Failure) -> bytes:
        return _coded(failure) + b"\0"

    def usage(self) -> Usage:
        generated = sum(len(choice.token_ids) for choice in self._choices)
        return Usage(self._generation.prompt_tokens, self._cached_tokens, generated)

    def _body(self, token_ids: list[Any]) -> bytes:
        choices = self._choices
        return encode(
            {
                "code": SUCCESS,
                "msg": "success",
                "text": [choice.text for choice in choices],
                "token_ids": token_ids,
                "finish_reason": [choice.finish_reason for choice in choices],
                "cumulative_logprob": [c.logprob if c.is_finite else 0.0 for c in choices],
                "num_prompt_tokens": [self._generation.prompt_tokens] * len(choices),
                "num_generated_tokens": [len(choice.token_ids) for choice in choices],
            }
        )
