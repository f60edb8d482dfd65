"""One rank's part in a weight update."""

import logging
from collections.abc import Callable

import torch

from engine_worker.weight_sync.link import Link
from shared.weight_sync import Join, Leave, LoadTensor, RankOrder, Receive

log = logging.getLogger("headrace.worker")


class Trainee:
    def __init__(
        self,
        rank: int,
        open_link: Callable[[Join, int], Link],
        load: Callable[[str, torch.Tensor], object],
    ) -> None:
        """`rank` counts within the engine."""
        self._rank = rank
        self._open_link = open_link
        self._load = load
        self._link: Link | None = None
        self._received: list[torch.Tensor] = []

    def obey(self, order: RankOrder) -> str | None:
        """What went wrong on the link. A failed load raises, as the model is then in doubt."""
        if isinstance(order, LoadTensor):
            self._load(order.name, self._received.pop())
            return None
        try:
            self._use_link(order)
        except (RuntimeError, OSError) as error:
            log.debug("The link to the trainer failed", exc_info=error)
            self._use_link(Leave())  # at once, so that the other ranks stop waiting too
            return str(error).partition("\n")[0][:300] or type(error).__name__
        return None

    def _use_link(self, order: Join | Receive | Leave) -> None:
        if isinstance(order, Join):
            self._link = self._open_link(order, order.first_rank + self._rank)
        elif isinstance(order, Receive):
            assert self._link
            self._received = [self._link.receive(order.shape, getattr(torch, order.dtype))]
        elif link := self._link:
            self._link, self._received = None, []
            link.close()
