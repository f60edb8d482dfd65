"""Rows of a batch that share a prefix: who is held, and where each runs."""

from gateway.scheduler.crashes import Death
from gateway.scheduler.job import Job, JobState, PromptSource
from gateway.scheduler.router import MEMORY_WAIT_SECONDS
from gateway.scheduler.tenant import QueueContext, Tenant
from shared.prompts import TokenPrompt
from shared.sampling import Sampling
from tests.support.model_worker import ModelWorker, new_dispatcher

TENANT = Tenant("a")
RUNNING, HELD, QUEUED = JobState.RUNNING, JobState.HELD, JobState.QUEUED


class Engine:
    def __init__(self, replicas=1, slots=32, kv_tokens=100_000):
        self.now = 0
        self.dispatcher = new_dispatcher(clock=lambda: self.now)
        self.workers = [
            ModelWorker(self.dispatcher, n, slots, kv_tokens=kv_tokens) for n in range(replicas)
        ]

    def ask(self, document, count, tokens=4000, length=5, is_batch_row=True):
        """The rows are prepared when it returns."""
        context, jobs = QueueContext(TENANT, is_bulk=True, is_batch_row=is_batch_row), []
        for question in range(count):
            prompt = TokenPrompt([10 + document] * tokens + [question])
            jobs.append(Job(PromptSource(context, prompt, Sampling(max_tokens=length)), bool))
            self.dispatcher.submit(jobs[-1:])
            for worker in self.workers:
                worker.take()
                worker.results()
        return jobs

    def step(self):
        for worker in self.workers:
            worker.turn()

    def finish(self):
        """Gives the replica on which each job ran."""
        places = {}
        while self.dispatcher.has_jobs:
            for worker in self.workers:
                places |= dict.fromkeys(worker.replica.running.values(), worker.id)
                worker.turn()
        return places


def states(jobs):
    return [job.state for job in jobs]


def test_followers_wait_for_the_first_token_and_other_documents_do_not():
    engine = Engine()
    first, second = engine.ask(1, 3), engine.ask(2, 2)
    assert states(first + second) == [RUNNING, HELD, HELD, RUNNING, HELD]
    engine.step()
    assert states(first + second + engine.ask(1, 1)) == [RUNNING] * 6


def test_nothing_is_held_without_a_prefix_cache_or_outside_a_batch():
    assert states(Engine(kv_tokens=0).ask(1, 3)) == [RUNNING] * 3
    assert states(Engine().ask(1, 3, is_batch_row=False)) == [RUNNING] * 3


def test_a_follower_leads_when_its_leaders_worker_dies():
    engine = Engine(replicas=2)
    jobs = engine.ask(1, 3)
    [lost] = [worker for worker in engine.workers if worker.replica is jobs[0].replica]
    engine.workers.remove(lost)
    engine.dispatcher.on_worker_gone(lost.id, Death.KILLED)
    assert states(jobs) == [RUNNING, HELD, HELD]
    engine.finish()
    assert [len(job.delivered_ids) for job in jobs] == [5] * 3


def test_followers_go_on_when_their_leader_is_cancelled():
    engine = Engine()
    jobs = engine.ask(1, 3)
    engine.dispatcher.cancel(jobs[:2])
    assert states(jobs) == [JobState.ENDED, JobState.ENDED, RUNNING]


def test_each_group_stays_on_one_replica_though_it_has_more_rows_than_slots():
    engine = Engine(replicas=3, slots=4)
    groups = [engine.ask(document, 10) for document in range(9)]
    places = engine.finish()
    homes = [{places[job] for job in jobs} for jobs in groups]
    assert all(len(home) == 1 for home in homes)
    assert sorted(map(min, homes)) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_one_large_group_uses_every_replica():
    engine = Engine(replicas=4, slots=64)
    jobs = engine.ask(1, 200, tokens=500)
    assert states(jobs).count(RUNNING) == 4
    places = list(engine.finish().values())
    assert min(map(places.count, range(4))) >= 40


def test_prefills_never_fill_the_cache_ahead_of_followers_however_long_they_have_waited():
    engine = Engine(slots=256, kv_tokens=40_000)
    groups = [engine.ask(document, 3) for document in range(20)]
    engine.now += max(MEMORY_WAIT_SECONDS)
    engine.dispatcher.tick(1)
    assert [jobs[0].state for jobs in groups] == [RUNNING] * 3 + [QUEUED] * 17
    engine.step()
    assert states(groups[0] + groups[1] + groups[2]) == [RUNNING] * 9
