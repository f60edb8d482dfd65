"""Counts what one model's queue holds, and refuses what would be too much."""

from collections import Counter
from dataclasses import dataclass

from gateway.queue.job import Job
from gateway.queue.share import Share
from gateway.queue.tenant import Claim, Tenant
from gateway.settings import QueueSettings
from shared.errors import ErrorCode, RequestError, invalid
from shared.prompts import ChatPrompt, Passages, Prompt, TextPrompt, TokenPrompt
from shared.wire import Detokenize, Question

# The part of each limit that bulk work may fill.
BULK_PART = 0.8
# A tenant may hold this many times what is still free. So one alone gets eight ninths, several
# tend to equal parts, and there is room for one more.
GREED = 8
CHARS_PER_TOKEN = 4


@dataclass(slots=True)
class Held:
    jobs: int = 0
    unread_tokens: int = 0  # of prompts that have no answering token yet


class Backlog:
    def __init__(self, settings: QueueSettings) -> None:
        self.held = self.interactive, self.bulk = Held(), Held()
        self.refusals = Counter(max_num_queued_reqs=0, max_num_queued_tokens=0)
        self._shares: dict[tuple[Tenant, bool], Share] = {}
        self.slots = 0  # as they were when a worker last came, so an outage refuses nobody
        self._settings = settings

    def require_fit(self, claim: Claim, job_count: int) -> None:
        """A request that an empty queue would refuse must not be told to try again."""
        limit = self.slots + int((BULK_PART if claim.is_bulk else 1) * self._settings.max_jobs)
        if job_count > limit:
            raise invalid(
                "n", f"The request has {job_count} sequences, and the queue holds {limit}."
            )

    def require_room(self, claim: Claim, job_count: int) -> None:
        share, part = self._share(claim), BULK_PART if claim.is_bulk else 1
        max_jobs, max_tokens = self._settings.max_jobs, self._settings.max_tokens
        queued = self.interactive.jobs + self.bulk.jobs + job_count - self.slots
        starts_at_once = not claim.is_bulk and self.interactive.jobs + job_count <= self.slots
        room = part * max_jobs - queued
        if queued > 0 and not starts_at_once and self._lacks(room, share.jobs - share.running):
            raise self._refusal(claim, "max_num_queued_reqs", f"{max_jobs} sequences")
        # The last prompt to be let in may pass the limit, and must not shut chats out by that.
        unread = self.interactive.unread_tokens + min(
            self.bulk.unread_tokens, BULK_PART * max_tokens
        )
        room = part * max_tokens - unread
        if unread and (room <= 0 or self._lacks(room, share.unread_tokens)):
            raise self._refusal(claim, "max_num_queued_tokens", f"{max_tokens} prompt tokens")

    def waiting(self) -> list[int]:
        """The interactive and the bulk jobs that no worker has been told to run."""
        counts = [0, 0]
        for share in self._shares.values():
            counts[share.is_bulk] += share.jobs - share.running
        return counts

    def add(self, job: Job) -> None:
        job.share = self._share(job.source.claim)
        job.share.jobs += 1
        self._held(job).jobs += 1

    def remove(self, job: Job) -> None:
        self.set_unread(job, 0)
        job.share.jobs -= 1
        self._held(job).jobs -= 1

    def set_unread(self, job: Job, tokens: int) -> None:
        change, job.unread_tokens = tokens - job.unread_tokens, tokens
        job.share.unread_tokens += change
        self._held(job).unread_tokens += change

    def _held(self, job: Job) -> Held:
        return self.held[job.share.is_bulk]

    def _share(self, claim: Claim) -> Share:
        if (key := (claim.tenant, claim.is_bulk)) not in self._shares:
            self._shares[key] = Share(*key)
        return self._shares[key]

    def _lacks(self, room: float, own: int) -> bool:
        return room < 0 or (self._settings.is_shared and own > GREED * room)

    def _refusal(self, claim: Claim, reason: str, limit: str) -> RequestError:
        self.refusals[reason] += 1
        claim.tenant.refusals += 1
        whom = "bulk work" if claim.is_bulk else "this request"
        message = f"The queue is full for {whom}: its limit is {limit} in all. Try again later."
        return RequestError(ErrorCode.QUEUE_FULL, message)


def guess_tokens(content: Prompt | Question) -> int:
    """Stands in for the real count until the prompt is prepared, or a burst would pass unseen."""
    match content:
        case ChatPrompt():
            parts = [part for message in content.messages for part in message.content]
            return sum(len(part) for part in parts if isinstance(part, str)) // CHARS_PER_TOKEN
        case TextPrompt():
            return len(content.text) // CHARS_PER_TOKEN
        case Passages():
            return sum(map(len, content.texts)) // CHARS_PER_TOKEN
        case TokenPrompt() | Detokenize():
            return len(content.ids)
    return guess_tokens(content.prompt)
