"""Reads a model's generation_config.json the way vLLM does, so that both engines agree."""

from typing import Any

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
