"""Compiles grammars with llguidance, so that one that cannot work is refused before it runs."""

import functools
import json

from llguidance import LLMatcher, LLTokenizer, grammar_from

from shared.errors import invalid, unsupported
from shared.sampling import Grammar

CACHED_GRAMMARS = 32


class GrammarCompiler:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: Grammar) -> LLMatcher:
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, _serialized(grammar), log_level=0)
        # Some faults show only when a token is chosen, so go as far as the first real choice.
        trial = matcher.deep_copy()
        trial.consume_tokens(trial.compute_ff_tokens())
        trial.compute_bitmask()
        if trial.is_error():
            raise _cannot_compile(grammar, trial.get_error())
        return matcher


def source_for_guidance(grammar: Grammar) -> str:
    """A schema carries llguidance's options inside it, so that they reach vLLM's copy too."""
    if grammar.kind != "json":
        return grammar.source
    options = {
        # One line, as free white space lets a model fill its whole budget with it.
        "whitespace_flexible": False,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "coerce_one_of": True,
        "lenient": grammar.lenient,
    }
    return json.dumps({**json.loads(grammar.source), "x-guidance": options})


def nested(inner: Grammar, outer: str) -> Grammar:
    """`outer` is in Lark, and has `@inner` where the other goes."""
    first, *rest = json.loads(_serialized(inner))["grammars"]
    grammars = [{"lark_grammar": outer}, {**first, "name": "inner"}, *rest]
    return Grammar("llguidance", json.dumps({"grammars": grammars}), inner.field)


def _serialized(grammar: Grammar) -> str:
    if grammar.kind == "structural_tag":
        raise unsupported(grammar.field, f"A structural tag in `{grammar.field}` needs xgrammar.")
    try:
        return grammar_from(grammar.kind, source_for_guidance(grammar))
    except Exception as error:  # llguidance's GBNF reader raises plain exceptions
        raise _cannot_compile(grammar, str(error)) from error


def _cannot_compile(grammar: Grammar, reason: str) -> Exception:
    reason = reason.partition("<state>")[0].strip()  # what follows is llguidance's own debugging
    return invalid(grammar.field, f"`{grammar.field}` cannot be compiled: {reason[:500]}")
