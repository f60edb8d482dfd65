"""The core's grammar back end, which uses the library that `grammars` chose for each request."""

import functools
from typing import Any

import llguidance.torch
import msgspec
from llguidance import LLTokenizer
from vllm.reasoning import ReasoningParserManager
from vllm.v1.structured_output import backend_xgrammar
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

from engine_worker.engines.protocol import Sampled
from engine_worker.engines.vllm.compat.checks import VERSION, require
from engine_worker.engines.vllm.compat.grammars import BACKEND_NAME
from engine_worker.engines.vllm.compat.matchers import GuidanceGrammar, TimedGrammar
from engine_worker.engines.vllm.compat.mistral import llg_tokenizer
from engine_worker.processing.grammars.clock import TOO_SLOW, GrammarClock
from engine_worker.processing.grammars.compiler import GrammarCompiler
from engine_worker.processing.text.tokenizer import GrammarVocabulary
from shared.sampling import Grammar


class GrammarBackend:
    def __init__(self, config: Any, hf_tokenizer: Any) -> None:
        self._config = config
        self._hf_tokenizer = hf_tokenizer
        self._clocks: dict[int, GrammarClock] = {}  # of those that took a token in this step

    def install(
        self,
        manager: Any,
        vocabulary: GrammarVocabulary | None,
        eos_token_ids: frozenset[int],
        reasoning_parser: str | None,
    ) -> None:
        """Into vLLM's `manager`, unless the operator has named a back end.

        The reasoning parser, which tells where a grammar starts, was chosen while the core loaded.
        """
        require(manager, "reasoner_cls")
        get_parser = ReasoningParserManager.get_reasoning_parser
        manager.reasoner_cls = get_parser(reasoning_parser) if reasoning_parser else None
        if (options := self._config.structured_outputs_config).backend != "auto":
            return
        tokenizer = LLTokenizer(*vocabulary) if vocabulary else llg_tokenizer(self._hf_tokenizer)
        self._guidance = tokenizer and GrammarCompiler(tokenizer)
        self._eos_token_ids = eos_token_ids
        require(options, "disable_any_whitespace")
        options.disable_any_whitespace = True  # for xgrammar; see `source_for_guidance`
        if VERSION >= (0, 35):
            require(manager, "backends")
            manager.backends[BACKEND_NAME] = self
        else:
            require(manager, "backend")
            manager.backend = self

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
