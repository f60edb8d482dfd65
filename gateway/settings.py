"""What the command line and the config file ask for."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from ssl import VerifyMode
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.profiles import Profiles
from shared.settings import EngineSettings

Network = IPv4Network | IPv6Network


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
    gathers_logs: bool = False  # or workers write to the same standard error themselves
    is_spread: bool = False  # the model has replicas on other machines too


@dataclass(frozen=True)
class RaySettings:
    address: str
    replicas: int
    resources: dict[str, float] | None  # of each replica


@dataclass(frozen=True)
class LinkSettings:
    """Between a front and `headrace worker`."""

    address: str
    key_file: Path | None  # a front whose only workers are Ray's makes its own keys
    timeout: float


@dataclass(frozen=True)
class QueueSettings:
    max_jobs: int
    max_tokens: int
    resume_timeout: float
    routing: Literal["prefix", "least-loaded"] = "prefix"
    tenants: int = 1  # the keys that share it
    has_remote_workers: bool = False


@dataclass(frozen=True)
class ModelSettings:
    pool: PoolSettings
    queue: QueueSettings
    api: ApiSettings
    ray: RaySettings | None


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
class LogSettings:
    level: str = "info"
    is_json: bool = False
    file: Path | None = None
    rotation: str = "daily"
    kept_files: int = 14
    has_prompts: bool = False


@dataclass(frozen=True)
class TlsSettings:
    certfile: Path
    keyfile: Path | None
    ca_certs: Path | None
    client_certificates: VerifyMode
    ciphers: str | None
    refreshes: bool

    @property
    def files(self) -> dict[str, Path | None]:
        return {
            "--ssl-certfile": self.certfile,
            "--ssl-keyfile": self.keyfile,
            "--ssl-ca-certs": self.ca_certs,
        }


@dataclass(frozen=True)
class WorkerCommandSettings:
    """What `headrace worker` was asked to do. The front gives the rest of its engine's settings."""

    link: LinkSettings
    model: str
    name: str  # by which the front knows the model
    engine: str | None
    engine_flags: list[str]
    state_dir: str
    replicas: int
    gpus: list[str]
    log: LogSettings
    probe_address: tuple[str, int] | None


@dataclass(frozen=True)
class ServeSettings:
    models: list[ModelSettings]
    keys: list[KeySettings]
    admin_networks: list[Network]
    cors: CorsSettings
    batches: BatchSettings
    host: str
    port: int
    uds: Path | None
    tls: TlsSettings | None
    root_path: str
    proxies: list[Network]
    link: LinkSettings | None
    send_timeout: float
    shutdown_timeout: float
    keep_alive_seconds: float
    idempotency_timeout: float
    max_idempotency_bytes: int
    max_request_bytes: int
    log: LogSettings
    has_access_log: bool
    quiet_paths: frozenset[str]  # left out of the access log
    traces_endpoint: str | None
    has_page: bool
    has_openapi: bool
