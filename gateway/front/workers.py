"""A front's sessions with the workers of all its models, and what the supervisor hears of them."""

from collections.abc import Callable, Collection

from gateway.models.served_model import ServedModel
from gateway.scheduler.residency import Demand
from gateway.supervisor.messages import Pools, Uses
from gateway.workers.reader import ReportReader
from shared.wire import Hello, Report

# A request can be between its body and its first job, or between two rounds of beams.
IDLE_SECONDS = 0.5
# A poison request in the newer front is found within this many deaths of a worker that they share.
BLAMELESS_DEATHS = 8


class Workers:
    def __init__(
        self,
        models: list[ServedModel],
        send: Callable[[Uses], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._models = {served.name: served for served in models}
        self._send = send
        self._reader = ReportReader(self._on_reports, on_error)
        self._needed = list(self._models)
        self._idle_seconds: dict[str, float] | None = None  # by model, once it drains
        self._demands: dict[str, Demand] = {}
        self._sent: Uses | None = None

    def update(self, pools: Pools) -> None:
        for name, status in pools.by_model.items():
            self._models[name].replicas.update(status, self._reader.listen)
        self._report()

    def begin_draining(self) -> None:
        self._idle_seconds = dict.fromkeys(self._models, 0.0)
        for served in self._models.values():
            served.replicas.blameless_deaths = BLAMELESS_DEATHS

    def tick(self, seconds: float, expected: Collection[str]) -> None:
        """`expected` are names of models that requests are about to give jobs."""
        for name, served in self._models.items():
            served.dispatcher.tick(seconds)
            self._demands[name] = served.take_demand()
            if (idle := self._idle_seconds) is not None and name in self._needed:
                is_expected = any(n in expected for n in (*served.config.names, *served.adapters))
                idle[name] = (
                    0 if served.dispatcher.has_jobs or is_expected else idle[name] + seconds
                )
                if idle[name] >= IDLE_SECONDS:
                    self._needed.remove(name)
        self._report()

    def close(self) -> None:
        for served in self._models.values():
            for attachment in served.replicas.attachments.values():
                attachment.close()
        self._reader.close()

    def _on_reports(self, reports: list[Report]) -> None:
        by_session: dict[int, list[Report]] = {}
        for report in reports:
            by_session.setdefault(report.session, []).append(report)
        for session, own in by_session.items():
            for served in self._models.values():
                if attachment := served.replicas.attachments.get(session):
                    served.replicas.on_reports(attachment, own)
        if any(isinstance(report, Hello) for report in reports):
            self._report()

    def _report(self) -> None:
        sessions = {
            session: attachment.use
            for served in self._models.values()
            for session, attachment in served.replicas.attachments.items()
        }
        if (uses := Uses(sessions, list(self._needed), dict(self._demands))) != self._sent:
            self._sent = uses
            self._send(uses)
