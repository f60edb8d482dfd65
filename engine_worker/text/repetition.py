"""Notices an answer that has begun to repeat itself."""

from shared.sampling import Repetition


class RepetitionDetector:
    def __init__(self, rule: Repetition) -> None:
        self._repeats = rule.min_count - 1
        self._tokens: list[int] = []
        # For each size of pattern, how many tokens in a row have equalled the one so far back.
        self._runs = dict.fromkeys(range(rule.min_pattern_size or 1, rule.max_pattern_size + 1), 0)

    def push(self, token: int) -> bool:
        tokens, runs = self._tokens, self._runs
        for size, run in runs.items():
            runs[size] = run + 1 if size <= len(tokens) and tokens[-size] == token else 0
        tokens.append(token)
        return any(run >= size * self._repeats for size, run in runs.items())
