import pytest

from gateway.scheduler.crashes import Death
from gateway.scheduler.events import Accepted, Delta, Failed
from gateway.scheduler.job import Job, PromptSource
from gateway.scheduler.replica import Replica
from shared.errors import ErrorCode, Failure, RequestError
from shared.outputs import Finish, Output
from shared.prompts import TextPrompt
from shared.sampling import Sampling
from shared.wire import Abort, Load, PreparedRequest, PrepareResult, PrepareResults, Run, Step
from tests.support.model_worker import ENGINE, QUEUE_CONTEXT, new_dispatcher

PLAN = PreparedRequest([1, 2, 3], Sampling(), 9)
DONE = Finish("length")


class Bench:
    """A dispatcher whose workers have two slots."""

    def __init__(self, workers=1, max_queued=10):
        self.dispatcher = new_dispatcher(max_queued, resume_timeout=60)
        self.sent = []
        self.heard = {}
        for _ in range(workers):
            self.add_worker()

    def add_worker(self, epoch=""):
        self.sent.append(sent := [])
        self.dispatcher.on_hello(len(self.sent) - 1, Replica(2, epoch, sent.append), ENGINE)

    def submit(self, streamed=True):
        events = []
        job = Job(PromptSource(QUEUE_CONTEXT, TextPrompt("x")), events.append, 0, streamed)
        self.heard[job] = events
        self.dispatcher.admit(QUEUE_CONTEXT, 1)
        self.dispatcher.submit([job])
        return job

    def accept(self, *jobs, worker=0):
        self.dispatcher.on_prepared(
            PrepareResults(worker, [PrepareResult(job.id, PLAN) for job in jobs])
        )

    def step(self, job, text, finish=None, attempt=1, worker=0):
        output = Output(job.id, attempt, [5], text, finish)
        self.dispatcher.on_step(Step(worker, [output], Load(0, 0.0)))


def test_jobs_past_the_slots_are_prepared_at_once_and_run_in_order():
    bench = Bench()
    jobs = [bench.submit() for _ in range(4)]
    assert [command.attempt for command in bench.sent[0]] == [1, 1, None, None]
    bench.accept(*jobs)
    assert bench.heard[jobs[3]] == [Accepted(0, PLAN)]
    bench.step(jobs[1], "", DONE)
    assert bench.sent[0][4:] == [Run(jobs[2].id, 1, PLAN)]


def test_a_waiting_job_is_cancelled_without_the_worker():
    bench = Bench()
    jobs = [bench.submit() for _ in range(4)]
    bench.accept(*jobs)
    bench.dispatcher.cancel([jobs[2], jobs[0]])
    assert bench.sent[0][4:] == [Abort(jobs[0].id), Run(jobs[3].id, 1, PLAN)]


def test_a_job_cancelled_while_being_prepared_hears_nothing():
    bench = Bench()
    job = bench.submit()
    bench.dispatcher.cancel([job])
    bench.accept(job)
    assert bench.sent[0][1:] == [Abort(job.id)]
    assert bench.heard[job] == []


def test_output_that_overtakes_its_verdict_waits_for_it():
    bench = Bench()
    job = bench.submit()
    bench.step(job, "a", DONE)
    bench.accept(job)
    assert bench.heard[job] == [Accepted(0, PLAN), Delta(0, Output(job.id, 1, [5], "a", DONE))]


def test_output_of_another_attempt_or_after_the_finish_is_dropped():
    bench = Bench()
    job = bench.submit()
    bench.accept(job)
    bench.step(job, "stale", attempt=0)
    bench.step(job, "a", DONE)
    bench.step(job, "late")
    assert bench.heard[job][1:] == [Delta(0, Output(job.id, 1, [5], "a", DONE))]


def test_an_unstreamed_job_records_progress_without_waking_its_request():
    bench = Bench()
    job = bench.submit(streamed=False)
    bench.accept(job)
    bench.step(job, "a")
    assert (bench.heard[job][1:], job.delivered_ids) == ([], [5])
    bench.step(job, "b", DONE)
    assert bench.heard[job][1:] == [Delta(0, Output(job.id, 1, [5, 5], "ab", DONE))]


def test_a_refusal_frees_its_place():
    bench = Bench(max_queued=0)
    job, _ = bench.submit(), bench.submit()
    with pytest.raises(RequestError, match="queue is full"):
        bench.submit()
    refusal = Failure(ErrorCode.INVALID_REQUEST, "no")
    bench.dispatcher.on_prepared(PrepareResults(0, [PrepareResult(job.id, refusal=refusal)]))
    assert bench.heard[job] == [Failed(refusal, 0)]
    bench.submit()
    assert bench.sent[0][-1].attempt


def test_jobs_go_to_the_least_loaded_and_move_at_once_when_it_dies():
    bench = Bench(workers=2)
    first, second = bench.submit(), bench.submit()
    assert [[command.job for command in sent] for sent in bench.sent] == [[first.id], [second.id]]
    bench.accept(first)
    bench.step(first, "a")
    bench.dispatcher.on_worker_gone(0, Death.KILLED)
    assert bench.sent[1][1:] == [Run(first.id, 2, PLAN, [5])]


def test_jobs_wait_for_a_worker_but_only_so_long():
    bench = Bench()
    old = bench.submit()
    bench.dispatcher.on_worker_gone(0, Death.KILLED)
    new = bench.submit()
    bench.dispatcher.tick(60)
    assert bench.heard == {old: [], new: []}
    bench.dispatcher.tick(1)
    assert [bench.heard[job][0].failure.code for job in (old, new)] == [ErrorCode.ENGINE_LOST] * 2
    with pytest.raises(RequestError, match="within 60 s"):
        bench.submit()
    bench.add_worker()
    assert bench.submit().id == bench.sent[1][0].job


def test_under_new_weights_an_unseen_answer_starts_again_and_a_seen_one_fails():
    bench = Bench()
    seen, unseen = bench.submit(), bench.submit(streamed=False)
    bench.accept(seen, unseen)
    bench.step(seen, "a")
    bench.step(unseen, "a")
    bench.dispatcher.on_worker_gone(0, Death.KILLED)
    bench.add_worker(epoch="new")
    assert bench.heard[seen][-1].failure.code == ErrorCode.WEIGHTS_CHANGED
    assert bench.sent[1] == [Run(unseen.id, 2, PLAN, [])]
