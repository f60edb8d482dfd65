"""Whom a pool's workers serve: a front's `Dispatcher`, or the `Uplink` to one."""

from typing import Protocol

from gateway.queue.blame import Death
from gateway.queue.replica import Replica
from shared.capabilities import Capabilities
from shared.errors import Failure
from shared.wire import Prepared, Step


class Employer(Protocol):
    capabilities: Capabilities | None

    @property
    def is_closing(self) -> bool: ...

    def on_hello(self, worker: int, replica: Replica, capabilities: Capabilities) -> None: ...

    def on_prepared(self, prepared: Prepared) -> None: ...

    def on_step(self, step: Step) -> None: ...

    def on_worker_gone(self, worker: int, death: Death | None) -> object: ...

    def has_jobs_on(self, worker: int) -> bool: ...

    def expect_replicas(self, count: int) -> None: ...

    def tick(self, seconds: float) -> None: ...

    def end_all(self, failure: Failure) -> None: ...
