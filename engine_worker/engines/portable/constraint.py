"""Holds one sequence to its grammar."""

import torch
from llguidance import LLMatcher
from torch import Tensor

from engine_worker.processing.grammars.clock import TOO_SLOW, GrammarClock
from engine_worker.processing.parsing import think
from engine_worker.processing.text.tokenizer import Tokenizer


class Constraint:
    """If the answer starts inside a <think> block, the grammar applies only after it."""

    def __init__(self, matcher: LLMatcher, tokenizer: Tokenizer, is_thinking: bool) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._thinking = is_thinking
        self._thought = b""
        self.clock = GrammarClock()

    @property
    def fault(self) -> str:
        if self.clock.has_run_out:
            return TOO_SLOW
        return self._matcher.get_error().partition("\n")[0]

    def mask(self, logits: Tensor) -> Tensor:
        if self._thinking:
            return logits
        with self.clock.timing():
            bias = bytearray(self._matcher.compute_logit_bias())
        allowed = torch.frombuffer(bias, dtype=torch.uint8)
        return logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf)

    def advance(self, token: int) -> None:
        if self._thinking:
            self._thought = self._thought[-len(think.CLOSE) :] + self._tokenizer.piece(token)
            self._thinking = think.CLOSE.encode() not in self._thought
        else:
            self._matcher.consume_token(token)
