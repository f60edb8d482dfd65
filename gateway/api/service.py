"""One model as the routes see it: its names, the operator's rules, its queue and its workers."""

import time

from gateway.pool.pool import Pool
from gateway.pool.weight_sync import WeightSync
from gateway.queue.dispatcher import Dispatcher
from gateway.settings import ModelSettings


class Service:
    def __init__(self, settings: ModelSettings, is_one_of_several: bool) -> None:
        self.settings = settings.api
        self.name = settings.api.names[0]
        self.created = int(time.time())
        self.dispatcher = Dispatcher(settings.queue)
        self.pool = Pool(settings.pool, self.dispatcher, self.name if is_one_of_several else None)
        timeout = settings.pool.engine.weight_sync_timeout
        self.weight_sync = WeightSync(self.pool, self.dispatcher, timeout) if timeout else None

    @property
    def takes_images(self) -> bool:
        return "images" in self.dispatcher.require_engine().options

    @property
    def is_settled(self) -> bool:
        """Its tasks are known, or it has failed to load."""
        return bool(self.dispatcher.capabilities or self.pool.failure)

    def is_made_for(self, task: str) -> bool:
        return bool((engine := self.dispatcher.capabilities) and task in engine.tasks)

    def can(self, task: str) -> bool:
        """False until the model is loaded. Embeddings can be scored by their cosine."""
        return self.is_made_for(task) or (task == "score" and self.is_made_for("embed"))
