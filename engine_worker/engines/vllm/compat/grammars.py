"""Chooses each request's grammar back end, and checks the grammar with it.

llguidance compiles in bounded time and takes the most schemas, so it gets all that it can. The
structural tags that tool parsers write need xgrammar. vLLM's own choice will not do: before 0.35
it keeps the first back end that it meets, and from then on it tries xgrammar first.
"""

import json
from typing import Any

import msgspec
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output import backend_xgrammar

from engine_worker.engines.vllm.compat.checks import require
from engine_worker.processing.grammars.compiler import GrammarCompiler, source_for_guidance
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.sampling import Grammar

BACKEND_NAME = "headrace"


class Grammars:
    """An operator who names a back end gets vLLM's own, for every request."""

    def __init__(self, config: Any, hf_tokenizer: Any, tokenizer: Tokenizer) -> None:
        self._config = config
        self._hf_tokenizer = hf_tokenizer
        self._backend = config.structured_outputs_config.backend
        is_wanted = self._backend in ("auto", "guidance")
        for_guidance = tokenizer.grammar_tokenizer if is_wanted else None
        self._guidance = for_guidance and GrammarCompiler(for_guidance)
        require(StructuredOutputsParams(regex="a"), "_backend")

    @property
    def can_nest(self) -> bool:
        """Whether one grammar can be put inside another."""
        return self._backend == "auto" and bool(self._guidance)

    def attach(self, grammar: Grammar, checked: Any) -> None:
        """Check the grammar and give it to a request that has passed vLLM's other checks."""
        params = checked.sampling_params
        params.structured_outputs = structured_outputs(grammar)
        if self._guidance and grammar.kind != "structural_tag":
            self._guidance.matcher(grammar)  # vLLM's check lets some faults through to the stream
            if self._backend == "auto":
                source = msgspec.json.encode(grammar).decode()
                params.structured_outputs = StructuredOutputsParams(grammar=source)
            elif grammar.kind == "json":
                params.structured_outputs.json = source_for_guidance(grammar)
        elif self._backend == "auto":
            backend_xgrammar.validate_xgrammar_grammar(params)
        if self._backend == "auto":
            params.structured_outputs._backend = BACKEND_NAME
        else:
            SamplingParams._validate_structured_outputs(
                params,
                self._config.model_config,
                self._config.structured_outputs_config,
                self._hf_tokenizer,
            )


def structured_outputs(grammar: Grammar) -> StructuredOutputsParams:
    if grammar.kind == "llguidance":
        return StructuredOutputsParams(grammar=grammar.source)
    value = json.loads(grammar.source) if grammar.kind == "choice" else grammar.source
    return StructuredOutputsParams(**{grammar.kind: value})
