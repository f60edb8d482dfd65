"""From the command line and the config file to settings."""

import os
import re
from argparse import Namespace
from itertools import chain
from pathlib import Path

from gateway.cli.config_file import Config, read_config
from gateway.cli.flags import COMMON_ENGINE_FLAGS, DEFAULT_MODEL, build_parser
from gateway.cli.vllm_flags import NO_KEYS
from gateway.profiles import Profiles, load_template
from gateway.settings import ApiSettings, ChatSettings, CorsSettings, PoolSettings, ServeSettings
from shared.errors import StartError
from shared.settings import EngineSettings, ParserSettings, PromptPolicy


def parse_arguments(arguments: list[str]) -> ServeSettings:
    if os.environ.get("VLLM_API_KEY"):  # its owner expects a server that is closed to others
        raise StartError(f"VLLM_API_KEY is set, but {NO_KEYS}")
    args, engine_flags, config = _parse([_with_dashes(word) for word in arguments])
    for flag in COMMON_ENGINE_FLAGS:
        if (value := getattr(args, flag)) is not None:
            engine_flags += [flag, value]
    api = _api(args, Profiles(config.profiles))
    return ServeSettings(
        pool=PoolSettings(_engine(args, engine_flags, api.chat), args.replicas, args.stall_timeout),
        api=api,
        cors=CorsSettings(
            origins=[*chain(*args.allowed_origins)],
            methods=[method.upper() for method in chain(*args.allowed_methods)],
            headers=[*chain(*args.allowed_headers)],
            credentials=args.allow_credentials,
        ),
        host=args.host,
        port=args.port,
        max_num_queued_reqs=args.max_num_queued_reqs,
        resume_timeout=args.resume_timeout,
        send_timeout=args.send_timeout,
        shutdown_timeout=args.shutdown_timeout,
        log_level=args.log_level,
    )


def _parse(words: list[str]) -> tuple[Namespace, list[str], Config]:
    parser = build_parser()
    args, engine_flags = parser.parse_known_args(words)
    config = read_config(args.config) if args.config else Config()
    # MODEL is not declared, or argparse would take the value of an engine's flag for it.
    model = args.model
    if engine_flags and not engine_flags[0].startswith("-"):
        if model:
            raise StartError(f"two models are named: {model!r} and {engine_flags[0]!r}")
        model = engine_flags.pop(0)
    if config.flags:
        # Of a flag that is given twice the last counts, so the file's come first. The flag
        # between the two keeps a list at the file's end from taking in MODEL.
        _, file_flags = parser.parse_known_args(["serve", *config.flags])
        args, _ = parser.parse_known_args(["serve", *config.flags, "--config=", *words[1:]])
        engine_flags = file_flags + engine_flags
    args.model = next(name for name in (model, config.model, DEFAULT_MODEL) if name is not None)
    return args, engine_flags, config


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
        admin_networks=[*chain(*args.admin_networks)],
        idempotency_timeout=args.idempotency_timeout,
        max_idempotency_bytes=args.max_idempotency_bytes,
    )


def _engine(args: Namespace, flags: list[str], chat: ChatSettings) -> EngineSettings:
    if args.enable_auto_tool_choice and not args.tool_call_parser:
        raise StartError("--enable-auto-tool-choice needs --tool-call-parser")
    templates = [chat.template, *(profile.chat_template for profile in chat.profiles.all)]
    return EngineSettings(
        model=_at_home(args.model),
        engine=args.engine,
        flags=flags,
        state_dir=str(args.state_dir.expanduser()),
        prompts=PromptPolicy(
            args.max_prompt_tokens, args.truncate_prompt_middle, args.chat_template_content_format
        ),
        parsers=ParserSettings(
            args.tool_call_parser if args.enable_auto_tool_choice else None,
            args.tool_parser_plugin or None,
            args.reasoning_parser or None,
        ),
        adapters={name: _at_home(path) for name, path in args.lora_modules},
        chat_templates=list(filter(None, templates)),
    )


def _at_home(name: str) -> str:
    """No shell expands a tilde in a config file, or after NAME=."""
    return str(Path(name).expanduser()) if name.startswith("~/") else name


def _with_dashes(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len, and scripts rely on that."""
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)
