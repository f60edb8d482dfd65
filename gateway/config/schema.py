"""Every setting. Flags, the config file's keys and docs/configuration.md all come from here.

A field's name is its flag, its docstring is its help, and its type says how its text is read.
Where vLLM has a flag for a thing, the name is vLLM's.
"""

import ssl
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.config import values
from gateway.config.profiles import Profiles
from gateway.config.values import Network, Read

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALIASES = {"disable-uvicorn-access-log": "disable-access-log", "uvicorn-log-level": "log-level"}

Name = Annotated[str | None, Read(str, "NAME")]
File = Annotated[Path | None, Read(values.path, "FILE")]
TlsFile = Annotated[Path | None, Read(values.tls_file, "FILE")]
Folder = Annotated[Path | None, Read(values.path, "DIR")]
Address = Annotated[str | None, Read(values.address, "ADDRESS")]
EngineCount = Annotated[str | None, Read(values.engine_count, "VALUE")]
EngineValue = Annotated[str | None, Read(str, "VALUE")]
Limit = Annotated[int | None, Read(values.positive, "N")]
Size = Annotated[int, Read(values.size, "SIZE")]
Seconds = Annotated[float, Read(values.seconds, "SECONDS")]
Timeout = Annotated[float, Read(values.timeout, "SECONDS")]
Replicas = Annotated[int, Read(values.replicas, "N")]
Words = Annotated[list[str], Read(values.words, "LIST", "*")]
Secrets = Annotated[list[str], Read(values.one_word, "KEY", "+")]


class Section(Struct, frozen=True):
    """A group of flags. Its docstring is its title."""


class GeneralConfig(Section, frozen=True):
    """General"""

    config: File = None
    """A TOML or YAML file of these settings. The command line wins over it."""
    state_dir: Folder = None
    """The folder for batches, stored responses, usage, keys, and added models and adapters. Without
    this flag, it is `$XDG_STATE_HOME/headrace` or `~/.local/state/headrace`, the API stores no
    first key, and added models and adapters last only until the server stops."""
    max_loaded_models: Limit = None
    """How many models may be loaded at a time. The others load when they have work."""
    disable_spare_worker: bool = False
    """Keep no spare process with the engine's libraries imported. It shortens each later load."""
    disable_page: bool = False
    """Serve no web page at `/`."""
    disable_fastapi_docs: bool = False
    """Serve no `/openapi.json`."""


class NetworkConfig(Section, frozen=True):
    """Address and connections"""

    host: Annotated[str, Read(str, "HOST")] = "127.0.0.1"
    """The address to listen on. `0.0.0.0` is every IPv4 address, and `::` adds IPv6."""
    port: Annotated[int, Read(values.port, "PORT")] = 8000
    """The port to listen on. 0 takes a free one."""
    uds: File = None
    """Listen on this Unix socket, in place of a port."""
    root_path: Annotated[str, Read(values.root_path, "PATH")] = ""
    """Also serve every route under this prefix."""
    forwarded_allow_ips: Annotated[list[Network], Read(values.networks, "CIDR", "*")] = []
    """The addresses or networks of proxies whose `X-Forwarded-For` header is trusted."""
    sse_keep_alive_interval: Seconds = 15
    """Send a comment on a stream that has been silent for this long. 0 sends none."""
    send_timeout: Timeout = 60
    """Disconnect a client that for this long reads none of its reply, or sends none of its body."""
    shutdown_timeout: Seconds = 30
    """How long open requests may continue after SIGTERM."""
    reload_timeout: Seconds = 1800
    """How long open requests may continue in the old front after a reload."""
    front_stall_timeout: Timeout = 10
    """Replace a front that has not answered the supervisor for this long."""


class TlsConfig(Section, frozen=True):
    """TLS"""

    ssl_certfile: TlsFile = None
    """The server's certificate and its chain, in PEM."""
    ssl_keyfile: TlsFile = None
    """The certificate's private key, unless it is in the same file."""
    ssl_ca_certs: TlsFile = None
    """The authorities that sign clients' certificates."""
    ssl_cert_reqs: Annotated[ssl.VerifyMode, Read(values.cert_reqs, "MODE")] = ssl.CERT_NONE
    """Whether a client must show a certificate: `none` (0), `optional` (1) or `required` (2)."""
    ssl_ciphers: Annotated[str | None, Read(str, "LIST")] = None
    """The ciphers for TLS 1.2, in OpenSSL's format."""
    enable_ssl_refresh: bool = False
    """Load the certificate files again whenever they change."""

    @property
    def files(self) -> dict[str, Path | None]:
        paths = self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs
        return dict(zip(("--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs"), paths, strict=True))


