"""The one thread that receives from all workers."""

import asyncio
import threading
from collections.abc import Callable

from shared.channels import Receiver, Sender
from shared.wire import Report

REPORTS_PER_WAKE = 256


class Reader:
    """Decodes reports off the event loop, and wakes it once for all that have arrived."""

    def __init__(
        self,
        address: str,
        on_reports: Callable[[list[Report]], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._address = address
        self._on_reports = on_reports
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._read, name="reader", daemon=True)
        self._thread.start()

    def close(self) -> None:
        sender: Sender[None] = Sender(self._address)
        sender.send(None)
        self._thread.join()
        sender.close()

    def _read(self) -> None:
        try:
            receiver: Receiver[Report | None] = Receiver(self._address, Report | None)
            try:
                self._forward(receiver)
            finally:
                receiver.close()
        except Exception as error:
            self._loop.call_soon_threadsafe(self._on_error, error)

    def _forward(self, receiver: Receiver[Report | None]) -> None:
        while True:
            received = receiver.receive(REPORTS_PER_WAKE)
            reports = [report for report in received if report is not None]
            self._loop.call_soon_threadsafe(self._on_reports, reports)
            if len(reports) < len(received):  # `close` sends None
                return
