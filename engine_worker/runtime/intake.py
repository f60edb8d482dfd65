"""The threads that answer the front while the engine is in the middle of a step."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeGuard

from engine_worker import log
from engine_worker.engines.protocol import Engine
from engine_worker.processing.prepare import prepare_to_fit
from engine_worker.runtime.loop import LoopCommand, stage
from engine_worker.runtime.stalls import LONGEST_GRACE_SECONDS, Activity
from shared.channels import Receiver, Sender
from shared.errors import ErrorCode, Failure, failure_of
from shared.prompts import Passages, Prompt, TextPrompt, TokenPrompt
from shared.settings import WorkerSettings, report_address
from shared.weight_sync import Sync
from shared.wire import (
    Abort,
    Ask,
    Command,
    Detokenize,
    Prepare,
    PrepareResult,
    PrepareResults,
    Report,
    ResetSession,
    Run,
    TokenizerQuery,
    TokenizerResult,
)

# Slow work has threads of its own, so that it delays no ordinary request. With more than one,
# a single very slow request does not hold up the other slow ones either.
SLOW_THREADS = 3
# What has already come is started together, as each step and each message has a fixed cost.
COMMANDS_AT_ONCE = 64

_CANNOT_PREPARE = Failure(ErrorCode.ENGINE_ERROR, "The engine could not prepare the request.")

_Work = Prepare | Run | Ask
LONG_PROMPT_CHARS = 32_000
LONG_PROMPT_TOKENS = 8_000


def start_intake(
    settings: WorkerSettings, engine: Engine, to_loop: SimpleQueue[LoopCommand | Sync]
) -> list[Activity]:
    intake = _Intake(settings, engine, to_loop)
    activities = []
    for work in (intake.take_commands, *[intake.do_slow_work] * SLOW_THREADS):
        activities.append(activity := Activity(lambda: LONGEST_GRACE_SECONDS))
        threading.Thread(target=_exit_on_error, args=[work, activity], daemon=True).start()
    return activities


class _Intake:
    def __init__(
        self,
        settings: WorkerSettings,
        engine: Engine,
        to_loop: SimpleQueue[LoopCommand | Sync],
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._to_loop = to_loop
        self._slow_work: SimpleQueue[tuple[_Work, int]] = SimpleQueue()
        self._session = 0
        # The command that each job is still wanted by. An abort can overtake slow work, and
        # the lock keeps that work from starting the job afterwards.
        self._wanted: dict[int, Prepare | Run] = {}
        self._lock = threading.Lock()

    def take_commands(self, activity: Activity) -> None:
        commands: Receiver[list[Command]] = Receiver(self._settings.command_address, list[Command])
        reports: Sender[Report] = Sender(report_address(self._settings.socket_dir))
        while True:
            received = activity.wait_for(commands.receive)
            while len(received) < COMMANDS_AT_ONCE and commands.has_more:
                received += commands.receive()
            works: list[_Work] = []
            for command in received:
                if isinstance(command, ResetSession):
                    works.clear()
                    self._reset_session(command)
                elif self._dispatch(command):
                    works.append(command)
            self._do(works, self._session, reports)

    def do_slow_work(self, activity: Activity) -> None:
        reports: Sender[Report] = Sender(report_address(self._settings.socket_dir))
        while True:
            work, session = activity.wait_for(self._slow_work.get)
            if session == self._session:
                self._do([work], session, reports)

    def _reset_session(self, command: ResetSession) -> None:
        with self._lock:
            self._wanted.clear()
            self._session = command.session
            self._to_loop.put(command)

    def _dispatch(self, command: _Work | Abort | Sync) -> TypeGuard[_Work]:
        """Pass on what is for the loop, or slow. True if the command is left to do."""
        if isinstance(command, Sync):
            self._to_loop.put(command)
            return False
        with self._lock:
            if isinstance(command, Abort):
                self._wanted.pop(command.job, None)
                self._to_loop.put(command)
                return False
            if isinstance(command, Prepare | Run):
                self._wanted[command.job] = command
        if is_slow(command):
            self._slow_work.put((command, self._session))
            return False
        return True

    def _do(self, works: list[_Work], session: int, reports: Sender[Report]) -> None:
        results, staged = [], []
        for work in works:
            if isinstance(work, Prepare):
                results.append(result := prepare(self._engine, work))
                run = None
                if (prepared := result.prepared) and work.attempt:
                    run = Run(work.job, work.attempt, prepared, [], work.priority, work.request_id)
                staged.append(self._stage(work, run))
            elif isinstance(work, Run):
                staged.append(self._stage(work, work))
            else:
                results.append(prepare(self._engine, work))
        with self._lock:
            for command, loop_command in staged:
                if self._wanted.get(command.job) is command:
                    del self._wanted[command.job]
                    if loop_command:
                        self._to_loop.put(loop_command)
        if results:
            reports.send(PrepareResults(self._settings.worker, results, session))

    def _stage(
        self, command: Prepare | Run, run: Run | None
    ) -> tuple[Prepare | Run, LoopCommand | None]:
        is_wanted = self._wanted.get(command.job) is command
        return command, stage(self._engine, run) if run and is_wanted else None


def prepare(engine: Engine, command: Prepare | Ask) -> PrepareResult:
    try:
        if isinstance(command, Ask):
            return PrepareResult(command.job, answer=_answer(engine, command.query))
        return PrepareResult(command.job, prepare_to_fit(engine, command.prompt, command.sampling))
    except Exception as error:
        refusal = failure_of(error, log, command.request_id, _CANNOT_PREPARE)
        return PrepareResult(command.job, refusal=refusal)


def _answer(engine: Engine, query: TokenizerQuery) -> TokenizerResult:
    if isinstance(query, Detokenize):
        return TokenizerResult(text=engine.tokenizer.decode_with_special(query.ids))
    ids = engine.tokenize(query.prompt)
    return TokenizerResult(ids, engine.tokenizer.names(ids) if query.with_names else None)


def _exit_on_error(work: Callable[[Activity], None], activity: Activity) -> None:
    """A worker without its intake would hang every client, where a dead one is noticed."""
    try:
        work(activity)
    except Exception:
        log.exception("The worker's intake failed")
        os._exit(1)


def is_slow(command: Prepare | Run | Ask) -> bool:
    """Whether it may take longer than a few milliseconds."""
    if isinstance(command, Run):
        prepared = command.prepared
        long_replay = len(command.delivered_ids) > LONG_PROMPT_TOKENS // 10
        return bool(prepared.media or prepared.sampling.grammar or long_replay)
    if isinstance(command, Prepare):
        tools = getattr(command.prompt, "tools", None)
        needs_grammar = command.sampling.grammar or (tools and tools.has_strict)
        return bool(needs_grammar) or _is_large(command.prompt)
    if isinstance(command.query, Detokenize):
        return len(command.query.ids) > LONG_PROMPT_TOKENS
    return _is_large(command.query.prompt)


def _is_large(prompt: Prompt) -> bool:
    if isinstance(prompt, TextPrompt):
        return bool(prompt.images) or len(prompt.text) > LONG_PROMPT_CHARS
    if isinstance(prompt, TokenPrompt):
        return bool(prompt.audio) or len(prompt.ids) > LONG_PROMPT_TOKENS
    if isinstance(prompt, Passages):
        return sum(map(len, prompt.texts)) > LONG_PROMPT_CHARS
    return prompt.size > LONG_PROMPT_CHARS or bool(prompt.images)
