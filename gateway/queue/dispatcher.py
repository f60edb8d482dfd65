"""Moves jobs from preparing to waiting to running, and hands them their output."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway.queue.job import Job
from gateway.queue.replica import Replica
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, RequestError
from shared.outputs import Output
from shared.prompts import Prompt
from shared.sampling import Sampling
from shared.wire import Abort, Answer, Command, Hello, Plan, Prepare, Prepared, Question, Run, Step

_LOADING = Failure(ErrorCode.MODEL_LOADING, "The model is still loading.")
_LOST = Failure(ErrorCode.ENGINE_LOST, "The engine stopped unexpectedly.")


@dataclass(slots=True)
class _Preparation:
    replica: Replica
    jobs: list[Job]  # they share one prompt, which is prepared under the first one's id
    prepare_only: bool
    # Verdicts and steps come from different threads, so output can arrive first.
    early_outputs: list[Output] = field(default_factory=list)


class Dispatcher:
    def __init__(self, max_queued_jobs: int) -> None:
        self.capabilities: Capabilities | None = None
        self._max_queued_jobs = max_queued_jobs
        self._outage = _LOADING
        self._replicas: dict[int, Replica] = {}
        self._jobs: dict[int, Job] = {}
        self._preparing: dict[int, _Preparation] = {}
        self._waiting: OrderedDict[int, Job] = OrderedDict()

    def require_engine(self) -> Capabilities:
        if not self._replicas or self.capabilities is None:
            raise RequestError(self._outage.code, self._outage.message)
        return self.capabilities

    def require_room(self, job_count: int) -> None:
        self.require_engine()
        windows = sum(replica.window for replica in self._replicas.values())
        # A cancelled job's prompt still waits in its worker until it has been prepared.
        held = max(len(self._jobs), len(self._preparing))
        if held + job_count > windows + self._max_queued_jobs:
            raise RequestError(
                ErrorCode.QUEUE_FULL,
                f"The queue is full: it holds {self._max_queued_jobs} sequences. Try again later.",
            )

    def submit(
        self, prompt: Prompt, sampling: Sampling, jobs: list[Job], prepare_only: bool = False
    ) -> None:
        """Start jobs that each continue `prompt`. Call `require_room` first."""
        replica = self._roomiest()
        first = jobs[0]
        run = replica.room > 0 and not self._waiting and not prepare_only
        if run:
            replica.take(first)
        for job in jobs:
            self._jobs[job.id] = job
        self._preparing[first.id] = _Preparation(replica, jobs, prepare_only)
        replica.send(Prepare(first.id, prompt, sampling, run))

    def enqueue(self, jobs: list[Job]) -> None:
        """Queue jobs that have plans. They carry on an accepted request, so none is refused."""
        self.require_engine()
        for job in jobs:
            self._jobs[job.id] = self._waiting[job.id] = job
        self._fill_windows()

    def ask(self, question: Question, on_answer: Callable[[Answer], None]) -> None:
        self.require_engine()
        replica = min(self._replicas.values(), key=lambda replica: len(replica.questions))
        replica.ask(question, on_answer)

    def cancel(self, jobs: list[Job]) -> None:
        for job in jobs:
            if self._jobs.pop(job.id, None):
                self._waiting.pop(job.id, None)
                for replica in self._replicas.values():
                    if replica.running.pop(job.id, None):
                        replica.send(Abort(job.id))
        self._fill_windows()

    def on_hello(self, hello: Hello, send: Callable[[Command], None]) -> None:
        self.capabilities = hello.capabilities
        self._replicas[hello.worker] = Replica(hello, send)
        self._fill_windows()

    def on_prepared(self, prepared: Prepared) -> None:
        if prepared.worker not in self._replicas:
            return
        for verdict in prepared.verdicts:
            preparation = self._preparing.pop(verdict.job)
            if verdict.plan:
                self._accept(preparation, verdict.plan)
            elif verdict.refusal:
                self._fail(preparation.jobs, verdict.refusal)
        self._fill_windows()

    def on_answer(self, answer: Answer) -> None:
        if replica := self._replicas.get(answer.worker):
            replica.questions.pop(answer.question)(answer)

    def on_step(self, step: Step) -> None:
        if replica := self._replicas.get(step.worker):
            replica.load = step.load
            self._deliver(replica, step.outputs)
            self._fill_windows()

    def on_worker_lost(self, worker: int) -> None:
        if list(self._replicas) == [worker]:
            self.close(_LOST)
        if (replica := self._replicas.pop(worker, None)) is None:
            return
        replica.fail_questions(_LOST)
        lost = list(replica.running.values())
        for job_id, preparation in list(self._preparing.items()):
            if preparation.replica is replica:
                lost += self._preparing.pop(job_id).jobs
        self._fail(lost, _LOST)

    def close(self, failure: Failure) -> None:
        """End every job with `failure`, and refuse new ones with it."""
        self._outage = failure
        while self._replicas:
            self._replicas.popitem()[1].fail_questions(failure)
        self._preparing.clear()
        self._fail(list(self._jobs.values()), failure)

    def _accept(self, preparation: _Preparation, plan: Plan) -> None:
        for offset, job in enumerate(preparation.jobs):
            if job.id in self._jobs:
                job.accept(_reseeded(plan, offset))
                if preparation.prepare_only:
                    del self._jobs[job.id]
                elif not job.attempt:
                    self._waiting[job.id] = job
        self._deliver(preparation.replica, preparation.early_outputs)

    def _deliver(self, replica: Replica, outputs: list[Output]) -> None:
        for output in outputs:
            job = replica.running.get(output.job)
            if job is None or job.attempt != output.attempt:
                continue
            if job.plan is None:
                self._preparing[job.id].early_outputs.append(output)
                continue
            if output.finish or output.failure:
                del replica.running[job.id], self._jobs[job.id]
            job.record(output)

    def _fail(self, jobs: list[Job], failure: Failure) -> None:
        live = [job for job in dict.fromkeys(jobs) if job.id in self._jobs]
        self.cancel(live)
        for job in live:
            job.fail(failure)

    def _fill_windows(self) -> None:
        while self._waiting and (replica := self._roomiest()).room > 0:
            _, job = self._waiting.popitem(last=False)
            assert job.plan is not None
            replica.take(job)
            replica.send(Run(job.id, job.attempt, job.plan, job.delivered_ids))

    def _roomiest(self) -> Replica:
        return max(self._replicas.values(), key=lambda r: (r.room, -r.load.kv_usage))


def _reseeded(plan: Plan, offset: int) -> Plan:
    """Choices of one prompt must differ, so each takes the next seed."""
    if plan.sampling.seed is None or not offset:
        return plan
    seed = (plan.sampling.seed + offset + 2**63) % 2**64 - 2**63
    return replace(plan, sampling=replace(plan.sampling, seed=seed))
