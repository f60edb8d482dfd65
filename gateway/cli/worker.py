"""`headrace worker`."""

import argparse
import asyncio
import signal
from itertools import chain

from gateway.cli import values
from gateway.cli.arguments import at_home, take_model, with_dashes
from gateway.cli.flags import SUMMARIES, Parser, add_gpus
from gateway.cli.keys import hide_keys_from_workers
from gateway.cli.operating import add_logs, log_settings
from gateway.cli.remote import add_link, address
from gateway.http.connections import Connections
from gateway.http.listener import Listener
from gateway.paths import default_state_dir
from gateway.remote.agent import Agent
from gateway.remote.keys import read_key
from gateway.remote.probes import create_probes
from gateway.settings import LinkSettings, WorkerCommandSettings

PROBE_SEND_TIMEOUT = 10

_EPILOG = """\
The engine takes the front's settings. Other flags here go to it too, and win over the front's.
SIGTERM hands the jobs back to the front, and SIGHUP replaces the engines.
"""


def build_worker_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="headrace worker",
        usage="headrace worker MODEL --connect ADDRESS --link-key FILE [options] [engine flags]",
        description=f"{SUMMARIES['worker'].capitalize()}.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--connect", type=address, metavar="ADDRESS", help="the front's --accept-workers")
    add_link(add, "worker")
    add("--model", help="the same as MODEL")
    add("--served-model-name", metavar="NAME", help="the front's name for it, if that is not MODEL")
    add("--engine", type=values.engine, help="default: the front's")
    add("--replicas", type=values.replicas, default=1, metavar="N", help="default: %(default)s")
    add_gpus(add)
    add("--state-dir", type=values.path, metavar="DIR", help="the folder for merged adapters")
    add("--host", default="127.0.0.1", help="for --port (default: %(default)s)")
    add("--port", type=values.port, help="serve /live and /health here (default: nowhere)")
    add_logs(parser.add_argument_group("log").add_argument)
    return parser


def parse_worker_arguments(arguments: list[str]) -> WorkerCommandSettings:
    parser = build_worker_parser()
    args, engine_flags = parser.parse_known_args(list(map(with_dashes, arguments)))
    model = take_model(args, engine_flags) or ""
    for name, value in (
        ("MODEL", model),
        ("--connect", args.connect),
        ("--link-key", args.link_key),
    ):
        if not value:
            parser.error(f"{name} is missing")
    if args.connect.endswith(":0"):
        parser.error("--connect needs the port that the front has taken, not 0")
    hide_keys_from_workers([])
    if not args.replicas:
        parser.error("--replicas must be at least 1")
    return WorkerCommandSettings(
        link=LinkSettings(args.connect, args.link_key, args.link_timeout),
        model=at_home(model),
        name=args.served_model_name or at_home(model),
        engine=args.engine,
        engine_flags=engine_flags,
        state_dir=str(args.state_dir or default_state_dir()),
        replicas=args.replicas,
        gpus=[*chain(*args.gpus)],
        log=log_settings(args),
        probe_address=None if args.port is None else (args.host, args.port),
    )


async def run_worker(settings: WorkerCommandSettings) -> str | None:
    """Serve until a signal comes, or return why it cannot."""
    assert settings.link.key_file
    agent = Agent(settings, read_key(settings.link.key_file, "worker"))
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, agent.restart_engines)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, agent.stop)
    if settings.probe_address is None:
        return await agent.run()
    listener = Listener(*settings.probe_address)
    connections = Connections(create_probes(agent), PROBE_SEND_TIMEOUT)
    probes = asyncio.create_task(connections.serve(listener.socket))
    try:
        return await agent.run()
    finally:
        probes.cancel()
        await connections.close()
