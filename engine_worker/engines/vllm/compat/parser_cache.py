"""Keeps the part of a new parser that is the same for every request.

vLLM compiles a pattern for each special token whenever a parser is made. With Mistral's thousand,
that takes tenths of a second, in which no other answer advances.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

from vllm.parser.engine import streaming_parser_engine

from engine_worker.engines.vllm.compat.checks import require

SHAPES_KEPT = 16


@dataclass(frozen=True)
class _Arguments:
    key: tuple[Any, ...]
    values: tuple[Any, Any] = field(compare=False)


@functools.cache
def cache_special_token_patterns() -> None:
    require(streaming_parser_engine, "_build_drop_info")
    build = streaming_parser_engine._build_drop_info
    build_once = functools.lru_cache(SHAPES_KEPT)(lambda arguments: build(*arguments.values))

    def build_drop_info(config: Any, tokenizer: Any) -> Any:
        kept = {*config.token_id_terminals.values(), *config.preserve_tokens}
        terminals = tuple((each.name, each.pattern.pattern) for each in config.terminal_defs)
        key = id(tokenizer), frozenset(kept), terminals
        return build_once(_Arguments(key, (config, tokenizer)))

    streaming_parser_engine._build_drop_info = build_drop_info
