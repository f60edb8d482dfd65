"""The fronts that a worker serves. There is one, but for a while after a reload."""

import threading
from collections import Counter, defaultdict

from shared.channels import Sender
from shared.control import JOB_BITS, OpenSession, report_address
from shared.outputs import Output
from shared.wire import Load, Report, Step


class Session:
    """Any thread may report to it."""

    def __init__(self, opening: OpenSession) -> None:
        self.id, self.front, self.folder = opening.session, opening.front, opening.folder
        self.is_open = True
        self._sender: Sender[Report] = Sender(report_address(self.folder))
        self._lock = threading.Lock()

    def report(self, report: Report) -> None:
        with self._lock:
            if self.is_open:
                self._sender.send(report)

    def close(self) -> None:
        with self._lock:
            self.is_open = False
            self._sender.close()


def report_step(
    sessions: dict[int, Session], outputs: list[Output], load: Load, aborted: list[int]
) -> None:
    """Each front gets what is about its own jobs. `sessions` are by front."""
    by_front: dict[int, list[Output]] = defaultdict(list)
    if len(sessions) == 1:
        by_front = dict.fromkeys(sessions, outputs)
    else:
        for output in outputs:
            by_front[output.job >> JOB_BITS].append(output)
    aborts = Counter(job >> JOB_BITS for job in aborted) if aborted else _NONE
    for front, session in sessions.items():
        session.report(Step(session.id, by_front[front], load, aborts[front]))


_NONE = Counter[int]()
