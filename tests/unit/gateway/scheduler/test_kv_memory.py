"""Who waits for KV memory, and whose room is kept between turns."""

import pytest

from gateway.scheduler.conversations import LONGEST_HOLD_SECONDS
from gateway.scheduler.job import Job, JobState, PromptSource
from gateway.scheduler.router import MEMORY_WAIT_SECONDS
from gateway.scheduler.tenant import QueueContext, Tenant
from shared.prompts import TextPrompt, TokenPrompt
from shared.sampling import Sampling
from tests.support.model_worker import ModelWorker, new_dispatcher

ENDLESS = 10**6
STEP_SECONDS = 0.125  # also of a prefill
A, B = Tenant("a"), Tenant("b")


class Engine:
    """Each replica has room for four contexts of 1,000 tokens, and for them to grow a little."""

    def __init__(self, replicas=1, slots=32, tenants=1, kv_tokens=4800):
        self.now = 0
        self.dispatcher = new_dispatcher(tenants=tenants, clock=lambda: self.now)
        self.workers = [
            ModelWorker(self.dispatcher, n, slots, kv_tokens=kv_tokens) for n in range(replicas)
        ]

    def submit(self, prompt, length=1, tenant=A, n=1, **claimed):
        sampling = Sampling(max_tokens=length, cache_salt=tenant.name)
        content = TextPrompt(prompt) if isinstance(prompt, str) else TokenPrompt(prompt)
        source = PromptSource(QueueContext(tenant, **claimed), content, sampling)
        self.dispatcher.submit(jobs := [Job(source, bool, index) for index in range(n)])
        return jobs[-1]

    def run(self, seconds=STEP_SECONDS):
        for _ in range(round(seconds / STEP_SECONDS)):
            self.now += STEP_SECONDS
            for worker in self.workers:
                worker.turn()
            self.dispatcher.tick(STEP_SECONDS)

    def fill(self, length=1, **options):
        jobs = [self.submit(context(n), length, **options) for n in range(4)]
        self.run()
        return jobs


def context(number, turn=0):
    return [100 + number] * 1000 + [5] * 20 * turn


def started(*jobs):
    return [job.attempt > 0 for job in jobs]


def converse(engine, agents, turns, **options):
    """Each pauses for two steps. Gives who began each turn, in order, and the longest wait."""
    jobs = {n: engine.submit(context(n), **options) for n in range(agents)}
    counts, ended, done = dict.fromkeys(jobs, 0), {}, []
    while jobs:
        engine.run()
        for n, job in list(jobs.items()):
            if (
                job.state is JobState.ENDED
                and engine.now - ended.setdefault(job, engine.now) > 0.15
            ):
                done.append((job.stats.started_at, n, job.stats.started_at - job.stats.arrived_at))
                counts[n] += 1
                del jobs[n]
                if counts[n] < turns:
                    jobs[n] = engine.submit(context(n, counts[n]), **options)
    return [n for _, n, _ in sorted(done)], max(wait for *_, wait in done)


def misses(order, room=4):
    """In a cache that evicts the conversation which was used least recently."""
    cache, count = [], 0
    for agent in order:
        count += agent not in cache
        cache = [*(other for other in cache if other != agent), agent][-room:]
    return count


@pytest.mark.parametrize("n", [1, 3])
def test_agents_that_do_not_all_fit_are_each_prefilled_once(n):
    engine = Engine(kv_tokens=4800 + 300 * (n - 1))
    for _ in range(2):
        order, _ = converse(engine, agents=12, turns=5, n=n)
        assert (len(order), misses(order)) == (60, 12)
        engine.run(LONGEST_HOLD_SECONDS)
    first_come, _ = converse(Engine(kv_tokens=0), agents=12, turns=5)
    assert misses(first_come) == 60


def test_with_memory_to_spare_a_job_waits_at_most_for_its_prompt_to_be_tokenized():
    assert converse(Engine(kv_tokens=16_000), agents=12, turns=8)[1] <= STEP_SECONDS
    assert converse(Engine(kv_tokens=32_000), agents=12, turns=8)[1] == 0


def test_conversations_that_outgrow_the_memory_take_turns():
    order, _ = converse(Engine(), agents=4, turns=25)
    assert order[-5:] == [order[-1]] * 5


