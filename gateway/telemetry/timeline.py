"""Those who want to know how a job spends its time implement these."""

from typing import Protocol


class Timeline(Protocol):
    """Of one job, from its arrival."""

    def on_start(self, attempt: int) -> None: ...

    def on_tokens(self) -> None: ...

    def on_release(self) -> None:
        """Its worker no longer runs it."""

    def on_end(self, outcome: str, prompt_tokens: int, generated_tokens: int) -> None:
        """The outcome is a finish reason, `abort` or `error`."""


class Observer(Protocol):
    """Of one request."""

    def name_model(self, model: str) -> None: ...

    def follow(self, index: int) -> Timeline | None: ...
