"""A server that a command starts for its own use."""

import asyncio
import secrets
import signal
from collections.abc import Coroutine
from typing import TypeVar

from msgspec.structs import replace

from gateway.config.schema import AccessConfig, KeyConfig, ServerConfig, TlsConfig
from gateway.server import Server
from shared.errors import StartError

INTERRUPTED = 130  # the exit status after Ctrl-C

T = TypeVar("T")


class ServerError(StartError):
    """The server ended before the work did."""


def private_config(config: ServerConfig) -> ServerConfig:
    """It is on loopback, with a key that only this process knows."""
    return replace(
        config,
        network=replace(config.network, host="127.0.0.1", port=0, uds=None, shutdown_timeout=0),
        tls=TlsConfig(),
        access=AccessConfig(),
        telemetry=replace(config.telemetry, disable_access_log=True),
        keys=[KeyConfig("batch", secrets.token_hex())],
    )


async def serve_during(server: Server, work: Coroutine[None, None, T]) -> T:
    working = asyncio.create_task(interruptible(work))
    working.add_done_callback(lambda _: server.stop())
    try:
        trouble = await server.run()
    finally:
        working.cancel()
        await asyncio.wait([working])
    if trouble:
        raise ServerError(" ".join(trouble.split()))
    return await working


async def interruptible(work: Coroutine[None, None, T]) -> T:
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await task
