"""The threads that answer the fronts while the engine is in the middle of a step."""

import contextlib
import logging
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, TypeGuard

from msgspec.structs import replace

from engine_worker import log
from engine_worker.engines.protocol import Engine
from engine_worker.processing.prepare import prepare_to_fit
from engine_worker.runtime.adapters import Adapters, OnLoop
from engine_worker.runtime.loop import LoopCommand, stage
from engine_worker.runtime.sessions import Session
from engine_worker.runtime.stalls import LONGEST_GRACE_SECONDS, Activity
from engine_worker.runtime.weights import Weights
from shared.adapters import AdapterFiles
from shared.channels import Receiver, Sender
from shared.control import (
    JOB_BITS,
    OpenSession,
    ToWorker,
    command_address,
)
from shared.errors import ErrorCode, Failure, RequestError, failure_of
from shared.frames import BlockingFrames
from shared.outputs import Output
from shared.prompts import Passages, Prompt, TextPrompt, TokenPrompt
from shared.weight_sync import CopyCheckpoint, Sync, SyncCommand
from shared.wire import (
    Abort,
    AdapterTried,
    Ask,
    Attach,
    Command,
    Commands,
    Detokenize,
    ForgetAdapter,
    Hello,
    Prepare,
    PrepareResult,
    PrepareResults,
    Run,
    TokenizerQuery,
    TokenizerResult,
    TryAdapter,
)

# Slow work has threads of its own, so that it delays no ordinary request. With more than one,
# a single very slow request does not hold up the other slow ones either.
SLOW_THREADS = 3
# What has already come is started together, as each step and each message has a fixed cost.
COMMANDS_AT_ONCE = 64
# But what is ready waits no longer than this for the rest, or the engine could be idle meanwhile.
GROUP_SECONDS = 0.005

_CANNOT_PREPARE = Failure(ErrorCode.ENGINE_ERROR, "The engine could not prepare the request.")

_ADDRESS = "inproc://intake"

_Work = Prepare | Run | Ask
LONG_PROMPT_CHARS = 32_000
LONG_PROMPT_TOKENS = 8_000


class SessionChange(NamedTuple):
    session: Session
    is_open: bool


class SessionSync(NamedTuple):
    session: Session
    command: SyncCommand


ForLoop = LoopCommand | SessionChange | SessionSync | OnLoop
ToLoop = Callable[[ForLoop], None]


def start_intake(
    supervisor: BlockingFrames,
    engine: Engine,
    adapters: Adapters,
    weights: Weights,
    to_loop: ToLoop,
) -> list[Activity]:
    intake = _Intake(engine, adapters, weights, to_loop)
    activities = []
    for work in (intake.take_commands, intake.read_files, *[intake.do_slow_work] * SLOW_THREADS):
        activities.append(activity := Activity(lambda: LONGEST_GRACE_SECONDS))
        threading.Thread(target=_exit_on_error, args=[work, activity], daemon=True).start()
    threading.Thread(target=_pass_on, args=[supervisor], daemon=True).start()
    return activities


def _pass_on(supervisor: BlockingFrames) -> None:
    """The thread that takes commands can wait for only one socket, which must be ZeroMQ's."""
    to_intake: Sender[ToWorker] = Sender(_ADDRESS)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            to_intake.send(supervisor.receive(ToWorker))


