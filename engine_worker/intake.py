"""The threads that answer the front while the engine is in the middle of a step."""

import logging
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from engine_worker.engines.protocol import Engine
from shared.channels import Receiver, Sender
from shared.errors import ErrorCode, Failure, RequestError
from shared.prompts import ChatPrompt, TextPrompt
from shared.settings import WorkerSettings, report_address
from shared.wire import FIRST_ATTEMPT, Abort, Command, Prepare, Prepared, Report, Run, Verdict

log = logging.getLogger("headrace.worker")

# A prompt of more characters is prepared on a thread of its own, so that it delays no other.
LONG_PROMPT_CHARS = 32_000


def start_intake(
    settings: WorkerSettings, engine: Engine, orders: SimpleQueue[Run | Abort]
) -> None:
    intake = _Intake(settings, engine, orders)
    for work in (intake.take_commands, intake.prepare_slow_ones):
        threading.Thread(target=_exit_on_error, args=[work], daemon=True).start()


class _Intake:
    def __init__(
        self, settings: WorkerSettings, engine: Engine, orders: SimpleQueue[Run | Abort]
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._orders = orders
        self._slow_ones: SimpleQueue[Prepare] = SimpleQueue()

    def take_commands(self) -> None:
        commands: Receiver[list[Command]] = Receiver(self._settings.command_address, list[Command])
        reports: Sender[Report] = Sender(report_address(self._settings.socket_dir))
        while True:
            verdicts = []
            for command in commands.receive():
                if not isinstance(command, Prepare):
                    self._orders.put(command)
                elif _is_slow(command):
                    self._slow_ones.put(command)
                else:
                    verdicts.append(self._prepare(command))
            if verdicts:
                reports.send(Prepared(self._settings.worker, verdicts))

    def prepare_slow_ones(self) -> None:
        reports: Sender[Report] = Sender(report_address(self._settings.socket_dir))
        while True:
            verdict = self._prepare(self._slow_ones.get())
            reports.send(Prepared(self._settings.worker, [verdict]))

    def _prepare(self, command: Prepare) -> Verdict:
        try:
            plan = self._engine.prepare(command.prompt, command.sampling)
        except RequestError as error:
            return Verdict(command.job, refusal=error.failure)
        except Exception:
            log.exception("A request could not be prepared")
            failure = Failure(ErrorCode.ENGINE_ERROR, "The engine could not prepare the request.")
            return Verdict(command.job, refusal=failure)
        if command.run:
            self._orders.put(Run(command.job, FIRST_ATTEMPT, plan))
        return Verdict(command.job, plan)


def _is_slow(command: Prepare) -> bool:
    match command.prompt:
        case ChatPrompt(messages):
            return sum(len(message.content) + 1 for message in messages) > LONG_PROMPT_CHARS
        case TextPrompt(text):
            return len(text) > LONG_PROMPT_CHARS
    return False


def _exit_on_error(work: Callable[[], None]) -> None:
    """A worker without its intake would hang every client, where a dead one is noticed."""
    try:
        work()
    except Exception:
        log.exception("The worker's intake failed")
        os._exit(1)
