"""The jobs of a token-level request: its caller can stop it by name, and read it token by token."""

from collections import deque
from typing import Self

from gateway.requests.generation import Generation
from gateway.scheduler.events import Delta
from gateway.scheduler.tenant import Tenant
from shared.outputs import Finish, Output

# Each round repeats all the text so far, so a reader that is far behind gets a few at a time.
ROUNDS_PER_READ = 16
ABORT = "abort"  # a notice to the fronts from before a reload


def trace_name(tenant: Tenant, trace_id: str) -> str:
    """As other fronts know it."""
    return f"trace\0{tenant.owner}\0{trace_id}"


class AbortableGeneration(Generation):
    trace_id: str | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        choices = [index for index in range(self.choice_count) if index not in self._ended_before]
        self._tokens = {index: deque[Output]() for index in choices}
        if self.trace_id:
            self.queue_context.tenant.aborts_by_trace.setdefault(self.trace_id, set()).add(
                self._abort
            )
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        if self.trace_id:
            aborts_by_trace = self.queue_context.tenant.aborts_by_trace
            aborts_by_trace[self.trace_id].remove(self._abort)
            if not aborts_by_trace[self.trace_id]:
                del aborts_by_trace[self.trace_id]
        super().__exit__(kind, error, None)

    def stream(self) -> None:
        super().stream()
        for job in self._jobs:
            job.is_read_by_step = True

    @property
    def done(self) -> bool:
        return not self._tokens

    async def read(self) -> list[Delta]:
        """Whole rounds. A round has one token of each choice that has not ended, in order."""
        while not self._has_a_round():
            await self._take_events()
        deltas = []
        for _ in range(ROUNDS_PER_READ):
            if all(self._tokens.values()):
                for index, tokens in list(self._tokens.items()):
                    deltas.append(Delta(index, output := tokens.popleft()))
                    if output.finish:
                        del self._tokens[index]
        return deltas

    def _has_a_round(self) -> bool:
        unread, self._unread = self._unread, {}
        for index, outputs in unread.items():
            for output in outputs:
                self._tokens[index] += _one_by_one(output) if self.is_streamed else [output]
        return all(self._tokens.values())

    def _abort(self) -> None:
        """Each choice ends with the tokens that it has."""
        self._unaccepted = 0
        for job in self._dispatcher.cancel(self._jobs):
            job.record(Output(job.id, job.attempt, [], "", Finish("abort")))


def _one_by_one(output: Output) -> list[Output]:
    """A step can give several tokens. Their text and logprobs go with the last."""
    early = [Output(output.job, output.attempt, [token], "") for token in output.token_ids[:-1]]
    if early:
        output.token_ids = output.token_ids[-1:]
    return [*early, output] if output.token_ids or output.finish else []
