"""The worker's life: load an engine, say hello, then serve until told to stop."""

import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
from queue import SimpleQueue
from typing import NoReturn, cast

import zmq
from msgspec.structs import replace

from engine_worker import log
from engine_worker.engines.choose import load_engine
from engine_worker.engines.protocol import Engine, TrainableEngine
from engine_worker.runtime.intake import start_intake
from engine_worker.runtime.loop import EngineLoop, LoopCommand
from engine_worker.runtime.stalls import Activity
from engine_worker.runtime.warm_up import warm_up
from engine_worker.runtime.watchdog import Watchdog
from shared.channels import Sender
from shared.errors import RequestError, StartError
from shared.logs import JsonFormatter, TextFormatter
from shared.prompts import ChatPrompt, Message
from shared.settings import GC_THRESHOLD, WorkerSettings, report_address
from shared.weight_sync import ResetCache, Sync, Synced
from shared.wire import PROTOCOL_VERSION, Hello, Report, StartFailed, Step

# Grammar compilers recurse once for each link in a chain of references, and a stack overflow
# would end the process. This is address space, which costs nothing until it is used.
THREAD_STACK_BYTES = 256 * 2**20


def run_worker(settings: WorkerSettings) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.logs_json else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("headrace").setLevel(settings.log_level)
    # Prompts are tokenized one at a time, so a thread pool would only compete with the model.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    threading.stack_size(THREAD_STACK_BYTES)
    faulthandler.enable()
    gc.set_threshold(GC_THRESHOLD)

    reports: Sender[Report] = Sender(report_address(settings.socket_dir))
    try:
        engine = load_engine(replace(settings.engine, worker=settings.worker))
        if settings.engine.weight_sync_timeout and not engine.capabilities.trainable:
            raise StartError("--enable-rl needs a model that generates text, on a built-in engine")
        _try_templates(engine, settings.engine.chat_templates)
        loop = EngineLoop(engine)
        warm_up(engine, loop)
    except Exception as error:
        reports.send(StartFailed(settings.worker, _explain(error, settings.engine.model)))
        reports.close(linger_ms=2000)
        zmq.Context.instance().term()  # waits until the report has left
        return 1

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        _serve(settings, engine, loop, reports)
    finally:
        engine.close()


def _serve(
    settings: WorkerSettings, engine: Engine, loop: EngineLoop, reports: Sender[Report]
) -> NoReturn:
    loop_commands: SimpleQueue[LoopCommand | Sync] = SimpleQueue()
    activity = Activity(loop.grace_seconds)
    gc.freeze()  # or every full collection walks the model's libraries in mid-stream
    Watchdog(settings, [activity, *start_intake(settings, engine, loop_commands)]).start()
    reports.send(Hello(settings.worker, PROTOCOL_VERSION, engine.capabilities))

    def handle(command: LoopCommand | Sync) -> None:
        if isinstance(command, Sync):
            # Waiting for a trainer is no stall. The front has a limit of its own for it.
            trouble = activity.wait_for(lambda: _sync(cast(TrainableEngine, engine), command))
            reports.send(Synced(settings.worker, trouble))
        else:
            loop.handle(command)

    while True:
        while loop.idle:
            handle(activity.wait_for(loop_commands.get))
        while not loop_commands.empty():
            handle(loop_commands.get())
        outputs = loop.step()
        reports.send(
            Step(settings.worker, outputs, loop.load, loop.take_abort_count(), loop.session)
        )
        activity.progress += loop.is_advancing


def _sync(engine: TrainableEngine, sync: Sync) -> str | None:
    if isinstance(sync.command, ResetCache):
        return None if engine.reset_cache() else "running requests hold part of the cache"
    return next(filter(None, engine.run_on_ranks(sync.command)), None)


def _try_templates(engine: Engine, templates: list[str]) -> None:
    roles = ("query", "document") if "score" in engine.capabilities.tasks else ("user",)
    messages = [Message(role, ["Hello"]) for role in roles]
    for template in templates:
        try:
            engine.tokenize(ChatPrompt(messages, template=template))
        except RequestError as error:
            raise StartError(f"the chat template {template[:40]!r}... fails: {error}") from error


def _explain(error: Exception, model: str) -> str:
    # Model libraries report a wrong name or setting with these types. Anything else is a
    # fault, whose traceback the operator will want.
    expected = isinstance(error, StartError | OSError | ValueError)
    log.log(logging.DEBUG if expected else logging.ERROR, "The start failed", exc_info=error)
    reason = " ".join(str(error).split()) or type(error).__name__
    return reason if isinstance(error, StartError) else f"cannot load {model!r}: {reason}"
