"""From the command line and the config file to settings."""

import json
import re
from argparse import Namespace
from dataclasses import replace
from itertools import chain
from pathlib import Path

from gateway.cli import values
from gateway.cli.config_file import Config, Section, read_config
from gateway.cli.flags import COMMON_ENGINE_FLAGS, DEFAULT_MODEL, build_parser
from gateway.cli.keys import gather_keys, hide_keys_from_workers
from gateway.cli.operating import log_settings, tls_settings
from gateway.cli.remote import link_settings, ray_settings, refuse_mistyped_guards
from gateway.logs import gathers_worker_logs
from gateway.paths import default_state_dir, from_home
from gateway.profiles import Profiles, load_template
from gateway.settings import (
    ApiSettings,
    BatchSettings,
    ChatSettings,
    CorsSettings,
    ModelSettings,
    PoolSettings,
    QueueSettings,
    ServeSettings,
)
from shared.errors import StartError
from shared.settings import EngineSettings, ParserSettings, PromptPolicy

MAX_MODELS = 64


def parse_arguments(arguments: list[str], default_model: str = DEFAULT_MODEL) -> ServeSettings:
    words = [with_dashes(word) for word in arguments]
    file = build_parser().parse_known_args(words)[0].config
    config = read_config(file) if file else Config()
    args, engine_flags = _parse(words, config.top)
    if config.models:
        if args.model is not None:
            raise StartError(f"{args.model!r} is named as the model, but {file} lists `models`")
        models = _listed_models(words, config, file)
    else:
        args.model = default_model if args.model is None else args.model
        models = [_model(args, engine_flags, config.top)]
    served = [name for model in models for name in {*model.api.names, *model.api.adapters}]
    if twice := [name for name in served if served.count(name) > 1]:
        raise StartError(f"two of `models` are named {twice[0]!r}: set `served-model-name` in each")
    if sum(bool(model.pool.engine.weight_sync_timeout) for model in models) > 1:
        raise StartError("`enable-rl` may be set for only one of `models`: TRL names none")
    keys = gather_keys(args, config.keys, set(served))
    hide_keys_from_workers(config.keys)
    if args.admin_networks is None:
        args.admin_networks = [] if keys else [values.networks("127.0.0.0/8,::1")]
    return ServeSettings(
        models=[replace(m, queue=replace(m.queue, tenants=max(1, len(keys)))) for m in models],
        keys=keys,
        admin_networks=[*chain(*args.admin_networks)],
        cors=CorsSettings(
            origins=[*chain(*args.allowed_origins)],
            methods=[method.upper() for method in chain(*args.allowed_methods)],
            headers=[*chain(*args.allowed_headers)],
            credentials=args.allow_credentials,
        ),
        batches=BatchSettings(
            folder=_state_dir(args) / "batches",
            is_folder_chosen=args.state_dir is not None,
            max_rows=args.max_batch_rows,
            max_file_bytes=args.max_file_bytes,
            max_storage_bytes=args.max_storage_bytes,
        ),
        host=args.host,
        port=args.port,
        uds=args.uds,
        tls=tls_settings(args),
        root_path=args.root_path,
        proxies=[*chain(*args.forwarded_allow_ips)],
        link=link_settings(args, models),
        send_timeout=args.send_timeout,
        shutdown_timeout=args.shutdown_timeout,
        keep_alive_seconds=args.sse_keep_alive_interval,
        idempotency_timeout=args.idempotency_timeout,
        max_idempotency_bytes=args.max_idempotency_bytes,
        max_request_bytes=args.max_request_bytes,
        log=replace(log_settings(args), has_prompts=any(m.api.log_requests for m in models)),
        has_access_log=not args.disable_access_log and args.log_level in ("debug", "info"),
        quiet_paths=frozenset(chain(*args.disable_access_log_for_endpoints)),
        traces_endpoint=args.otlp_traces_endpoint,
        has_page=not args.disable_page,
        has_openapi=not args.disable_fastapi_docs,
    )


def _parse(words: list[str], section: Section) -> tuple[Namespace, list[str]]:
    parser = build_parser()
    args, engine_flags = parser.parse_known_args(words)
    model = take_model(args, engine_flags)
    if section.flags:
        # Of a flag that is given twice the last counts, so the file's come first. The flag
        # between the two keeps a list at the file's end from taking in MODEL.
        _, file_flags = parser.parse_known_args(["serve", *section.flags])
        args, _ = parser.parse_known_args(["serve", *section.flags, "--config=", *words[1:]])
        engine_flags = file_flags + engine_flags
    args.model = section.model if model is None else model
    return args, engine_flags


