"""What every dialect does between a decoded request and its jobs."""

import json
import logging
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.api.core.context import RequestContext
from gateway.api.core.options import refuse_disabled, settle_sampling
from gateway.api.core.sampling import QueuedRequest
from gateway.models.served_model import ServedModel
from gateway.requests.generation import ValidRequest
from shared.errors import invalid
from shared.prompts import ChatPrompt, Passages, Prompt, TextPrompt
from shared.sampling import Sampling

log = logging.getLogger("headrace.requests")

# For what each sequence carries a copy of.
MAX_COPIED_BYTES = 64 * 2**20


@dataclass(slots=True)
class GenerationBuilder:
    context: RequestContext
    served: ServedModel
    model: str
    request_id: str
    body: QueuedRequest
    prompts: list[Prompt]
    jobs_per_prompt: int = 1

    def validate(
        self, options: dict[str, Any], without_defaults: frozenset[str] = frozenset()
    ) -> ValidRequest:
        """Options that the client left out get the model's defaults, but for those named."""
        body, disabled = self.body, self.served.disabled_options
        given = {
            name: value for name in disabled if (value := getattr(body, name, None)) is not None
        }
        refuse_disabled(given, disabled, body.name_of)
        config, engine = self.served.config, self.served.dispatcher.require_engine()
        if grammar := options.get("grammar"):
            sequences = len(self.prompts) * self.jobs_per_prompt
            check_copies(grammar.field, len(grammar.source), sequences)
        if adapter := self.context.adapter:
            options["adapter"], options["adapter_files"] = adapter
        if salt := self.context.cache_salt(self.body.cache_salt):
            options["cache_salt"] = salt
        sampling = settle_sampling(options, engine, without_defaults | disabled, body)
        if observer := self.context.observer:
            observer.name_model(self.model)
        if config.requests.enable_log_requests and not self.context.is_repeat:
            n = getattr(self.body, "n", 1)
            _log_request(self.request_id, self.prompts, sampling, n, config.requests.max_log_len)
        context = self.context
        queueing = context.queue_context(
            body.service_tier == "flex", body.priority, body.queue_timeout, body.prompt_cache_key
        )
        return ValidRequest(self.served.dispatcher, queueing, self.prompts, sampling, body.name_of)


def check_copies(field: str, size: int, sequences: int) -> None:
    if size * sequences > MAX_COPIED_BYTES:
        limit = f"{MAX_COPIED_BYTES} bytes in all"
        raise invalid(field, f"`{field}` is too large for {sequences} sequences: {limit}.")


def _log_request(
    request_id: str, prompts: list[Prompt], sampling: Sampling, n: int, max_length: int | None
) -> None:
    parameters = msgspec.to_builtins(sampling)
    parameters.pop("cache_salt", None)  # a secret of its tenant
    parameters.pop("adapter_files", None)
    entry = {
        "id": request_id,
        "prompts": [_shown(prompt)[:max_length] for prompt in prompts],
        "adapter": parameters.pop("adapter", None),
        "parameters": {"n": n, **parameters},
    }
    log.info("Request %s", json.dumps(entry))


def _shown(prompt: Prompt) -> Any:
    if isinstance(prompt, Passages):
        return "\n".join(prompt.texts)
    if not isinstance(prompt, ChatPrompt):
        return prompt.text if isinstance(prompt, TextPrompt) else prompt.ids
    return "\n".join(
        f"{message.role}: "
        + " ".join(p if isinstance(p, str) else "<image>" for p in message.content)
        for message in prompt.messages
    )
