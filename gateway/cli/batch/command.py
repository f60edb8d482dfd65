"""Checks the input, has a server run it, and writes the output."""

import asyncio
import secrets
import signal
import sys
from dataclasses import replace
from pathlib import Path

import uvloop

from gateway.api.generating import GENERATING_ROUTES
from gateway.batches.records import Problem, Status
from gateway.batches.rows import Row, model_of
from gateway.batches.validation import validate
from gateway.cli.arguments import parse_arguments
from gateway.cli.batch.client import Client, NotFoundError, RemoteBatch
from gateway.cli.batch.merge import merge
from gateway.cli.batch.options import Options, parse_options
from gateway.cli.batch.progress import describe, follow, summary
from gateway.cli.batch.workspace import Workspace
from gateway.cli.flags import DEFAULT_MODEL
from gateway.cli.logs import start_logging
from gateway.server import Server
from gateway.settings import KeySettings, ServeSettings
from shared.errors import StartError

SOME_FAILED, NO_OUTPUT, INTERRUPTED = 1, 2, 130
PROBLEMS_SHOWN = 10


def run_batch(arguments: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run(parse_options(arguments))
    except (KeyboardInterrupt, asyncio.CancelledError):
        print("Interrupted. The same command carries on.", file=sys.stderr)
        return INTERRUPTED
    except (StartError, OSError) as error:
        print(f"headrace: error: {error}", file=sys.stderr)
        return NO_OUTPUT


def _run(options: Options) -> int:
    if options.output.exists() and not options.output.is_file():
        raise StartError(f"the output must be a plain file, and {options.output} is not")
    first = _check_input(options.input)
    workspace = Workspace(options)
    settings = None if options.url else _own_settings(options, first, workspace)
    start_logging(settings.log_level if settings else "info")
    models = [model.pool.engine.model for model in settings.models] if settings else []
    # Each row goes to its own route, so this matters only to rows that name none.
    endpoint = first.url if first.url in GENERATING_ROUTES else next(iter(GENERATING_ROUTES))
    results, merged = workspace.folder / "results", workspace.folder / "merged"
    with workspace.held(options.url or ", ".join(models)):
        batch = uvloop.run(_fetch_results(options, settings, workspace, endpoint, results))
        workspace.require_same_input()
        failures = merge(options.input, results, merged)
        workspace.publish(merged)
    if options.url:
        uvloop.run(_clear_server(options.url, options.api_key, batch))
    print(summary(batch, failures, options.output))
    return SOME_FAILED if failures else 0


def _check_input(path: Path) -> Row:
    """Before a model is loaded, or a gigabyte sent. The first row says what the file is for."""
    if not path.is_file():
        fault = (
            "is not a plain file, which is needed to carry on" if path.exists() else "is missing"
        )
        raise StartError(f"the input {path} {fault}")
    rows: list[Row] = []
    if problems := validate(path, sys.maxsize, lambda row: None if rows else rows.append(row)):
        raise _cannot_run(path, problems)
    return rows[0]


def _own_settings(options: Options, first: Row, workspace: Workspace) -> ServeSettings:
    """The server is on loopback, with a key that only this process knows."""
    named = model_of(first)
    default_model = named if named and isinstance(named, str) else DEFAULT_MODEL
    settings = parse_arguments(["serve", *options.serve_flags], default_model)
    return replace(
        settings,
        host="127.0.0.1",
        port=0,
        keys=[KeySettings("batch", secrets.token_hex())],
        admin_networks=[],
        shutdown_timeout=0,
        batches=replace(
            settings.batches, folder=workspace.folder / "batches", is_folder_chosen=True
        ),
    )


async def _fetch_results(
    options: Options,
    settings: ServeSettings | None,
    workspace: Workspace,
    endpoint: str,
    results: Path,
) -> RemoteBatch:
    server = settings and Server(settings, is_private=True)
    url, key = (
        (server.url, settings.keys[0].key)
        if server and settings
        else (options.url, options.api_key)
    )
    assert url
    client = Client(url, key, uses_proxies=not server)
    working = asyncio.create_task(_work(client, options.input, workspace, endpoint, results))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, working.cancel)
    if server:
        working.add_done_callback(lambda _: server.stop())
        try:
            if trouble := await server.run():
                raise StartError(" ".join(trouble.split()))
        finally:
            working.cancel()
            await asyncio.wait([working])
    return await working


async def _work(
    client: Client, requests: Path, workspace: Workspace, endpoint: str, results: Path
) -> RemoteBatch:
    async with client.http:
        batch = await follow(client, await _find_or_start(client, requests, workspace, endpoint))
        if batch.status == Status.FAILED or not batch.result_file_ids:
            workspace.abandon()
            cancelled = Problem(batch.status, f"Its batch is {batch.status}.")
            raise _cannot_run(requests, batch.errors.data if batch.errors else [cancelled])
        with results.open("wb") as file:
            for file_id in batch.result_file_ids:
                await client.download(file_id, file)
        return batch


async def _find_or_start(
    client: Client, requests: Path, workspace: Workspace, endpoint: str
) -> RemoteBatch:
    state = workspace.state
    if state.file_id:
        if batch := await client.batch_of(state.file_id):
            print(f"Carrying on with {batch.id}", file=sys.stderr)
            return batch
    else:
        state.file_id = await client.upload(requests)
        workspace.save()
    try:
        batch = await client.create(state.file_id, endpoint)
    except NotFoundError:
        message = "the server does not know the earlier run: give the same --api-key, or remove"
        raise StartError(f"{message} {workspace.folder} to start again") from None
    print(f"Started {batch.id}", file=sys.stderr)
    return batch


async def _clear_server(url: str, api_key: str | None, batch: RemoteBatch) -> None:
    client = Client(url, api_key, uses_proxies=True)
    async with client.http:
        for file_id in (batch.input_file_id, *batch.result_file_ids):
            await client.delete(file_id)


def _cannot_run(path: Path, problems: list[Problem]) -> StartError:
    lines = [f"{path} cannot be run:", *map(describe, problems[:PROBLEMS_SHOWN])]
    return StartError("\n  ".join(lines + ["and more"] * (len(problems) > PROBLEMS_SHOWN)))
