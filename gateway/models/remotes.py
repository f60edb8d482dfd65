"""All of a server's replicas on other machines: those that join it, and those that Ray places."""

import asyncio

from gateway.config.schema import ServerConfig
from gateway.models.served_model import ServedModel
from gateway.supervisor.ray_placement import RayLaunchSpec, keep_placed, require_ray
from gateway.workers.hub import Hub
from gateway.workers.keys import make_keys, read_key
from gateway.workers.messages import Register
from gateway.workers.remote_node import RemoteNode, Send
from shared.errors import StartError

_ANY_ADDRESS = "tcp://0.0.0.0:0"


class Remotes:
    def __init__(self, config: ServerConfig, models: list[ServedModel]) -> None:
        self._config, link = config, config.link
        self._models = models
        if any(model.replicas.ray_address for model in config.models):
            require_ray()
        key, self._ray_key = make_keys()
        if link.link_key:
            key = read_key(link.link_key, "front")
        self._hub = Hub(link.accept_workers or _ANY_ADDRESS, link.link_timeout, key, self._admit)

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._hub.run())
            for model in self._models:
                if (ray := model.config.replicas).ray_address:
                    spec = RayLaunchSpec(
                        *(ray.ray_address, ray.replicas, ray.ray_resources),
                        front=self._hub.address,
                        key=self._ray_key,
                        link_timeout=self._config.link.link_timeout,
                        model=model.config.engine.model,
                        name=model.name,
                        log_level=self._config.log.log_level,
                        logs_json=model.pool.settings.gathers_logs,
                    )
                    group.create_task(keep_placed(spec, model.pool))

    def _admit(self, register: Register, send: Send) -> RemoteNode:
        named = [model for model in self._models if register.model in model.config.names]
        named = named or [m for m in self._models if register.model == m.config.engine.model]
        if len(named) != 1:
            names = ", ".join(repr(model.name) for model in self._models)
            raise StartError(
                f"the worker has the model {register.model[:200]!r}, and the front serves {names}; "
                "if it is one of these, give the worker that --served-model-name"
            )
        return RemoteNode(register, send, named[0].pool, named[0].dispatcher)
