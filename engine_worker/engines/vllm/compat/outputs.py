"""What the core gives for one step, in the engine protocol's terms."""

from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from engine_worker.engines.protocol import Sampled, Scores
from engine_worker.engines.vllm.compat.checks import VERSION, require

_PACKS_LOGPROBS = VERSION >= (0, 36)  # those of a whole step are in one array

if _PACKS_LOGPROBS:
    require(EngineCoreOutputs, "packed_logprobs")
else:
    require(EngineCoreOutput, "new_logprobs")
require(EngineCoreOutput, "prefill_stats", "pooling_output", "new_prompt_logprobs_tensors")


def read_outputs(step: Any) -> list[Sampled]:
    samples = list(map(_sampled, step.outputs))
    if not _PACKS_LOGPROBS:
        for sampled, output in zip(samples, step.outputs, strict=True):
            if output.new_logprobs:
                sampled.scores = _scores(output.new_logprobs)
    elif (packed := step.packed_logprobs) is not None:
        for place, sampled in enumerate(samples):
            sampled.scores = _scores(packed.slice_request(place)) or None
    return samples


def _sampled(output: Any) -> Sampled:
    reason = output.finish_reason
    # A token that its grammar rejected comes with the error, and must not pass for an ending.
    token_ids = [] if reason is FinishReason.ERROR else output.new_token_ids
    sampled = Sampled(int(output.request_id), token_ids, None if reason is None else str(reason))
    if output.prefill_stats:
        sampled.cached_tokens = output.prefill_stats.num_cached_tokens
    if output.pooling_output is not None:
        sampled.vector = output.pooling_output.float().numpy()
    if output.new_prompt_logprobs_tensors:
        sampled.prompt_scores = _scores(output.new_prompt_logprobs_tensors)
    return sampled


def _scores(arrays: Any) -> list[Scores]:
    token_ids, logprobs, ranks = (array.tolist() for array in arrays[:3])
    return list(map(Scores, token_ids, logprobs, ranks))
