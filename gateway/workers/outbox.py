"""Sends commands to one worker, from the event loop."""

import asyncio
from collections.abc import Callable

from shared.wire import Command

# A busy turn of the event loop is long, and the worker should not wait for its end.
COMMANDS_PER_MESSAGE = 32


class Outbox:
    """Commands from one turn of the event loop share a message."""

    def __init__(self, send: Callable[[list[Command]], object]) -> None:
        self._send = send
        self._commands: list[Command] = []

    def send(self, command: Command) -> None:
        if not self._commands:
            asyncio.get_running_loop().call_soon(self._flush)
        self._commands.append(command)
        if len(self._commands) == COMMANDS_PER_MESSAGE:
            self._flush()

    def close(self) -> None:
        self._commands.clear()

    def _flush(self) -> None:
        if self._commands:
            commands, self._commands = self._commands, []
            self._send(commands)
