"""The one thread that receives from all workers."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Callable

from shared.channels import Receiver, Sender
from shared.wire import Report

# The thread gives the GIL up for each message, and waits this long to get it back from a busy
# event loop. At Python's default it could take only 200 steps a second, from all workers together.
SWITCH_SECONDS = 0.0005


class Reader:
    """Decodes reports off the event loop, and wakes it once for each."""

    def __init__(
        self,
        address: str,
        on_report: Callable[[Report], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._address = address
        self._on_report = on_report
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._read, name="reader", daemon=True)
        sys.setswitchinterval(SWITCH_SECONDS)
        self._thread.start()

    def close(self) -> None:
        sender: Sender[None] = Sender(self._address)
        sender.send(None)
        self._thread.join()
        sender.close()

    def _read(self) -> None:
        try:
            receiver: Receiver[Report | None] = Receiver(self._address, Report | None)
            with contextlib.closing(receiver):
                while (report := receiver.receive()) is not None:  # `close` sends None
                    self._loop.call_soon_threadsafe(self._on_report, report)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._on_error, error)
