"""What is saved beside a model's weights, read as vLLM reads it, so that both engines agree."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError


def hub_commit(model: str, revision: str | None) -> str:
    """The version that a name on the hub stood for. Empty for a model from anywhere else."""
    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except HFValidationError:
        return ""
    return Path(config).parent.name if isinstance(config, str) else ""


def saved_json(model: str, name: str, revision: str | None) -> Any:
    """Empty if the model has no such file."""
    from transformers.utils.hub import cached_file  # an engine without transformers starts quickly

    try:
        path = cached_file(model, name, revision=revision)
    except (OSError, ValueError):  # the second for a name that is not of the hub's form
        return {}
    return json.loads(Path(path).read_bytes()) if path else {}


_SAMPLING_NAMES = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}


def sampling_defaults(config: dict[str, Any]) -> dict[str, int | float]:
    return {
        ours: config[theirs]
        for theirs, ours in _SAMPLING_NAMES.items()
        if config.get(theirs) is not None
    }


def eos_token_ids(config: dict[str, Any], tokenizer_eos: int | None) -> frozenset[int]:
    listed = config.get("eos_token_id")
    ids = [tokenizer_eos, *(listed if isinstance(listed, list) else [listed])]
    return frozenset(token for token in ids if token is not None)
