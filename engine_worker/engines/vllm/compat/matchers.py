"""One sequence's grammar, in the form that vLLM's core follows."""

import itertools
from typing import Any

import numpy as np
from llguidance import LLMatcher
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from engine_worker.processing.grammars.clock import GrammarClock


class TimedGrammar(StructuredOutputGrammar):  # type: ignore[misc]
    """It puts its clock into `clocks`, by its sequence's id, whenever it has taken a token."""

    def __init__(self, grammar: Any, clocks: dict[int, GrammarClock]) -> None:
        self._grammar = grammar
        self._clocks = clocks
        self._clock = GrammarClock()
        self._is_running = False  # a resumed answer is replayed first, on another thread

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if not self._is_running:
            return bool(self._grammar.accept_tokens(request_id, tokens))
        self._clocks[int(request_id)] = self._clock
        with self._clock.timing():
            return bool(self._grammar.accept_tokens(request_id, tokens))

    def fill_bitmask(self, bitmask: Any, row: int) -> None:
        self._is_running = True
        with self._clock.timing():
            self._grammar.fill_bitmask(bitmask, row)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return list(self._grammar.validate_tokens(tokens))

    def rollback(self, count: int) -> None:
        self._grammar.rollback(count)

    def is_terminated(self) -> bool:
        return bool(self._grammar.is_terminated())

    def reset(self) -> None:
        self._grammar.reset()


class GuidanceGrammar(StructuredOutputGrammar):  # type: ignore[misc]
    """vLLM's own knows one end token, where many models end a turn with another."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids
        self._has_ended = False

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        for token in tokens:
            if self._has_ended:
                break
            if token in self._eos_token_ids:
                if self._matcher.is_error() or not self._matcher.is_accepting():
                    return False
                self._has_ended = True
            elif not self._matcher.try_consume_tokens([token]):
                return False
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        if self._has_ended or self._matcher.is_stopped():
            return []
        drafts = list(itertools.takewhile(lambda token: token >= 0, tokens))  # -1 is padding
        return drafts[: self._matcher.validate_tokens(drafts)]

    def rollback(self, count: int) -> None:
        if count:
            self._matcher.rollback(count - self._has_ended)  # it never saw the end token
            self._has_ended = False

    def fill_bitmask(self, bitmask: Any, row: int) -> None:
        # A tokenizer can have more ids than its model, or fewer.
        words = bitmask[row].numpy()
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(words)]
        words[: len(allowed)], words[len(allowed) :] = allowed, 0

    def is_terminated(self) -> bool:
        return self._has_ended

    def reset(self) -> None:
        self._matcher.reset()
        self._has_ended = False
