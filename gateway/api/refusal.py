"""Answers a failure in the dialect of the route that was asked for."""

from starlette.responses import Response
from starlette.types import Scope

from gateway.api.anthropic import errors as anthropic
from gateway.api.errors import error_response, failure_response
from shared.errors import Failure


def speaks_anthropic(path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def refusal(scope: Scope, failure: Failure) -> Response:
    if speaks_anthropic(scope["path"]):
        return failure_response(failure, anthropic.error_body(failure, scope["request_id"]))
    return error_response(failure)
