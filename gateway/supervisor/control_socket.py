"""The socket on which `headrace reload` reaches a supervisor of its own user, with no API key."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from gateway.supervisor.folders import PrivateFolder, socket_folders
from gateway.supervisor.messages import Reload, Reloaded
from shared.frames import Frames

NAME = "control"
LOOK_SECONDS = 1


async def serve_control(
    folder: PrivateFolder, reload: Callable[[Reload], Awaitable[Reloaded]]
) -> None:
    """Until cancelled. It binds anew if a cleaner of temporary files removes the socket."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        frames: Frames[Reload, Reloaded] = Frames(reader, writer, Reload)
        with contextlib.closing(frames):
            if request := await frames.receive():
                frames.send(await reload(request))

    path = folder.path / NAME
    while True:
        with contextlib.suppress(OSError):
            folder.restore()
            with contextlib.closing(await asyncio.start_unix_server(answer, path)):
                while path.exists():  # noqa: ASYNC110
                    await asyncio.sleep(LOOK_SECONDS)
        await asyncio.sleep(LOOK_SECONDS)


def find_servers() -> dict[int, Path]:
    """The control sockets of this user's running servers, by process id. Root finds everyone's."""
    found = {}
    for folder in socket_folders().glob("headrace-[0-9]*-*"):
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as probe:
            if os.geteuid() in (0, folder.lstat().st_uid):
                probe.connect(str(folder / NAME))
                found[int(folder.name.split("-")[1])] = folder / NAME
    return found
