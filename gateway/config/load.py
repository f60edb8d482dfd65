"""Makes the config from a command line, its file and the environment. It changes none of them."""

import difflib
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from gateway.config import values
from gateway.config.added import AddedModelError, Entry, added_layer, first_name
from gateway.config.file import ConfigFile, read_file
from gateway.config.flags import CommandParser, Layer, read_flags
from gateway.config.keys import KEY_VARIABLES, gather_keys
from gateway.config.options import fill_sections, options_of
from gateway.config.profiles import Profiles, load_template
from gateway.config.schema import DEFAULT_MODEL, ModelConfig, ServerConfig, TlsConfig, WorkerConfig
from shared.errors import StartError

MAX_MODELS = 64

_SERVE_TEXTS = {
    "usage": "headrace serve [MODEL] [options] [engine flags]",
    "description": "MODEL is a model or a PEFT adapter, as a Hugging Face name or a folder.\n"
    f"The default is {DEFAULT_MODEL}.",
    "epilog": """\
--dry-run checks the flags, the config file and the keys, prints the settings, and loads no model.

A LIST is JSON or plain words. In a SIZE, 1k is 1,000 and 1K is 1,024.

Other flags go to the engine. The vllm engine takes vLLM's engine flags.
The portable engine also takes --device, --revision, --trust-remote-code, --max-logprobs,
--logprobs-mode, --max-num-batched-tokens, --kv-cache-memory-bytes, --enable-lora, --max-loras
and --max-lora-rank.
""",
}
_WORKER_TEXTS = {
    "usage": "headrace worker MODEL --connect ADDRESS --link-key FILE [options] [engine flags]",
    "description": "Run a model for a front on another machine.",
    "epilog": """\
The engine takes the front's settings. Other flags here go to it too, and win over the front's.
SIGTERM hands the jobs back to the front, and SIGHUP replaces the engines.
""",
}
_GUARDS = (
    *("--api-key", "--admin-key", "--admin-networks"),
    *("--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs", "--ssl-cert-reqs"),
)


def load_config(
    words: list[str], default_model: str = DEFAULT_MODEL, added: Sequence[Entry] = ()
) -> ServerConfig:
    """The command line wins over one of the file's `models`, and that over the file's top."""
    parser = CommandParser("headrace serve", **_SERVE_TEXTS)
    flags = read_flags(parser, options_of(ServerConfig, ModelConfig), words)
    path = flags.values.get("config")
    file = read_file(path) if path else ConfigFile(Layer(), [], [])
    given = file.top.under(flags)
    if file.models and "model" in given.values:
        model = given.values["model"]
        raise StartError(
            f"{model!r} is named as the model, but {path} lists `models`: list it there"
        )
    if len(file.models) > MAX_MODELS:
        raise StartError(f"{path} lists more than {MAX_MODELS} `models`")
    if max(1, len(file.models)) + len(added) > MAX_MODELS:
        raise StartError(f"a server can have {MAX_MODELS} models")
    models = [] if file.models else [_model(Layer({"model": default_model}).under(given))]
    for place, own in enumerate(file.models):
        try:
            models.append(_model(file.top.under(own).under(flags)))
        except StartError as error:
            raise StartError(f"in {path}, at `models[{place}]`: {error}") from None
    names = [name for model in models for name in {*model.names, *model.adapters}]
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartError(f"two of `models` are named {twice[0]!r}: set `served-model-name` in each")
    engines = {model.engine.engine for model in models}
    for entry in added:
        models.append(model := _added_model(entry, given, engines, names))
        names += [*model.names, *model.adapters]
    sections = fill_sections(ServerConfig, given.values)
    keys = gather_keys(sections["access"], file.keys, set(names))
    secrets = KEY_VARIABLES | {key.key_env for key in keys if key.key_env}
    config = ServerConfig(**sections, models=models, keys=keys, secret_variables=secrets)
    _check_tls(config.tls)
    _check_workers(config)
    return config


