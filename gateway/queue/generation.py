"""The jobs of one request, and the queue of their events."""

import asyncio
from types import TracebackType
from typing import Self

from gateway.queue.dispatcher import Dispatcher
from gateway.queue.events import Accepted, Delta, Failed, merge
from gateway.queue.inbox import Inbox
from gateway.queue.job import Job, Source, Standing
from gateway.queue.tenant import Claim
from shared.errors import ErrorCode, Failure, RequestError, invalid
from shared.outputs import Output
from shared.prompts import Prompt
from shared.sampling import Sampling
from shared.wire import Plan

# Each takes about 100 bytes in the front, and as many again in the reply.
MAX_LOGPROBS_PER_REQUEST = 4_000_000


class Generation:
    """Jobs start when the `with` block is entered, and those left at its end are cancelled."""

    arrives_at_once = False
    _prepare_only = False

    def __init__(
        self,
        dispatcher: Dispatcher,
        claim: Claim,
        prompts: list[Prompt],
        sampling: Sampling,
        *,
        jobs_per_prompt: int,
        streamed: bool,
    ) -> None:
        self._dispatcher = dispatcher
        standing = Standing()
        self._sources = [
            Source(claim, prompt, sampling, self._prepare_only, standing) for prompt in prompts
        ]
        self.claim = claim
        self._sampling = sampling
        self._per_prompt = self.choices_per_prompt = jobs_per_prompt
        self._inbox = Inbox()
        count = len(prompts) * jobs_per_prompt
        self._jobs = [
            Job(self._sources[index // jobs_per_prompt], self._inbox.put, index, streamed)
            for index in range(count)
        ]
        self._unaccepted = self._unfinished = count
        self._plans: dict[int, Plan] = {}
        self._unread: dict[int, list[Output]] = {}
        self._failure: Failure | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._dispatcher.admit(self.claim, len(self._jobs))
        if seconds := self.claim.queue_timeout:
            self._deadline = asyncio.get_running_loop().call_later(seconds, self._stop_waiting)
        for start in range(0, len(self._jobs), self._per_prompt):
            self._dispatcher.submit(self._jobs[start : start + self._per_prompt])
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.claim.tenant.close_request()
        if self._deadline:
            self._deadline.cancel()
        if self._unfinished:
            self._dispatcher.cancel(self._jobs)

    def abandon(self, failure: Failure) -> None:
        """Stop the jobs now, whatever the reader is waiting for."""
        self._dispatcher.cancel(self._jobs)
        self._inbox.put(Failed(failure))

    @property
    def job_count(self) -> int:
        return len(self._jobs)

    @property
    def choice_count(self) -> int:
        return len(self._sources) * self.choices_per_prompt

    @property
    def prompt_tokens(self) -> int:
        return sum(len(plan.prompt_ids) for plan in self._plans.values())

    @property
    def done(self) -> bool:
        return not self._unfinished and not self._unread

    def plan_of(self, choice: int) -> Plan:
        return self._plans[choice // self.choices_per_prompt]

    async def accepted(self) -> None:
        """Return once every prompt is prepared. After this, no error is the client's fault."""
        while self._unaccepted > 0:
            await self._take_events()
        if (count := self._most_logprobs()) > MAX_LOGPROBS_PER_REQUEST:
            raise invalid(
                "logprobs",
                f"The request could yield {count} `logprobs`, and the limit is "
                f"{MAX_LOGPROBS_PER_REQUEST}. Ask for fewer, or set a lower `max_tokens`.",
            )

    async def read(self) -> list[Delta]:
        """All that is new, as one delta per choice. A failure comes after what preceded it."""
        while not self._unread:
            await self._take_events()
        unread, self._unread = self._unread, {}
        return [Delta(index, merge(outputs)) for index, outputs in unread.items()]

    async def read_to_end(self) -> list[Delta]:
        """Whole choices, in order. Only for a generation that is not streamed."""
        deltas = []
        while not self.done:
            deltas += await self.read()
        return sorted(deltas, key=lambda delta: delta.index)

    def _stop_waiting(self) -> None:
        if not any(job.delivered_ids or job.first_token_at for job in self._jobs):
            message = f"The answer did not begin within {self.claim.queue_timeout:g} s."
            self.abandon(Failure(ErrorCode.QUEUE_TIMEOUT, message, "queue_timeout"))

    def _most_logprobs(self) -> int:
        count = 0
        for plan in self._plans.values():
            if (top := self._sampling.logprobs) is not None:
                count += (top + 1) * plan.max_tokens
            if (top := self._sampling.prompt_logprobs) is not None:
                count += (top + 1) * len(plan.prompt_ids)
        return count * self._per_prompt

    async def _take_events(self) -> None:
        if self._failure:
            raise RequestError.of(self._failure)
        for event in await self._inbox.take_all():
            if isinstance(event, Delta):
                self._unread.setdefault(event.index, []).append(event.output)
                if event.output.finish:
                    self._unfinished -= 1
            elif isinstance(event, Accepted):
                self._unaccepted -= 1
                self._plans.setdefault(event.index // self._per_prompt, event.plan)
            elif isinstance(event, Failed):
                self._failure = event.failure
                break
