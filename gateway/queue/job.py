"""One sequence to generate, with all that its client has been given so far."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.queue.events import Accepted, Delta, Event, Failed, Finished
from shared.errors import Failure
from shared.wire import Output, Plan

_ids = itertools.count()


@dataclass(slots=True, eq=False)
class Job:
    index: int
    emit: Callable[[Event], None]
    streamed: bool  # if not, the text comes as one delta at the end
    id: int = field(default_factory=_ids.__next__)
    plan: Plan | None = None
    attempt: int = 0
    weights_epoch: int | None = None
    delivered_ids: list[int] = field(default_factory=list)
    _unsent: list[str] = field(default_factory=list)

    def accept(self, plan: Plan) -> None:
        self.plan = plan
        self.emit(Accepted(self.index, len(plan.prompt_ids)))

    def record(self, output: Output) -> None:
        self.delivered_ids += output.token_ids
        if output.text:
            if self.streamed:
                self.emit(Delta(self.index, output.text))
            else:
                self._unsent.append(output.text)
        if output.failure:
            self.fail(output.failure)
        elif output.finish:
            if self._unsent:
                self.emit(Delta(self.index, "".join(self._unsent)))
            self.emit(Finished(self.index, output.finish, len(self.delivered_ids)))

    def fail(self, failure: Failure) -> None:
        self.emit(Failed(failure))
