"""Holds a request until this front has seen its model loaded, and so knows what it can do.

From then on, requests wait as jobs in the model's queue, whether it is loaded or not.
"""

import asyncio
import math
import time
from typing import Any

from starlette.requests import Request

from gateway.api.core.connection import OnDisconnect
from gateway.api.core.context import RequestContext
from gateway.api.core.reply import CLIENT_LEFT
from gateway.api.core.route import InferenceRoute
from gateway.models.served_model import ServedModel
from shared.errors import ErrorCode, RequestError

POLL_SECONDS = 0.05


async def until_model_is_known(request: Request, fields: dict[str, Any]) -> None:
    """A request that names no model may have to see several, to find one for its task."""
    context: RequestContext = request.scope["context"]
    seen = set()
    while (served := _wanted(request, fields.get("model"))) and served not in seen:
        seen.add(served)
        if served.dispatcher.is_on_standby and fields.get("stream") is True:
            request.scope["begin_stream_early"]()
        if served.replicas.is_awaited:
            waiting = asyncio.create_task(_wait(context, served, fields))
            try:
                with OnDisconnect(request.receive, waiting.cancel):
                    await asyncio.wait([waiting])
            finally:
                waiting.cancel()
            if waiting.cancelled():
                raise RequestError.of(CLIENT_LEFT)
            waiting.result()


def _wanted(request: Request, name: Any) -> ServedModel | None:
    context: RequestContext = request.scope["context"]
    if name in (None, "") and isinstance(request.scope["route"], InferenceRoute):
        name = context.default_for(context.task)
    try:
        return context.resolve(name, for_chat=True)[0]
    except RequestError:  # the handler says so
        return None


async def _wait(context: RequestContext, served: ServedModel, fields: dict[str, Any]) -> None:
    dispatcher, queue = served.dispatcher, served.config.queue
    if served.early_requests >= queue.max_num_queued_reqs:
        context.key.tenant.note_refusal()
        message = "Too many requests wait for this model to load. Try again later."
        raise RequestError(ErrorCode.QUEUE_FULL, message)
    asked = fields.get("queue_timeout")
    patience = asked if isinstance(asked, int | float) and asked > 0 else math.inf
    is_bulk, started = context.is_bulk(fields.get("service_tier") == "flex"), time.monotonic()
    served.early_requests += 1
    try:
        while served.replicas.is_awaited and not dispatcher.is_closing:
            waited = time.monotonic() - started
            is_late = waited >= queue.resume_timeout and not dispatcher.is_on_standby
            if is_late or context.app.supervisor.is_released:
                return
            if waited >= patience:
                message = f"The model did not load within the `queue_timeout` of {patience:g} s."
                raise RequestError(ErrorCode.QUEUE_TIMEOUT, message)
            if dispatcher.is_on_standby and (obstacle := context.key.tenant.obstacle()):
                raise RequestError.of(obstacle)  # or a key with no budget could make models swap
            served.ask_for_load(is_bulk)
            await asyncio.sleep(POLL_SECONDS)
    finally:
        served.early_requests -= 1
