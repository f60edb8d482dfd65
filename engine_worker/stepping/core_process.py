"""A core that steps in a child process, so that no text work ever holds up the model.

The child does not wait for the worker between steps. So it may sample a sequence a few more times
before it hears that a stop string has ended it.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections import deque
from ctypes import c_double
from multiprocessing import Pipe, RawValue
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn

from engine_worker import log
from engine_worker.stepping.core_loop import (
    DUMP_SIGNAL,
    BuildCore,
    Call,
    Command,
    EndWarmUp,
    Reply,
    Stepped,
    run_core,
)
from engine_worker.stepping.sequence import Sequence
from engine_worker.stepping.stepper import StepResult
from shared.settings import EngineSettings
from shared.wire import Load


class CoreProcess:
    """A `Stepper`. The worker ends when the child does, and in the same way."""

    def __init__(self, build: BuildCore) -> None:
        """It forks, and so shares the worker's imports. No thread or device may be in use yet."""
        self.load = Load(0, 0.0)
        self.commands_given = self.commands_taken = 0
        self._is_core_idle = True
        self._is_closing = False
        self._unsent: list[Command] = []
        self._steps: deque[Stepped] = deque()
        self._replies: SimpleQueue[Reply] = SimpleQueue()
        self._has_news = threading.Event()
        self._grace: c_double = RawValue(c_double)
        self._link, childs_link = Pipe()
        if not (pid := os.fork()):
            self._link.close()
            _run_child(build, childs_link, self._grace)
        self._pid = pid
        childs_link.close()
        threading.Thread(target=self._read, name="core reader", daemon=True).start()
        self._watcher = threading.Thread(target=self._watch, name="core watcher", daemon=True)
        self._watcher.start()

    def begin_loading(self, settings: EngineSettings) -> None:
        """The first `call` waits for the load, and raises its error."""
        self._send(settings)

    def call(self, method: str, *arguments: Any) -> Any:
        """Runs a method of the core between two steps, after all commands that were given."""
        self._unsent.append(Call(method, arguments))
        self._flush()
        if (reply := self._replies.get()).error:
            raise reply.error
        return reply.value

    def dump_stacks(self) -> None:
        log.error("Those of the core's process %d follow, unless that is frozen:", self._pid)
        os.kill(self._pid, DUMP_SIGNAL)

    def close(self) -> None:
        self._is_closing = True
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)
        self._watcher.join()

    @property
    def idle(self) -> bool:
        return self._is_core_idle and self.commands_taken == self.commands_given

    @property
    def grace_seconds(self) -> float:
        return self._grace.value

    def start(self, sequence: Sequence) -> None:
        self._unsent.append(sequence)
        self.commands_given += 1

    def drop(self, seq_ids: list[int]) -> None:
        self._unsent.append(seq_ids)
        self.commands_given += 1

    def step(self) -> list[StepResult]:
        self._flush()
        if not self.idle:
            self._has_news.wait()
        self._has_news.clear()
        results = []
        while self._steps:
            result, self.load, self.commands_taken, self._is_core_idle = self._steps.popleft()
            results.append(result)
        return results

    def wake(self) -> None:
        if not self._has_news.is_set():
            self._has_news.set()

    def end_warm_up(self) -> None:
        self._unsent.append(EndWarmUp())
        self._flush()

    def _flush(self) -> None:
        if self._unsent:
            commands, self._unsent = self._unsent, []
            self._send(commands)

    def _send(self, message: EngineSettings | list[Command]) -> None:
        with contextlib.suppress(ConnectionError):  # `_watch` tells how the child ended
            self._link.send(message)

    def _read(self) -> None:
        """On a thread of its own, or both processes could wait for the other to read."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                if isinstance(message := self._link.recv(), Reply):
                    self._replies.put(message)
                else:
                    self._steps.append(message)
                    self._has_news.set()

    def _watch(self) -> None:
        """The supervisor tells a crash from a kill by the worker's exit status."""
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        if self._is_closing:
            return
        how = f"exit status {status}" if status >= 0 else f"signal {-status}"
        log.error("The core's process %d ended with %s, so the worker ends too", self._pid, how)
        if status >= 0:
            os._exit(status)
        faulthandler.disable()  # this process's stacks would only mislead
        os.kill(os.getpid(), -status)


def _run_child(build: BuildCore, link: Connection, grace: c_double) -> NoReturn:
    status = 1
    try:
        run_core(build, link, grace)
    except (SystemExit, KeyboardInterrupt, EOFError, ConnectionResetError) as ending:
        status = int(bool(getattr(ending, "code", 0)))
    except BaseException:
        log.exception("The engine's core failed")
    finally:
        sys.stdout.flush()
        os._exit(status)
