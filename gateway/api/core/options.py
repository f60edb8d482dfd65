"""Each option of a request is honoured, or else refused by name."""

from collections.abc import Callable
from typing import Any

from gateway.api.core.sampling import QueuedRequest
from gateway.api.core.structured import ResponseFormat
from gateway.config.values import CAN_BE_DISABLED
from shared.capabilities import Capabilities
from shared.errors import invalid, unsupported
from shared.sampling import NEUTRAL, Sampling

# OpenAI's and vLLM's, each with the values that ask for nothing.
_NOT_BUILT: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "padding": ("do_not_pad",),
    "early_stopping": (False,),
    "modalities": (["text"],),
    "logits_processors": ([],),
    "routed_experts_prompt_start": (0,),
    **dict.fromkeys(("watermarking", "return_weight_versions"), (False,)),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
    **dict.fromkeys(("audio", "web_search_options", "prompt_embeds"), ()),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), ()),
}
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_OLD_NAMES = frozenset({*_GUIDED, "normalize", "functions", "function_call"})


def settle_sampling(
    options: dict[str, Any],
    engine: Capabilities,
    without_defaults: frozenset[str],
    body: QueuedRequest,
) -> Sampling:
    """The client's options over the model's defaults. Each is honoured or refused."""
    for name in options.keys() - engine.options:
        if options[name] != getattr(NEUTRAL, name):
            field = field_of(name, options[name], body)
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
    _refuse_contradictions(sampling, engine, body)
    return sampling


def _refuse_contradictions(sampling: Sampling, engine: Capabilities, body: QueuedRequest) -> None:
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise invalid("min_tokens", f"`min_tokens` is more than `{body.name_of('max_tokens')}`.")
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


def field_of(option: str, value: Any, body: QueuedRequest) -> str:
    """The client's own name for an option."""
    return str(value.field) if option == "grammar" else body.name_of(option)


def logprob_count(field: str, asked: int, engine: Capabilities) -> int:
    """-1 asks for the whole vocabulary."""
    count = engine.vocab_size if asked == -1 else asked
    if count > (limit := min(engine.max_logprobs, engine.vocab_size)):
        raise invalid(field, f"`{field}` may be at most {limit}, which is --max-logprobs.")
    return count


def check_raw_fields(fields: dict[str, Any], disabled: frozenset[str]) -> None:
    """Before a body is converted: update old names, and refuse what this server does not do."""
    rename_old_fields(fields)
    refuse_not_built(fields, _NOT_BUILT)
    refuse_disabled(fields, disabled)


def refuse_not_built(fields: dict[str, Any], neutral_values: dict[str, tuple[Any, ...]]) -> None:
    for name in fields.keys() & neutral_values.keys():
        if fields.pop(name) not in neutral_values[name]:
            raise unsupported(name, f"`{name}` is not supported.")


def refuse_disabled(
    fields: dict[str, Any], disabled: frozenset[str], name_of: Callable[[str], str] = str
) -> None:
    for name in fields.keys() & disabled:
        # A chat's `logprobs: false` asks for nothing, where a completion's `logprobs: 0` does.
        is_off = name == "logprobs" and fields[name] is False
        is_off |= isinstance(fields[name], ResponseFormat) and fields[name].type == "text"
        if not is_off and fields[name] not in CAN_BE_DISABLED[name]:
            raise unsupported(name_of(name), f"`{name_of(name)}` is turned off on this server.")


def rename_old_fields(fields: dict[str, Any]) -> None:
    """OpenAI and vLLM have renamed these, and clients still send them."""
    for name in sorted(fields.keys() & _OLD_NAMES):
        value = fields.pop(name)
        if name in _GUIDED:
            _put(fields, name, "structured_outputs", {_GUIDED[name]: value})
        elif name == "normalize":
            _put(fields, name, "use_activation", value)
        elif name == "function_call":
            if value != "none" or "tools" not in fields:
                choice = {"function": value} if isinstance(value, dict) else value
                _put(fields, name, "tool_choice", choice)
        elif not isinstance(value, list):
            raise invalid(name, f"`{name}` must be a list.")
        elif value:
            _put(fields, name, "tools", [{"function": function} for function in value])
            fields["parallel_tool_calls"] = False  # the reply has room for one call


def _put(fields: dict[str, Any], old: str, new: str, value: Any) -> None:
    if fields.get(new) not in (None, []):
        raise invalid(old, f"`{old}` is the old form of `{new}`, and one of them is enough.")
    fields[new] = value
