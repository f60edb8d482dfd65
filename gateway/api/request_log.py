"""The log of --enable-log-requests. Each request is one line of JSON."""

import json
import logging
from typing import Any

import msgspec

from shared.prompts import ChatPrompt, Passages, Prompt, TextPrompt
from shared.sampling import Sampling

log = logging.getLogger("headrace.requests")


def log_request(
    request_id: str, prompts: list[Prompt], sampling: Sampling, n: int, max_length: int | None
) -> None:
    parameters = msgspec.to_builtins(sampling)
    parameters.pop("cache_salt", None)  # a secret of its tenant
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
