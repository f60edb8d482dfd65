"""A failure in Anthropic's shape."""

from msgspec import Struct
from msgspec.json import encode

from gateway.api.errors import status_of
from shared.errors import ErrorCode, Failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_TOO_LONG = (ErrorCode.CONTEXT_LENGTH_EXCEEDED, ErrorCode.PROMPT_TOO_LONG)


class AnthropicError(Struct):
    type: str
    message: str


class AnthropicErrorBody(Struct, tag="error"):
    error: AnthropicError
    request_id: str


def error_body(failure: Failure, request_id: str) -> bytes:
    status, message = status_of(failure), failure.message
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    if failure.code in _TOO_LONG:  # there is no code for it, so clients look for these words
        message = f"prompt is too long: {message}"
    return encode(AnthropicErrorBody(AnthropicError(kind, message), request_id))