class _Intake:
    def __init__(
        self, engine: Engine, adapters: Adapters, weights: Weights, to_loop: ToLoop
    ) -> None:
        self._engine = engine
        self._to_loop = to_loop
        self._slow_work: SimpleQueue[tuple[_Work, Session]] = SimpleQueue()
        self._adapters = adapters
        self._weights = weights
        self._file_work: SimpleQueue[tuple[_Work | TryAdapter | CopyCheckpoint, Session]] = (
            SimpleQueue()
        )
        self._sessions: dict[int, Session] = {}
        # The command that each job is still wanted by. An abort can overtake slow work, and
        # the lock keeps that work from starting the job afterwards.
        self._wanted: dict[int, Prepare | Run] = {}
        self._lock = threading.Lock()

    def take_commands(self, activity: Activity) -> None:
        receiver: Receiver[Commands | ToWorker] = Receiver(_ADDRESS, Commands | ToWorker)
        while True:
            works: dict[Session, deque[_Work]] = defaultdict(deque)
            count = 0
            while not count or (count < COMMANDS_AT_ONCE and receiver.has_more):
                message = activity.wait_for(receiver.receive)
                count += len(message.commands) if isinstance(message, Commands) else 1
                if not isinstance(message, Commands):
                    self._change_sessions(message, receiver)
                elif session := self._sessions.get(message.session):
                    works[session] += [c for c in message.commands if self._dispatch(c, session)]
            for session, own in works.items():
                while own:
                    self._do(_for_a_moment(own), session)

    def do_slow_work(self, activity: Activity) -> None:
        while True:
            work, session = activity.wait_for(self._slow_work.get)
            self._do(iter([work]), session)

    def read_files(self, activity: Activity) -> None:
        """A download or a long step may keep it waiting, which is no stall."""
        while True:
            work, session = activity.wait_for(self._file_work.get)
            if isinstance(work, TryAdapter):
                session.report(activity.wait_for(partial(self._try_adapter, work, session)))
            elif isinstance(work, CopyCheckpoint):
                session.report(activity.wait_for(partial(self._weights.handle, work, session.id)))
            elif failure := activity.wait_for(partial(self._fetch_adapter, work)):
                self._refuse(work, session, failure)
            else:
                self._slow_work.put((work, session))

    def _try_adapter(self, command: TryAdapter, session: Session) -> AdapterTried:
        try:
            digest, folder = self._adapters.fetch_new(command.source)
        except RequestError as error:
            return AdapterTried(session.id, command.id, refusal=error.failure)
        self._adapters.release(digest)
        return AdapterTried(session.id, command.id, digest, str(folder))

    def _fetch_adapter(self, work: _Work) -> Failure | None:
        try:
            if files := _adapter_files(work):
                self._adapters.fetch(files)
        except RequestError as error:
            return replace(error.failure, param="model")
        return None

    def _refuse(self, work: _Work, session: Session, failure: Failure) -> None:
        with self._lock:
            if self._wanted.get(work.job) is work:
                del self._wanted[work.job]
                if isinstance(work, Run):
                    self._to_loop(Output(work.job, work.attempt, [], "", failure=failure))
        if not isinstance(work, Run):
            session.report(PrepareResults(session.id, [PrepareResult(work.job, refusal=failure)]))

    def _change_sessions(self, change: ToWorker, receiver: Receiver[Commands | ToWorker]) -> None:
        with self._lock:
            if isinstance(change, OpenSession):
                self._sessions[change.session] = session = Session(change)
            else:
                (session := self._sessions.pop(change.session)).close()
                for job in [job for job in self._wanted if job >> JOB_BITS == session.front]:
                    del self._wanted[job]
            self._to_loop(SessionChange(session, session.is_open))
        receiver.listen(command_address(session.folder), session.is_open)

    def _dispatch(self, command: Command, session: Session) -> TypeGuard[_Work]:
        """Pass on what is for the loop, or slow. True if the command is left to do."""
        if isinstance(command, Attach):
            logging.getLogger("headrace").setLevel(command.log_level)
            session.report(Hello(session.id, self._engine.capabilities, self._weights.loaded))
            return False
        if isinstance(command, Sync):
            if isinstance(command.command, CopyCheckpoint):
                self._file_work.put((command.command, session))
            else:
                self._to_loop(SessionSync(session, command.command))
            return False
        if isinstance(command, ForgetAdapter):
            self._adapters.forget(command.digest)
            return False
        if isinstance(command, TryAdapter):
            self._file_work.put((command, session))
            return False
        with self._lock:
            if isinstance(command, Abort):
                self._wanted.pop(command.job, None)
                self._to_loop(command)
                return False
            if isinstance(command, Prepare | Run):
                self._wanted[command.job] = command
        if (files := _adapter_files(command)) and not self._adapters.hold(files.digest):
            self._file_work.put((command, session))
            return False
        if is_slow(command):
            self._slow_work.put((command, session))
            return False
        return True

    def _do(self, works: Iterator[_Work], session: Session) -> None:
        results, staged, taken = [], [], []
        for work in works:
            taken.append(work)
            if not session.is_open:
                continue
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
                        self._to_loop(loop_command)
        for files in filter(None, map(_adapter_files, taken)):
            self._adapters.release(files.digest)
        if results:
            session.report(PrepareResults(session.id, results))

    def _stage(
        self, command: Prepare | Run, run: Run | None
    ) -> tuple[Prepare | Run, LoopCommand | None]:
        is_wanted = self._wanted.get(command.job) is command
        return command, stage(self._engine, run) if run and is_wanted else None


def _for_a_moment(works: deque[_Work]) -> Iterator[_Work]:
    """Takes at least one."""
    ends = time.monotonic() + GROUP_SECONDS
    yield works.popleft()
    while works and time.monotonic() < ends:
        yield works.popleft()


def prepare(engine: Engine, command: Prepare | Ask) -> PrepareResult:
    try:
        if isinstance(command, Ask):
            return PrepareResult(command.job, answer=_answer(engine, command.query))
        return PrepareResult(command.job, prepare_to_fit(engine, command.prompt, command.sampling))
    except Exception as error:
        refusal = failure_of(error, log, command.request_id, _CANNOT_PREPARE)
        return PrepareResult(command.job, refusal=refusal)


def _adapter_files(work: _Work) -> AdapterFiles | None:
    if isinstance(work, Ask):
        return None
    return (work.prepared if isinstance(work, Run) else work).sampling.adapter_files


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
