"""Holds one sequence to its grammar."""

import time

import torch
from llguidance import LLMatcher
from torch import Tensor

from engine_worker.parsing import think
from engine_worker.text.codec import Codec

# Masks are made inside the step that all sequences share, so each has an allowance of CPU time.
FIRST_ALLOWANCE_SECONDS = 1.0
ALLOWANCE_PER_TOKEN_SECONDS = 0.02


class Constraint:
    """If the prompt opens a <think> block, the grammar applies only after it."""

    def __init__(self, matcher: LLMatcher, codec: Codec, prompt_ids: list[int]) -> None:
        self._matcher = matcher
        self._codec = codec
        self._thinking = think.opens_think_block(prompt_ids, codec)
        self._thought = b""
        self._allowance = FIRST_ALLOWANCE_SECONDS

    @property
    def fault(self) -> str:
        if self._allowance < 0:
            return "its grammar is too slow to follow"
        return self._matcher.get_error().partition("\n")[0]

    def mask(self, logits: Tensor) -> Tensor:
        if self._thinking:
            return logits
        started = time.thread_time()
        bias = bytearray(self._matcher.compute_logit_bias())
        self._allowance += ALLOWANCE_PER_TOKEN_SECONDS - (time.thread_time() - started)
        allowed = torch.frombuffer(bias, dtype=torch.uint8)
        return logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf)

    def advance(self, token: int) -> None:
        if self._thinking:
            self._thought = self._thought[-len(think.CLOSE) :] + self._codec.piece(token)
            self._thinking = think.CLOSE.encode() not in self._thought
        else:
            self._matcher.consume_token(token)
