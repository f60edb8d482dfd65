"""The queue against model workers, under any order of requests, reports and faults."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gateway.queue.blame import Death
from gateway.queue.dispatcher import OVERDUE_SECONDS
from gateway.queue.events import Accepted, Delta, Failed
from gateway.queue.job import Job, Source
from gateway.queue.tenant import Claim, Tenant
from shared.errors import ErrorCode, RequestError
from shared.prompts import TokenPrompt
from shared.rank import Rank
from shared.sampling import Sampling
from tests.support.model_worker import (
    CRASHES_IN_PREPARE,
    CRASHES_IN_STEP,
    ModelWorker,
    answer,
    new_dispatcher,
)

MAX_QUEUED = 12
LENGTHS = st.sampled_from([1, 3, 20])


@dataclass
class Client:
    prompt: list[int]
    length: int
    jobs: list[Job] = field(default_factory=list)
    events: list = field(default_factory=list)
    has_left: bool = False
    kills_met: int = 0

    @property
    def is_poison(self):
        return self.prompt[0] in (CRASHES_IN_PREPARE, CRASHES_IN_STEP)

    def outputs(self, job):
        return [e.output for e in self.events if isinstance(e, Delta) and e.index == job.index]

    def tokens(self, job):
        return [token for output in self.outputs(job) for token in output.token_ids]

    @property
    def failures(self):
        return {event.failure.code for event in self.events if isinstance(event, Failed)}


class QueueMachine(RuleBasedStateMachine):
    @initialize(replicas=st.integers(1, 3))
    def start(self, replicas):
        self.dispatcher = new_dispatcher(MAX_QUEUED, resume_timeout=10**6, tenants=2)
        self.pardonable = []
        self.tenants = [Tenant("a"), Tenant("b", weight=3)]
        self.dispatcher.expect_replicas(replicas)
        self.replicas, self.workers, self.dead = replicas, [], deque(maxlen=2)
        self.clients, self.epoch, self.started = [], 0, 0
        self.start_worker()

    @rule(
        first=st.sampled_from([1, 2, 3, 4, 5, CRASHES_IN_PREPARE, CRASHES_IN_STEP]),
        length=LENGTHS,
        n=st.integers(1, 3),
        streamed=st.booleans(),
        tenant=st.integers(0, 1),
        is_bulk=st.booleans(),
        priority=st.integers(-1, 1),
    )
    def request(self, first, length, n, streamed, tenant, is_bulk, priority):
        claim = Claim(self.tenants[tenant], is_bulk, priority)
        client = Client([first, len(self.clients)], length)
        source = Source(claim, TokenPrompt(client.prompt), Sampling(max_tokens=length))
        client.jobs = [Job(source, client.events.append, index, streamed) for index in range(n)]
        try:
            self.dispatcher.admit(claim, n)
        except RequestError as error:
            code = error.failure.code
        else:
            self.clients.append(client)
            return self.dispatcher.submit(client.jobs)
        assert code == ErrorCode.QUEUE_FULL
        return None

    @precondition(lambda self: self.clients)
    @rule(pick=st.integers(0, 99))
    def leave(self, pick):
        client = self.clients[pick % len(self.clients)]
        self.dispatcher.cancel(client.jobs)
        client.has_left = True

    @precondition(lambda self: self.workers)
    @rule(
        pick=st.integers(0, 5),
        deeds=st.lists(st.sampled_from(["take", "step", "verdicts", "steps"]), max_size=12),
    )
    def work(self, pick, deeds):
        """A worker's threads run, and their reports arrive, in any order."""
        self.drive(self.workers[pick % len(self.workers)], deeds)

    @precondition(lambda self: self.workers)
    @rule(pick=st.integers(0, 5), death=st.sampled_from([Death.KILLED, None]))
    def kill_or_retire(self, pick, death):
        for client in self.clients:
            client.kills_met += death is not None
        self.bury(self.workers[pick % len(self.workers)], death)

    @precondition(lambda self: self.pardonable)
    @rule()
    def learn_that_only_a_link_had_broken(self):
        self.dispatcher.pardon(self.pardonable.pop(0))

    @precondition(lambda self: self.dead)
    @rule()
    def hear_from_the_dead(self):
        for worker in self.dead:
            worker.verdicts()
            worker.steps()

    @precondition(lambda self: len(self.workers) < self.replicas)
    @rule(new_weights=st.sampled_from([False, False, False, True]))
    def start_worker(self, new_weights=False):
        self.epoch += new_weights
        self.started += 1
        self.workers.append(ModelWorker(self.dispatcher, self.started, slots=2, epoch=self.epoch))

    @precondition(lambda self: self.workers)
    @rule(pick=st.integers(0, 5), is_responsive=st.booleans())
    def lag(self, pick, is_responsive):
        self.workers[pick % len(self.workers)].replica.is_responsive = is_responsive
        self.dispatcher.tick(0.1)

    @rule()
    def let_bulk_work_fall_due(self):
        self.dispatcher.tick(OVERDUE_SECONDS)

    @invariant()
    def tokens_come_once_in_order_and_from_one_model(self):
        for client in self.clients:
            for job in client.jobs:
                tokens = client.tokens(job)
                rights = [answer(client.prompt, len(tokens), e) for e in range(self.epoch + 1)]
                assert tokens in rights
                assert not any(output.finish for output in client.outputs(job)[:-1])

    @invariant()
    def a_job_is_accepted_once_and_before_its_tokens(self):
        for client in self.clients:
            for job in client.jobs:
                events = [event for event in client.events if not isinstance(event, Failed)]
                own = [type(event) for event in events if event.index == job.index]
                assert own == [Accepted, *[Delta] * len(own)][: len(own)]

    @invariant()
    def only_the_guilty_fail(self):
        for client in self.clients:
            allowed = (
                {ErrorCode.WEIGHTS_CHANGED} if self.epoch and client.jobs[0].streamed else set()
            )
            # Three kills from outside, each before a token, cannot be told from the job's doing.
            if client.is_poison or client.kills_met >= 3:
                allowed.add(ErrorCode.POISON_REQUEST)
            assert client.failures <= allowed

    @invariant()
    def a_job_runs_in_one_place(self):
        running = [job for worker in self.workers for job in worker.replica.running]
        assert len(running) == len(set(running))

    @invariant()
    def the_counts_are_true(self):
        jobs, backlog = self.dispatcher._jobs.values(), self.dispatcher.backlog
        running = {job for worker in self.workers for job in worker.replica.running.values()}
        for is_bulk, held in enumerate(backlog.held):
            own = {job for job in jobs if job.source.claim.is_bulk == is_bulk}
            assert (held.jobs, backlog.waiting()[is_bulk]) == (len(own), len(own - running))
            assert held.unread_tokens == sum(job.unread_tokens for job in own)
        for replica in (worker.replica for worker in self.workers):
            ranks = [job.rank for job in replica.running.values()]
            assert replica.running_by_rank == [ranks.count(rank) for rank in Rank]

    def teardown(self):
        """Once the faults stop, everything ends, and nothing is left behind."""
        if not hasattr(self, "dispatcher"):
            return
        for _ in range(2000):
            while len(self.workers) < self.replicas:
                self.start_worker()
            for worker in list(self.workers):
                worker.replica.is_responsive = True
                self.drive(worker, ["take", "verdicts", "step", "steps"])
            self.dispatcher.tick(0.1)
            if not any(worker.replica.jobs for worker in self.workers) and self.is_whole():
                break
        for client in self.clients:
            if not (client.has_left or client.failures):
                assert all(len(client.tokens(job)) == client.length for job in client.jobs)
        self.only_the_guilty_fail()
        self.tokens_come_once_in_order_and_from_one_model()
        assert not any(worker.seating for worker in self.workers)
        assert (self.dispatcher._jobs, self.dispatcher._blame.records) == ({}, {})

    def is_whole(self):
        return len(self.workers) == self.replicas

    def drive(self, worker, deeds):
        try:
            for deed in deeds:
                getattr(worker, deed)()
        except ChildProcessError:
            self.bury(worker, Death.CRASHED)

    def bury(self, worker, death):
        self.workers.remove(worker)
        self.dead.append(worker)
        charges = self.dispatcher.on_worker_gone(worker.id, death)
        if death is Death.KILLED:
            self.pardonable.append(charges)


def test_a_trial_waits_for_a_stream_that_no_other_replica_can_continue():
    state = QueueMachine()
    ask = partial(state.request, n=1, tenant=0, is_bulk=False, priority=0)
    state.start(replicas=3)
    ask(first=1, length=3, streamed=True)
    state.lag(pick=0, is_responsive=False)
    ask(first=CRASHES_IN_STEP, length=1, streamed=False)
    state.start_worker()
    state.work(pick=1, deeds=["take", "step"])
    state.hear_from_the_dead()
    state.start_worker(new_weights=True)
    for _ in range(2):
        ask(first=1, length=1, streamed=False)
    state.teardown()
    assert not state.clients[0].failures


TestQueue = QueueMachine.TestCase
TestQueue.settings = settings(max_examples=300, stateful_step_count=40)
