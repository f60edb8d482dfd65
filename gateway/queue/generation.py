"""The jobs of one request, and the queue of their events."""

import asyncio
from collections.abc import Sequence
from types import TracebackType
from typing import Self

from msgspec.structs import replace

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
    prompt_names: Sequence[str] = ()  # where the request has each, unless they are one list
    tokens_per_read = 1  # but for the first read, and for one that ends a choice
    _prepare_only = _has_been_read = False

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
        tokens = sum([source.guessed_tokens for source in self._sources])
        self._dispatcher.admit(self.claim, len(self._jobs), tokens)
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
        while not self._unread or (self.tokens_per_read > 1 and self._awaits_more_tokens()):
            await self._take_events()
        self._has_been_read = True
        unread, self._unread = self._unread, {}
        return [Delta(index, merge(outputs)) for index, outputs in unread.items()]

    async def read_to_end(self) -> list[Delta]:
        """Whole choices, in order. Only for a generation that is not streamed."""
        deltas = []
        while not self.done:
            deltas += await self.read()
        return sorted(deltas, key=lambda delta: delta.index)

    def _awaits_more_tokens(self) -> bool:
        if self._failure or not self._has_been_read:
            return False
        return all(
            not outputs[-1].finish and sum(len(o.token_ids) for o in outputs) < self.tokens_per_read
            for outputs in self._unread.values()
        )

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

    def _located(self, event: Failed) -> Failure:
        """Among several prompts, a refusal says which."""
        failure = event.failure
        if event.index is None or not failure.param or len(self._sources) == 1:
            return failure
        if (place := event.index // self._per_prompt) in self._plans:
            return failure
        name = self.prompt_names[place] if self.prompt_names else f"{failure.param}[{place}]"
        return replace(failure, message=f"{failure.message} This is about `{name}`.")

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
                self._failure = self._located(event)
                break
