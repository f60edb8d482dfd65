"""What the routes serve: a model's names and its queue."""

import time
from dataclasses import dataclass, field

from gateway.queue.dispatcher import Dispatcher
from shared.errors import ErrorCode, RequestError


@dataclass(frozen=True)
class Service:
    names: list[str]
    dispatcher: Dispatcher
    created: int = field(default_factory=lambda: int(time.time()))

    def resolve(self, name: str | None) -> str:
        """The name to answer under. A request that gives none gets the first."""
        if not name:
            return self.names[0]
        if name not in self.names:
            served = ", ".join(map(repr, self.names))
            message = f"The model {name[:200]!r} does not exist. This server has {served}."
            raise RequestError(ErrorCode.MODEL_NOT_FOUND, message, "model")
        return name
