"""Makes a front from what its supervisor sends it."""

import socket
from collections.abc import Callable

from gateway.config.schema import LogConfig
from gateway.config.sources import remembering
from gateway.front.added_models import AddedModels
from gateway.front.server import FrontServer, SupervisorFrames
from gateway.keys.startup import without_stored_secrets
from gateway.supervisor.messages import CannotStart, Launch, ToFront
from shared.control import CONTROL_VERSION
from shared.errors import StartError
from shared.frames import Frames


async def run_front(
    control: socket.socket, listener: socket.socket, start_log: Callable[[LogConfig], None]
) -> int:
    """Gives the exit status."""

    def make(launch: Launch, frames: SupervisorFrames) -> FrontServer:
        if launch.control_version != CONTROL_VERSION:
            raise StartError(
                "this version of Headrace needs a supervisor of its own: "
                "stop the server and start it again"
            )
        added = AddedModels(launch.databases.models, launch.files, launch.edit)
        with remembering(launch.files):
            config = without_stored_secrets(
                added.load_config(launch.arguments), launch.databases.keys
            )
        start_log(config.log)
        return FrontServer(config, launch, frames, listener, added=added)

    return await serve(control, make)


async def serve(
    control: socket.socket, make: Callable[[Launch, SupervisorFrames], FrontServer]
) -> int:
    frames: SupervisorFrames = await Frames.on(control, Launch | ToFront)
    try:
        if isinstance(launch := await frames.receive(), Launch):
            await make(launch, frames).run()
    except StartError as error:
        frames.send(CannotStart(str(error)))
        return 1
    finally:
        await frames.drain()
        frames.close()
    return 0
