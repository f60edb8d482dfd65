"""The queue against model workers, under any order of requests, reports and faults."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gateway.scheduler.conversations import LONGEST_HOLD_SECONDS
from gateway.scheduler.crashes import Death
from gateway.scheduler.dispatcher import OVERDUE_SECONDS
from gateway.scheduler.events import Accepted, Delta, Failed
from gateway.scheduler.job import Job, JobState, PromptSource
from gateway.scheduler.replica import ReplicaState
from gateway.scheduler.tenant import QueueContext, Tenant
from shared.errors import ErrorCode, RequestError
from shared.priority import Priority
from shared.prompts import TokenPrompt
from shared.sampling import Sampling
from tests.support.model_worker import (
    CRASHES_IN_PREPARE,
    CRASHES_IN_STEP,
    ModelWorker,
    answer,
    new_dispatcher,
    tenant_with,
)

MAX_QUEUED = 12
KV_TOKENS = 1500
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


def queued_in(queue):
    jobs = [
        *queue._interrupted.values(),
        *(j for own in queue._jobs.values() for j in own.values()),
    ]
    assert len(jobs) == len(queue)
    return jobs


class QueueMachine(RuleBasedStateMachine):
    @initialize(replicas=st.integers(1, 3))
    def start(self, replicas):
        self.now = 0
        self.dispatcher = new_dispatcher(
            MAX_QUEUED, resume_timeout=10**6, tenants=2, clock=lambda: self.now
        )
        self.revertible, self.retiring = [], set()
        self.tenants = [Tenant("a"), tenant_with("b", weight=3)]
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
        context=st.sampled_from([0, 0, 600, 700, 900]),  # each begins with the one before it
        is_row=st.booleans(),
    )
    def request(
        self, first, length, n, streamed, tenant, is_bulk, priority, context=0, is_row=False
    ):
        queue_context = QueueContext(
            self.tenants[tenant], is_bulk, priority, is_batch_row=is_bulk and is_row
        )
        client = Client([first, *[7] * context, len(self.clients)], length)
        source = PromptSource(
            queue_context, TokenPrompt(client.prompt), Sampling(max_tokens=length)
        )
        client.jobs = [Job(source, client.events.append, index, streamed) for index in range(n)]
        try:
            self.dispatcher.admit(queue_context, n)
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
        actions=st.lists(st.sampled_from(["take", "step", "results", "steps"]), max_size=12),
    )
    def work(self, pick, actions):
        """A worker's threads run, and their reports arrive, in any order."""
        self.drive(self.workers[pick % len(self.workers)], actions)

    @precondition(lambda self: self.workers)
    @rule(pick=st.integers(0, 5), death=st.sampled_from([Death.KILLED, None]))
    def kill_or_retire(self, pick, death):
        for client in self.clients:
            client.kills_met += death is not None
        self.remove_worker(self.workers[pick % len(self.workers)], death)

    @precondition(lambda self: self.workers)
    @rule(pick=st.integers(0, 5))
    def begin_to_retire(self, pick):
        self.retiring.add(worker := self.workers[pick % len(self.workers)])
        worker.replica.update(retire=True)

    @precondition(lambda self: self.workers)
    @rule()
    def unload_and_load(self):
        """However long its turn takes to come, no job ends for that."""
        for worker in list(self.workers):
            self.remove_worker(worker, None)
        self.dispatcher.expect_replicas(self.replicas, is_on_standby=True)
        self.dispatcher.tick(2 * 10**6)
        assert self.dispatcher.trouble is None
        self.start_worker()
        self.dispatcher.expect_replicas(self.replicas)

    @precondition(lambda self: self.revertible)
    @rule()
    def learn_that_only_a_link_had_broken(self):
        self.dispatcher.revert(self.revertible.pop(0))

    @precondition(lambda self: self.dead)
    @rule()
    def hear_from_the_dead(self):
        for worker in self.dead:
            worker.results()
            worker.steps()

    @precondition(lambda self: len(self.workers) < self.replicas)
    @rule(new_weights=st.sampled_from([False, False, False, True]))
    def start_worker(self, new_weights=False):
        self.epoch += new_weights
        self.started += 1
        self.workers.append(ModelWorker(self.dispatcher, self.started, 2, self.epoch, KV_TOKENS))

    @precondition(lambda self: self.workers)
    @rule(pick=st.integers(0, 5), is_responsive=st.booleans())
    def lag(self, pick, is_responsive):
        self.workers[pick % len(self.workers)].replica.update(is_responsive=is_responsive)
        self.dispatcher.tick(0.1)

    @rule()
    def let_bulk_work_fall_due(self):
        self.now += OVERDUE_SECONDS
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
    def only_poison_fails(self):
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
        jobs, admission = self.dispatcher._jobs.live.values(), self.dispatcher.admission
        running = {job for worker in self.workers for job in worker.replica.running.values()}
        for is_bulk, held in enumerate(admission.depths):
            own = {job for job in jobs if job.source.queue_context.is_bulk == is_bulk}
            assert (held.jobs, admission.waiting()[is_bulk]) == (len(own), len(own - running))
            assert held.uncomputed_tokens == sum(job.uncomputed_tokens for job in own)
        for queue in self.dispatcher._jobs.queues:
            assert set(queue.deferred.values()) <= set(queued_in(queue))
        for replica in (worker.replica for worker in self.workers):
            priorities = [job.priority for job in replica.running.values()]
            assert replica.running_by_priority == [
                priorities.count(priority) for priority in Priority
            ]

    @invariant()
    def each_job_is_where_its_state_says_and_nowhere_else(self):
        table, replicas = self.dispatcher._jobs, [worker.replica for worker in self.workers]
        running = [job for replica in replicas for job in replica.running.values()]
        live = list(table.live.values())
        places = {state: list(jobs.values()) for state, jobs in table.waiting.items()} | {
            JobState.RUNNING: running,
            JobState.QUEUED: [job for queue in table.queues for job in queued_in(queue)],
            JobState.FOLLOWING: [follower for job in live for follower in job.followers],
            JobState.PREPARING: [
                job
                for replica in replicas
                for job in replica.preparing.values()
                if job in live and job not in running
            ],
        }
        for state, jobs in places.items():
            assert sorted(job.id for job in jobs) == sorted(j.id for j in live if j.state is state)
        assert sum(map(len, places.values())) == len(live)
        assert all(job.replica.running[job.id] is job for job in running)

    @invariant()
    def only_a_job_that_is_over_has_ended(self):
        for client in self.clients:
            for job in client.jobs:
                is_over = client.has_left or any(o.finish for o in client.outputs(job))
                is_over |= any(
                    isinstance(e, Failed) and e.index == job.index for e in client.events
                )
                assert (job.state is JobState.ENDED) == is_over

    @invariant()
    def a_retiring_replica_never_returns(self):
        for worker in self.workers:
            assert (worker.replica.state is ReplicaState.RESTARTING) == (worker in self.retiring)

    def teardown(self):
        """Once the faults stop, everything ends, and nothing is left behind."""
        if not hasattr(self, "dispatcher"):
            return
        for worker in [worker for worker in self.workers if worker in self.retiring]:
            self.remove_worker(worker, None)
        for _ in range(2000):
            while len(self.workers) < self.replicas:
                self.start_worker()
            for worker in list(self.workers):
                worker.replica.update(is_responsive=True)
                self.drive(worker, ["take", "results", "step", "steps"])
            self.now += 1
            self.dispatcher.tick(0.1)
            has_jobs = self.dispatcher.has_jobs or any(w.replica.jobs for w in self.workers)
            if not has_jobs and self.is_whole():
                break
        for client in self.clients:
            if not (client.has_left or client.failures):
                assert all(len(client.tokens(job)) == client.length for job in client.jobs)
        self.only_poison_fails()
        self.tokens_come_once_in_order_and_from_one_model()
        assert not any(worker.slots for worker in self.workers)
        assert (self.dispatcher._jobs.live, self.dispatcher._crashes.records) == ({}, {})
        self.now += LONGEST_HOLD_SECONDS
        self.dispatcher.tick(0)
        assert not any(vars(self.dispatcher._router.conversations).values())
        shared = self.dispatcher._router._shared
        assert (shared._held, shared._counts) == ({}, {})
        for replica in (worker.replica for worker in self.workers):
            assert not any([replica.memory._contexts, *replica.memory._blocks, replica.prefills])

    def is_whole(self):
        return len(self.workers) == self.replicas

    def drive(self, worker, actions):
        try:
            for action in actions:
                getattr(worker, action)()
        except ChildProcessError:
            self.remove_worker(worker, Death.CRASHED)

    def remove_worker(self, worker, death):
        self.workers.remove(worker)
        self.dead.append(worker)
        changes = self.dispatcher.on_worker_gone(worker.id, death)
        if death is Death.KILLED:
            self.revertible.append(changes)


def test_quarantine_waits_for_a_stream_that_no_other_replica_can_continue():
    state = QueueMachine()
    ask = partial(state.request, n=1, tenant=0, is_bulk=False, priority=0)
    state.start(replicas=3)
    ask(first=1, length=3, streamed=True)
    state.lag(pick=0, is_responsive=False)
    ask(first=CRASHES_IN_STEP, length=1, streamed=False)
    state.start_worker()
    state.work(pick=1, actions=["take", "step"])
    state.hear_from_the_dead()
    state.start_worker(new_weights=True)
    for _ in range(2):
        ask(first=1, length=1, streamed=False)
    state.teardown()
    assert not state.clients[0].failures


TestQueue = QueueMachine.TestCase
TestQueue.settings = settings(max_examples=300, stateful_step_count=40)
