"""The tokens of one request, as its client is told of them."""

from typing import NamedTuple


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reasoning_tokens: int = 0
