"""Reads the command line, starts a private server, and runs the checks on it."""

import argparse
import asyncio
import logging
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import uvloop

from gateway.cli.arguments import parse_arguments
from gateway.cli.doctor.checks import run_checks
from gateway.cli.doctor.client import Client
from gateway.cli.doctor.report import Report
from gateway.cli.flags import DEFAULT_MODEL, SUMMARIES, Parser
from gateway.cli.private import ServerError, private_settings, serve_during
from gateway.logs import flush_log, start_logging
from gateway.profiles import Profiles
from gateway.server import Server
from gateway.settings import ServeSettings
from shared.errors import StartError

log = logging.getLogger("headrace")

INTERRUPTED = 130

_DESCRIPTION = f"""\
{SUMMARIES["doctor"].capitalize()}. It starts a server of its own, with the flags of
`headrace serve`, and kills that server's worker. The default MODEL is
{DEFAULT_MODEL}.

The exit status is 1 if a check fails, and 130 if it is interrupted. The server's log is kept
after a failure, or with --log-file.
"""


def run_doctor(arguments: list[str]) -> int:
    parser = Parser(
        prog="headrace doctor",
        usage="headrace doctor [MODEL] [--json] [serve flags] [engine flags]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, at the end")
    options, serve_flags = parser.parse_known_args(arguments)
    given = parse_arguments(["serve", *serve_flags])
    if len(given.models) > 1:
        raise StartError("doctor checks one model: name it and its flags, in place of --config")
    if given.link or given.models[0].ray:
        raise StartError("doctor checks an engine on this machine: run it where the worker runs")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="headrace-doctor-"))
    settings = _own_settings(given, folder)
    start_logging(settings.log)
    try:
        report = Report(given.models[0].pool.engine.model, settings.log.file, options.json)
        uvloop.run(_examine(settings, report))
        flush_log()
    except (KeyboardInterrupt, asyncio.CancelledError):
        shutil.rmtree(folder)
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    if given.log.file or not report.has_failed:
        shutil.rmtree(folder)
    report.end()
    return int(report.has_failed)


def _own_settings(given: ServeSettings, folder: Path) -> ServeSettings:
    """One replica, without the limits that would refuse a check."""
    [model] = given.models
    api = replace(model.api, disabled_options=frozenset())
    model = replace(
        model,
        pool=replace(model.pool, replicas=1, gathers_logs=True),
        api=replace(api, chat=replace(api.chat, profiles=Profiles([]))),
    )
    logs = replace(given.log, file=given.log.file or folder / "server.log")
    return replace(private_settings(given, folder / "batches"), models=[model], log=logs)


async def _examine(settings: ServeSettings, report: Report) -> None:
    server = Server(settings, is_private=True)
    try:
        await serve_during(server, _check(server, settings.keys[0].key, report))
    except ServerError as error:
        log.error("%s", error)
        report.add("restart" if server.has_loaded_a_model else "start", "failed", str(error))


async def _check(server: Server, key: str, report: Report) -> None:
    began = time.monotonic()
    [engine] = await server.loaded()
    seconds = time.monotonic() - began
    report.add("start", "passed", f"The {engine.engine} engine was ready in {seconds:.0f} s.")
    async with Client(server.url, key, engine) as client:
        await run_checks(client, report)
