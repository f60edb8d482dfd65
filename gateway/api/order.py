"""What every dialect does between a decoded request and its jobs."""

from dataclasses import dataclass
from typing import Any, TypeVar

from gateway.api.caller import Caller
from gateway.api.openai.request import QueuedRequest
from gateway.api.options import settle_sampling
from gateway.api.request_log import log_request
from gateway.api.service import Service
from gateway.queue.generation import Generation
from gateway.queue.tenant import Claim
from shared.errors import invalid
from shared.prompts import Prompt
from shared.sampling import OPTIONS, Sampling

# For what each sequence carries a copy of.
MAX_COPIED_BYTES = 64 * 2**20

G = TypeVar("G", bound=Generation)


@dataclass(slots=True)
class Order:
    caller: Caller
    service: Service
    model: str
    request_id: str
    body: QueuedRequest
    prompts: list[Prompt]
    jobs_per_prompt: int = 1

    @property
    def claim(self) -> Claim:
        body = self.body
        return self.caller.claim(body.service_tier == "flex", body.priority, body.queue_timeout)

    def generation(self, kind: type[G], options: dict[str, Any], streamed: bool = False) -> G:
        """With none of the model's own sampling defaults."""
        return kind(
            self.service.dispatcher,
            self.claim,
            self.prompts,
            self.sampling(options, without_defaults=OPTIONS),
            jobs_per_prompt=self.jobs_per_prompt,
            streamed=streamed,
        )

    def sampling(self, options: dict[str, Any], without_defaults: frozenset[str]) -> Sampling:
        settings, engine = self.service.settings, self.service.dispatcher.require_engine()
        if grammar := options.get("grammar"):
            sequences = len(self.prompts) * self.jobs_per_prompt
            check_copies(grammar.field, len(grammar.source), sequences)
        if self.model in settings.adapters:
            options["adapter"] = self.model
        if salt := self.caller.cache_salt(self.body.cache_salt):
            options["cache_salt"] = salt
        sampling = settle_sampling(options, engine, without_defaults)
        if observer := self.caller.observer:
            observer.name_model(self.model)
        if settings.log_requests:
            n = getattr(self.body, "n", 1)
            log_request(self.request_id, self.prompts, sampling, n, settings.max_log_len)
        return sampling


def check_copies(field: str, size: int, sequences: int) -> None:
    if size * sequences > MAX_COPIED_BYTES:
        limit = f"{MAX_COPIED_BYTES} bytes in all"
        raise invalid(field, f"`{field}` is too large for {sequences} sequences: {limit}.")
