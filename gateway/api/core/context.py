"""The server as one request may see it: through its key."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gateway.batches.manager import BatchManager
from gateway.config.schema import ServerConfig
from gateway.keys.keyring import Key, Keyring
from gateway.keys.manager import KeyManager
from gateway.models.adapters import AdapterManager
from gateway.models.served_model import ServedModel
from gateway.requests.records.store import RecordStore
from gateway.scheduler.tenant import QueueContext, Tenant
from gateway.supervisor.client import SupervisorClient
from gateway.telemetry.timeline import Observer
from gateway.telemetry.usage import Kind, Labels, RequestUsage
from gateway.usage.ledger import UsageLedger
from shared.adapters import AdapterFiles
from shared.errors import ErrorCode, RequestError, invalid, unsupported

if TYPE_CHECKING:
    from gateway.api.core.route import InferenceRoute, RouteSpec

MAX_NAME_LENGTH = 1024
# By which Claude Code, Codex and others name a conversation.
_SESSION_HEADERS = frozenset({b"x-claude-code-session-id", b"thread-id", b"x-session-id"})


@dataclass
class AppState:
    config: ServerConfig
    models: list[ServedModel]
    adapters: AdapterManager
    keyring: Keyring
    keys: KeyManager
    ledger: UsageLedger
    routes: "list[RouteSpec]"  # those that are enabled
    inference_routes: "dict[str, InferenceRoute]"  # by path
    records: RecordStore
    supervisor: SupervisorClient
    batches: BatchManager = field(init=False)  # its rows have contexts, so it is made last


@dataclass(slots=True)
class RequestContext:
    app: AppState
    key: Key
    request_id: str
    task: str = "completion"  # the route's
    observer: Observer | None = None
    headers: Sequence[tuple[bytes, bytes]] = ()
    is_batch_row: bool = False
    default_models: Sequence[str] = ()  # those that a row of a batch may get if it names none
    created_at: int = field(default_factory=lambda: int(time.time()))
    model: tuple[ServedModel, str] | None = None  # once `take_model` has chosen it
    usage: RequestUsage | None = None  # likewise
    adapter: tuple[str, AdapterFiles | None] | None = None  # likewise
    recorded_as: str = ""
    is_repeat: bool = False  # the request has been accepted before, and has a record

    @property
    def record_id(self) -> str:
        """That its record has, or will have."""
        self.recorded_as = self.recorded_as or secrets.token_hex(16)
        return self.recorded_as

    @property
    def keep_alive_seconds(self) -> float:
        return self.app.config.network.sse_keep_alive_interval

    @property
    def models(self) -> dict[str, ServedModel]:
        """By each name that this key may use. A model's names go together; an adapter's do not."""
        models, allowed = {}, self.key.settings.models
        for served in self.app.models:
            if allowed is None or any(name in allowed for name in served.config.names):
                models.update(dict.fromkeys(served.config.names, served))
            adapters = [a for a in served.adapters if allowed is None or a in allowed]
            models.update(dict.fromkeys(adapters, served))
        return models

    @property
    def visible_models(self) -> list[ServedModel]:
        return list(dict.fromkeys(self.models.values()))

    @property
    def visible_tenants(self) -> list[Tenant]:
        sees_all = self.key.is_admin or self.key.settings.metrics_only
        return [key.tenant for key in (self.app.keyring.keys if sees_all else [self.key])]

    def resolve(self, name: Any, *, for_chat: bool = False) -> tuple[ServedModel, str]:
        """The model, and the name to answer under. A request that gives none gets the first."""
        if not isinstance(name, str | None) or len(name or "") > MAX_NAME_LENGTH:
            raise invalid("model", f"`model` must be a name of up to {MAX_NAME_LENGTH} characters.")
        models = self.models
        name = name or next(iter(models), "")
        if served := models.get(name) or (for_chat and self._with_profiles(name)):
            return served, name
        names = ", ".join(map(repr, models)) or "none that this API key may use"
        message = f"The model {name[:200]!r} does not exist. This server has {names}."
        raise RequestError(ErrorCode.MODEL_NOT_FOUND, message, "model")

    def take_model(
        self, fields: dict[str, Any], *, for_chat: bool = False
    ) -> tuple[ServedModel, str]:
        """Removes `model` from the fields, and resolves it to one that can serve the route."""
        name = fields.pop("model", None)
        name = self.default_for(self.task) if name in (None, "") else name
        served, name = self.resolve(name, for_chat=for_chat)
        if self.is_batch_row and served.replicas.is_awaited:
            served.ask_for_load(is_bulk=True)
        if served.dispatcher.capabilities and not served.can(self.task):
            routes = self.app.inference_routes.values()
            paths = ", ".join(route.path for route in routes if served.can(route.task))
            message = f"This `model`, {name[:200]!r}, cannot serve this route. It serves {paths}."
            raise unsupported("model", message)
        self.model = served, name
        # Taken now, as it may be unloaded or replaced while the handler waits for something.
        self.adapter = (name, served.adapters[name]) if name in served.adapters else None
        self.usage = RequestUsage(self.app.ledger.counter, self._labels(served, name))
        return served, name

    def can_resolve(self, name: str) -> bool:
        return name in self.models or self._with_profiles(name) is not None

    def is_bulk(self, is_flex: bool) -> bool:
        return is_flex or self.is_batch_row or self.key.settings.service_class == "bulk"

    def queue_context(
        self,
        is_flex: bool = False,
        client_priority: int = 0,
        queue_timeout: float | None = None,
        prompt_cache_key: str | int | None = None,
    ) -> QueueContext:
        named = [value for name, value in self.headers if name in _SESSION_HEADERS]
        session = named[0] if named else prompt_cache_key
        if (is_bulk := self.is_bulk(is_flex)) and self.usage:
            self.usage.labels = self.usage.labels._replace(is_bulk=True)
        return QueueContext(
            self.key.tenant,
            is_bulk,
            client_priority,
            queue_timeout,
            self.request_id,
            self.observer,
            self.created_at,
            self.usage,
            hash(session) if session else None,
            self.is_batch_row,
        )

    def cache_salt(self, asked: str | None) -> str | None:
        """Without one for each key, `cached_tokens` would reveal what other keys have sent."""
        if self.app.keyring.is_open:
            return asked
        return hashlib.sha256(f"{self.key.owner}\0{asked or ''}".encode()).hexdigest()

    def default_for(self, task: str) -> str | None:
        """The first that is made for the task, or else that can do it."""
        models = self.models
        if self.default_models:
            models = {name: models[name] for name in self.default_models if name in models}
        if len(set(models.values())) < 2:
            return next(iter(models), None)
        for name, served in models.items():
            if served.is_made_for(task) or not served.is_settled:
                return name  # one that is loading may be the right one, so the request is told so
        return next(
            (name for name, served in models.items() if served.can(task)), next(iter(models))
        )

    def _labels(self, served: ServedModel, name: str) -> Labels:
        """A model with profiles answers under any name, so the client's is not used."""
        tenant, model = self.key.tenant, name if name in served.adapters else served.name
        kind: Kind = "completions" if self.task == "completion" else "embeddings"
        return Labels(tenant.owner, tenant.name, model, kind, False, self.is_batch_row)

    def _with_profiles(self, name: str) -> ServedModel | None:
        """Such a model answers a chat under any name that no other has."""
        if any(name in (*s.config.names, *s.adapters) for s in self.app.models):
            return None
        models = self.models
        return next((s for s in self.app.models if s.config.profiles and s.name in models), None)