class AccessConfig(Section, frozen=True):
    """Keys and usage"""

    api_key: Secrets = []
    """The keys that clients must send. Without this flag, `$HEADRACE_API_KEY` is used."""
    admin_key: Secrets = []
    """Keys that may also call admin routes. Without this flag, `$HEADRACE_ADMIN_KEY` is used."""
    admin_networks: Annotated[list[Network] | None, Read(values.networks, "CIDR", "*")] = None
    """Clients in these networks may call admin routes without a key. The default is loopback on a
    server without keys, and no network on a server with keys."""
    usage_days: Annotated[float, Read(values.days, "DAYS")] = 400
    """How long each key's hourly usage is kept."""

    def __repr__(self) -> str:
        return f"AccessConfig(admin_networks={self.admin_networks})"


class CorsConfig(Section, frozen=True):
    """Browsers (CORS)"""

    allowed_origins: Annotated[list[str], Read(values.origins, "LIST", "*")] = []
    """The origins of web pages that may call the server."""
    allowed_methods: Words = field(default_factory=lambda: ["*"])
    """The HTTP methods that those pages may use."""
    allowed_headers: Words = field(default_factory=lambda: ["*"])
    """The request headers that those pages may send."""
    allow_credentials: bool = False
    """Let those pages send cookies and other credentials."""


class MemoryConfig(Section, frozen=True):
    """Requests in memory and on record"""

    max_request_bytes: Size = 512 * 2**20
    """The total size of the bodies of all requests in progress. Further requests get a 429."""
    max_idempotency_bytes: Annotated[int | None, Read(values.size, "SIZE")] = None
    """The total size of stored responses, and of answers that are kept for a retry. Without this
    flag, it is 4G on disk, or 256M in memory."""
    idempotency_timeout: Seconds = 300
    """How long an answer with an `Idempotency-Key` is kept for a retry."""
    stored_response_days: Annotated[float, Read(values.days, "DAYS")] = 30
    """How long a stored response is kept."""
    records_in_memory: bool = False
    """Keep stored responses, and answers for a retry, in memory and never on disk. They are then
    lost when the server stops."""


class BatchConfig(Section, frozen=True):
    """Batches"""

    max_batch_rows: Size = 5_000_000
    """The most rows in one batch."""
    max_file_bytes: Size = 4 * 2**30
    """The largest file that can be uploaded."""
    max_storage_bytes: Size = 64 * 2**30
    """The total size of all files, results included."""


class LinkConfig(Section, frozen=True):
    """Link between front and workers"""

    link_key: File = None
    """This side's file from `headrace link-keys`: `front.key` or `worker.key`."""
    link_timeout: Timeout = 5
    """Close the link between a front and a worker after this much silence. If the two sides set
    different values, the shorter one applies."""


class FrontLinkConfig(LinkConfig, frozen=True):
    """Workers on other machines"""

    accept_workers: Address = None
    """The address at which `headrace worker` may join, such as `tcp://0.0.0.0:8001`."""


class LogConfig(Section, frozen=True):
    """Log"""

    log_level: Annotated[str, Read(values.log_level, "LEVEL")] = "info"
    """The least severe lines to log: `debug`, `info`, `warning` or `error`."""
    log_format: Literal["text", "json"] = "text"
    """Write each line as `text` or as `json`."""
    log_file: File = None
    """Write the log to this file, in place of standard error."""
    log_rotation: Literal["hourly", "daily", "weekly"] = "daily"
    """Start a new log file `hourly`, `daily` or `weekly`."""
    log_keep: Annotated[int, Read(values.positive, "N")] = 14
    """How many old log files to keep."""

    @property
    def is_json(self) -> bool:
        return self.log_format == "json"


class TelemetryConfig(Section, frozen=True):
    """Access log and traces"""

    disable_access_log: bool = False
    """Do not log a line for each request."""
    disable_access_log_for_endpoints: Words = field(
        default_factory=lambda: ["/live", "/health", "/metrics", "/status"]
    )
    """The paths that are left out of the access log."""
    otlp_traces_endpoint: Annotated[str | None, Read(values.traces_endpoint, "URL")] = None
    """Send traces to this collector, by OTLP over HTTP."""


