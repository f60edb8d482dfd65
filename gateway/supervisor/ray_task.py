"""What Ray runs on a node for each replica: `headrace worker`, less its command line."""

import uvloop

from gateway.config.schema import LinkConfig, LogConfig, NodeConfig, WorkerConfig
from gateway.supervisor.agent import Agent
from gateway.supervisor.ray_placement import RayLaunchSpec
from gateway.telemetry.logs import flush_log, start_logging


def serve(spec: RayLaunchSpec) -> str:
    """Returns only if the replica has given up, with the reason."""
    # It names no GPUs, as Ray leaves only the task's own visible. Ray would not count a spare.
    config = WorkerConfig(
        NodeConfig(
            connect=spec.front,
            model=spec.model,
            served_model_name=spec.name,
            disable_spare_worker=True,
        ),
        LinkConfig(link_timeout=spec.link_timeout),
        LogConfig(spec.log_level, "json" if spec.logs_json else "text"),
        engine_flags=[],
    )
    start_logging(config.log)

    async def run() -> str:
        return str(await Agent(config, spec.key).run())

    reason = uvloop.run(run())
    flush_log()
    return reason
