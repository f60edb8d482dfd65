"""What Ray runs on a node for each replica: `headrace worker`, less its command line."""

import uvloop

from gateway.logs import flush_log, start_logging
from gateway.paths import default_state_dir
from gateway.remote.agent import Agent
from gateway.remote.ray_placement import Errand
from gateway.settings import LinkSettings, LogSettings, WorkerCommandSettings


def serve(errand: Errand) -> str:
    """Returns only if the replica has given up, with the reason."""
    settings = WorkerCommandSettings(
        link=LinkSettings(errand.front, None, errand.link_timeout),
        model=errand.model,
        name=errand.name,
        engine=None,
        engine_flags=[],
        state_dir=str(default_state_dir()),
        replicas=1,
        gpus=[],  # Ray leaves only the task's own visible
        log=LogSettings(errand.log_level, errand.logs_json),
        probe_address=None,
    )
    start_logging(settings.log)

    async def run() -> str:
        return str(await Agent(settings, errand.key).run())

    reason = uvloop.run(run())
    flush_log()
    return reason
