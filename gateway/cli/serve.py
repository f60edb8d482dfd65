"""`headrace serve`."""

import asyncio
import contextlib
import json
import re
import signal
import sys

import uvloop

from gateway import log
from gateway.config.flags import by_flag, with_dashes
from gateway.config.listing import without_secrets
from gateway.config.load import load_config
from gateway.config.schema import DEFAULT_MODEL, ServerConfig
from gateway.http.listener import Listener
from gateway.http.tls import Tls
from gateway.supervisor.ray_placement import require_ray
from gateway.supervisor.server import Supervisor
from gateway.supervisor.state_folder import MODELS, folder_for_keys
from gateway.telemetry.logs import start_logging
from gateway.workers.keys import read_key


def run_serve(arguments: list[str]) -> str | None:
    """Serve until a signal comes, or return why it cannot."""
    flags = [word for word in arguments if with_dashes(word) != "--dry-run"]
    config = load_config(flags)
    if flags != arguments:
        print(json.dumps(without_secrets(_checked(config, flags)), indent=2))
        if any(model.engine_flags for model in config.models):
            print("Only the engine can check those under `engine-flags`.", file=sys.stderr)
        return None
    start_logging(config.log, has_prompts=config.logs_prompts)
    models = [model.engine.model for model in config.models]
    if models == [DEFAULT_MODEL] and DEFAULT_MODEL not in arguments:
        log.info("Serving a small model. For another: headrace serve HUB_NAME_OR_FOLDER")
    network = config.network
    with contextlib.closing(Listener(network.host, network.port, network.uds)) as listener:
        trouble = uvloop.run(_supervise(config, listener, flags))
    return trouble and _with_source(trouble, config, flags)


def _with_source(trouble: str, config: ServerConfig, flags: list[str]) -> str:
    """An engine names a wrong flag, but does not know that it came from the file."""
    passed = {name for model in config.models for name in by_flag(model.engine_flags)}
    from_file = passed - by_flag(list(map(with_dashes, flags))).keys()
    named = [name for name in re.findall(r"--([\w-]+)", trouble) if name in from_file]
    if named and config.general.config:
        trouble += "" if trouble.endswith((".", "?")) else "."
        return f"{trouble} `{named[0]}` is set in {config.general.config}."
    return trouble


async def _supervise(config: ServerConfig, listener: Listener, flags: list[str]) -> str | None:
    supervisor = Supervisor(config, listener.socket, flags)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, supervisor.restart)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, supervisor.stop)
    return await supervisor.run()


def _checked(config: ServerConfig, flags: list[str]) -> ServerConfig:
    """It takes no port and no folder, so it can run beside the server that it is about."""
    # A supervisor has no need of these.
    from gateway.front.added_models import AddedModels
    from gateway.keys import startup

    if named := config.general.state_dir:
        config = AddedModels(str(named / MODELS), {}).load_config(flags)
    if config.tls.ssl_certfile:
        Tls(config.tls)
    if config.link.link_key:
        read_key(config.link.link_key, "front")
    if any(model.replicas.ray_address for model in config.models):
        require_ray()
    config = startup.without_stored_secrets(config, folder := folder_for_keys(config))
    uvloop.run(startup.check_stored_keys(config, folder))
    return config
