"""Keeps steps short for interactive requests, by giving bulk work a budget of tokens in each.

A request waits for the step in progress, and gets one token a step. But each step has a fixed cost,
so short ones waste the engine. The aim is a fixed multiple of that cost, on any hardware.
"""

import math

from engine_worker.engines.protocol import TokenBudget

STEP_MULTIPLE = 12
SHORT_ENOUGH_SECONDS = 0.05
# People read an answer before they ask again.
INTERACTIVE_LINGER_SECONDS = 60
BULK_KV_USAGE = 0.9

FEWEST_TOKENS = 16
FIRST_TOKENS = 128
MOST_TOKENS = 2**20


class BudgetController:
    def __init__(self) -> None:
        self._quickest_step = math.inf
        self.forget_requests()

    def forget_requests(self) -> None:
        """It still knows how quick a step can be."""
        self._last_interactive = -math.inf
        self._tokens: float = FIRST_TOKENS

    def expects_interactive(self, now: float, has_interactive: bool) -> bool:
        if has_interactive:
            self._last_interactive = now
        return now - self._last_interactive < INTERACTIVE_LINGER_SECONDS

    def budget(self, kv_usage: float) -> TokenBudget:
        return TokenBudget(int(self._tokens), may_start=kv_usage < BULK_KV_USAGE)

    def note_step(self, seconds: float) -> None:
        """For any step that made a token or a vector."""
        self._quickest_step = min(self._quickest_step, seconds)

    def adjust(self, seconds: float, wanted_more: bool) -> None:
        """After a step in which bulk work had its budget."""
        aim = max(SHORT_ENOUGH_SECONDS, STEP_MULTIPLE * self._quickest_step)
        if seconds > aim or wanted_more:
            # The root damps it: an engine that overlaps its steps shows a change one step late.
            factor = math.sqrt(aim / max(seconds, aim / 2))
            self._tokens = min(max(FEWEST_TOKENS, self._tokens * factor), MOST_TOKENS)
