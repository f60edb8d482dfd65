"""The jobs of one request, and the queue of their events."""

import asyncio
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from msgspec.structs import replace

from gateway.scheduler.dispatcher import Dispatcher, reseeded
from gateway.scheduler.events import Accepted, Delta, Event, Failed, merge
from gateway.scheduler.job import Job, PromptSource, RequestProgress
from gateway.scheduler.tenant import REVOKED, QueueContext
from gateway.telemetry.usage import Counts
from shared.errors import ErrorCode, Failure, RequestError, invalid
from shared.outputs import Output
from shared.prompts import Prompt
from shared.sampling import Sampling
from shared.wire import PreparedRequest

# Each takes about 100 bytes in the front, and as many again in the reply.
MAX_LOGPROBS_PER_REQUEST = 4_000_000
MAX_LOGPROBS_OF_ROLLOUTS = 20_000_000

_CANCELLATIONS = frozenset({ErrorCode.CLIENT_LEFT, REVOKED.code})


def answer_tokens(choices: list[Output], per_prompt: int) -> tuple[int, int]:
    """The cached and the generated tokens in whole choices."""
    cached = sum(output.cached_tokens for output in choices[::per_prompt])
    return cached, sum(len(output.token_ids) for output in choices)


class TokenUsage(NamedTuple):
    """Of one request, as its client is told."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reasoning_tokens: int = 0


@dataclass
class ChoiceProgress:
    """How far a recorded answer had come."""

    weights_epoch: str
    token_ids: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    has_ended: bool = False


class Inbox:
    """One request's events. It has one reader, which takes all there is, so it is cheap.

    It needs no limit of its own: a job emits at most one delta per token.
    """

    __slots__ = ("_events", "_reader")

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._reader: asyncio.Future[None] | None = None

    def put(self, event: Event) -> None:
        self._events.append(event)
        if reader := self._reader:
            self._reader = None
            if not reader.cancelled():
                reader.set_result(None)

    async def take_all(self) -> list[Event]:
        if not self._events:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        events, self._events = self._events, []
        return events


class ValidRequest(NamedTuple):
    """What a dialect has made of a request, once every option has been checked."""

    dispatcher: Dispatcher
    queue_context: QueueContext
    prompts: list[Prompt]
    sampling: Sampling
    name_of: Callable[[str], str] = str  # gives the client's name for an option


class Generation:
    """Jobs start when the `with` block is entered, and those left at its end are cancelled."""

    is_buffered = False  # even a stream gets the whole answer at once
    prompt_names: Sequence[str] = ()  # where the request has each, unless they are one list
    tokens_per_read = 1  # but for the first read, and for one that ends a choice
    ended_at: int | None = None  # if its answer is read from a record
    counts_at_exit = True  # if not, whoever stores its answer counts its usage
    _logprob_limit = MAX_LOGPROBS_PER_REQUEST
    _ended_before: Set[int] = frozenset()
    _prepare_only = _has_been_read = _is_resumed = _is_accepted = False

    def __init__(self, request: ValidRequest, jobs_per_prompt: int = 1) -> None:
        self._dispatcher, queue_context, prompts, sampling, self._name_of = request
        progress = RequestProgress()
        self._sources = [
            PromptSource(queue_context, prompt, sampling, self._prepare_only, progress)
            for prompt in prompts
        ]
        self.queue_context = queue_context
        self._sampling = sampling
        self._per_prompt = self.choices_per_prompt = jobs_per_prompt
        self._inbox = Inbox()
        count = len(prompts) * jobs_per_prompt
        self._jobs = [
            Job(self._sources[index // jobs_per_prompt], self._inbox.put, index)
            for index in range(count)
        ]
        self._unaccepted = self._unfinished = count
        self.prepared: dict[int, PreparedRequest] = {}
        self._unread: dict[int, list[Output]] = {}
        self._failure: Failure | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if self._is_resumed:
            return self._go_on()
        tokens = sum([source.guessed_tokens for source in self._sources])
        self._dispatcher.admit(self.queue_context, len(self._jobs), tokens)
        if seconds := self.queue_context.queue_timeout:
            self._deadline = asyncio.get_running_loop().call_later(seconds, self._stop_waiting)
        self._submit()
        self.queue_context.tenant.cancels.add(self.cancel)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        self.queue_context.tenant.close_request()
        self.queue_context.tenant.cancels.remove(self.cancel)
        if self.counts_at_exit:
            self.count_end(error.failure if isinstance(error, RequestError) else self._failure)
        if self._deadline:
            self._deadline.cancel()
        if self._unfinished:
            self._dispatcher.cancel(self._jobs)

    def stream(self) -> None:
        """Give tokens as they come, and not as one delta at the end. Call it before entering."""
        for job in self._jobs:
            job.streamed = not self.is_buffered

    def serve_trainer(self) -> None:
        """Its reply says which weights made each token. Call it before entering."""
        self._sources[0].progress.tells_versions = True
        self._logprob_limit = MAX_LOGPROBS_OF_ROLLOUTS

    def resume(self, progress: dict[int, ChoiceProgress]) -> None:
        """Take up a request that another front had accepted. Call it before entering.

        With any `progress`, which is by choice, `prepared` must have been set.
        """
        self._is_resumed = True
        for job in self._jobs if progress else ():
            offset = job.index % self._per_prompt
            job.prepared = reseeded(self.prepared[job.index // self._per_prompt], offset)
            if choice := progress.get(job.index):
                job.delivered_ids, job.weights_epoch = choice.token_ids, choice.weights_epoch
                job.cached_tokens = choice.cached_tokens
        self._ended_before = {index for index, choice in progress.items() if choice.has_ended}
        if progress and (usage := self.queue_context.usage):  # the other front has counted it
            usage.counted = Counts(1, self.prompt_tokens, *self._answer_tokens())

    def count_sent(self, deltas: list[Delta]) -> None:
        """A stream counts as it goes, so that a front that dies loses little of its usage."""
        if usage := self.queue_context.usage:
            if not usage.counted.requests:
                usage.raise_to(self.prompt_tokens, self._answer_tokens()[0], 0)
            for delta in deltas:
                usage.add_output(len(delta.output.token_ids))

    def count_end(self, failure: Failure | None) -> None:
        """If the server refused or failed the request, only what was sent has been counted."""
        is_owed = self._is_accepted and (failure is None or failure.code in _CANCELLATIONS)
        if is_owed and (usage := self.queue_context.usage):
            usage.raise_to(self.prompt_tokens, *self._answer_tokens())

    def weights_epoch_of(self, choice: int) -> str:
        return self._jobs[choice].weights_epoch or ""

    def cancel(self, failure: Failure) -> None:
        """Stop the jobs now, whatever the reader is waiting for."""
        self._dispatcher.cancel(self._jobs)
        self._inbox.put(Failed(failure))

    @property
    def is_streamed(self) -> bool:
        return self._jobs[0].streamed

    @property
    def job_count(self) -> int:
        return len(self._jobs)

    @property
    def choice_count(self) -> int:
        return len(self._sources) * self.choices_per_prompt

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prepared.prompt_ids) for prepared in self.prepared.values())

    @property
    def done(self) -> bool:
        return not self._unfinished and not self._unread

    def prepared_for(self, choice: int) -> PreparedRequest:
        return self.prepared[choice // self.choices_per_prompt]

    async def accepted(self) -> None:
        """Return once every prompt is prepared. After this, no error is the client's fault."""
        while self._unaccepted > 0:
            await self._take_events()
        if (count := self._most_logprobs()) > self._logprob_limit:
            name, budget = self._name_of("logprobs"), self._name_of("max_tokens")
            raise invalid(
                name,
                f"The request could yield {count} `{name}`, and the limit is "
                f"{self._logprob_limit}. Ask for fewer, or set a lower `{budget}`.",
            )
        self._is_accepted = True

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

    def _go_on(self) -> Self:
        """It passed the limits when it was accepted."""
        if (tenant := self.queue_context.tenant).is_revoked:
            raise RequestError.of(REVOKED)
        if self._jobs[0].prepared:
            jobs = [job for job in self._jobs if job.index not in self._ended_before]
            self._dispatcher.enqueue(jobs)
            self._unaccepted, self._unfinished = 0, len(jobs)
        else:
            self._submit()
        tenant.open_request(is_new=False)
        tenant.cancels.add(self.cancel)
        return self

    def _answer_tokens(self) -> tuple[int, int]:
        """The cached and the generated tokens, as `usage` would give them now."""
        cached = generated = 0
        for job in self._jobs:
            cached += 0 if job.index % self._per_prompt else job.cached_tokens
            generated += len(job.delivered_ids)
        return cached, generated

    def _submit(self) -> None:
        for start in range(0, len(self._jobs), self._per_prompt):
            self._dispatcher.submit(self._jobs[start : start + self._per_prompt])

    def _awaits_more_tokens(self) -> bool:
        if self._failure or not self._has_been_read:
            return False
        return all(
            not outputs[-1].finish and sum(len(o.token_ids) for o in outputs) < self.tokens_per_read
            for outputs in self._unread.values()
        )

    def _stop_waiting(self) -> None:
        if not any(job.delivered_ids or job.stats.first_token_at for job in self._jobs):
            message = f"The answer did not begin within {self.queue_context.queue_timeout:g} s."
            self.cancel(Failure(ErrorCode.QUEUE_TIMEOUT, message, "queue_timeout"))

    def _most_logprobs(self) -> int:
        count = 0
        for prepared in self.prepared.values():
            if (top := self._sampling.logprobs) is not None:
                count += (top + 1) * prepared.max_tokens
            if (top := self._sampling.prompt_logprobs) is not None:
                count += (top + 1) * len(prepared.prompt_ids)
        return count * self._per_prompt

    def _located(self, event: Failed) -> Failure:
        """Among several prompts, a refusal says which."""
        failure = event.failure
        if event.index is None or not failure.param or len(self._sources) == 1:
            return failure
        if (place := event.index // self._per_prompt) in self.prepared:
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
                self.prepared.setdefault(event.index // self._per_prompt, event.prepared)
            elif isinstance(event, Failed):
                self._failure = self._located(event)
                break
