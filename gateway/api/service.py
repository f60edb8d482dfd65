"""What the routes serve: a model's names, the operator's rules, the queue and the workers."""

import time

from gateway.pool.pool import Pool
from gateway.queue.dispatcher import Dispatcher
from gateway.settings import ApiSettings
from shared.errors import ErrorCode, RequestError


class Service:
    def __init__(self, settings: ApiSettings, dispatcher: Dispatcher, pool: Pool) -> None:
        self.settings = settings
        self.dispatcher = dispatcher
        self.pool = pool
        self.created = int(time.time())
        self.names = settings.names
        self.all_names = [*settings.names, *settings.adapters]

    def resolve(self, name: str | None, *, for_chat: bool = False) -> str:
        """The name to answer under. A request that gives none gets the first."""
        if not name:
            return self.names[0]
        if name not in self.all_names and not (for_chat and self.settings.chat.profiles):
            served = ", ".join(map(repr, self.all_names))
            message = f"The model {name[:200]!r} does not exist. This server has {served}."
            raise RequestError(ErrorCode.MODEL_NOT_FOUND, message, "model")
        return name
