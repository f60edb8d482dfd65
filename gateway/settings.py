"""What `headrace serve` was asked to do."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.profiles import Profiles
from shared.settings import EngineSettings


@dataclass(frozen=True)
class ChatSettings:
    template: str | None
    template_kwargs: dict[str, Any]
    trust_request_template: bool
    response_role: str
    exclude_tools_when_tool_choice_none: bool
    media_domains: frozenset[str]
    profiles: Profiles


@dataclass(frozen=True)
class ApiSettings:
    names: list[str]
    adapters: list[str]
    chat: ChatSettings
    disabled_options: frozenset[str]
    force_include_usage: bool
    tokens_as_ids: bool
    log_requests: bool
    max_log_len: int | None


@dataclass(frozen=True)
class CorsSettings:
    origins: list[str]
    methods: list[str]
    headers: list[str]
    credentials: bool


@dataclass(frozen=True)
class PoolSettings:
    engine: EngineSettings
    replicas: int
    stall_timeout: float
    gpus: list[str]


@dataclass(frozen=True)
class QueueSettings:
    max_jobs: int
    max_tokens: int
    resume_timeout: float
    routing: Literal["prefix", "least-loaded"] = "prefix"
    is_shared: bool = False  # between several keys


@dataclass(frozen=True)
class ModelSettings:
    pool: PoolSettings
    queue: QueueSettings
    api: ApiSettings


_Limit = Annotated[int, Meta(ge=1, le=10**15)] | None


class KeySettings(Struct, frozen=True, forbid_unknown_fields=True):
    """One of the config file's `keys`."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    key: str = ""
    key_env: str | None = None
    admin: bool = False
    service_class: Literal["interactive", "bulk"] = field(default="interactive", name="class")
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1
    models: Annotated[list[str], Meta(min_length=1)] | None = None
    max_concurrent_requests: _Limit = None
    requests_per_minute: _Limit = None
    tokens_per_minute: _Limit = None

    def __repr__(self) -> str:
        return f"<key {self.name}>"


class NumberedKey(KeySettings, frozen=True):
    """One from a flag or a variable, which is named by its place there."""


@dataclass(frozen=True)
class BatchSettings:
    folder: Path
    is_folder_chosen: bool
    max_rows: int
    max_file_bytes: int
    max_storage_bytes: int


@dataclass(frozen=True)
class ServeSettings:
    models: list[ModelSettings]
    keys: list[KeySettings]
    admin_networks: list[IPv4Network | IPv6Network]
    cors: CorsSettings
    batches: BatchSettings
    host: str
    port: int
    send_timeout: float
    shutdown_timeout: float
    keep_alive_seconds: float
    idempotency_timeout: float
    max_idempotency_bytes: int
    log_level: str
    has_page: bool
    has_openapi: bool
