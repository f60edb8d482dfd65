"""All of a server's replicas on other machines: those that join it, and those that Ray places."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from gateway.pool.pool import Pool
from gateway.queue.dispatcher import Dispatcher
from gateway.remote.host import Host, Send
from gateway.remote.hub import Hub
from gateway.remote.keys import make_keys, read_key
from gateway.remote.messages import Knock
from gateway.remote.ray_placement import Errand, keep_placed, require_ray
from gateway.settings import ServeSettings
from shared.errors import StartError


class Served(Protocol):
    name: str
    pool: Pool
    dispatcher: Dispatcher


class Remotes:
    def __init__(self, settings: ServeSettings, served: Sequence[Served]) -> None:
        assert settings.link
        self._link = link = settings.link
        self._models = list(zip(settings.models, served, strict=True))
        self._log_level = settings.log.level
        if any(model.ray for model in settings.models):
            require_ray()
        key, self._ray_key = make_keys()
        if link.key_file:
            key = read_key(link.key_file, "front")
        self._hub = Hub(link, key, self._admit)

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._hub.run())
            for model, served in self._models:
                if model.ray:
                    errand = Errand(
                        ray=model.ray,
                        front=self._hub.address,
                        key=self._ray_key,
                        link_timeout=self._link.timeout,
                        model=model.pool.engine.model,
                        name=served.name,
                        log_level=self._log_level,
                        logs_json=model.pool.gathers_logs,
                    )
                    group.create_task(keep_placed(errand, served.pool))

    def _admit(self, knock: Knock, send: Send) -> Host:
        named = [served for model, served in self._models if knock.model in model.api.names]
        named = named or [s for m, s in self._models if knock.model == m.pool.engine.model]
        if len(named) != 1:
            names = ", ".join(repr(served.name) for _, served in self._models)
            raise StartError(
                f"the worker has the model {knock.model[:200]!r}, and the front serves {names}; "
                "if it is one of these, give the worker that --served-model-name"
            )
        return Host(knock, send, named[0].pool, named[0].dispatcher)
