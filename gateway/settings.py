"""What `headrace serve` was asked to do."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Any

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
    admin_networks: list[IPv4Network | IPv6Network]
    idempotency_timeout: float
    max_idempotency_bytes: int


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


@dataclass(frozen=True)
class ServeSettings:
    pool: PoolSettings
    api: ApiSettings
    cors: CorsSettings
    host: str
    port: int
    max_num_queued_reqs: int
    resume_timeout: float
    send_timeout: float
    shutdown_timeout: float
    log_level: str
