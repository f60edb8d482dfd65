"""The worker's life: load an engine, tell the supervisor, then serve until told to stop."""

import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import msgspec

from engine_worker import log
from engine_worker.engines.choose import import_ahead, load_engine
from engine_worker.engines.protocol import Engine
from engine_worker.runtime.adapters import Adapters
from engine_worker.runtime.intake import ForLoop, SessionChange, SessionSync, start_intake
from engine_worker.runtime.loop import EngineLoop, stepper_of
from engine_worker.runtime.progress import reporting_progress
from engine_worker.runtime.sessions import Session, report_step
from engine_worker.runtime.stalls import Activity
from engine_worker.runtime.start_failures import explain
from engine_worker.runtime.warm_up import warm_up
from engine_worker.runtime.watchdog import Watchdog
from engine_worker.runtime.weights import Weights
from engine_worker.stepping.core_process import CoreProcess
from engine_worker.stepping.heap import keep_freed_memory
from engine_worker.weights.download import download_weights
from shared.control import FinishedAJob, Imports, Loaded, StartFailed, WorkerSettings
from shared.errors import RequestError, StartError
from shared.frames import BlockingFrames
from shared.logs import JsonFormatter, TextFormatter
from shared.prompts import ChatPrompt, Message
from shared.settings import GC_THRESHOLD, EngineSettings
from shared.wire import PROTOCOL_VERSION

# Grammar compilers recurse once for each link in a chain of references, and a stack overflow
# would end the process. This is address space, which costs nothing until it is used.
THREAD_STACK_BYTES = 256 * 2**20


def run_worker(supervisor: BlockingFrames) -> int:
    imports: Imports = supervisor.receive(Imports)
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if imports.logs_json else TextFormatter())
    logging.basicConfig(handlers=[handler])
    # Prompts are tokenized one at a time, so a thread pool would only compete with the model.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    threading.stack_size(THREAD_STACK_BYTES)
    faulthandler.enable()
    gc.set_threshold(GC_THRESHOLD)
    if imports.engine:
        import_ahead(imports.engine)
        gc.freeze()  # vLLM collects several times as it loads, and would walk all of that
    settings: WorkerSettings = supervisor.receive(WorkerSettings)
    logging.getLogger("headrace").setLevel(settings.log_level)

    loop_commands: SimpleQueue[ForLoop] = SimpleQueue()
    try:
        with reporting_progress(supervisor, settings.engine["model"]) as begin:
            if settings.only_downloads:
                begin("downloading")
                download_weights(settings.engine["model"], settings.engine["flags"])
                return 0
            engine, loop, adapters = _load(settings, begin, loop_commands)
    except Exception as error:
        log.debug("The start failed", exc_info=error)
        supervisor.send(StartFailed(explain(error, settings.engine["model"])))
        return 1

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        _serve(settings, engine, loop, adapters, loop_commands, supervisor)
    finally:
        engine.close()


def _load(
    settings: WorkerSettings, begin: Callable[[str], None], to_loop: SimpleQueue[ForLoop]
) -> tuple[Engine, EngineLoop, Adapters]:
    if settings.protocol != PROTOCOL_VERSION:
        raise StartError(
            f"the worker speaks protocol {PROTOCOL_VERSION}, and the front {settings.protocol}: "
            "install the same version for both, and reload"
        )
    wanted = msgspec.convert(settings.engine | {"worker": settings.worker}, EngineSettings)
    engine = load_engine(wanted, begin)
    if wanted.weight_sync_timeout and not engine.capabilities.trainable:
        raise StartError("--enable-rl needs a model that generates text, on a built-in engine")
    loop = EngineLoop(stepper_of(engine))
    adapters = Adapters(engine, Path(settings.folder), partial(_give, loop, to_loop))
    adapters.load_configured(wanted.adapters)
    keep_freed_memory()  # only now, so that what the load has freed goes back
    begin("warming up")
    _try_templates(engine, wanted.chat_templates)
    warm_up(engine, loop)
    return engine, loop, adapters


def _give(loop: EngineLoop, commands: SimpleQueue[ForLoop], command: ForLoop) -> None:
    commands.put(command)
    loop.stepper.wake()


def _serve(
    settings: WorkerSettings,
    engine: Engine,
    loop: EngineLoop,
    adapters: Adapters,
    loop_commands: SimpleQueue[ForLoop],
    supervisor: BlockingFrames,
) -> NoReturn:
    sessions: dict[int, Session] = {}  # by front
    activity = Activity(lambda: loop.stepper.grace_seconds)
    gc.freeze()  # or every full collection walks the model's libraries in mid-stream
    weights = Weights(engine, Path(settings.weights_folder))
    to_loop = partial(_give, loop, loop_commands)
    intake = start_intake(supervisor, engine, adapters, weights, to_loop)
    core = loop.stepper if isinstance(loop.stepper, CoreProcess) else None
    Watchdog(settings, supervisor, [activity, *intake], core).start()
    supervisor.send(Loaded(engine.capabilities.revision, engine.capabilities.on_accelerator))

    def handle(command: ForLoop) -> None:
        if isinstance(command, SessionChange):
            if command.is_open:
                sessions[command.session.front] = command.session
            else:
                loop.drop_jobs_of(sessions.pop(command.session.front).front)
        elif isinstance(command, SessionSync):
            # A long load is no stall. The front has a limit of its own for it.
            session, sync = command
            session.report(activity.wait_for(lambda: weights.handle(sync, session.id)))
        elif callable(command):
            command()
        else:
            loop.handle(command)

    def drop_unwanted_adapters() -> None:
        if adapters.unwanted:
            adapters.drop_unwanted(loop.adapters_in_use)

    has_finished_a_job = False
    while True:
        while loop.idle:
            handle(activity.wait_for(loop_commands.get))
            drop_unwanted_adapters()
        while not loop_commands.empty():
            handle(loop_commands.get())
        outputs, aborted = loop.step(), loop.take_aborted()
        if loop.has_stepped or outputs or aborted:
            report_step(sessions, outputs, loop.stepper.load, aborted)
        activity.progress += loop.is_advancing
        drop_unwanted_adapters()
        if not has_finished_a_job and any(output.finish for output in outputs):
            has_finished_a_job = True
            supervisor.send(FinishedAJob())


def _try_templates(engine: Engine, templates: list[str]) -> None:
    roles = ("query", "document") if "score" in engine.capabilities.tasks else ("user",)
    messages = [Message(role, ["Hello"]) for role in roles]
    for template in templates:
        try:
            engine.tokenize(ChatPrompt(messages, template=template))
        except RequestError as error:
            raise StartError(f"the chat template {template[:40]!r}... fails: {error}") from error
