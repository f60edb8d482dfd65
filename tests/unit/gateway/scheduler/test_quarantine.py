"""How many restarts a poison request costs, and whom they harm."""

import itertools

import pytest

from gateway.scheduler.crashes import MEMORY_SECONDS, Death
from gateway.scheduler.events import Failed
from gateway.scheduler.job import Job, PromptSource
from shared.errors import ErrorCode
from shared.prompts import TokenPrompt
from shared.sampling import Sampling
from tests.support import model_worker
from tests.support.model_worker import (
    CRASHES_IN_STEP,
    QUEUE_CONTEXT,
    ModelWorker,
    answer,
    new_dispatcher,
)

POISONS = [name for name in dir(model_worker) if name.startswith("CRASHES")]
LENGTH = 400


class Cluster:
    def __init__(self, replicas=1, death=Death.CRASHED):
        self.dispatcher = new_dispatcher()
        self.dispatcher.expect_replicas(replicas)
        self.deaths, self.failures = 0, {}
        self._death, self._ids = death, itertools.count()
        self.workers = [self._worker() for _ in range(replicas)]

    def _worker(self):
        return ModelWorker(self.dispatcher, next(self._ids), slots=64)

    def submit(self, *prompt, **options):
        def hear(event):
            if isinstance(event, Failed):
                self.failures[job] = event.failure.code

        job = Job(
            PromptSource(
                QUEUE_CONTEXT, TokenPrompt([*prompt]), Sampling(max_tokens=LENGTH, **options)
            ),
            hear,
        )
        self.dispatcher.submit([job])
        return job

    def restart(self, place=0, death=None):
        self.deaths += 1
        self.dispatcher.on_worker_gone(self.workers[place].id, death or self._death)
        self.workers[place] = self._worker()

    def turn(self):
        for place, worker in enumerate(self.workers):
            try:
                worker.turn()
            except ChildProcessError:
                self.restart(place)

    def run(self):
        while any(worker.replica.jobs for worker in self.workers):
            assert self.deaths < 50
            self.turn()


def is_whole(job):
    return job.delivered_ids == answer(job.source.content.ids, LENGTH)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("place", [0, 37, 63])
@pytest.mark.parametrize("kind", POISONS)
def test_one_among_64_fails_alone_within_8_restarts(kind, place, replicas):
    cluster = Cluster(replicas)
    jobs = [cluster.submit(getattr(model_worker, kind) if i == place else 1, i) for i in range(64)]
    cluster.run()
    assert cluster.failures == {jobs.pop(place): ErrorCode.POISON_REQUEST}
    assert all(map(is_whole, jobs))
    assert cluster.deaths <= 8


def test_one_that_gets_its_worker_killed_is_found_too():
    cluster = Cluster(death=Death.KILLED)
    *_, poison = [cluster.submit(CRASHES_IN_STEP if i == 63 else 1, i) for i in range(64)]
    cluster.run()
    assert (list(cluster.failures), cluster.deaths) == ([poison], 7)


def test_several_at_once():
    cluster = Cluster()
    jobs = [cluster.submit(CRASHES_IN_STEP if i % 20 == 0 else 1, i) for i in range(64)]
    cluster.run()
    assert set(cluster.failures) == set(jobs[::20])
    assert sum(map(is_whole, jobs)) == 60


def test_a_retry_is_refused_for_an_hour_even_with_a_new_seed():
    cluster = Cluster()
    cluster.submit(CRASHES_IN_STEP, seed=1)
    cluster.run()
    assert cluster.submit(CRASHES_IN_STEP, seed=2) in cluster.failures
    assert cluster.deaths == 2
    cluster.dispatcher.tick(MEMORY_SECONDS)
    assert cluster.submit(CRASHES_IN_STEP, seed=3) not in cluster.failures


def test_leaving_before_each_death_does_not_shake_the_blame_off():
    cluster = Cluster()
    while (job := cluster.submit(CRASHES_IN_STEP)) not in cluster.failures:
        assert cluster.deaths < 3
        cluster.workers[0].take()
        cluster.workers[0].results()
        cluster.dispatcher.cancel([job])  # while the worker hangs
        cluster.restart()


def test_a_lone_job_that_gets_on_outlasts_any_number_of_kills():
    cluster = Cluster(death=Death.KILLED)
    job = cluster.submit(1)
    for _ in range(20):
        for _ in range(16):
            cluster.turn()
        cluster.restart()
    cluster.run()
    assert is_whole(job)


def test_the_last_replica_is_not_risked_while_another_is_coming():
    cluster = Cluster()
    cluster.dispatcher.expect_replicas(2)
    suspects = [cluster.submit(CRASHES_IN_STEP), cluster.submit(1)]
    cluster.run()
    newcomer = cluster.submit(2)
    cluster.run()
    assert (is_whole(newcomer), cluster.deaths, cluster.failures) == (True, 2, {})
    cluster.dispatcher.expect_replicas(1)
    cluster.run()
    assert (list(cluster.failures), is_whole(suspects[1])) == (suspects[:1], True)