class EngineConfig(Section, frozen=True):
    """Model and engine"""

    model: Annotated[str, Read(str, "MODEL")] = ""
    """Another way to give MODEL."""
    served_model_name: Annotated[list[str], Read(values.one_word, "NAME", "+")] = []
    """The names by which clients ask for the model, in place of MODEL."""
    engine: Annotated[str, Read(values.engine, "ENGINE")] = "auto"
    """`vllm`, `portable` or `module:Class`. `auto` takes vLLM wherever vLLM can run."""
    dtype: EngineValue = None
    """The type of the weights: `auto`, `float32`, `bfloat16` or `float16`."""
    max_model_len: EngineCount = None
    """The context length in tokens, in place of the model's own."""
    max_num_seqs: EngineCount = None
    """How many sequences one replica runs at a time."""
    lora_modules: Annotated[list[tuple[str, str]], Read(values.adapter, "NAME=PATH", "*")] = []
    """LoRA adapters to serve beside the model."""


class ReplicaConfig(Section, frozen=True):
    """Replicas"""

    replicas: Replicas = 1
    """How many workers to run, each with a copy of the model. The limit is 256."""
    gpus: Words = []
    """The ids of the GPUs to divide among this model's replicas. Without this flag, the GPUs that
    no model lists are divided evenly among the remaining replicas."""
    stall_timeout: Timeout = 30
    """Replace a worker that has made no progress for this long."""
    idle_timeout: Annotated[float | None, Read(values.timeout, "SECONDS")] = None
    """Unload a model that has had no work for this long. Its next request loads it again."""
    ray_address: Annotated[str, Read(str.strip, "ADDRESS")] = ""
    """Have this Ray cluster place the replicas."""
    ray_resources: Annotated[dict[str, float] | None, Read(values.resources, "JSON")] = None
    """What each replica asks of Ray. Without this flag, one CPU, and one GPU if there are any."""


class QueueConfig(Section, frozen=True):
    """Queue"""

    max_num_queued_reqs: Annotated[int, Read(values.count, "N")] = 10_000
    """How many sequences may wait for the engine. Further requests get a 429."""
    max_num_queued_tokens: Size = 10_000_000
    """How many prompt tokens may wait for the engine. Further requests get a 429."""
    resume_timeout: Seconds = 600
    """How long accepted requests wait while the model has no worker."""
    routing: Literal["prefix", "least-loaded"] = "prefix"
    """`prefix` sends a request to the replica that was sent the longest prefix of its prompt.
    `least-loaded` routes by load alone."""


class ChatConfig(Section, frozen=True):
    """Chat"""

    chat_template: Annotated[str | None, Read(str, "TEMPLATE")] = None
    """A template in place of the model's own: a file, Jinja text, `chatml` or `vicuna`."""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    """Give the template a message's content as one `string`, or as a list of `openai` parts."""
    default_chat_template_kwargs: Annotated[dict[str, Any], Read(values.json_object, "JSON")] = {}
    """Variables for the template. A request's `chat_template_kwargs` win over them."""
    trust_request_chat_template: bool = False
    """Run templates that clients send. Such a template can keep the worker busy."""
    trust_control_tokens: bool = False
    """Treat a control token's name in a message, such as `<s>`, as that token. Any client can then
    forge a system message."""
    response_role: Annotated[str, Read(str, "ROLE")] = "assistant"
    """The role that answers are given."""
    enable_auto_tool_choice: bool = False
    """Accepted, as by `vllm serve`, but not needed: a model with a tool parser may always call."""
    tool_call_parser: Name = None
    """The vLLM parser that finds tool calls in answers, or `none`. Without it, one is chosen."""
    tool_parser_plugin: Annotated[str | None, Read(str, "FILE")] = None
    """A Python file that registers further tool parsers with vLLM."""
    reasoning_parser: Name = None
    """The vLLM parser that separates reasoning from the answer, or `none`. Without it, one is
    chosen."""
    exclude_tools_when_tool_choice_none: bool = False
    """Leave the tools out of the prompt when `tool_choice` is `none`."""
    allowed_media_domains: Annotated[list[str], Read(values.domains, "HOST", "*")] = []
    """The exact names of the hosts that images may be fetched from."""


class RequestConfig(Section, frozen=True):
    """Requests"""

    max_prompt_tokens: Limit = None
    """Refuse a prompt that has more tokens than this, after any truncation."""
    truncate_prompt_middle: Limit = None
    """Shorten a prompt of more than N tokens by removing its middle. The first `N // 2` and the
    last `N - N // 2` tokens are kept."""
    disable_options: Annotated[list[str], Read(values.option_names, "NAME", "*")] = []
    """Refuse requests that set these options, such as `n` or `logprobs`, to a value that has an
    effect. The model's own defaults for them are ignored."""
    enable_force_include_usage: bool = False
    """Send `usage` with every chunk of every stream."""
    return_tokens_as_token_ids: bool = False
    """In logprobs, name tokens by their ids."""
    enable_log_requests: bool = False
    """Log each request's id, prompt, parameters and adapter, as one line of JSON."""
    max_log_len: Annotated[int | None, Read(values.count, "N")] = None
    """Log only this many characters or token ids of each prompt."""


