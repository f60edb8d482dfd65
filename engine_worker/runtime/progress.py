"""Tells the supervisor how far a worker's start has come."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from engine_worker.weights.download import DownloadMeter
from shared.control import Progress
from shared.frames import BlockingFrames

LOOK_SECONDS = 0.5


@contextlib.contextmanager
def reporting_progress(supervisor: BlockingFrames, model: str) -> Iterator[Callable[[str], None]]:
    """Gives a function with which to name each stage. A download is noticed in any of them.

    The thread for that starts with the first stage, as the worker may fork before then.
    """
    stage, meter, is_over = "", DownloadMeter(model), threading.Event()

    def begin(name: str) -> None:
        nonlocal stage
        supervisor.send(Progress(stage := name))
        if not thread.is_alive():
            thread.start()

    def watch() -> None:
        with contextlib.suppress(ConnectionError):
            while not is_over.wait(LOOK_SECONDS):
                size = meter.read()
                text = stage if size is None else f"downloading, {size / 10**6:,.0f} MB so far"
                supervisor.send(Progress(text))

    thread = threading.Thread(target=watch, name="progress", daemon=True)
    supervisor.send(Progress("starting the engine"))
    try:
        yield begin
    finally:
        is_over.set()
        if thread.is_alive():
            thread.join()