def take_model(args: Namespace, engine_flags: list[str]) -> str | None:
    """MODEL is not declared, or argparse would take the value of an engine's flag for it."""
    model: str | None = args.model
    if engine_flags and not engine_flags[0].startswith("-"):
        if model:
            raise StartError(f"two models are named: {model!r} and {engine_flags[0]!r}")
        model = engine_flags.pop(0)
    return model


def _listed_models(words: list[str], config: Config, file: str) -> list[ModelSettings]:
    """What the top of the file says holds for each, unless it says otherwise."""
    if len(config.models) > MAX_MODELS:
        raise StartError(f"{file} lists more than {MAX_MODELS} `models`")
    models, top = [], config.top
    for place, own in enumerate(config.models):
        profiles = top.profiles if own.profiles is None else own.profiles
        section = Section(own.model, top.flags + own.flags, profiles)
        try:
            models.append(_model(*_parse(words, section), section))
        except StartError as error:
            raise StartError(f"in {file}, at `models[{place}]`: {error}") from None
    return models


def _model(args: Namespace, engine_flags: list[str], section: Section) -> ModelSettings:
    for flag in COMMON_ENGINE_FLAGS:
        if (value := getattr(args, flag)) is not None:
            engine_flags += [flag, value]
    api = _api(args, Profiles(section.profiles or []))
    engine = _engine(args, engine_flags, api.chat)
    ray = ray_settings(args)
    is_spread = bool(ray or (args.accept_workers and args.link_key))
    if is_spread:
        refuse_mistyped_guards(engine_flags)
    return ModelSettings(
        pool=PoolSettings(
            engine=engine,
            replicas=0 if ray else args.replicas,
            stall_timeout=args.stall_timeout,
            gpus=[*chain(*args.gpus)],
            gathers_logs=gathers_worker_logs(log_settings(args)),
            is_spread=is_spread,
        ),
        queue=QueueSettings(
            max_jobs=args.max_num_queued_reqs,
            max_tokens=args.max_num_queued_tokens,
            resume_timeout=args.resume_timeout,
            routing=args.routing,
            has_remote_workers=is_spread,
        ),
        api=api,
        ray=ray,
    )


def _api(args: Namespace, profiles: Profiles) -> ApiSettings:
    names = args.served_model_name or [args.model]
    adapters = [name for name, _ in args.lora_modules]
    for name in adapters:
        if [*names, *adapters].count(name) > 1:
            raise StartError(f"--lora-modules gives the name {name!r} to a second model")
    return ApiSettings(
        names=names,
        adapters=adapters,
        chat=ChatSettings(
            template=load_template(args.chat_template) if args.chat_template else None,
            template_kwargs=args.default_chat_template_kwargs,
            trust_request_template=args.trust_request_chat_template,
            response_role=args.response_role,
            exclude_tools_when_tool_choice_none=args.exclude_tools_when_tool_choice_none,
            media_domains=frozenset(chain(*args.allowed_media_domains)),
            profiles=profiles,
        ),
        disabled_options=frozenset(chain(*args.disable_options)),
        force_include_usage=args.enable_force_include_usage,
        tokens_as_ids=args.return_tokens_as_token_ids,
        log_requests=args.enable_log_requests,
        max_log_len=args.max_log_len,
    )


def _engine(args: Namespace, flags: list[str], chat: ChatSettings) -> EngineSettings:
    if args.enable_auto_tool_choice and not args.tool_call_parser:
        raise StartError("--enable-auto-tool-choice needs --tool-call-parser")
    templates = [chat.template, *(profile.chat_template for profile in chat.profiles.all)]
    return EngineSettings(
        model=at_home(args.model),
        engine=args.engine,
        flags=flags,
        state_dir=str(_state_dir(args)),
        prompts=PromptPolicy(
            args.max_prompt_tokens,
            args.truncate_prompt_middle,
            args.chat_template_content_format,
            args.trust_control_tokens,
            json.dumps(chat.template_kwargs),
        ),
        parsers=ParserSettings(
            args.tool_call_parser if args.enable_auto_tool_choice else None,
            args.tool_parser_plugin or None,
            args.reasoning_parser or None,
        ),
        adapters={name: at_home(path) for name, path in args.lora_modules},
        chat_templates=list(filter(None, templates)),
        weight_sync_timeout=args.weight_sync_timeout if args.enable_rl else None,
    )


def _state_dir(args: Namespace) -> Path:
    return args.state_dir or default_state_dir()


def at_home(name: str) -> str:
    """No shell expands a tilde in a config file, or after NAME=."""
    return str(from_home(name)) if name.startswith("~/") else name


def with_dashes(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len, and scripts rely on that."""
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)
