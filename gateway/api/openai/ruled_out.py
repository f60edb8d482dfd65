"""Options that are refused by name: those not built, and those that the operator turned off."""

from typing import Any

from gateway.api.openai.old_names import rename_old_fields
from shared.errors import unsupported

# OpenAI's and vLLM's, each with the values that ask for nothing.
_NOT_BUILT: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "padding": ("do_not_pad",),
    "early_stopping": (False,),
    "modalities": (["text"],),
    "logits_processors": ([],),
    "thinking_token_budget": (-1,),
    "routed_experts_prompt_start": (0,),
    **dict.fromkeys(("watermarking", "return_weight_versions"), (False,)),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
    **dict.fromkeys(("audio", "web_search_options", "prompt_embeds"), ()),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), ()),
}

# What --disable-options may name.
CAN_BE_DISABLED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "temperature", "top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "min_tokens", "presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("use_beam_search", "ignore_eos", "echo"), (False,)),
    **dict.fromkeys(("tools", "bad_words", "allowed_token_ids"), ([],)),
    **dict.fromkeys(("logprobs", "prompt_logprobs", "structured_outputs"), ()),
    "top_k": (0, -1),
    "seed": (-1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
}


def refuse_ruled_out(fields: dict[str, Any], disabled: frozenset[str]) -> None:
    rename_old_fields(fields)
    refuse_not_built(fields, _NOT_BUILT)
    refuse_disabled(fields, disabled)


def refuse_not_built(fields: dict[str, Any], neutral_values: dict[str, tuple[Any, ...]]) -> None:
    for name in fields.keys() & neutral_values.keys():
        if fields.pop(name) not in neutral_values[name]:
            raise unsupported(name, f"`{name}` is not supported.")


def refuse_disabled(fields: dict[str, Any], disabled: frozenset[str]) -> None:
    for name in fields.keys() & disabled:
        # A chat's `logprobs: false` asks for nothing, where a completion's `logprobs: 0` does.
        is_off = name == "logprobs" and fields[name] is False
        if not is_off and fields[name] not in CAN_BE_DISABLED[name]:
            raise unsupported(name, f"`{name}` is turned off on this server.")
