"""The one thread that receives from all workers."""

import asyncio
import contextlib
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from shared.channels import Receiver, Sender
from shared.control import report_address
from shared.wire import Report

# The thread gives the GIL up for each message, and waits this long to get it back from a busy
# event loop. At Python's default it could take only 200 steps a second, from all workers together.
SWITCH_SECONDS = 0.0005

_numbers = itertools.count()


class _Listen(Struct, array_like=True, tag=True):
    address: str
    is_wanted: bool


class ReportReader:
    """Decodes reports off the event loop, and gives it all that have come since it last looked."""

    def __init__(
        self, on_reports: Callable[[list[Report]], None], on_error: Callable[[Exception], None]
    ) -> None:
        self._address = f"inproc://reader-{next(_numbers)}"
        self._control: Sender[_Listen | None] = Sender(self._address)
        self._on_reports = on_reports
        self._reports: deque[Report] = deque()
        self._is_due = False
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._read, name="reader", daemon=True)
        sys.setswitchinterval(SWITCH_SECONDS)
        self._thread.start()

    def listen(self, folder: str, is_wanted: bool) -> None:
        """Begin or cease to receive from the session that has this folder."""
        self._control.send(_Listen(report_address(folder), is_wanted))

    def close(self) -> None:
        self._control.send(None)
        self._thread.join()
        self._control.close()

    def _hand_over(self) -> None:
        self._is_due = False  # first, or a report that comes now could be left
        self._on_reports([self._reports.popleft() for _ in range(len(self._reports))])

    def _read(self) -> None:
        try:
            kinds = Report | _Listen | None
            receiver: Receiver[Report | _Listen | None] = Receiver(self._address, kinds)
            with contextlib.closing(receiver):
                while (message := receiver.receive()) is not None:
                    if isinstance(message, _Listen):
                        receiver.listen(message.address, message.is_wanted)
                    else:
                        self._reports.append(message)
                        if not self._is_due:
                            self._is_due = True
                            self._loop.call_soon_threadsafe(self._hand_over)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._on_error, error)
