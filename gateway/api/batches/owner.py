"""Sends a batch's rows through the routes that live requests take, under the owner's key."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

from gateway.api.body import decode_fields
from gateway.api.caller import TASKS, Caller
from gateway.api.errors import error_body, status_of
from gateway.api.reply import JSON, Endpoint, Reply, Stream
from gateway.batches.records import Batch
from shared.errors import ErrorCode, Failure, RequestError, invalid, unsupported


class KeyOwner:
    def __init__(self, caller: Caller, routes: Mapping[str, Endpoint]) -> None:
        self.tenant = caller.key.tenant
        self._caller = replace(caller, key=replace(caller.key, is_bulk=True))
        self._routes = routes
        self._services = caller.models

    def models(self) -> list[str]:
        return list(self._services)

    def model_for(self, asked: Any) -> str | None:
        try:
            service, name = self._caller.resolve(asked, for_chat=True)
        except RequestError:
            return None
        return name if name in self._services else service.name

    def defaults_for(self, url: str, first: str) -> list[str]:
        if not all(service.is_settled for service in self._services.values()):
            return self.models()
        caller = replace(self._caller, default_models=self._in_order(first, self._services))
        return list(filter(None, [caller.default_for(TASKS.get(url, "completion"))]))

    def slots(self, models: Iterable[str]) -> dict[str, int]:
        services = map(self._services.__getitem__, models)
        return {service.name: service.dispatcher.backlog.slots for service in services}

    async def decode(self, url: str, body: bytes, batch: Batch, request_id: str) -> Reply:
        if (endpoint := self._routes.get(url)) is None:
            message = f"A row's `url` is one of {', '.join(self._routes)}, not {url[:200]!r}."
            raise RequestError(ErrorCode.ROUTE_NOT_FOUND, message, "url")
        fields = decode_fields(body)
        if "queue_timeout" in fields:
            message = "A row has no `queue_timeout`: it waits until the batch's window ends."
            raise unsupported("queue_timeout", message)
        defaults = () if fields.get("model") else self._in_order(batch.default_model, batch.models)
        caller = replace(self._caller, request_id=request_id, default_models=defaults)
        reply = await endpoint(caller, fields)
        if isinstance(reply, Stream):
            raise invalid("stream", "A row of a batch cannot have `stream: true`.")
        if reply.content_type != JSON:
            raise invalid("encoding_format", "In a batch, `encoding_format` is float or base64.")
        return reply

    def refusal(self, failure: Failure) -> tuple[int, bytes]:
        return status_of(failure), error_body(failure)

    def _in_order(self, first: str, names: Container[str]) -> list[str]:
        return [name for name in (first, *self._services) if name in names]
