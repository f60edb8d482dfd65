"""What a batch needs of the server. The API supplies it from a key."""

from collections.abc import Iterable
from typing import Any, Protocol

from gateway.requests.generation import TokenUsage
from gateway.scheduler.tenant import Tenant
from gateway.storage.schema import Batch
from gateway.telemetry.usage import RequestUsage
from shared.errors import Failure


class RowRequest(Protocol):
    @property
    def sequences(self) -> int: ...

    @property
    def usage(self) -> RequestUsage | None:
        """It has not been counted, as a row that is interrupted runs again."""

    async def whole(self) -> tuple[bytes, TokenUsage]: ...


class Owner(Protocol):
    @property
    def tenant(self) -> Tenant: ...

    def models(self) -> list[str]:
        """Every name that it may ask for."""

    def model_for(self, asked: Any) -> str | None:
        """Which of those would answer a row that names this."""

    def defaults_for(self, url: str, first: str) -> list[str]:
        """Those that may answer a row that names none. `first` does if it is made for the route."""

    def slots(self, models: Iterable[str]) -> dict[str, int]:
        """Of the queues that those models have."""

    async def decode(self, url: str, body: bytes, batch: Batch, request_id: str) -> RowRequest: ...

    def refusal(self, failure: Failure) -> tuple[int, bytes]:
        """The status and the body that a live request would get."""


class Owners(Protocol):
    def count(self) -> int: ...

    def find(self, owner: str) -> Owner | None: ...

    def was_revoked(self, owner: str) -> bool:
        """Unlike a key that has left the config, it cannot come back."""
