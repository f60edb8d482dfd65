"""Checks the input, starts a server if none is given, and writes the output."""

import asyncio
import signal
import sqlite3
import sys
import traceback
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Protocol

import uvloop
from tqdm import tqdm

from gateway.cli.batch.client import ApiClient, RemoteBatch
from gateway.cli.batch.fetch import delete_files, fetch_results
from gateway.cli.batch.options import Options, TableOptions, Target, parse_options
from gateway.cli.batch.progress import summary
from gateway.cli.batch.request_file import RequestFile
from gateway.cli.batch.results import Tally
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
from gateway.config.schema import LogConfig, ServerConfig
from gateway.telemetry.logs import flush_log, start_logging
from shared.errors import StartError

SOME_FAILED, NO_OUTPUT = 1, 2

_Work = Callable[[ApiClient], Coroutine[None, None, RemoteBatch]]
_ONLY_TABLES = {".csv", ".tsv", ".parquet", ".xlsx"}


class Input(Protocol):
    """A file of requests, or a table."""

    endpoint: str
    default_model: str
    settings: bytes  # whatever shapes the requests, besides the file
    replaces: str | None  # in a retry, the digest of the output that it may replace

    def requests(self) -> Path | None:
        """The file to upload, unless no row is left to run."""

    def merge(self) -> Tally:
        """Makes the workspace's `merged` from its `results`."""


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
    _require_plain_files(options)
    workspace = Workspace(options)
    work, target = _input_of(options, workspace)
    if target.url:
        start_logging(LogConfig(), _above_the_bar)
        name, config = target.url, None
    else:
        flags = target.serve_flags + (["--model", target.model] if target.model else [])
        config = private_config(load_config(flags, work.default_model))
        start_logging(config.log, _above_the_bar, config.logs_prompts)
        name = _models_in(config)
    connect, batch = partial(ApiClient, name, options.api_key), None
    with workspace.held(name, work.settings, work.replaces):
        requests = None if workspace.state.file_id else work.requests()
        if requests or workspace.state.file_id:
            fetch = partial(fetch_results, requests, work.endpoint, workspace)
            if config and requests and requests.stat().st_size > config.batches.max_file_bytes:
                raise StartError(f"{options.input} needs a larger --max-file-bytes")
            batch = uvloop.run(
                _on_own_server(config, fetch, workspace)
                if config
                else interruptible(fetch(connect()))
            )
        else:
            workspace.results.write_bytes(b"")
        workspace.require_same_input()
        tally = work.merge()
        workspace.publish(has_failures=bool(tally.failures))
    if target.url and batch:
        uvloop.run(delete_files(connect(), batch))
    flush_log()
    print(summary(tally, batch, options.output))
    return SOME_FAILED if tally.failures else 0


def _require_plain_files(options: Options) -> None:
    if options.output.exists() and not options.output.is_file():
        raise StartError(f"the output must be a plain file, and {options.output} is not")
    if not (path := options.input).is_file():
        fault = "is not a plain file, as it must be to carry on" if path.exists() else "is missing"
        raise StartError(f"the input {path} {fault}")


def _input_of(options: Options, workspace: Workspace) -> tuple[Input, Target]:
    """A retry of a table also takes the earlier run's target."""
    is_table_retry = options.retry_failed and (
        workspace.answers.exists() or options.input.suffix.lower() in _ONLY_TABLES
    )
    if is_table_retry or options.table != TableOptions():
        # Imported here, as an install with only the front lacks its libraries.
        from gateway.cli.batch.table_file import TableFile

        table = TableFile(options, workspace)
        return table, table.options.target
    if options.target.url and options.target.model:
        raise StartError(
            "--model cannot go with --url for a file of requests: its rows name theirs"
        )
    return RequestFile(options, workspace), options.target


def _above_the_bar(text: str) -> None:
    tqdm.write(text, sys.stderr)


def _models_in(config: ServerConfig) -> str:
    names = [(m.engine.model, *m.names, *m.adapters) for m in config.models]
    return ", ".join(" as ".join(dict.fromkeys(own)) for own in names)


async def _on_own_server(config: ServerConfig, work: _Work, workspace: Workspace) -> RemoteBatch:
    server = PrivateServer(config, workspace.store)
    client = ApiClient(server.url, config.keys[0].key)
    try:
        return await serve_during(server, work(client))
    except ServerError:
        if workspace.is_new and not server.has_loaded_a_model:
            workspace.abandon()  # or a mistyped model would stand in the way of the right one
        raise
