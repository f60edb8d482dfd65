"""One rank's part in a weight update."""

from collections.abc import Callable

import torch

from engine_worker import log
from engine_worker.weights.transport import Transport
from shared.weight_sync import Join, Leave, LoadTensor, RankCommand, Receive


class WeightReceiver:
    def __init__(
        self,
        rank: int,
        open_link: Callable[[Join, int], Transport],
        load: Callable[[str, torch.Tensor], object],
    ) -> None:
        """`rank` counts within the engine."""
        self._rank = rank
        self._open_link = open_link
        self._load = load
        self._transport: Transport | None = None
        self._received: list[torch.Tensor] = []

    def handle(self, command: RankCommand) -> str | None:
        """What went wrong on the link. A failed load raises, as the model is then in doubt."""
        if isinstance(command, LoadTensor):
            self._load(command.name, self._received.pop())
            return None
        try:
            self._use_transport(command)
        except (RuntimeError, OSError) as error:
            log.debug("The link to the trainer failed", exc_info=error)
            self._use_transport(Leave())  # at once, so that the other ranks stop waiting too
            return str(error).partition("\n")[0][:300] or type(error).__name__
        return None

    def _use_transport(self, command: Join | Receive | Leave) -> None:
        if isinstance(command, Join):
            self._transport = self._open_link(command, command.first_rank + self._rank)
        elif isinstance(command, Receive):
            assert self._transport
            self._received = [self._transport.receive(command.shape, getattr(torch, command.dtype))]
        elif transport := self._transport:
            self._transport, self._received = None, []
            transport.close()
