"""Why a request or a start can fail. The front maps each code to HTTP."""

import logging
from enum import StrEnum
from typing import Self

from msgspec import Struct

from shared.logs import about


class ErrorCode(StrEnum):
    INVALID_REQUEST = "invalid_request"
    MISSING_FIELD = "missing_field"
    UNSUPPORTED_OPTION = "unsupported_option"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    PROMPT_TOO_LONG = "prompt_too_long"
    INVALID_API_KEY = "invalid_api_key"
    FORBIDDEN = "forbidden"
    MODEL_NOT_FOUND = "model_not_found"
    ROUTE_NOT_FOUND = "route_not_found"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    IDEMPOTENCY_CONFLICT = "idempotency_conflict"
    CONFLICT = "conflict"
    STREAM_GONE = "stream_gone"
    REQUEST_TIMEOUT = "request_timeout"
    BODY_TOO_LARGE = "body_too_large"
    UNSUPPORTED_ENCODING = "unsupported_encoding"
    POISON_REQUEST = "poison_request"
    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded"
    INSUFFICIENT_QUOTA = "insufficient_quota"
    CLIENT_LEFT = "client_left"
    INTERNAL_ERROR = "internal_error"
    ENGINE_ERROR = "engine_error"
    RELOAD_FAILED = "reload_failed"
    RESTART_FAILED = "restart_failed"
    WEIGHTS_CHANGED = "weights_changed"
    WEIGHTS_STALE = "weights_stale"
    ENGINE_STALLED = "engine_stalled"
    ENGINE_LOST = "engine_lost"
    FRONT_LOST = "front_lost"
    MODEL_LOADING = "model_loading"
    SHUTTING_DOWN = "shutting_down"
    STORAGE_FULL = "storage_full"
    STORAGE_UNAVAILABLE = "storage_unavailable"
    STORAGE_DAMAGED = "storage_damaged"


TOO_LONG = ErrorCode.CONTEXT_LENGTH_EXCEEDED, ErrorCode.PROMPT_TOO_LONG


class Failure(Struct, array_like=True, frozen=True):
    code: ErrorCode
    message: str
    param: str | None = None
    retry_after: int | None = None  # seconds, where they are known
    tokens: tuple[int, int] | None = None  # of a prompt that is too long: its need, and the limit


INTERNAL_FAULT = Failure(ErrorCode.INTERNAL_ERROR, "The server met a fault.")


class RequestError(Exception):
    """Ends one request, and nothing else."""

    def __init__(self, code: ErrorCode, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(code, message, param)

    @classmethod
    def of(cls, failure: Failure) -> Self:
        error = cls(failure.code, failure.message)
        error.failure = failure
        return error


def invalid(param: str | None, message: str) -> RequestError:
    return RequestError(ErrorCode.INVALID_REQUEST, message, param)


def unsupported(param: str, message: str) -> RequestError:
    return RequestError(ErrorCode.UNSUPPORTED_OPTION, message, param)


class StartError(Exception):
    """The server cannot start. The message is one line, written for the operator."""


def failure_of(
    error: BaseException,
    log: logging.Logger | None,
    request_id: str = "",
    fault: Failure = INTERNAL_FAULT,
) -> Failure:
    """What a client is told of an exception. One that is no refusal is logged, and is `fault`."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RequestError):
        return error.failure
    if log:
        log.error("%s", fault.message.rstrip("."), exc_info=error, extra=about(request_id))
    return fault
