"""A front's use of the receiver, which is the server's rank in a trainer's group."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable

from msgspec import Struct

from gateway.supervisor.client import SupervisorClient
from gateway.supervisor.messages import RestartReceiver
from shared.errors import ErrorCode, RequestError, invalid
from shared.frames import Frames
from shared.weight_sync import Join, Received, ToReceiver

GONE = Received("the server's receiver has stopped", has_left=True)


class GroupState(Struct):
    address: str = ""  # the receiver's
    port: int = 0  # on which the receiver listens for the trainer, if it does
    absence: str | None = "no trainer has joined"  # why there is no group


class TrainerGroup:
    def __init__(self, model: str, supervisor: SupervisorClient, seconds: float) -> None:
        """A receiver that takes longer than `seconds` over a command is replaced."""
        self.state = GroupState()
        self._model = model
        self._supervisor = supervisor
        self._seconds = seconds

    def check_address(self, join: Join) -> None:
        """The receiver would find out only after the trainer had begun to wait for it."""
        if join.rank == 0 and (self.state.absence or join.port != self.state.port):
            try:
                socket.create_server((join.host, join.port)).close()
            except OSError as error:
                message = f"The group cannot listen on that `host` and `port`: {error}"
                raise invalid("port", message) from None

    async def restart(self, absence: str) -> None:
        self.state = GroupState(absence=absence)
        outcome = await self._supervisor.ask(RestartReceiver(self._model))
        if outcome.trouble:
            message = f"The receiver of weights cannot be started: {outcome.trouble}."
            raise RequestError(ErrorCode.ENGINE_ERROR, message)
        self.state.address = outcome.address

    async def ask(self, command: ToReceiver) -> Received:
        return await (await self.send(command))

    async def send(self, command: ToReceiver) -> Awaitable[Received]:
        """Once it returns, the receiver does the work even if this front dies."""
        frames: Frames[Received, ToReceiver] | None = None
        with contextlib.suppress(OSError):
            frames = Frames(*await asyncio.open_unix_connection(self.state.address), Received)
            frames.send(command)
        return self._answer(frames)

    async def _answer(self, frames: Frames[Received, ToReceiver] | None) -> Received:
        if not frames:
            return self._note_gone()
        try:
            return await asyncio.wait_for(frames.receive(), self._seconds) or self._note_gone()
        except TimeoutError:
            await self.restart(trouble := f"the group was stuck for {self._seconds:g} s")
            return Received(trouble, has_left=True)
        finally:
            frames.close()

    def _note_gone(self) -> Received:
        self.state.absence = GONE.trouble
        return GONE
