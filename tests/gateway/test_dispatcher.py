import pytest

from gateway.queue.dispatcher import Dispatcher
from gateway.queue.events import Accepted, Delta, Failed
from gateway.queue.job import Job
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, RequestError
from shared.outputs import Finish, Output
from shared.prompts import TextPrompt
from shared.sampling import OPTIONS, Sampling
from shared.wire import Abort, Hello, Load, Plan, Prepared, Run, Step, Verdict

PLAN = Plan([1, 2, 3], Sampling(), 9)
DONE = Finish("length")


class Bench:
    """A dispatcher whose workers have one slot, and so a window of two."""

    def __init__(self, workers=1, max_queued=10):
        self.dispatcher = Dispatcher(max_queued)
        self.sent = [[] for _ in range(workers)]
        self.heard = {}
        engine = Capabilities(
            engine="test",
            model="m",
            options=OPTIONS,
            max_model_len=99,
            max_num_seqs=1,
            vocab_size=9,
            eos_token_ids=frozenset(),
        )
        for worker, sent in enumerate(self.sent):
            self.dispatcher.on_hello(Hello(worker, 1, engine), sent.append)

    def submit(self, streamed=True):
        events = []
        job = Job(0, events.append, streamed)
        self.heard[job] = events
        self.dispatcher.require_room(1)
        self.dispatcher.submit(TextPrompt("x"), Sampling(), [job])
        return job

    def accept(self, *jobs, worker=0):
        self.dispatcher.on_prepared(Prepared(worker, [Verdict(job.id, PLAN) for job in jobs]))

    def step(self, job, text, finish=None, attempt=1, worker=0):
        output = Output(job.id, attempt, [5], text, finish)
        self.dispatcher.on_step(Step(worker, [output], Load(0, 0.0)))


def test_jobs_past_the_window_are_prepared_at_once_and_run_in_order():
    bench = Bench()
    jobs = [bench.submit() for _ in range(4)]
    assert [command.run for command in bench.sent[0]] == [True, True, False, False]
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
    bench.dispatcher.on_prepared(Prepared(0, [Verdict(job.id, refusal=refusal)]))
    assert bench.heard[job] == [Failed(refusal)]
    bench.submit()
    assert bench.sent[0][-1].run


def test_a_lost_worker_fails_its_own_jobs_and_the_last_one_fails_all():
    bench = Bench(workers=2)
    first, second = bench.submit(), bench.submit()
    bench.dispatcher.on_worker_lost(0)
    assert [event.failure.code for event in bench.heard[first]] == [ErrorCode.ENGINE_LOST]
    assert bench.heard[second] == []
    bench.dispatcher.on_worker_lost(1)
    assert bench.heard[second] == bench.heard[first]
    with pytest.raises(RequestError, match="stopped"):
        bench.submit()
