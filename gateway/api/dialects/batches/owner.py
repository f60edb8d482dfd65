"""Sends a batch's rows through the routes that live requests take, under the owner's key."""

import time
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

from gateway.api.core.body import decode_fields
from gateway.api.core.context import AppState, RequestContext
from gateway.api.core.errors import error_body, status_of
from gateway.api.core.reply import Reply, Stream
from gateway.keys.keyring import Key
from gateway.models.served_model import ServedModel
from gateway.storage.schema import Batch
from shared.errors import ErrorCode, Failure, RequestError, invalid, unsupported


class KeyOwners:
    def __init__(self, app: AppState) -> None:
        self._app = app
        self.count, self.was_revoked = app.keyring.count, app.keyring.was_revoked

    def find(self, owner: str) -> "KeyOwner | None":
        key = self._app.keyring.of_owner(owner)
        return KeyOwner(self._app, key) if key else None


class KeyOwner:
    def __init__(self, app: AppState, key: Key) -> None:
        self.tenant = key.tenant
        self._context = RequestContext(app, key, "", is_batch_row=True)
        self._routes = app.inference_routes
        self._unlimited = RequestContext(app, app.keyring.anonymous, "")

    @property
    def _by_name(self) -> dict[str, ServedModel]:
        """Every model. Adapters come and go."""
        return self._unlimited.models

    def models(self) -> list[str]:
        return list(self._context.models)

    def model_for(self, asked: Any) -> str | None:
        try:
            served, name = self._context.resolve(asked, for_chat=True)
        except RequestError:
            return None
        return name if name in self._by_name else served.name

    def defaults_for(self, url: str, first: str) -> list[str]:
        if not all(served.is_settled for served in self._context.visible_models):
            return self.models()
        context = replace(self._context, default_models=self._in_order(first, self.models()))
        task = self._routes[url].task if url in self._routes else context.task
        return list(filter(None, [context.default_for(task)]))

    def slots(self, models: Iterable[str]) -> dict[str, int]:
        served_models = filter(None, map(self._by_name.get, models))
        return {served.name: served.dispatcher.admission.slots for served in served_models}

    async def decode(self, url: str, body: bytes, batch: Batch, request_id: str) -> Reply:
        if (route := self._routes.get(url)) is None:
            message = f"A row's `url` is one of {', '.join(self._routes)}, not {url[:200]!r}."
            raise RequestError(ErrorCode.ROUTE_NOT_FOUND, message, "url")
        fields = decode_fields(body)
        if "queue_timeout" in fields:
            message = "A row has no `queue_timeout`: it waits until the batch's window ends."
            raise unsupported("queue_timeout", message)
        if fields.get("model") in batch.models and fields["model"] not in self._by_name:
            message = f"It waits for the adapter {fields['model']!r}, which has been unloaded."
            raise RequestError(ErrorCode.ENGINE_LOST, message)
        defaults = () if fields.get("model") else self._in_order(batch.default_model, batch.models)
        context = replace(
            self._context,
            request_id=request_id,
            task=route.task,
            default_models=defaults,
            created_at=int(time.time()),
        )
        reply = await route.handler(context, fields)
        if isinstance(reply, Stream):
            raise invalid("stream", "A row of a batch cannot have `stream: true`.")
        if reply.content_type != Reply.content_type:
            raise invalid("encoding_format", "In a batch, `encoding_format` is float or base64.")
        reply.generation.counts_at_exit = False
        return reply

    def refusal(self, failure: Failure) -> tuple[int, bytes]:
        return status_of(failure), error_body(failure)

    def _in_order(self, first: str, names: Container[str]) -> list[str]:
        return [name for name in (first, *self._by_name) if name in names]
