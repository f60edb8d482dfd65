"""Checks a request's options against what the engine declares and the operator allows."""

import logging
from typing import Any

from shared.capabilities import Capabilities
from shared.errors import invalid, unsupported
from shared.sampling import NEUTRAL, Sampling

log = logging.getLogger("headrace")


def settle_sampling(
    options: dict[str, Any], engine: Capabilities, without_defaults: frozenset[str]
) -> Sampling:
    """The client's options over the model's defaults. Each is honoured or refused."""
    for name in options.keys() - engine.options:
        if options[name] != getattr(NEUTRAL, name):
            field = field_of(name, options[name])
            raise unsupported(field, f"The {engine.engine} engine does not support `{field}`.")
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
        for token in options.get(name, ()):
            engine.check_token_id(name, token)
    defaults = {
        name: value
        for name, value in engine.sampling_defaults.items()
        # The default budget shrinks to fit the context, so the worker applies it.
        if name in engine.options and name not in without_defaults and name != "max_tokens"
    }
    sampling = Sampling(**{**defaults, **options})
    _refuse_contradictions(sampling, engine)
    return sampling


def _refuse_contradictions(sampling: Sampling, engine: Capabilities) -> None:
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise invalid("min_tokens", "`min_tokens` is more than `max_tokens`.")
    # With no token left to choose, an engine samples nonsense or crashes.
    if allowed := set(sampling.allowed_token_ids):
        field = "allowed_token_ids"
        if sampling.grammar or sampling.bad_words:
            other = sampling.grammar.field if sampling.grammar else "bad_words"
            raise invalid(field, f"`{field}` cannot be used with `{other}`.")
        if sampling.min_tokens and allowed <= {*engine.eos_token_ids, *sampling.stop_token_ids}:
            raise invalid(field, f"`{field}` has only stop tokens, which `min_tokens` forbids.")
    # And `ignore_eos` would run an answer on past the end of its grammar.
    for field in ("bad_words", "ignore_eos"):
        if sampling.grammar and getattr(sampling, field):
            raise invalid(field, f"`{field}` cannot be used with `{sampling.grammar.field}`.")


def field_of(option: str, value: Any) -> str:
    """The client's own name for an option."""
    return str(value.field) if option == "grammar" else option


def logprob_count(field: str, asked: int, engine: Capabilities) -> int:
    """-1 asks for the whole vocabulary."""
    count = engine.vocab_size if asked == -1 else asked
    if count > (limit := min(engine.max_logprobs, engine.vocab_size)):
        raise invalid(field, f"`{field}` may be at most {limit}, which is --max-logprobs.")
    return count


def warn_of_dropped_defaults(engine: Capabilities, disabled: frozenset[str]) -> None:
    for name, value in engine.sampling_defaults.items():
        if (name in disabled or name not in engine.options) and value != getattr(NEUTRAL, name):
            log.warning("The model's default %s=%s is not used: that option is off", name, value)