class RlConfig(Section, frozen=True):
    """Reinforcement learning"""

    enable_rl: bool = False
    """Serve a trainer's routes for rollouts and weight updates."""
    weight_sync_timeout: Timeout = 120
    """How long a weight update waits for requests in progress, and for a silent trainer."""


class NodeConfig(Section, frozen=True):
    """Worker"""

    connect: Address = None
    """The front's address, with the port of its `--accept-workers`, such as `tcp://front:8001`."""
    model: Annotated[str, Read(str, "MODEL")] = ""
    """Another way to give MODEL."""
    served_model_name: Name = None
    """The front's name for the model, if that is not MODEL."""
    engine: Annotated[str | None, Read(values.engine, "ENGINE")] = None
    """The engine to run, in place of the one that the front names."""
    replicas: Replicas = 1
    """How many copies of the model to run on this machine."""
    gpus: Words = []
    """The GPUs to divide among them. Without this flag, all GPUs are divided."""
    state_dir: Folder = None
    """The folder for merged adapters."""
    disable_spare_worker: bool = False
    """Keep no spare process with the engine's libraries imported. It shortens each later load."""
    host: Annotated[str, Read(str, "HOST")] = "127.0.0.1"
    """The address for `--port`."""
    port: Annotated[int | None, Read(values.port, "PORT")] = None
    """Serve `/live` and `/health` on this port. `/health` returns 200 while this worker is serving
    a front."""


_KeyLimit = Annotated[int, Meta(ge=1, le=10**15)] | None


class KeySettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a key may do, whether it is in the config file or stored."""

    admin: bool = False
    metrics_only: bool = False
    service_class: Literal["interactive", "bulk"] = field(default="interactive", name="class")
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1
    models: Annotated[list[str], Meta(min_length=1, max_length=1000)] | None = None
    max_concurrent_requests: _KeyLimit = None
    requests_per_minute: _KeyLimit = None
    tokens_per_minute: _KeyLimit = None
    tokens_per_day: _KeyLimit = None
    tokens_per_month: _KeyLimit = None

    def __post_init__(self) -> None:
        if self.admin and self.metrics_only:
            raise ValueError("An admin key cannot also be for metrics only")


class KeyConfig(KeySettings, frozen=True):
    """One of the config file's `keys`."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    key: str = ""
    key_env: str | None = None

    def __repr__(self) -> str:
        return f"<key {self.name}>"


class NumberedKey(KeyConfig, frozen=True):
    """One from a flag or a variable, which is named by its place there."""


class ModelConfig(Struct, frozen=True):
    engine: EngineConfig
    replicas: ReplicaConfig
    queue: QueueConfig
    chat: ChatConfig
    requests: RequestConfig
    rl: RlConfig
    engine_flags: list[str]  # those that the front does not know; the engine parses them
    profiles: Profiles
    is_added: bool = False  # at run time

    @property
    def names(self) -> list[str]:
        return self.engine.served_model_name

    @property
    def adapters(self) -> list[str]:
        return [name for name, _ in self.engine.lora_modules]

    @property
    def takes_adapters(self) -> bool:
        given = [f for f in self.engine_flags if f in ("--enable-lora", "--no-enable-lora")]
        return bool(self.adapters) or given[-1:] == ["--enable-lora"]


class ServerConfig(Struct, frozen=True):
    general: GeneralConfig
    network: NetworkConfig
    tls: TlsConfig
    access: AccessConfig
    cors: CorsConfig
    memory: MemoryConfig
    batches: BatchConfig
    link: FrontLinkConfig
    log: LogConfig
    telemetry: TelemetryConfig
    models: list[ModelConfig]
    keys: list[KeyConfig]  # from flags, the environment and the file
    secret_variables: frozenset[str]  # that may hold a key, which workers must not inherit

    @property
    def logs_prompts(self) -> bool:
        return any(model.requests.enable_log_requests for model in self.models)

    def has_remote_workers(self, model: ModelConfig) -> bool:
        return bool(model.replicas.ray_address or self.link.link_key)

    def is_pinned(self, model: ModelConfig) -> bool:
        """It is never unloaded: a trainer's weights would be lost, or its workers are not ours."""
        return model.rl.enable_rl or self.has_remote_workers(model)


class WorkerConfig(Struct, frozen=True):
    """For `headrace worker`. The front gives the rest of its engine's settings."""

    node: NodeConfig
    link: LinkConfig
    log: LogConfig
    engine_flags: list[str]
