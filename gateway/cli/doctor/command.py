"""Reads the command line, starts a private server, and runs the checks on it."""

import asyncio
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import uvloop
from msgspec.structs import replace

from gateway import log
from gateway.cli.doctor.checks import run_checks
from gateway.cli.doctor.client import DoctorClient
from gateway.cli.doctor.report import DoctorReport
from gateway.cli.private import (
    INTERRUPTED,
    PrivateServer,
    ServerError,
    private_config,
    serve_during,
)
from gateway.config.flags import CommandParser
from gateway.config.load import load_config
from gateway.config.profiles import Profiles
from gateway.config.schema import DEFAULT_MODEL, ServerConfig
from gateway.telemetry.logs import flush_log, start_logging
from shared.errors import StartError

_DESCRIPTION = f"""\
Check a model's answers and their recovery on this machine. It starts a server of its own, with
the flags of `headrace serve`, and kills that server's worker. The default MODEL is
{DEFAULT_MODEL}.

The exit status is 1 if a check fails, and 130 if it is interrupted. The server's log is kept
after a failure, or with --log-file.
"""


def run_doctor(arguments: list[str]) -> int:
    parser = CommandParser(
        prog="headrace doctor",
        usage="headrace doctor [MODEL] [--json] [serve flags] [engine flags]",
        description=_DESCRIPTION,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, at the end")
    options, serve_flags = parser.parse_known_args(arguments)
    given = load_config(serve_flags)
    if len(given.models) > 1:
        raise StartError("doctor checks one model: name it and its flags, in place of --config")
    if given.has_remote_workers(given.models[0]):
        raise StartError("doctor checks an engine on this machine: run it where the worker runs")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="headrace-doctor-"))
    config = _own_config(given, folder)
    start_logging(config.log, has_prompts=config.logs_prompts)
    try:
        report = DoctorReport(given.models[0].engine.model, config.log.log_file, options.json)
        uvloop.run(_examine(config, folder, report))
        flush_log()
    except (KeyboardInterrupt, asyncio.CancelledError):
        shutil.rmtree(folder)
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    if given.log.log_file or not report.has_failed:
        shutil.rmtree(folder)
    report.end()
    return int(report.has_failed)


def _own_config(given: ServerConfig, folder: Path) -> ServerConfig:
    """One replica, without the limits that would refuse a check."""
    [model] = given.models
    model = replace(
        model,
        replicas=replace(model.replicas, replicas=1),
        requests=replace(model.requests, disable_options=[]),
        profiles=Profiles([]),
    )
    logs = replace(given.log, log_file=given.log.log_file or folder / "server.log")
    return replace(private_config(given), models=[model], log=logs)


async def _examine(config: ServerConfig, folder: Path, report: DoctorReport) -> None:
    server = PrivateServer(config, folder / "batches")
    try:
        await serve_during(server, _check(server, config.keys[0].key, report))
    except ServerError as error:
        log.error("%s", error)
        report.add("restart" if server.has_loaded_a_model else "start", "failed", str(error))


async def _check(server: PrivateServer, key: str, report: DoctorReport) -> None:
    began = time.monotonic()
    [engine] = await server.loaded()
    seconds = time.monotonic() - began
    report.add("start", "passed", f"The {engine.engine} engine was ready in {seconds:.0f} s.")
    async with DoctorClient(server.url, key, engine) as client:
        await run_checks(client, report)
