"""One sequence to generate, with all that its client has been given so far."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.queue.events import Accepted, Delta, Event, Failed, merge
from shared.errors import Failure
from shared.outputs import Output
from shared.wire import Plan

_ids = itertools.count()


@dataclass(slots=True, eq=False)
class Job:
    index: int
    emit: Callable[[Event], None]
    streamed: bool  # if not, all output comes as one delta at the end
    id: int = field(default_factory=_ids.__next__)
    plan: Plan | None = None
    attempt: int = 0
    weights_epoch: int | None = None
    delivered_ids: list[int] = field(default_factory=list)
    _unsent: list[Output] = field(default_factory=list)

    def accept(self, plan: Plan) -> None:
        self.plan = plan
        self.emit(Accepted(self.index, plan))

    def record(self, output: Output) -> None:
        self.delivered_ids += output.token_ids
        if self.streamed:
            self.emit(Delta(self.index, output))
        else:
            self._unsent.append(output)
            if output.finish:
                self.emit(Delta(self.index, merge(self._unsent)))
                self._unsent = []
        if output.failure:
            self.fail(output.failure)

    def fail(self, failure: Failure) -> None:
        self.emit(Failed(failure))
