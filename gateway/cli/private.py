"""A server that a command starts for its own use."""

import asyncio
import secrets
import signal
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from gateway.server import Server
from gateway.settings import KeySettings, ServeSettings
from shared.errors import StartError

T = TypeVar("T")


class ServerError(StartError):
    """The server ended before the work did."""


def private_settings(settings: ServeSettings, batch_store: Path) -> ServeSettings:
    """It is on loopback, with a key that only this process knows."""
    return replace(
        settings,
        host="127.0.0.1",
        port=0,
        uds=None,
        tls=None,
        has_access_log=False,
        keys=[KeySettings("batch", secrets.token_hex())],
        admin_networks=[],
        shutdown_timeout=0,
        batches=replace(settings.batches, folder=batch_store, is_folder_chosen=True),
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
