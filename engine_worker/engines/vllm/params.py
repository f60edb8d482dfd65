"""A prepared request as vLLM's sampling parameters."""

import json

from vllm import SamplingParams

from engine_worker.engines.vllm.compat.v1_runner import ANSWERED
from shared.errors import invalid
from shared.wire import PreparedRequest

_RESERVED = {ANSWERED, "kv_transfer_params", "ec_transfer_params"}


def sampling_params(
    prepared: PreparedRequest, in_prompt: int, answered: list[int]
) -> SamplingParams:
    """Delivered tokens are either `in_prompt`, or `answered` and so counted by vLLM."""
    sampling = prepared.sampling
    extra = json.loads(sampling.vllm_xargs) if sampling.vllm_xargs else {}
    for name in extra.keys() & _RESERVED:
        raise invalid("vllm_xargs", f"`vllm_xargs` may not set {name!r}.")
    return SamplingParams(
        max_tokens=max(1, prepared.max_tokens - in_prompt),
        min_tokens=max(0, sampling.min_tokens - in_prompt),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=sampling.seed,
        logit_bias=sampling.logit_bias or None,
        allowed_token_ids=sampling.allowed_token_ids or None,
        bad_words=sampling.bad_words,
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        logprobs=sampling.logprobs,
        prompt_logprobs=None if in_prompt or answered else sampling.prompt_logprobs,
        logprob_token_ids=sampling.logprob_token_ids or None,
        extra_args=(extra | {ANSWERED: answered} if answered else extra) or None,
        detokenize=False,
        skip_clone=True,  # nothing else holds these parameters
    )