@pytest.mark.parametrize("is_bulk", [False, True])
def test_no_job_is_held_back_for_longer_than_the_limit(is_bulk):
    engine = Engine()
    engine.fill(ENDLESS, is_bulk=is_bulk)
    late = engine.submit(context(9), is_bulk=is_bulk)
    engine.run(MEMORY_WAIT_SECONDS[is_bulk] - 1)
    assert started(late) == [False]
    engine.run(1.2)
    assert started(late) == [True]


@pytest.mark.parametrize("priority", [-1, 0])
def test_what_is_short_or_cached_or_fits_passes_a_job_that_waits(priority):
    engine = Engine(kv_tokens=5400)
    engine.fill(ENDLESS)
    waiting = engine.submit(context(8) * 2, client_priority=priority)
    engine.run()
    prompts = [9] * 600, [1] * 100, context(0, turn=1), context(7)
    later = [engine.submit(prompt, ENDLESS, n=2) for prompt in prompts]
    engine.run(0.3)
    assert started(waiting, *later) == [False, True, True, True, False]


def test_later_jobs_do_not_keep_the_only_slot_from_one_that_has_waited_enough():
    engine = Engine(slots=1, kv_tokens=1500)
    engine.submit(context(0))
    engine.run()
    waiting = engine.submit(context(1))
    engine.run()
    for _ in range(400):
        engine.submit([1], 2)
    engine.run(MEMORY_WAIT_SECONDS[0] + 1)
    assert started(waiting) == [True]


def test_text_starts_before_it_is_tokenized_only_if_it_would_fit_at_a_token_a_character():
    engine = Engine()
    assert started(*(engine.submit("雪" * 2100) for _ in range(3))) == [True, True, False]


def test_a_shared_prefix_is_counted_once():
    engine = Engine()
    jobs = [engine.submit(context(0) * 3 + [n], ENDLESS) for n in range(20)]
    engine.run(0.2)
    assert all(started(*jobs))


def test_a_hold_ends_and_is_not_repeated_for_a_key_whose_requests_stand_alone():
    engine = Engine()
    engine.fill()
    late = engine.submit(context(9))
    engine.run(1)
    assert started(late) == [False]
    engine.run(2 * LONGEST_HOLD_SECONDS)
    assert started(late) == [True]
    engine.fill()
    assert started(engine.submit(context(10))) == [True]


def test_nothing_is_held_where_a_prefill_is_quicker_than_a_pause():
    engine = Engine()
    engine.workers[0].replica.memory.note_prefill(4800, seconds=0.1)
    engine.fill()
    assert started(engine.submit(context(9))) == [True]


@pytest.mark.parametrize(("session", "starts"), [(2, True), (None, False)])
def test_a_session_id_keeps_the_place_of_a_conversation_whose_history_is_rewritten(session, starts):
    engine = Engine()
    for n in range(4):
        engine.submit(context(n), session_hash=n)
    waiting = engine.submit(context(8))
    engine.run(0.2)
    rewritten = engine.submit(context(9), session_hash=session)
    engine.run()
    assert started(waiting, rewritten) == [False, starts]


def test_bulk_work_holds_no_interactive_job_back_and_the_reverse_is_so():
    engine = Engine()
    engine.fill(ENDLESS, is_bulk=True)
    assert started(engine.submit(context(9))) == [True]
    engine = Engine()
    engine.fill(ENDLESS)
    bulk = engine.submit(context(9), is_bulk=True)
    engine.run(1)
    assert started(bulk) == [False]


def test_a_key_gets_its_share_of_the_memory_whatever_another_holds():
    engine = Engine(tenants=2)
    engine.fill(ENDLESS)
    own = engine.submit(context(8))
    engine.run()
    others = [engine.submit(context(n), ENDLESS, tenant=B) for n in range(3)]
    engine.run(0.3)
    assert started(own, *others) == [False, True, True, False]


def test_a_job_goes_to_the_replica_that_has_memory_for_it():
    engine = Engine(replicas=2)
    jobs = [engine.submit(context(n), ENDLESS) for n in range(9)]
    engine.run(0.3)
    assert started(*jobs) == [True] * 8 + [False]
    assert [len(worker.replica.running) for worker in engine.workers] == [4, 4]
