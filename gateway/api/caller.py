"""The server as one request may see it: through its key."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.api.idempotency.store import AnswerStore
from gateway.api.keyring import Key, Keyring
from gateway.api.service import Service
from gateway.queue.tenant import Claim, Tenant
from gateway.queue.timeline import Observer
from shared.errors import ErrorCode, RequestError, invalid, unsupported

MAX_NAME_LENGTH = 1024

_ROUTES = {
    "completion": "/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /generate",
    "embed": "/v1/embeddings",
    "classify": "/classify",
    "score": "/score, /rerank, /v1/score, /v1/rerank, /v2/rerank",
}
TASKS = {path: task for task, paths in _ROUTES.items() for path in paths.split(", ")}


@dataclass(slots=True)
class Caller:
    services: list[Service]
    keyring: Keyring
    key: Key
    request_id: str
    keep_alive_seconds: float
    answers: AnswerStore | None = None  # a batch's rows have their own files
    observer: Observer | None = None
    default_models: Sequence[str] = ()  # those that a row of a batch may get if it names none
    retry_key: str = ""  # under which `answers` records this request's reply

    @property
    def models(self) -> dict[str, Service]:
        """By each name that this key may use. A model's names go together; an adapter's do not."""
        models, allowed = {}, self.key.models
        for service in self.services:
            if allowed is None or not allowed.isdisjoint(service.settings.names):
                models.update(dict.fromkeys(service.settings.names, service))
            adapters = [a for a in service.settings.adapters if allowed is None or a in allowed]
            models.update(dict.fromkeys(adapters, service))
        return models

    @property
    def visible_services(self) -> list[Service]:
        return list(dict.fromkeys(self.models.values()))

    @property
    def visible_tenants(self) -> list[Tenant]:
        return [key.tenant for key in (self.keyring.keys if self.key.is_admin else [self.key])]

    def resolve(self, name: Any, *, for_chat: bool = False) -> tuple[Service, str]:
        """The model, and the name to answer under. A request that gives none gets the first."""
        if not isinstance(name, str | None) or len(name or "") > MAX_NAME_LENGTH:
            raise invalid("model", f"`model` must be a name of up to {MAX_NAME_LENGTH} characters.")
        models = self.models
        name = name or next(iter(models))
        if service := models.get(name) or (for_chat and self._with_profiles(name)):
            return service, name
        served = ", ".join(map(repr, models))
        message = f"The model {name[:200]!r} does not exist. This server has {served}."
        raise RequestError(ErrorCode.MODEL_NOT_FOUND, message, "model")

    def resolve_for(self, task: str, name: Any, *, for_chat: bool = False) -> tuple[Service, str]:
        if name in (None, ""):
            name = self.default_for(task)
        service, name = self.resolve(name, for_chat=for_chat)
        if service.dispatcher.capabilities and not service.can(task):
            routes = ", ".join(route for known, route in _ROUTES.items() if service.can(known))
            message = f"This `model`, {name[:200]!r}, cannot serve this route. It serves {routes}."
            raise unsupported("model", message)
        return service, name

    def claim(
        self, is_flex: bool = False, priority: int = 0, queue_timeout: float | None = None
    ) -> Claim:
        tenant, is_bulk = self.key.tenant, self.key.is_bulk or is_flex
        return Claim(tenant, is_bulk, priority, queue_timeout, self.request_id, self.observer)

    def cache_salt(self, asked: str | None) -> str | None:
        """Without one for each key, `cached_tokens` would reveal what other keys have sent."""
        if self.keyring.is_empty:
            return asked
        return hashlib.sha256(f"{self.key.tenant.name}\0{asked or ''}".encode()).hexdigest()

    def default_for(self, task: str) -> str | None:
        """The first that is made for the task, or else that can do it."""
        models = self.models
        if self.default_models:
            models = {name: models[name] for name in self.default_models if name in models}
        if len(set(models.values())) < 2:
            return next(iter(models), None)
        for name, service in models.items():
            if service.is_made_for(task) or not service.is_settled:
                return name  # one that is loading may be the right one, so the request is told so
        return next(
            (name for name, service in models.items() if service.can(task)), next(iter(models))
        )

    def _with_profiles(self, name: str) -> Service | None:
        """Such a model answers a chat under any name that no other has."""
        if any(name in (*s.settings.names, *s.settings.adapters) for s in self.services):
            return None
        models = self.models
        return next(
            (s for s in self.services if s.settings.chat.profiles and s.name in models), None
        )
