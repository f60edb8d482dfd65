"""Kills the worker while an answer with each kind of state is under way."""

import asyncio
import signal

from gateway.cli.doctor.client import NO_TEMPLATE, CheckAnswer, DoctorClient, signal_worker, until
from gateway.cli.doctor.report import CheckError, DoctorReport, NotApplicableError
from gateway.cli.doctor.states import ResumeCase, states

MIN_TOKENS, MAX_TOKENS = 64, 256  # a stop string can be no longer
# Each answer is long enough to take about this long, so that none ends before the kill.
ANSWER_SECONDS = 2
# Tokens that the worker sent before its death arrive within this time. No engine restarts in it.
SETTLE_SECONDS = 0.5


async def check_resume(client: DoctorClient, report: DoctorReport) -> None:
    try:
        kinds = await states(client, length := await _answer_length(client))
    except (CheckError, NotApplicableError) as error:
        report.add("resume", "failed" if isinstance(error, CheckError) else "skipped", str(error))
        return
    slots = client.engine.max_num_seqs
    for first in range(0, len(kinds), slots):
        await _interrupt(client, report, kinds[first : first + slots], length // 4)
    if "chat" not in client.engine.tasks:
        report.add("resume: tool call", "skipped", NO_TEMPLATE)


async def _answer_length(client: DoctorClient) -> int:
    if (room := client.engine.max_model_len // 4) < MIN_TOKENS:
        raise NotApplicableError(f"It needs a context of {4 * MIN_TOKENS} tokens.")
    _, seconds = await client.seconds_for({"prompt": "A", "max_tokens": 33, "ignore_eos": True})
    wanted = ANSWER_SECONDS * 32 / max(seconds, 1e-6)
    return int(min(max(wanted, MIN_TOKENS), MAX_TOKENS, room))


async def _interrupt(
    client: DoctorClient, report: DoctorReport, kinds: list[ResumeCase], after: int
) -> None:
    """The undisturbed run also fills the grammar caches, so the second starts all at once."""
    report.say("\nThe worker will now be killed in mid-answer, and will load the model again.")
    undisturbed = [asyncio.create_task(client.ask(kind.body)) for kind in kinds]
    await asyncio.wait(undisturbed)
    answers = [CheckAnswer() for _ in kinds]
    tasks = [
        asyncio.create_task(client.ask(k.body, a)) for k, a in zip(kinds, answers, strict=True)
    ]

    def is_time() -> bool:
        counts = [
            len(a.token_ids) for a, task in zip(answers, tasks, strict=True) if not task.done()
        ]
        return min(counts, default=after) >= after or max(counts) >= 2 * after

    await until(is_time)
    signal_worker(signal.SIGKILL)
    await asyncio.sleep(SETTLE_SECONDS)
    seams = [0 if answer.finish_reason else len(answer.token_ids) for answer in answers]
    await asyncio.wait(tasks)
    for kind, before, task, seam in zip(kinds, undisturbed, tasks, seams, strict=True):
        await report.run(f"resume: {kind.name}", _judge(kind, before, task, seam))


async def _judge(
    kind: ResumeCase,
    undisturbed: asyncio.Task[CheckAnswer],
    resumed: asyncio.Task[CheckAnswer],
    seam: int,
) -> str:
    failure = resumed.exception()  # taken first, or asyncio would log it as never seen
    expected = undisturbed.result()
    if failure:
        raise failure
    if not seam:
        raise NotApplicableError("The answer was not under way at the kill.")
    return f"Killed at token {seam}. {await kind.check(expected, resumed.result(), seam)}"
