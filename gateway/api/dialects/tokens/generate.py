"""POST /generate and /abort. They take token ids, and tell of errors by a code in a 200."""

import struct
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.body import convert_exactly, json_response, read_fields
from gateway.api.core.builder import GenerationBuilder, check_copies
from gateway.api.core.context import RequestContext
from gateway.api.core.errors import ErrorFormat, retry_headers, status_of
from gateway.api.core.options import logprob_count, refuse_disabled
from gateway.api.core.reply import Reply, Stream, StreamEncoder
from gateway.api.core.route import BYTES, JSON, Access, inference_route, route
from gateway.api.core.sampling import Count, Int32, Phrase, SamplingRequest
from gateway.requests.abortable import ABORT, AbortableGeneration, trace_name
from gateway.requests.generation import TokenUsage
from gateway.scheduler.events import Delta
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, RequestError, invalid, unsupported
from shared.outputs import IMPOSSIBLE, Output
from shared.prompts import Audio, TokenPrompt
from shared.sampling import OPTIONS

SUCCESS, FIELD_MISSING, BAD_PARAMETER, SERVER_ERROR = 0, 4001, 4002, 500


class TokenRequest(SamplingRequest, kw_only=True):
    prompt_token_ids: Annotated[list[Int32], Meta(min_length=1)]
    prompt_embeds: Any = None  # `_audio` checks it as it packs it
    stream: bool = False
    trace_id: Phrase | int | None = None
    logprobs: Count | None = None


class _CodedErrors(ErrorFormat):
    def response(self, failure: Failure, request_id: str) -> Response:
        return Response(_coded(failure), headers=retry_headers(failure), media_type=JSON)


class Trace(Struct):
    trace_id: str | int


@inference_route(
    "/generate", Access.KEY, body=(TokenRequest,), gives=(JSON, BYTES), errors=_CodedErrors()
)
async def generate(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Continue token ids."""
    served, model = context.take_model(fields)
    _require(fields, "prompt_token_ids")
    refuse_disabled(fields, served.disabled_options)
    body = convert_exactly(fields, TokenRequest)
    engine = served.dispatcher.require_engine()
    prompt = TokenPrompt(body.prompt_token_ids, _audio(body, engine))
    options = body.offline_options()
    if body.logprobs is not None:
        logprob_count("logprobs", body.logprobs, engine)
        options["logprobs"] = 0  # the reply has only their sum
    trace_id = "" if body.trace_id is None else str(body.trace_id)
    request_id = trace_id or body.request_id or context.request_id
    builder = GenerationBuilder(context, served, model, request_id, body, [prompt], body.n)
    generation = AbortableGeneration(builder.validate(options, without_defaults=OPTIONS), body.n)
    generation.trace_id = trace_id
    return (Stream if body.stream else Reply)(generation, _TokenEncoder(generation))


@route("GET", "/abort", Access.KEY, query=(Trace,), errors=_CodedErrors())
@route("POST", "/abort", Access.KEY, body=(Trace,), errors=_CodedErrors())
async def abort(context: RequestContext, request: Request) -> Response:
    """Stop the requests with a trace id."""
    is_in_query = "trace_id" in request.query_params or request.method != "POST"
    fields = dict(request.query_params) if is_in_query else await read_fields(request)
    _require(fields, "trace_id")
    tenant, trace_id, supervisor = (
        context.key.tenant,
        str(fields["trace_id"]),
        context.app.supervisor,
    )
    aborts = list(tenant.aborts_by_trace.get(trace_id, ()))
    for stop in aborts:
        stop()
    elsewhere = supervisor.held_by_predecessors(name := trace_name(tenant, trace_id))
    supervisor.tell_predecessors(ABORT, name)
    return json_response({"code": SUCCESS, "msg": "success", "aborted": len(aborts) + elsewhere})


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


class _TokenEncoder(StreamEncoder):
    def __init__(self, generation: AbortableGeneration) -> None:
        self._generation = generation
        self._choices = [_Choice() for _ in range(generation.choice_count)]
        self._cached_tokens = 0

    def whole(self, deltas: list[Delta]) -> bytes:
        self._cached_tokens = deltas[0].output.cached_tokens
        for delta in deltas:
            self._choices[delta.index].add(delta.output)
        return self._body([choice.token_ids for choice in self._choices])

    def chunks(self, deltas: list[Delta]) -> bytes:
        frames = []
        for delta, following in zip(deltas, [*deltas[1:], None], strict=True):
            self._choices[delta.index].add(delta.output)
            if following is None or following.index <= delta.index:  # a round ends
                newest = [c.token_ids[-1] if c.token_ids else None for c in self._choices]
                frames.append(self._body(newest) + b"\0")
        return b"".join(frames)

    def failure(self, failure: Failure) -> bytes:
        return _coded(failure) + b"\0"

    def usage(self) -> TokenUsage:
        generated = sum(len(choice.token_ids) for choice in self._choices)
        return TokenUsage(self._generation.prompt_tokens, self._cached_tokens, generated)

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
