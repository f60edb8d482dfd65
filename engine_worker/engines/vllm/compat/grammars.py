"""Chooses each request's grammar back end, and gives the core the grammar.

llguidance compiles in bounded time and takes the most schemas, so it gets all that it can. The
structural tags that tool parsers write need xgrammar. vLLM's own choice will not do: before 0.35
it keeps the first back end that it meets, and from then on it tries xgrammar first.
"""

import functools
import json
from typing import Any

import llguidance.torch
import msgspec
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output import backend_xgrammar
from vllm.v1.structured_output.backend_types import (
    StructuredOutputOptions,
)

from engine_worker.engines.protocol import Sampled
from engine_worker.engines.vllm.compat.checks import VERSION, require
from engine_worker.engines.vllm.compat.matchers import GuidanceGrammar, TimedGrammar
from engine_worker.processing.grammars.clock import TOO_SLOW, GrammarClock
from engine_worker.processing.grammars.compiler import GrammarCompiler, source_for_guidance
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.sampling import Grammar

_NAME = "headrace"


class Grammars:
    """An operator who names a back end gets vLLM's own, for every request."""

    def __init__(self, core: Any, tokenizer: Tokenizer, eos_token_ids: frozenset[int]) -> None:
        self._config = core.config
        self._hf_tokenizer = core.renderer.get_tokenizer()
        self._eos_token_ids = eos_token_ids
        self._clocks: dict[
            int, GrammarClock
        ] = {}  # of the sequences that took a token in this step
        self._backend = (options := core.config.structured_outputs_config).backend
        for_guidance = (
            tokenizer.grammar_tokenizer if self._backend in ("auto", "guidance") else None
        )
        self._guidance = for_guidance and GrammarCompiler(for_guidance)
        if self._backend != "auto":
            return
        require(options, "disable_any_whitespace")
        options.disable_any_whitespace = True  # for xgrammar; see `source_for_guidance`
        require(StructuredOutputsParams(regex="a"), "_backend")
        if VERSION >= (0, 35):
            require(core.grammar_manager, "backends")
            core.grammar_manager.backends[_NAME] = self
        else:
            require(core.grammar_manager, "backend")
            core.grammar_manager.backend = self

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
            params.structured_outputs._backend = _NAME
        else:
            SamplingParams._validate_structured_outputs(
                params,
                self._config.model_config,
                self._config.structured_outputs_config,
                self._hf_tokenizer,
            )

    def charge(self, samples: list[Sampled]) -> None:
        """Call after each step."""
        for sampled in samples if self._clocks else ():
            if clock := self._clocks.get(sampled.seq_id):
                sampled.slow_grammar_seconds = clock.end_token()
                if clock.has_run_out:
                    sampled.ended = TOO_SLOW
        self._clocks.clear()

    # These are vLLM's `StructuredOutputBackend`.

    def compile_grammar(self, kind: Any, source: str, stop_token_ids: Any = None) -> Any:
        if self._guidance and kind is StructuredOutputOptions.GRAMMAR:
            matcher = self._guidance.matcher(msgspec.json.decode(source, type=Grammar))
            return TimedGrammar(GuidanceGrammar(matcher, self._eos_token_ids), self._clocks)
        compiled = self._xgrammar.compile_grammar(kind, source, stop_token_ids=stop_token_ids)
        return TimedGrammar(compiled, self._clocks)

    def allocate_token_bitmask(self, rows: int) -> Any:
        return llguidance.torch.allocate_token_bitmask(rows, self._vocab_size)

    def destroy(self) -> None:
        """It holds nothing but memory."""

    @property
    def _vocab_size(self) -> int:
        return int(self._config.model_config.get_vocab_size())

    @functools.cached_property
    def _xgrammar(self) -> Any:
        return backend_xgrammar.XgrammarBackend(self._config, self._hf_tokenizer, self._vocab_size)


def structured_outputs(grammar: Grammar) -> StructuredOutputsParams:
    if grammar.kind == "llguidance":
        return StructuredOutputsParams(grammar=grammar.source)
    value = json.loads(grammar.source) if grammar.kind == "choice" else grammar.source
    return StructuredOutputsParams(**{grammar.kind: value})
