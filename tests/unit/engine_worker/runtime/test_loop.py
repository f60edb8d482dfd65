from hypothesis import given
from hypothesis import strategies as st

from engine_worker.engines.protocol import Sampled
from engine_worker.processing.attempt import GenerationAttempt
from engine_worker.runtime.loop import EngineLoop, stage, stepper_of
from shared.control import JOB_BITS
from shared.sampling import Sampling
from shared.settings import EngineSettings
from shared.wire import Abort, PreparedRequest, Run
from tests.support.echo_engine import EchoEngine


def echo_engine():
    return EchoEngine(EngineSettings("echo", flags=["--step-seconds", "0"]))


def prepared(prompt, max_tokens, **options):
    return PreparedRequest(list(prompt.encode()), Sampling(**options), max_tokens)


def drain(loop):
    outputs = []
    while not loop.idle:
        outputs += loop.step()
    return outputs


ENGINE = echo_engine()
TEXTS = st.text("ab雪", min_size=1, max_size=6)
STOPS = st.lists(TEXTS, max_size=2)


@given(TEXTS, STOPS, st.integers(1, 20), st.data())
def test_a_resumed_job_sends_exactly_the_rest(prompt, stops, budget, data):
    job = prepared(prompt, budget, stop=stops)
    loop = EngineLoop(stepper_of(engine := echo_engine()))
    loop.handle(stage(engine, Run(0, 1, job)))
    whole = drain(loop)
    seam = data.draw(st.integers(0, len(whole) - 1))
    loop.handle(
        stage(
            engine, Run(0, 1, job, [token for output in whole[:seam] for token in output.token_ids])
        )
    )
    assert drain(loop) == whole[seam:]


@given(st.lists(TEXTS, min_size=1), STOPS, st.integers(1, 5))
def test_several_tokens_in_a_step_change_nothing(words, stops, per_step):
    tokens = list("".join(words).encode())

    def answer(size):
        sequence = GenerationAttempt(Run(0, 1, prepared(">", len(tokens), stop=stops)), ENGINE)
        ids, text = [], ""
        for start in range(0, len(tokens), size):
            output = sequence.advance(Sampled(0, tokens[start : start + size]))
            ids, text = ids + output.token_ids, text + output.text
            if output.finish:
                return ids, text, output.finish
        raise AssertionError("the budget did not end it")

    assert answer(per_step) == answer(1)
    assert not any(stop in answer(per_step)[1] for stop in stops)


def test_a_new_attempt_replaces_the_old_and_its_late_token_is_dropped():
    loop = EngineLoop(stepper_of(engine := echo_engine()))
    loop.handle(stage(engine, Run(7, 1, prepared("abc", 3))))
    loop.step()
    loop.handle(stage(engine, Run(7, 2, prepared("abc", 3), [ord("a")])))
    assert [(output.attempt, output.text) for output in drain(loop)] == [(2, "b"), (2, "c")]


def test_aborts_reach_the_engine_and_may_be_repeated():
    engine = echo_engine()
    loop = EngineLoop(stepper_of(engine))
    loop.handle(stage(engine, Run(1, 1, prepared("abc", 99))))
    loop.step()
    for job in (1, 1, 2):
        loop.handle(Abort(job))
    assert (loop.take_aborted(), loop.idle) == ([1, 1, 2], True)
    assert (loop.stepper.load.running, engine.answers) == (0, {})


def test_steps_without_tokens_are_progress_only_while_a_prompt_could_be_read():
    loop = EngineLoop(stepper_of(engine := echo_engine()))
    loop.handle(stage(engine, Run(0, 1, prepared("never scheduled", 9))))
    advancing = [(loop.step(), loop.is_advancing)[1] for _ in range(17)]
    assert advancing == [True] * len("never scheduled") + [False] * 2


def test_a_front_that_goes_takes_only_its_own_jobs():
    loop = EngineLoop(
        stepper_of(engine := EchoEngine(EngineSettings("echo", flags=["--max-num-seqs=1"])))
    )
    for job, prompt in enumerate(["seated", "waiting", "fault in stage"]):
        loop.handle(stage(engine, Run(job, 1, prepared(prompt, 99))))
        if job == 0:
            loop.step()
    loop.handle(Abort(9))
    loop.handle(stage(engine, Run(1 << JOB_BITS, 1, prepared("new", 99))))
    loop.drop_jobs_of(front=0)
    assert (loop.take_aborted(), engine.answers) == ([], {})
    assert [output.text for output in loop.step()] == ["n"]
