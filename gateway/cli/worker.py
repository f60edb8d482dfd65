"""`headrace worker`."""

import asyncio
import signal

import uvloop
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.load import load_worker_config
from gateway.config.schema import WorkerConfig
from gateway.http.connections import Connections
from gateway.http.listener import Listener
from gateway.supervisor.agent import Agent
from gateway.telemetry.logs import start_logging
from gateway.workers.keys import read_key

PROBE_SEND_TIMEOUT = 10


def run_worker(arguments: list[str]) -> str | None:
    """Serve until a signal comes, or return why it cannot."""
    config = load_worker_config(arguments)
    start_logging(config.log)
    return uvloop.run(_supervise(config))


async def _supervise(config: WorkerConfig) -> str | None:
    assert config.link.link_key
    agent = Agent(config, read_key(config.link.link_key, "worker"))
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, agent.restart_engines)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, agent.stop)
    if config.node.port is None:
        return await agent.run()
    listener = Listener(config.node.host, config.node.port)
    connections = Connections(create_probes(agent), PROBE_SEND_TIMEOUT)
    await connections.start(listener.socket)
    try:
        return await agent.run()
    finally:
        await connections.close()


def create_probes(agent: Agent) -> ASGIApp:
    """GET /live and /health, for whatever runs the worker."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        status, state = 404, "route_not_found"
        if scope["path"] == "/live" or (scope["path"] == "/health" and agent.is_serving):
            status, state = 200, "ok"
        elif scope["path"] == "/health":
            status, state = 503, "not_serving"
        if scope["type"] == "http":
            await JSONResponse({"status": state}, status)(scope, receive, send)

    return app
