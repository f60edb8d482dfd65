"""Checks the input, starts a server if none is given, and writes the output."""

import asyncio
import signal
import sqlite3
import sys
import traceback
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path

import uvloop
from tqdm import tqdm

from gateway.api.core.route import ROUTES, InferenceRoute
from gateway.batches.input import Row, model_of, validate
from gateway.cli.batch.client import ApiClient, RemoteBatch
from gateway.cli.batch.fetch import delete_files, fetch_results
from gateway.cli.batch.merge import merge
from gateway.cli.batch.options import Options, parse_options
from gateway.cli.batch.progress import cannot_run, summary
from gateway.cli.batch.workspace import Workspace
from gateway.cli.private import (
    INTERRUPTED,
    PrivateServer,
    ServerError,
    interruptible,
    private_config,
    serve_during,
)
from gateway.config.load import load_config
from gateway.config.schema import DEFAULT_MODEL, LogConfig, ServerConfig
from gateway.telemetry.logs import flush_log, start_logging
from shared.errors import StartError

SOME_FAILED, NO_OUTPUT = 1, 2

_Work = Callable[[ApiClient], Coroutine[None, None, RemoteBatch]]


def run_batch(arguments: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            return _run(parse_options(arguments))
        finally:
            flush_log()  # the summary comes after it
    except (KeyboardInterrupt, asyncio.CancelledError):
        print("Interrupted. The same command carries on.", file=sys.stderr)
        return INTERRUPTED
    except (StartError, OSError, sqlite3.Error) as error:
        print(f"headrace: error: {error}", file=sys.stderr)
    except Exception:  # Python's own status would say that there is output
        traceback.print_exc()
    return NO_OUTPUT


def _run(options: Options) -> int:
    if options.output.exists() and not options.output.is_file():
        raise StartError(f"the output must be a plain file, and {options.output} is not")
    first, workspace = _check_input(options.input), Workspace(options)
    # Each row goes to its own route, so this matters only to rows that name none.
    paths = [route.path for route in ROUTES if isinstance(route, InferenceRoute)]
    endpoint = first.url if first.url in paths else "/v1/chat/completions"
    work = partial(fetch_results, requests=options.input, endpoint=endpoint, workspace=workspace)
    fetch: Callable[[], Coroutine[None, None, RemoteBatch]]
    if options.url:
        start_logging(LogConfig(), _above_the_bar)
        connect = partial(ApiClient, options.url, options.api_key, uses_proxies=True)
        target, fetch = options.url, lambda: interruptible(work(connect()))
    else:
        config = _own_config(options, first)
        start_logging(config.log, _above_the_bar, config.logs_prompts)
        target, fetch = _models_in(config), lambda: _on_own_server(config, work, workspace)
    with workspace.held(target):
        batch = uvloop.run(fetch())
        workspace.require_same_input()
        failures = merge(options.input, workspace.results, workspace.merged)
        workspace.publish()
    if options.url:
        uvloop.run(delete_files(connect(), batch))
    flush_log()
    print(summary(batch, failures, options.output))
    return SOME_FAILED if failures else 0


def _above_the_bar(text: str) -> None:
    tqdm.write(text, sys.stderr)


def _check_input(path: Path) -> Row:
    """Before a model is loaded, or a gigabyte sent. The first row says what the file is for."""
    if not path.is_file():
        fault = "is not a plain file, as it must be to carry on" if path.exists() else "is missing"
        raise StartError(f"the input {path} {fault}")
    rows: list[Row] = []
    if problems := validate(path, sys.maxsize, lambda row: None if rows else rows.append(row)):
        raise cannot_run(path, problems)
    return rows[0]


def _own_config(options: Options, first: Row) -> ServerConfig:
    named = model_of(first)
    default_model = named if named and isinstance(named, str) else DEFAULT_MODEL
    config = load_config(options.serve_flags, default_model)
    if options.input.stat().st_size > config.batches.max_file_bytes:
        raise StartError(f"{options.input} is larger than --max-file-bytes, which can be raised")
    return private_config(config)


def _models_in(config: ServerConfig) -> str:
    names = [(m.engine.model, *m.names, *m.adapters) for m in config.models]
    return ", ".join(" as ".join(dict.fromkeys(own)) for own in names)


async def _on_own_server(config: ServerConfig, work: _Work, workspace: Workspace) -> RemoteBatch:
    server = PrivateServer(config, workspace.store)
    client = ApiClient(server.url, config.keys[0].key, uses_proxies=False)
    try:
        return await serve_during(server, work(client))
    except ServerError:
        if workspace.is_new and not server.has_loaded_a_model:
            workspace.abandon()  # or a mistyped model would stand in the way of the right one
        raise
