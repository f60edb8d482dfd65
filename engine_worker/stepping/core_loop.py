"""The life of a core's own process: load, then step, and take commands between steps."""

import faulthandler
import gc
import signal
import sys
import traceback
from collections.abc import Callable
from ctypes import c_double
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from engine_worker.engines.protocol import SeparateCore
from engine_worker.stepping.heap import keep_freed_memory
from engine_worker.stepping.sequence import Sequence
from engine_worker.stepping.stepper import LocalStepper, StepResult
from shared.errors import StartError
from shared.settings import EngineSettings
from shared.wire import Load

DUMP_SIGNAL = signal.SIGUSR1

BuildCore = Callable[[EngineSettings], SeparateCore]


class Call(NamedTuple):
    """Of a method of the core's. A `Reply` answers it."""

    method: str
    arguments: tuple[Any, ...]


class EndWarmUp(NamedTuple):
    pass


# A sequence is to be started, and a list has the ids of those that are to be dropped.
Command = Sequence | list[int] | Call | EndWarmUp


class Reply(NamedTuple):
    value: Any
    error: Exception | None = None


class Stepped(NamedTuple):
    result: StepResult
    load: Load
    commands_taken: int
    idle: bool


def run_core(build: BuildCore, link: Connection, grace: c_double) -> None:
    """It ends by an exception: `SystemExit` when it is told to, or `EOFError` with the worker."""
    faulthandler.register(DUMP_SIGNAL)
    settings = link.recv()
    try:
        core = build(settings)
    except Exception as error:
        link.send(Reply(None, _plain_copy(error)))
        while True:  # an exit would end the worker before it has said why
            link.recv()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        keep_freed_memory()  # only now, so that what the load has freed goes back
        stepper = LocalStepper(core, core.max_num_seqs, core.is_speculative, grace=grace)
        _serve(core, stepper, link)
    finally:
        core.close()


def _serve(core: SeparateCore, stepper: LocalStepper, link: Connection) -> None:
    taken = reported = 0
    while True:
        while (stepper.idle and taken == reported) or link.poll():
            for command in link.recv():
                if isinstance(command, Sequence):
                    stepper.start(command)
                    taken += 1
                elif isinstance(command, list):
                    stepper.drop(command)
                    taken += 1
                elif isinstance(command, Call):
                    link.send(_answer(core, command))
                else:
                    stepper.end_warm_up()
                    gc.freeze()  # or every full collection walks the model's libraries
        [result] = stepper.step()
        link.send(Stepped(result, stepper.load, reported := taken, stepper.idle))


def _answer(core: SeparateCore, call: Call) -> Reply:
    try:
        return Reply(getattr(core, call.method)(*call.arguments))
    except Exception as error:
        return Reply(None, _plain_copy(error))


def _plain_copy(error: Exception) -> Exception:
    """Many libraries' exceptions cannot be unpickled."""
    kinds = StartError, OSError, ValueError
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    copy = kind(str(error) or type(error).__name__)
    copy.add_note("In the core's process:\n" + "".join(traceback.format_exception(error)))
    return copy