def load_worker_config(words: list[str]) -> WorkerConfig:
    parser = CommandParser("headrace worker", **_WORKER_TEXTS)
    flags = read_flags(parser, options_of(WorkerConfig), words)
    for name, shown in (("model", "MODEL"), ("connect", "--connect"), ("link-key", "--link-key")):
        if not flags.values.get(name):
            parser.error(f"{shown} is missing")
    if flags.values["connect"].endswith(":0"):
        parser.error("--connect needs the port that the front has taken, not 0")
    if flags.values.get("replicas") == 0:
        parser.error("--replicas must be at least 1")
    flags.values["model"] = values.model(flags.values["model"])
    return WorkerConfig(
        **fill_sections(WorkerConfig, flags.values), engine_flags=flags.engine_flags
    )


def _added_model(entry: Entry, server: Layer, engines: set[str], taken: list[str]) -> ModelConfig:
    try:
        model = replace(_model(added_layer(entry, server, engines)), is_added=True)
        if twice := [name for name in (*model.names, *model.adapters) if name in taken]:
            raise StartError(f"another model or adapter is also named {twice[0]!r}")
    except StartError as error:
        raise AddedModelError(f"for the added model {first_name(entry)!r}, {error}") from None
    return model


def _model(given: Layer) -> ModelConfig:
    name, flags = given.values["model"], list(given.engine_flags)
    for option in ("dtype", "max-model-len", "max-num-seqs"):  # each engine reads these itself
        flags += [f"--{option}", given.values[option]] if option in given.values else []
    settled = {"served-model-name": [name], **given.values, "model": values.model(name)}
    if template := settled.get("chat-template"):  # only now is it known which one counts
        settled["chat-template"] = load_template(template)
    profiles = Profiles(given.values.get("profiles", []))
    model = ModelConfig(
        **fill_sections(ModelConfig, settled), engine_flags=flags, profiles=profiles
    )
    for name in model.adapters:
        if [*model.names, *model.adapters].count(name) > 1:
            raise StartError(f"--lora-modules gives the name {name!r} to a second model")
    replicas = model.replicas
    if replicas.ray_resources is not None and not replicas.ray_address:
        raise StartError("--ray-resources needs --ray-address")
    if replicas.ray_address and not replicas.replicas:
        raise StartError("--replicas must be at least 1 with --ray-address")
    if replicas.ray_address and replicas.gpus:
        raise StartError("with --ray-address Ray picks the GPUs: use --ray-resources, not --gpus")
    if not (replicas.replicas or given.values.get("accept-workers")):
        raise StartError("--replicas must be at least 1, unless --accept-workers is set")
    return model


def _check_tls(tls: TlsConfig) -> None:
    if not tls.ssl_certfile and (given := [name for name, value in asdict(tls).items() if value]):
        raise StartError(f"--{given[0].replace('_', '-')} needs --ssl-certfile")
    if tls.ssl_cert_reqs and not tls.ssl_ca_certs:
        raise StartError("--ssl-cert-reqs needs --ssl-ca-certs, to check certificates against")


def _check_workers(config: ServerConfig) -> None:
    link, has_ray = config.link, any(model.replicas.ray_address for model in config.models)
    if link.link_key and has_ray:
        raise StartError("--link-key cannot go with --ray-address, which makes its own keys")
    if not has_ray and bool(link.accept_workers) != bool(link.link_key):
        raise StartError("--accept-workers and --link-key go together: see `headrace link-keys`")
    if sum(model.rl.enable_rl for model in config.models) > 1:
        raise StartError("`enable-rl` may be set for only one of `models`: TRL names none")
    for model in filter(config.is_pinned, config.models):
        if model.replicas.idle_timeout or config.general.max_loaded_models:
            raise StartError(
                f"{model.names[0]!r} cannot be unloaded, as it has --enable-rl or workers on other "
                "machines: leave out --idle-timeout and --max-loaded-models"
            )
    for model in filter(config.has_remote_workers, config.models):
        # With no engine here to refuse a mistyped one of these, the server would run unguarded.
        for flag in [word.partition("=")[0] for word in model.engine_flags if word[:1] == "-"]:
            if meant := difflib.get_close_matches(flag.lower(), _GUARDS, 1, cutoff=0.8):
                raise StartError(f"there is no flag {flag}; did you mean {meant[0]}?")
