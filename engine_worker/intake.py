"""The threads that answer the front while the engine is in the middle of a step."""

import logging
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeGuard

from engine_worker.engines.protocol import Engine
from engine_worker.loop import Order, stage
from engine_worker.old_turns import prepare_to_fit
from engine_worker.slow_work import is_slow
from engine_worker.stalls import LONGEST_ALLOWANCE_SECONDS, Activity
from shared.channels import Receiver, Sender
from shared.errors import ErrorCode, Failure, RequestError
from shared.logs import about
from shared.settings import WorkerSettings, report_address
from shared.weight_sync import Sync
from shared.wire import (
    Abort,
    Answer,
    Ask,
    Command,
    Detokenize,
    Forget,
    Prepare,
    Prepared,
    Question,
    Report,
    Run,
    Verdict,
)

log = logging.getLogger("headrace.worker")

# Slow work has threads of its own, so that it delays no ordinary request. With more than one,
# a single very slow request does not hold up the other slow ones either.
SLOW_THREADS = 3
# What has already come is started together, as each step and each message has a fixed cost.
COMMANDS_AT_ONCE = 64

_Work = Prepare | Run | Ask


def start_intake(
    settings: WorkerSettings, engine: Engine, orders: SimpleQueue[Order | Sync]
) -> list[Activity]:
    intake = _Intake(settings, engine, orders)
    activities = []
    for work in (intake.take_commands, *[intake.do_slow_work] * SLOW_THREADS):
        activities.append(activity := Activity(lambda: LONGEST_ALLOWANCE_SECONDS))
        threading.Thread(target=_exit_on_error, args=[work, activity], daemon=True).start()
    return activities


class _Intake:
    def __init__(
        self, settings: WorkerSettings, engine: Engine, orders: SimpleQueue[Order | Sync]
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._orders = orders
        self._slow_work: SimpleQueue[tuple[_Work, int]] = SimpleQueue()
        self._term = 0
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
                if isinstance(command, Forget):
                    works.clear()
                    self._forget(command)
                elif self._sort(command):
                    works.append(command)
            self._do(works, self._term, reports)

    def do_slow_work(self, activity: Activity) -> None:
        reports: Sender[Report] = Sender(report_address(self._settings.socket_dir))
        while True:
            work, term = activity.wait_for(self._slow_work.get)
            if term == self._term:
                self._do([work], term, reports)

    def _forget(self, command: Forget) -> None:
        with self._lock:
            self._wanted.clear()
            self._term = command.term
            self._orders.put(command)

    def _sort(self, command: _Work | Abort | Sync) -> TypeGuard[_Work]:
        """Pass on what is for the loop, or slow. True if the command is left to do."""
        if isinstance(command, Sync):
            self._orders.put(command)
            return False
        with self._lock:
            if isinstance(command, Abort):
                self._wanted.pop(command.job, None)
                self._orders.put(command)
                return False
            if isinstance(command, Prepare | Run):
                self._wanted[command.job] = command
        if is_slow(command):
            self._slow_work.put((command, self._term))
            return False
        return True

    def _do(self, works: list[_Work], term: int, reports: Sender[Report]) -> None:
        verdicts, staged = [], []
        for work in works:
            if isinstance(work, Prepare):
                verdicts.append(verdict := self._prepare(work))
                run = None
                if (plan := verdict.plan) and work.attempt:
                    run = Run(work.job, work.attempt, plan, [], work.rank, work.request_id)
                staged.append(self._stage(work, run))
            elif isinstance(work, Run):
                staged.append(self._stage(work, work))
            else:
                verdicts.append(self._ask(work))
        with self._lock:
            for command, order in staged:
                if self._wanted.get(command.job) is command:
                    del self._wanted[command.job]
                    if order:
                        self._orders.put(order)
        if verdicts:
            reports.send(Prepared(self._settings.worker, verdicts, term))

    def _stage(self, command: Prepare | Run, run: Run | None) -> tuple[Prepare | Run, Order | None]:
        is_wanted = self._wanted.get(command.job) is command
        return command, stage(self._engine, run) if run and is_wanted else None

    def _prepare(self, command: Prepare) -> Verdict:
        try:
            plan = prepare_to_fit(self._engine, command.prompt, command.sampling)
            return Verdict(command.job, plan)
        except Exception as error:
            return Verdict(command.job, refusal=_refusal(error, command.request_id))

    def _ask(self, command: Ask) -> Verdict:
        try:
            return Verdict(command.job, answer=self._answer(command.question))
        except Exception as error:
            return Verdict(command.job, refusal=_refusal(error, command.request_id))

    def _answer(self, question: Question) -> Answer:
        codec = self._engine.codec
        if isinstance(question, Detokenize):
            return Answer(text=codec.spell(question.ids))
        ids = self._engine.tokenize(question.prompt)
        return Answer(ids, codec.names(ids) if question.with_names else None)


def _refusal(error: Exception, request_id: str) -> Failure:
    if isinstance(error, RequestError):
        return error.failure
    log.error("A request could not be prepared", exc_info=error, extra=about(request_id))
    return Failure(ErrorCode.ENGINE_ERROR, "The engine could not prepare the request.")


def _exit_on_error(work: Callable[[Activity], None], activity: Activity) -> None:
    """A worker without its intake would hang every client, where a dead one is noticed."""
    try:
        work(activity)
    except Exception:
        log.exception("The worker's intake failed")
        os._exit(1)
