"""Who goes next, and who is refused, when classes and keys share a queue."""

import pytest

from gateway.scheduler.dispatcher import OVERDUE_SECONDS
from gateway.scheduler.job import Job, PromptSource
from gateway.scheduler.tenant import QueueContext, Tenant
from shared.errors import RequestError
from shared.outputs import Output
from shared.priority import Priority
from shared.prompts import TokenPrompt
from shared.sampling import Sampling
from shared.wire import Load, Step
from tests.support.model_worker import ModelWorker, answer, new_dispatcher, tenant_with

ENDLESS = 10**6


class Queue:
    def __init__(self, slots, replicas=1, **settings):
        self.dispatcher = new_dispatcher(**settings)
        self.workers = [ModelWorker(self.dispatcher, n, slots) for n in range(replicas)]

    def submit(self, tenant, length, prompt=(1,), adapter=None, **claimed):
        queue_context = QueueContext(tenant, **claimed)
        job = Job(
            PromptSource(
                queue_context, TokenPrompt([*prompt]), Sampling(max_tokens=length, adapter=adapter)
            ),
            bool,
        )
        self.dispatcher.admit(queue_context, 1, len(prompt))
        self.dispatcher.submit([job])
        return job

    def fill(self, tenant, **options):
        """How many more it takes."""
        for count in range(10_000):
            try:
                self.submit(tenant, ENDLESS, **options)
            except RequestError:
                return count
        pytest.fail("nothing was refused")

    def turn(self, count=1):
        for _ in range(count):
            for worker in self.workers:
                worker.turn()

    def place_of(self, job):
        return next(worker.id for worker in self.workers if job.id in worker.replica.running)


@pytest.fixture
def a():
    return Tenant("a")


@pytest.fixture
def b():
    return Tenant("b")


def test_a_chat_takes_a_slot_from_bulk_work_which_then_goes_on_exactly(a):
    queue = Queue(slots=2)
    bulk = [queue.submit(a, 20, [n], is_bulk=True) for n in range(5)]
    queue.turn(3)
    chat = queue.submit(a, 5)
    queue.turn()
    assert [len(job.delivered_ids) for job in (chat, *bulk[:3])] == [1, 4, 3, 0]
    queue.turn(6)
    assert bulk[1].attempt == 2, "it goes before those that have not begun"
    queue.turn(60)
    assert [job.delivered_ids for job in bulk] == [answer([n], 20) for n in range(5)]
    assert queue.dispatcher.metrics.preemptions == 1


def test_priority_orders_a_keys_jobs_within_their_class(a):
    queue = Queue(slots=1)
    queue.submit(a, 30)
    bulk = queue.submit(a, 30, is_bulk=True, client_priority=-9)
    late, early, middle, tied = (queue.submit(a, 30, client_priority=p) for p in (5, -1, 0, 0))
    queue.turn(200)
    expected = [early, middle, tied, late, bulk]
    assert sorted(expected, key=lambda job: job.stats.first_token_at) == expected


@pytest.mark.parametrize("weight", [1, 3])
def test_keys_are_served_by_weight_whatever_their_load_and_priority(a, weight):
    queue, b = Queue(slots=4, max_jobs=9000, tenants=2), tenant_with("b", weight=weight)
    for _ in range(1000):
        queue.submit(a, 40, client_priority=-100)
    for _ in range(800):
        queue.submit(b, 10, prompt=range(1, 11))
    queue.turn(2500)
    served_a, served_b = (t.generated_tokens for t in (a, b))
    assert 2 * served_b / served_a == pytest.approx(weight, rel=0.1)  # half of b's are prompts


def test_a_key_neither_saves_up_while_away_nor_pays_for_an_idle_engine(a, b):
    queue = Queue(slots=4, tenants=2)
    for _ in range(400):
        queue.submit(a, 10)
    queue.turn(500)
    before = a.generated_tokens
    for _ in range(200):
        queue.submit(b, 10)
    queue.turn(200)
    assert b.generated_tokens == pytest.approx(a.generated_tokens - before, rel=0.15)


