"""A plan as vLLM's sampling parameters."""

import json

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from engine_worker.engines.vllm.resume import ANSWERED
from engine_worker.grammars import GrammarCompiler, source_for_guidance
from engine_worker.text.codec import Codec
from shared.sampling import Grammar
from shared.wire import Plan


class ParamsMaker:
    def __init__(self, grammar_backend: str, codec: Codec) -> None:
        tokenizer = codec.grammar_tokenizer if grammar_backend == "guidance" else None
        self._guidance = tokenizer and GrammarCompiler(tokenizer)

    def check_grammar(self, grammar: Grammar | None) -> None:
        """vLLM's own check has no tokenizer, and would let some faults through to the stream."""
        if grammar and self._guidance:
            self._guidance.matcher(grammar)

    def make(self, plan: Plan, in_prompt: int, answered: list[int]) -> SamplingParams:
        """Delivered tokens are either `in_prompt`, or `answered` and so counted by vLLM."""
        sampling = plan.sampling
        return SamplingParams(
            max_tokens=max(1, plan.max_tokens - in_prompt),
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
            structured_outputs=sampling.grammar and self._structured(sampling.grammar),
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            logprobs=sampling.logprobs,
            prompt_logprobs=None if in_prompt or answered else sampling.prompt_logprobs,
            extra_args={ANSWERED: answered} if answered else None,
            detokenize=False,
            skip_clone=True,  # nothing else holds these parameters
        )

    def _structured(self, grammar: Grammar) -> StructuredOutputsParams:
        source = source_for_guidance(grammar) if self._guidance else grammar.source
        value = json.loads(source) if grammar.kind == "choice" else source
        return StructuredOutputsParams(**{grammar.kind: value})
