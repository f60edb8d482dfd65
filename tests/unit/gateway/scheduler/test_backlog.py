from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from gateway.scheduler.backlog import joined_outputs
from shared.errors import ErrorCode, Failure
from shared.outputs import Output
from shared.wire import Load, Step

KINDS = {
    "token": {},
    "preempted": {"is_preempted": True},
    "failed": {"failure": Failure(ErrorCode.ENGINE_ERROR, "")},
    "slow": {"slow_grammar_seconds": 0.5},
}
OUTPUTS = st.builds(
    lambda job, attempt, token, kind: Output(job, attempt, [token], str(token), **KINDS[kind]),
    st.integers(0, 2),
    st.integers(1, 2),
    st.integers(0, 9),
    st.sampled_from(["token"] * 5 + list(KINDS)),
)


def history(outputs, job):
    """All that the dispatcher learns of a job, token by token."""
    return [
        (o.attempt, token, letter, o.is_preempted, o.failure, o.slow_grammar_seconds)
        for o in outputs
        if o.job == job
        for token, letter in zip(o.token_ids, o.text, strict=True)
    ]


@given(st.lists(st.lists(OUTPUTS, max_size=4), min_size=1, max_size=6))
def test_joining_steps_changes_no_jobs_history(steps):
    joined = joined_outputs(tuple(Step(0, outputs, Load(0, 0)) for outputs in steps), {})
    apart = [output for outputs in steps for output in outputs]
    for job in range(3):
        assert history([output for output, _ in joined], job) == history(apart, job)
    assert [count for _, count in joined] == [len(output.token_ids) for output, _ in joined]


def test_each_job_is_handled_once():
    steps = (Step(0, [Output(job, 1, [n], "a") for job in (0, 1)], Load(0, 0)) for n in range(3))
    assert joined_outputs(tuple(steps), {}) == [
        (Output(job, 1, [0, 1, 2], "aaa"), 3) for job in (0, 1)
    ]


def test_a_job_that_is_read_by_step_keeps_each_tokens_text():
    outputs = [Output(0, 1, [n], str(n)) for n in range(3)]
    steps = tuple(Step(0, [output], Load(0, 0)) for output in outputs)
    jobs = {0: SimpleNamespace(is_read_by_step=True)}
    assert joined_outputs(steps, jobs) == [(output, 1) for output in outputs]