@pytest.mark.parametrize("is_bulk", [False, True])
def test_one_keys_flood_does_not_delay_anothers_single_request(a, b, is_bulk):
    queue = Queue(slots=4, tenants=2)
    for _ in range(100):
        queue.submit(a, ENDLESS, is_bulk=is_bulk)
    queue.turn(5)
    single, second = (queue.submit(b, ENDLESS, is_bulk=is_bulk) for _ in range(2))
    queue.turn()
    assert (len(single.delivered_ids), second.attempt) == (1, 0)


def test_a_key_that_is_past_its_share_waits_its_turn(a):
    queue, slight = Queue(slots=2, tenants=2), tenant_with("slight", weight=0.1)
    for _ in range(500):
        queue.submit(a, 10)
    for _ in range(1000):
        if slight.generated_tokens == 10 * slight.requests:
            queue.submit(slight, 10)
        queue.turn()
    assert slight.generated_tokens / a.generated_tokens == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("tenants", [1, 2])
@pytest.mark.parametrize("slots", [1, 32])
def test_bulk_work_is_never_starved(a, slots, tenants):
    queue = Queue(slots=slots, tenants=tenants)
    for _ in range(700):
        queue.submit(a, 5)
    bulk = [queue.submit(a, 3, is_bulk=True) for _ in range(4)]
    queue.turn(20)
    assert not any(job.delivered_ids for job in bulk)
    queue.dispatcher.tick(OVERDUE_SECONDS)
    for _ in range(40):
        queue.turn(1)
        assert queue.workers[0].replica.running_by_priority[Priority.OVERDUE] <= max(1, slots // 16)
    assert [len(job.delivered_ids) for job in bulk] == [3] * 4


def test_slow_bulk_work_is_not_promoted_when_no_chat_is_in_its_way(a):
    queue = Queue(slots=1)
    job = queue.submit(a, 3, is_bulk=True)
    queue.workers[0].take()
    queue.workers[0].results()
    queue.dispatcher.tick(OVERDUE_SECONDS)
    assert job.attempt == 1


@pytest.mark.parametrize("prefills_bulk", [False, True])
def test_a_long_bulk_prompt_is_not_overdue_during_its_prefill(a, prefills_bulk):
    queue = Queue(slots=1)
    queue.submit(a, 900)
    bulk = queue.submit(a, 3, is_bulk=True)
    for _ in range(OVERDUE_SECONDS):
        queue.turn(1)
        queue.dispatcher.on_step(Step(queue.workers[0].id, [], Load(1, 0, prefills_bulk)))
        queue.dispatcher.tick(1)
    assert bulk.priority.is_bulk == prefills_bulk


def test_one_long_step_that_reads_a_bulk_prompt_does_not_make_it_overdue(a):
    queue = Queue(slots=1)
    queue.submit(a, 900)
    bulk = queue.submit(a, 3, is_bulk=True)
    queue.turn(3)
    queue.dispatcher.on_step(Step(queue.workers[0].id, [], Load(1, 0, prefills_bulk=True)))
    queue.dispatcher.tick(OVERDUE_SECONDS)
    assert bulk.priority.is_bulk


def test_bulk_work_is_refused_first(a):
    queue = Queue(slots=2, max_jobs=100)
    assert (queue.fill(a, is_bulk=True), queue.fill(a)) == (2 + 80, 20)
    assert queue.dispatcher.admission.refusals["max_num_queued_reqs"] == a.refusals == 2


def test_with_no_queue_at_all_a_chat_still_displaces_bulk_work(a):
    queue = Queue(slots=2, max_jobs=0)
    assert (queue.fill(a, is_bulk=True), queue.fill(a)) == (2, 2)


def test_one_key_cannot_fill_the_queue_against_another(a, b):
    queue = Queue(slots=1, max_jobs=90, tenants=2)
    assert (queue.fill(a), queue.fill(b)) == (77, 13)


def test_the_queue_is_bounded_in_tokens_until_they_are_read(a):
    queue, long = Queue(slots=4, max_tokens=1000), [1] * 100
    assert (queue.fill(a, prompt=long, is_bulk=True), queue.fill(a, prompt=long)) == (8, 2)
    queue.turn()
    assert queue.fill(a, prompt=long) == 4
    assert queue.dispatcher.admission.refusals["max_num_queued_tokens"] == 3


def test_a_prompt_longer_than_the_limit_gets_in_alone_and_leaves_room_for_chats(a):
    queue = Queue(slots=1, max_tokens=100)
    assert (queue.fill(a, prompt=[1] * 900, is_bulk=True), queue.fill(a, prompt=[1] * 10)) == (1, 2)


def test_a_conversation_returns_to_its_replica_until_that_is_overloaded(a):
    queue, prompt = Queue(slots=32, replicas=3), list(range(1, 81)) * 4
    queue.submit(a, ENDLESS, [7])
    home = queue.place_of(queue.submit(a, ENDLESS, prompt))
    turns = [queue.submit(a, ENDLESS, prompt + [n] * 20) for n in range(5)]
    assert [queue.place_of(job) == home for job in turns] == [True] * 4 + [False]


def test_a_replica_is_weighed_by_the_tokens_that_it_has_yet_to_compute(a):
    queue = Queue(slots=32, replicas=2)
    busy = queue.place_of(queue.submit(a, ENDLESS, [1] * 5000))
    assert busy not in [queue.place_of(queue.submit(a, ENDLESS)) for _ in range(8)]
    queue.turn()
    assert queue.place_of(queue.submit(a, ENDLESS)) == busy


@pytest.mark.parametrize("routing", ["prefix", "least-loaded"])
def test_a_request_goes_where_its_adapter_is_until_that_is_overloaded(a, routing):
    queue = Queue(slots=32, replicas=3, routing=routing)
    homes = {name: queue.place_of(queue.submit(a, ENDLESS, adapter=name)) for name in "xy"}
    later = [queue.place_of(queue.submit(a, ENDLESS, adapter="y")) for _ in range(5)]
    assert [place == homes["y"] != homes["x"] for place in later] == [True] * 4 + [False]


def test_least_loaded_routing_takes_no_notice_of_prefixes(a):
    queue = Queue(slots=32, replicas=3, routing="least-loaded")
    assert {queue.place_of(queue.submit(a, ENDLESS, [1] * 500)) for _ in range(3)} == {0, 1, 2}


def test_slow_grammars_give_way_to_another_key_and_lose_no_token(a, b):
    queue = Queue(slots=4, tenants=2)
    slow, worker = queue.submit(a, 30), queue.workers[0]

    def take_long():
        slow_token = Output(slow.id, slow.attempt, [], "", slow_grammar_seconds=1)
        queue.dispatcher.on_step(Step(worker.id, [slow_token], Load(1, 0)))
        return slow.id in worker.replica.running

    queue.turn(3)
    assert [take_long() for _ in range(5)] == [True] * 5  # nobody else is held up
    other = queue.submit(b, ENDLESS)
    assert [take_long(), take_long()] == [True, False]
    for seconds, is_back in ((7, False), (1, True)):
        queue.dispatcher.tick(seconds)
        assert (slow.id in worker.replica.running) == is_back
    queue.turn(40)
    assert (slow.delivered_ids, other.attempt) == (answer([1], 30), 1)


def test_a_key_that_was_past_its_share_gets_a_slot_once_it_is_not(a, b):
    queue = Queue(slots=2, tenants=2)
    for _ in range(5):
        queue.submit(a, ENDLESS)
    queue.turn(2)
    jobs = []
    for _ in range(2):
        jobs.append(queue.submit(b, 3, prompt=[1] * 50))
        queue.turn(6)
        queue.dispatcher.tick(0.1)
    assert [len(job.delivered_ids) for job in jobs] == [3, 0]
    queue.turn(40)
    queue.dispatcher.tick(0.1)
    queue.turn(6)
    assert len(jobs[1].delivered_ids) == 3


def test_a_named_session_returns_to_its_replica_though_its_prompts_share_nothing(a):
    queue = Queue(slots=32, replicas=3)
    places = [queue.place_of(queue.submit(a, ENDLESS, [n], session_hash=n % 2)) for n in range(6)]
    assert places == places[:2] * 3
    assert places[0] != places[1]
