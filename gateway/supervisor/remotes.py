"""Accepts workers on other machines: those that join by themselves, and those that Ray places."""

import asyncio
from functools import partial

from gateway.config.schema import ServerConfig
from gateway.supervisor.fleet import Fleet
from gateway.supervisor.ray_placement import RayLaunchSpec, keep_placed, require_ray
from gateway.workers.hub import Hub
from gateway.workers.keys import make_keys, read_key

_ANY_ADDRESS = "tcp://0.0.0.0:0"


class Remotes:
    def __init__(self, config: ServerConfig, fleet: Fleet) -> None:
        self._config, link = config, config.link
        self._fleet = fleet
        if any(model.replicas.ray_address for model in config.models):
            require_ray()
        key, self._ray_key = make_keys()
        if link.link_key:
            key = read_key(link.link_key, "front")
        self._hub = Hub(link.accept_workers or _ANY_ADDRESS, link.link_timeout, key, fleet.admit)

    async def run(self) -> None:
        """Until cancelled."""
        machine = self._fleet.machine
        async with asyncio.TaskGroup() as group:
            group.create_task(self._hub.run())
            for model in self._config.models:
                if (ray := model.replicas).ray_address:
                    spec = RayLaunchSpec(
                        *(ray.ray_address, ray.replicas, ray.ray_resources),
                        front=self._hub.address,
                        key=self._ray_key,
                        link_timeout=self._config.link.link_timeout,
                        model=model.engine.model,
                        name=model.names[0],
                        log_level=self._config.log.log_level,
                        logs_json=machine.gathers_logs,
                    )
                    give_up = partial(self._give_up, spec.name)
                    group.create_task(keep_placed(spec, machine.secret_variables, give_up))

    def _give_up(self, model: str, reason: str) -> None:
        """What has never worked is a wrong setting, which waiting cannot fix."""
        if (pool := self._fleet.current.get(model)) and not pool.has_served:
            pool.failure = reason
            self._fleet.machine.note_change()
