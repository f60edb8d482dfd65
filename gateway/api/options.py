"""Checks a request's options against what the engine has declared."""

from typing import Any

from shared.capabilities import Capabilities
from shared.errors import unsupported
from shared.sampling import Sampling

_NEUTRAL = Sampling()


def settle_sampling(options: dict[str, Any], engine: Capabilities) -> Sampling:
    """The client's options over the model's defaults. Each is honoured or refused."""
    for name in options.keys() - engine.options:
        if options[name] != getattr(_NEUTRAL, name):
            raise unsupported(name, f"The {engine.engine} engine does not support `{name}`.")
    for name in ("logit_bias", "stop_token_ids"):
        for token in options.get(name, ()):
            engine.check_token_id(name, token)
    defaults = {
        name: value
        for name, value in engine.sampling_defaults.items()
        # The default budget shrinks to fit the context, so the worker applies it.
        if name in engine.options and name != "max_tokens"
    }
    return Sampling(**{**defaults, **options})
