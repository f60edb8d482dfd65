"""The one place where a failure becomes an HTTP status and an OpenAI error body."""

import msgspec
from starlette.responses import Response

from shared.errors import ErrorCode, Failure

_STATUS = {
    ErrorCode.INVALID_REQUEST: 400,
    ErrorCode.MISSING_FIELD: 400,
    ErrorCode.UNSUPPORTED_OPTION: 400,
    ErrorCode.CONTEXT_LENGTH_EXCEEDED: 400,
    ErrorCode.PROMPT_TOO_LONG: 400,
    ErrorCode.INVALID_API_KEY: 401,
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.MODEL_NOT_FOUND: 404,
    ErrorCode.ROUTE_NOT_FOUND: 404,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.METHOD_NOT_ALLOWED: 405,
    ErrorCode.REQUEST_TIMEOUT: 408,
    ErrorCode.IDEMPOTENCY_CONFLICT: 409,
    ErrorCode.CONFLICT: 409,
    ErrorCode.STREAM_GONE: 410,
    ErrorCode.BODY_TOO_LARGE: 413,
    ErrorCode.UNSUPPORTED_ENCODING: 415,
    ErrorCode.POISON_REQUEST: 422,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.QUEUE_TIMEOUT: 429,
    ErrorCode.RATE_LIMIT_EXCEEDED: 429,
    ErrorCode.INSUFFICIENT_QUOTA: 429,
    ErrorCode.CLIENT_LEFT: 499,
    ErrorCode.INTERNAL_ERROR: 500,
    ErrorCode.ENGINE_ERROR: 500,
    ErrorCode.RELOAD_FAILED: 500,
    ErrorCode.RESTART_FAILED: 500,
    ErrorCode.STORAGE_DAMAGED: 500,
    ErrorCode.WEIGHTS_CHANGED: 503,
    ErrorCode.WEIGHTS_STALE: 503,
    ErrorCode.ENGINE_STALLED: 503,
    ErrorCode.ENGINE_LOST: 503,
    ErrorCode.FRONT_LOST: 503,
    ErrorCode.MODEL_LOADING: 503,
    ErrorCode.SHUTTING_DOWN: 503,
    ErrorCode.STORAGE_UNAVAILABLE: 503,
    ErrorCode.STORAGE_FULL: 507,
}
_RETRY_AFTER_SECONDS = {429: 1, 503: 5}


class Error(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: ErrorCode


def status_of(failure: Failure) -> int:
    return _STATUS[failure.code]


def error_body(failure: Failure, **beside: object) -> bytes:
    status = status_of(failure)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    kind = failure.code if failure.code == ErrorCode.INSUFFICIENT_QUOTA else kind
    error = Error(failure.message, kind, failure.param, failure.code)
    return msgspec.json.encode({"error": error, **beside})


def retry_headers(failure: Failure) -> dict[str, str]:
    seconds = _RETRY_AFTER_SECONDS.get(status_of(failure))
    return {"retry-after": str(failure.retry_after or seconds)} if seconds else {}


class ErrorBody(msgspec.Struct):
    error: Error


class ErrorFormat:
    """OpenAI's. A dialect that has errors of its own overrides parts of it."""

    schema: type[msgspec.Struct] = ErrorBody

    def body(self, failure: Failure, request_id: str) -> bytes:
        return error_body(failure)

    def event(self, body: bytes) -> bytes:
        """For a stream whose headers have been sent."""
        return b"data: %b\n\n" % body

    def refusal(self, failure: Failure, request_id: str) -> Response:
        return error_response(failure, self.body(failure, request_id))

    def response(self, failure: Failure, request_id: str) -> Response:
        """For a failure inside the handler."""
        return self.refusal(failure, request_id)


def error_response(failure: Failure, body: bytes) -> Response:
    status = status_of(failure)
    response = Response(body, status, retry_headers(failure), media_type="application/json")
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    elif status == 415:
        response.headers["accept-encoding"] = "identity"
    elif failure.code == ErrorCode.INSUFFICIENT_QUOTA:
        response.headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's clients obey it
    return response
