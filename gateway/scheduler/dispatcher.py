"""Keeps every job from its arrival to its end, whatever becomes of the workers."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from gateway.config.schema import QueueConfig
from gateway.quota import KeyCount
from gateway.scheduler.admission import AdmissionControl, GrammarTime
from gateway.scheduler.backlog import joined_outputs
from gateway.scheduler.crashes import CrashTracker, Death, ScoreChanges
from gateway.scheduler.events import Answered
from gateway.scheduler.job import Job, JobState
from gateway.scheduler.quarantine import Quarantine
from gateway.scheduler.replica import Replica, ReplicaState
from gateway.scheduler.residency import Demand
from gateway.scheduler.router import Router
from gateway.scheduler.states import JobTable
from gateway.scheduler.tenant import QueueContext
from gateway.scheduler.weight_updates import WeightUpdates
from gateway.telemetry.metrics import JobStats, Metrics
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, RequestError
from shared.outputs import Finish, Output
from shared.priority import Priority
from shared.wire import PreparedRequest, PrepareResult, PrepareResults, Step

# Bulk work that gets no further for this long, while interactive work does, is overdue.
OVERDUE_SECONDS = 10

_LOADING = Failure(ErrorCode.MODEL_LOADING, "The model is still loading.")
_NONE_YET = Failure(ErrorCode.MODEL_LOADING, "No worker is ready yet.")
_NONE_LEFT = Failure(ErrorCode.ENGINE_LOST, "No worker is ready.")
_RESTARTING = Failure(ErrorCode.ENGINE_LOST, "The engine is restarting.")
_STALLED = Failure(ErrorCode.ENGINE_STALLED, "The engine is making no progress.")
_STALE = Failure(ErrorCode.WEIGHTS_STALE, "No replica has yet loaded the trainer's latest weights.")


class Dispatcher:
    def __init__(
        self,
        config: QueueConfig,
        tenants: KeyCount,
        has_remote_workers: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capabilities: Capabilities | None = None
        self.is_on_standby = False  # it has no worker on purpose, and gets one when it has work
        self.admission = AdmissionControl(config, tenants)
        self.metrics = Metrics()
        self._resume_timeout = config.resume_timeout
        self._clock = clock
        self._expected_replicas = 1
        self._replicas: dict[int, Replica] = {}  # by worker
        self._crashes = CrashTracker()
        self._grammar_time = GrammarTime(tenants)
        self._jobs = jobs = JobTable(self._crashes.is_suspect)
        self._quarantine = Quarantine(jobs, self._replicas, self._crashes, self._fail)
        self._router = Router(
            *(jobs, self._replicas, self._quarantine, self._fail, clock),
            by_prefix=config.routing == "prefix",
            tenants=tenants,
        )
        self.updates = WeightUpdates(jobs, self._replicas, self._router, self._fail)
        self._no_worker = _NONE_LEFT if has_remote_workers else _RESTARTING
        # An outage ends when a worker comes, and closing does not.
        self._outage: Failure | None = _NONE_YET if has_remote_workers else _LOADING
        self._closing: Failure | None = None
        self._outage_seconds = self._suspects_seconds = self._starved_seconds = 0.0
        self._tokens_at_bulk_progress = [0, 0]
        self._has_had_jobs = [False, False]  # by whether they were bulk

    # For requests.

    def require_engine(self) -> Capabilities:
        """Passes while a worker restarts, as a request can wait for that."""
        if failure := self._closing or self._outage:
            raise RequestError.of(failure)
        assert self.capabilities
        return self.capabilities

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    @property
    def trouble(self) -> Failure | None:
        """Why a new request would not be served now."""
        if self.is_on_standby:
            return self._closing
        if failure := self._closing or self._outage:
            return failure
        states = {replica.state for replica in self._replicas.values()}
        if ReplicaState.READY in states:
            return None
        if ReplicaState.STALE in states:
            return None if self.updates.holds_jobs else _STALE
        return _STALLED if ReplicaState.STALLED in states else self._no_worker

    def admit(self, queue_context: QueueContext, job_count: int, tokens: int = 0) -> None:
        """Opens a request of the context's tenant, which the caller must close."""
        self.require_room(queue_context, job_count, tokens)
        queue_context.tenant.open_request()
        self.metrics.requests += 1

    def require_room(self, queue_context: QueueContext, job_count: int, tokens: int = 0) -> None:
        self.require_engine()
        self.admission.require_fit(queue_context, job_count)
        queue_context.tenant.require_allowance()
        # A cancelled job's prompt still waits in its worker until it has been prepared.
        preparing = sum(len(replica.preparing) for replica in self._replicas.values())
        self.admission.require_room(
            queue_context, job_count + max(0, preparing - len(self._jobs.live)), tokens
        )

    def submit(self, jobs: list[Job]) -> None:
        """Start jobs of one source, which is prepared once. Call `admit` first."""
        self._count_in(jobs)
        self.admission.set_uncomputed(jobs[0], jobs[0].source.guessed_tokens)
        jobs[0].followers = jobs[1:]
        for follower in jobs[1:]:
            self._jobs.move(follower, JobState.FOLLOWING)
        self._router.add(jobs[0])
        self._router.route()

    def enqueue(self, jobs: list[Job]) -> None:
        """Queue jobs that are prepared. They carry on an accepted request, so they need no room."""
        if failure := self._outage:
            raise RequestError.of(failure)
        self._count_in(jobs)
        for job in jobs:
            self._router.add(job)
        self._router.route()

    def cancel(self, jobs: list[Job]) -> list[Job]:
        """Jobs that were submitted together are cancelled together. Gives those not yet ended."""
        cancelled = [job for job in jobs if self._drop(job, "abort")]
        self._router.route()
        return cancelled

    def cut_short(self, jobs: list[Job]) -> None:
        """Their answers end where they are."""
        for job in self.cancel(jobs):
            job.record(Output(job.id, job.attempt, [], "", Finish("abort")))

    # For the replicas.

    @property
    def is_in_service(self) -> bool:
        """It has replicas, or still accepts requests while it waits for one."""
        return self._outage is None

    @property
    def weights_epochs(self) -> set[str]:
        return {replica.weights_epoch for replica in self._replicas.values()}

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs.live)

    def adapters_in_use(self) -> tuple[set[str | None], set[str | None]]:
        """Those of the jobs that a worker runs, and those of the jobs that wait."""
        running, waiting = adapters = set[str | None](), set[str | None]()
        for job in self._jobs.live.values():
            (running if job.replica else waiting).add(job.source.sampling.adapter)
        return adapters

    def adapter_digests(self) -> set[str]:
        """Those that jobs need, of adapters that were loaded at run time."""
        needed = ((j.prepared or j.source).sampling.adapter_files for j in self._jobs.live.values())
        return {files.digest for files in needed if files}

    def take_demand(self) -> Demand:
        """The most urgent work that it has, or has had since the last call."""
        (interactive, bulk), self._has_had_jobs = self._has_had_jobs, [False, False]
        if interactive or self.admission.interactive.jobs:
            return Demand.INTERACTIVE
        return Demand.BULK if bulk or self.admission.bulk.jobs else Demand.NONE

    def expect_replicas(self, count: int, is_on_standby: bool = False) -> None:
        self._expected_replicas, self.is_on_standby = count, is_on_standby
        if is_on_standby and not self._closing:
            self._outage = None if self.capabilities else _LOADING
        self.tick(0)

    def on_hello(self, worker: int, replica: Replica, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._replicas[worker] = replica
        self.admission.slots = sum(replica.slots for replica in self._replicas.values())
        self._outage = None
        self.updates.review(replica)
        self._router.route()

    def on_weights_loaded(self, replica: Replica, update: str) -> None:
        replica.loaded_update = update
        replica.forget_prefixes()
        self.updates.review(replica)
        if self._outage is _STALE:
            self._outage = None
        self._router.route()

    def on_prepared(self, report: PrepareResults) -> None:
        if replica := self._replicas.get(report.session):
            for result in report.results:
                self._on_result(replica, result)
            self._router.route()

    def on_step(self, *steps: Step) -> None:
        """One or more in a row, from one worker."""
        if replica := self._replicas.get(steps[0].session):
            for _ in range(sum([step.aborts for step in steps])):
                self._forget_if_gone(replica.aborting.popleft())
            held, overdue = len(self._jobs.live), replica.running_by_priority[Priority.OVERDUE]
            self._deliver(replica, joined_outputs(steps, replica.running))
            if any(step.load.prefills_bulk for step in steps):
                self._note_bulk_progress()
            replica.note_step(steps[-1].load, finishes=held - len(self._jobs.live))
            if replica.running_by_priority[Priority.OVERDUE] < overdue:
                self._router.keep_overdue_slots()
            self._router.route()

    def on_worker_gone(self, worker: int, death: Death | None) -> ScoreChanges:
        """Take its jobs back. There is no death if the worker was told to go."""
        if (replica := self._replicas.pop(worker, None)) is None:
            return []
        jobs = replica.jobs
        changes = self._crashes.on_death(jobs, death) if death else []
        for job in jobs:
            self._forget_if_gone(job)
        held = replica.running | replica.preparing
        if self.is_on_standby and not death:
            self.metrics.preemptions += len(replica.running)
        else:
            self.metrics.resumes += len(replica.running)
        self._jobs.wait_first([j for j in jobs if j.id in held and j.state is not JobState.ENDED])
        self._router.route()
        return changes

    def revert(self, changes: ScoreChanges) -> None:
        """For a worker that was taken for dead, and was only out of reach."""
        self._crashes.revert(changes)
        self._quarantine.release_cleared()
        self._router.route()

    def tick(self, seconds: float) -> None:
        self._crashes.tick(seconds)
        can_serve = any(not r.is_stale or self.updates.holds_jobs for r in self._replicas.values())
        is_out = not (can_serve or self.is_on_standby)
        self._outage_seconds = self._outage_seconds + seconds if is_out else 0
        quarantine = self._quarantine
        self._suspects_seconds = self._suspects_seconds + seconds if quarantine.suspects else 0
        has_time = self._suspects_seconds < self._resume_timeout
        quarantine.awaits_spare = self._expected_replicas > 1 and has_time
        if self._outage_seconds > self._resume_timeout and not self._outage:
            message = f"The engine stopped, and did not return within {self._resume_timeout:g} s."
            self.end_all(_STALE if self._replicas else Failure(ErrorCode.ENGINE_LOST, message))
        self._prevent_starvation(seconds)
        self._grammar_time.tick(seconds)
        for job in self._jobs.waiting[JobState.PAUSED].values():
            if self._grammar_time.is_clear(job.tenant_usage.tenant):
                self._jobs.wait(job, first=True)
                break
        self._router.age()
        self._router.route()
        self._router.promote_idle_keys()

    def refuse_new(self, failure: Failure) -> None:
        self._closing = failure

    def end_all(self, failure: Failure) -> None:
        self._outage = failure
        for job in list(self._jobs.live.values()):
            self._fail(job, failure)

    def _prevent_starvation(self, seconds: float) -> None:
        others_then, bulk_then = self._tokens_at_bulk_progress
        others, bulk = self.metrics.generated_tokens
        self._starved_seconds += seconds
        is_overdue = self._starved_seconds >= OVERDUE_SECONDS
        if bulk > bulk_then or not self.admission.bulk.jobs or is_overdue:
            self._note_bulk_progress()
        if is_overdue and bulk == bulk_then and others > others_then:
            self._router.promote_bulk()

    def _note_bulk_progress(self) -> None:
        self._starved_seconds = 0
        self._tokens_at_bulk_progress = list(self.metrics.generated_tokens)

    def _count_in(self, jobs: list[Job]) -> None:
        for job in jobs:
            context = job.source.queue_context
            tokens = job.prompt_length, len(job.delivered_ids)
            job.stats = JobStats(context.is_bulk, *tokens, arrived_at=self._clock())
            job.source.unfinished_jobs += 1
            self._has_had_jobs[context.is_bulk] = True
            self.admission.add(job)
            if observer := context.observer:
                job.timeline = observer.follow(job.index)

    def _on_result(self, replica: Replica, result: PrepareResult) -> None:
        job = replica.preparing.pop(result.job)
        if job.state is JobState.ENDED:
            self._forget_if_gone(job)
        elif result.refusal:
            self._crashes.on_progress(job, finished=True)
            self._fail(job, result.refusal)
        elif result.answer:
            self._finish(job)
            job.emit(Answered(result.answer))
        elif result.prepared:
            self._accept(replica, job, result.prepared)

    def _accept(self, replica: Replica, first: Job, prepared: PreparedRequest) -> None:
        jobs, first.followers = [first, *first.followers], []
        for offset, job in enumerate(jobs):
            job.accept(reseeded(prepared, offset))
        self.metrics.prompt_tokens += first.prompt_length
        first.tenant_usage.tenant.prompt_tokens += first.prompt_length
        self.admission.set_uncomputed(first, first.prompt_length)
        if first.attempt:  # it started before its length was known
            first.tenant_usage.charge(first.prompt_length)
        if not first.source.prepare_only:
            self._router.conversations.begin_turn(first)
        if first.replica:
            self._router.conversations.release(first)
            first.replica.memory.add(first)
        for job in jobs:
            if job.source.prepare_only:
                self._finish(job)
            elif job.state is not JobState.RUNNING:
                self._router.add(job)
        self._deliver(replica, first.early_outputs)
        first.early_outputs.clear()

    def _deliver(self, replica: Replica, outputs: list[tuple[Output, int]]) -> None:
        now = self._clock()
        for output, steps in outputs:
            job = replica.running.get(output.job)
            if job is None or job.attempt != output.attempt:
                continue
            if job.prepared is None:
                job.early_outputs.append((output, steps))
            elif output.is_preempted and not output.token_ids:
                self.metrics.preemptions += 1
                self._jobs.wait(job, first=True)
            else:
                self._advance(replica, job, output, steps, now)
                if output.is_preempted and job.state is JobState.RUNNING:
                    self._jobs.wait(job, first=True)

    def _advance(self, replica: Replica, job: Job, output: Output, steps: int, now: float) -> None:
        tenant = job.tenant_usage.tenant
        if job.source.progress.tells_versions:
            output.versions = [(self.updates.label, len(output.token_ids))]
        job.record(output)
        job.tenant_usage.charge(len(output.token_ids))
        if replica.prefills:
            replica.prefills.pop(job.id, None)
        if job.uncomputed_tokens:
            self.admission.set_uncomputed(job, 0)
            computed = job.prompt_length - output.cached_tokens
            replica.memory.note_prefill(computed, now - job.stats.started_at)
        if output.failure:
            self.metrics.finishes["error"] += 1
        else:
            tenant.generated_tokens += len(output.token_ids)
            self.metrics.on_tokens(job.stats, output, now, steps)
        if output.finish or output.failure:
            source = job.source
            source.progress.has_result = True
            source.longest_answer = max(source.longest_answer, len(job.delivered_ids))
            self._finish(job)
            if output.finish and not source.unfinished_jobs:
                self._router.conversations.end_turn(job, replica.memory, now)
                self.metrics.longest_answer.observe(source.longest_answer)
        elif self._crashes.records:
            self._crashes.on_progress(job, finished=False)
        if (seconds := output.slow_grammar_seconds) and self.admission.has_jobs_of_others(tenant):
            has_room = self._grammar_time.charge(tenant, seconds)
            if not has_room and job.state is JobState.RUNNING:
                job.abort()
                self._jobs.move(job, JobState.PAUSED)

    def _finish(self, job: Job) -> None:
        job.end_timeline("stop")
        job.source.unfinished_jobs -= 1
        self._jobs.move(job, JobState.ENDED)
        self.admission.remove(job)
        if self._crashes.records:
            self._crashes.on_progress(job, finished=True)
            self._crashes.on_gone(job)

    def _fail(self, first: Job, failure: Failure) -> None:
        for job in (first, *first.followers):
            if self._drop(job, "error"):
                job.fail(failure)

    def _drop(self, job: Job, reason: str) -> bool:
        if job.id not in self._jobs.live:
            return False
        job.end_timeline(reason)
        if job.prepared:
            self.metrics.finishes[reason] += 1
        job.abort()
        self._router.conversations.release(job)
        self._jobs.move(job, JobState.ENDED)
        self.admission.remove(job)
        self._crashes.on_gone(job)
        return True

    def _forget_if_gone(self, job: Job) -> None:
        if job.state is JobState.ENDED:
            self._crashes.on_gone(job)


def reseeded(prepared: PreparedRequest, offset: int) -> PreparedRequest:
    """Choices of one prompt must differ, so each takes the next seed."""
    if prepared.sampling.seed is None or not offset:
        return prepared
    seed = (prepared.sampling.seed + offset + 2**63) % 2**64 - 2**63
    return replace(prepared, sampling=replace(prepared.sampling, seed=seed))
