"""One attempt at a job, as those who schedule it see it."""

from typing import Any

from msgspec import Struct

from shared.priority import Priority

# Computing that does not count as a stall.
PROMPT_SECONDS_PER_TOKEN = 0.1
GRAMMAR_SECONDS = 60


class Sequence(Struct, gc=False):
    seq_id: int
    priority: Priority
    staged: Any  # what the engine's `stage` gave
    length: int = 0  # in tokens, with the prompt
    has_grammar: bool = False
    request_id: str = ""
    is_prefilling: bool = True

    @property
    def grace_seconds(self) -> float:
        """The seconds of computing that its first output may take, beyond the usual."""
        return self.length * PROMPT_SECONDS_PER_TOKEN + self.has_grammar * GRAMMAR_SECONDS
