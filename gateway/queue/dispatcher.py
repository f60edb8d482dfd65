"""Keeps every job from its arrival to its end, whatever becomes of the workers."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from gateway.queue.backlog import Backlog
from gateway.queue.blame import Blame, Charges, Death
from gateway.queue.events import Answered
from gateway.queue.grammar_time import GrammarTime
from gateway.queue.job import Job
from gateway.queue.meter import Meter
from gateway.queue.replica import Replica
from gateway.queue.router import Router
from gateway.queue.tenant import Claim
from gateway.queue.updates import Updates
from gateway.settings import QueueSettings
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, RequestError
from shared.outputs import Output
from shared.rank import Rank
from shared.wire import Plan, Prepared, Step, Verdict

# Bulk work that gets no further for this long, while chats do, is overdue.
OVERDUE_SECONDS = 10

_LOADING = Failure(ErrorCode.MODEL_LOADING, "The model is still loading.")
_NONE_YET = Failure(ErrorCode.MODEL_LOADING, "No worker is ready yet.")
_NONE_LEFT = Failure(ErrorCode.ENGINE_LOST, "No worker is ready.")
_RESTARTING = Failure(ErrorCode.ENGINE_LOST, "The engine is restarting.")
_STALLED = Failure(ErrorCode.ENGINE_STALLED, "The engine is making no progress.")


class Dispatcher:
    def __init__(
        self, settings: QueueSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.capabilities: Capabilities | None = None
        self.backlog = Backlog(settings)
        self.meter = Meter()
        self._resume_timeout = settings.resume_timeout
        self._clock = clock
        self._expected_replicas = 1
        self._jobs: dict[int, Job] = {}
        self._blame = Blame()
        self._grammar_time = GrammarTime(settings.tenants)
        self._router = Router(settings, self._blame, self._fail, clock)
        self._replicas = self._router.replicas
        self.updates = Updates(self._router, self._jobs, self._fail)
        first, self._interlude = _LOADING, _RESTARTING
        if settings.has_remote_workers:
            first, self._interlude = _NONE_YET, _NONE_LEFT
        self._outage: Failure | None = first  # ends when a worker comes
        self._closing: Failure | None = None  # does not
        self._outage_seconds = self._suspects_seconds = self._starved_seconds = 0.0
        self._tokens_when_fed = [0, 0]

    # For requests.

    def require_engine(self) -> Capabilities:
        """Passes while a worker restarts, as a request can wait for that."""
        if failure := self._closing or self._outage or self.updates.obstacle:
            raise RequestError.of(failure)
        assert self.capabilities
        return self.capabilities

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    @property
    def trouble(self) -> Failure | None:
        """Why a new request would not be served now."""
        if failure := self._closing or self._outage or self.updates.obstacle:
            return failure
        staying = [r for r in self._replicas.values() if not r.is_retiring and not r.lacks]
        if any(replica.is_responsive for replica in staying):
            return None
        return _STALLED if staying else self._interlude

    def admit(self, claim: Claim, job_count: int, tokens: int = 0) -> None:
        """Opens a request of the claim's tenant, which the caller must close."""
        self.require_engine()
        self.backlog.require_fit(claim, job_count)
        claim.tenant.require_allowance()
        # A cancelled job's prompt still waits in its worker until it has been prepared.
        preparing = sum(len(replica.preparing) for replica in self._replicas.values())
        self.backlog.require_room(claim, job_count + max(0, preparing - len(self._jobs)), tokens)
        claim.tenant.open_request()

    def submit(self, jobs: list[Job]) -> None:
        """Start jobs of one source, which is prepared once. Call `admit` first."""
        self._hold(jobs)
        self.backlog.set_unread(jobs[0], jobs[0].source.guessed_tokens)
        jobs[0].followers = jobs[1:]
        self._router.add(jobs[0])
        self._router.route()

    def enqueue(self, jobs: list[Job]) -> None:
        """Queue jobs that have plans. They carry on an accepted request, so they need no room."""
        if failure := self._outage or self.updates.obstacle:
            raise RequestError.of(failure)
        self._hold(jobs)
        for job in jobs:
            self._router.add(job)
        self._router.route()

    def cancel(self, jobs: list[Job]) -> list[Job]:
        """Jobs that were submitted together are cancelled together. Gives those not yet ended."""
        cancelled = [job for job in jobs if self._drop(job, "abort")]
        self._router.route()
        return cancelled

    # For the pool.

    @property
    def is_in_service(self) -> bool:
        """It has replicas, or still accepts requests while it waits for one."""
        return self._outage is None

    @property
    def weights_epochs(self) -> set[str]:
        return {replica.weights_epoch for replica in self._replicas.values()}

    def has_jobs_on(self, worker: int) -> bool:
        return worker in self._replicas and bool(self._replicas[worker].jobs)

    def expect_replicas(self, count: int) -> None:
        self._expected_replicas = count
        self.tick(0)

    def on_hello(self, worker: int, replica: Replica, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._replicas[worker] = replica
        self.backlog.slots = sum(replica.slots for replica in self._replicas.values())
        self._outage = None
        self.updates.on_hello(replica)
        self._router.route()

    def on_prepared(self, prepared: Prepared) -> None:
        if replica := self._replicas.get(prepared.worker):
            for verdict in prepared.verdicts:
                self._settle(replica, verdict)
            self._router.route()

    def on_step(self, step: Step) -> None:
        if replica := self._replicas.get(step.worker):
            for _ in range(step.aborts):
                self._forget_if_gone(replica.aborting.popleft())
            held, overdue = len(self._jobs), replica.running_by_rank[Rank.OVERDUE]
            self._deliver(replica, step.outputs)
            if step.load.reads_bulk:
                self._note_bulk_fed()
            replica.note_step(step.load, finishes=held - len(self._jobs))
            if replica.running_by_rank[Rank.OVERDUE] < overdue:
                self._router.keep_overdue_slots()
            self._router.route()

    def on_worker_gone(self, worker: int, death: Death | None) -> Charges:
        """Take its jobs back. There is no death if the worker was told to go."""
        if (replica := self._replicas.pop(worker, None)) is None:
            return []
        jobs = replica.jobs
        charges = self._blame.on_death(jobs, death) if death else []
        for job in jobs:
            self._forget_if_gone(job)
        held = replica.running | replica.preparing
        self.meter.resumes += len(replica.running)
        for job in list(replica.running.values()):
            replica.release(job)
        self._router.add_first([job for job in jobs if job.id in held and job.id in self._jobs])
        self.updates.review()
        self._router.route()
        return charges

    def pardon(self, charges: Charges) -> None:
        """For a worker that was taken for dead, and was only out of reach."""
        self._blame.pardon(charges)
        self._router.free_the_cleared()

    def tick(self, seconds: float) -> None:
        self._blame.tick(seconds)
        self._outage_seconds = 0 if self._replicas else self._outage_seconds + seconds
        self._suspects_seconds = self._suspects_seconds + seconds if self._router.suspects else 0
        self._router.awaits_spare = (
            self._expected_replicas > 1 and self._suspects_seconds < self._resume_timeout
        )
        if self._outage_seconds > self._resume_timeout and not self._outage:
            message = f"The engine stopped, and did not return within {self._resume_timeout:g} s."
            self.end_all(Failure(ErrorCode.ENGINE_LOST, message))
        self._watch_for_starving(seconds)
        self._grammar_time.tick(seconds)
        self._router.unpause_one(lambda job: self._grammar_time.is_clear(job.share.tenant))
        self._router.route()
        self._router.promote_idle_keys()

    def refuse_new(self, failure: Failure) -> None:
        self._closing = failure

    def end_all(self, failure: Failure) -> None:
        self._outage = failure
        for job in list(self._jobs.values()):
            self._fail(job, failure)

    def _watch_for_starving(self, seconds: float) -> None:
        (chats_then, bulk_then), (chats, bulk) = self._tokens_when_fed, self.meter.generated_tokens
        self._starved_seconds += seconds
        is_overdue = self._starved_seconds >= OVERDUE_SECONDS
        if bulk > bulk_then or not self.backlog.bulk.jobs or is_overdue:
            self._note_bulk_fed()
        if is_overdue and bulk == bulk_then and chats > chats_then:
            self._router.promote_bulk()

    def _note_bulk_fed(self) -> None:
        self._starved_seconds, self._tokens_when_fed = 0, list(self.meter.generated_tokens)

    def _hold(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._jobs[job.id] = job
            job.arrived_at = self._clock()
            self.backlog.add(job)
            if observer := job.source.claim.observer:
                job.timeline = observer.follow(job.index)

    def _settle(self, replica: Replica, verdict: Verdict) -> None:
        job = replica.preparing.pop(verdict.job)
        if job.id not in self._jobs:
            self._forget_if_gone(job)
        elif verdict.refusal:
            self._blame.on_progress(job, finished=True)
            self._fail(job, verdict.refusal)
        elif verdict.answer:
            self._finish(job)
            job.emit(Answered(verdict.answer))
        elif verdict.plan:
            self._accept(replica, job, verdict.plan)

    def _accept(self, replica: Replica, first: Job, plan: Plan) -> None:
        jobs, first.followers = [first, *first.followers], []
        for offset, job in enumerate(jobs):
            job.accept(_reseeded(plan, offset))
        self.meter.on_prompt(first)
        self.backlog.set_unread(first, first.prompt_length)
        if first.attempt:  # it started before its length was known
            first.share.charge(first.prompt_length)
        for job in jobs:
            if job.source.prepare_only:
                self._finish(job)
            elif job.id not in replica.running:
                self._router.add(job)
        self._deliver(replica, first.early_outputs)
        first.early_outputs.clear()

    def _deliver(self, replica: Replica, outputs: list[Output]) -> None:
        now = self._clock()
        for output in outputs:
            job = replica.running.get(output.job)
            if job is None or job.attempt != output.attempt:
                continue
            if job.plan is None:
                job.early_outputs.append(output)
            elif output.is_preempted:
                self.meter.preemptions += 1
                replica.release(job)
                self._router.add_first([job])
            else:
                self._advance(replica, job, output, now)

    def _advance(self, replica: Replica, job: Job, output: Output, now: float) -> None:
        job.record(output)
        job.share.charge(len(output.token_ids))
        if job.unread_tokens:
            self.backlog.set_unread(job, 0)
        if output.failure:
            self.meter.finishes["error"] += 1
        else:
            self.meter.on_tokens(job, output, now)
        if output.finish or output.failure:
            job.source.standing.has_result = True
            replica.release(job)
            self._finish(job)
        elif self._blame.records:
            self._blame.on_progress(job, finished=False)
        if output.slow_grammar_seconds and self.backlog.has_jobs_of_others(job.share.tenant):
            has_room = self._grammar_time.charge(job.share.tenant, output.slow_grammar_seconds)
            if not has_room and job.id in replica.running:
                self._router.pause(job)

    def _finish(self, job: Job) -> None:
        del self._jobs[job.id]
        job.end_timeline("stop")
        self.backlog.remove(job)
        if self._blame.records:
            self._blame.on_progress(job, finished=True)
            self._blame.on_gone(job)

    def _fail(self, first: Job, failure: Failure) -> None:
        for job in (first, *first.followers):
            if self._drop(job, "error"):
                job.fail(failure)

    def _drop(self, job: Job, reason: str) -> bool:
        if self._jobs.pop(job.id, None) is None:
            return False
        job.end_timeline(reason)
        if job.plan:
            self.meter.finishes[reason] += 1
        self._router.remove(job)
        self.backlog.remove(job)
        self._blame.on_gone(job)
        return True

    def _forget_if_gone(self, job: Job) -> None:
        if job.id not in self._jobs:
            self._blame.on_gone(job)


def _reseeded(plan: Plan, offset: int) -> Plan:
    """Choices of one prompt must differ, so each takes the next seed."""
    if plan.sampling.seed is None or not offset:
        return plan
    seed = (plan.sampling.seed + offset + 2**63) % 2**64 - 2**63
    return replace(plan, sampling=replace(plan.sampling, seed=seed))
