"""Compiles grammars with llguidance, so that one that cannot work is refused before it runs."""

import functools
import json

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from engine_worker.processing.grammars.schemas import for_llguidance
from shared.errors import invalid, unsupported
from shared.sampling import Grammar

CACHED_GRAMMARS = 32

# llguidance's own would end an answer at an object of 2,000 properties. A clock limits the time.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, step_lexer_fuel=2_000_000)


class GrammarCompiler:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: Grammar) -> LLMatcher:
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, _serialized(grammar), log_level=0, limits=_LIMITS)
        # Some faults show only when a token is chosen, so go as far as the first real choice.
        trial = matcher.deep_copy()
        # Finding forced text can take seconds. This does it with the GIL released, and keeps it.
        trial.compute_bitmask()
        trial.consume_tokens(trial.compute_ff_tokens())
        trial.compute_bitmask()
        if trial.is_error():
            raise _cannot_compile(grammar, trial.get_error())
        return matcher


def source_for_guidance(grammar: Grammar) -> str:
    if grammar.kind != "json":
        return grammar.source
    return for_llguidance(json.loads(grammar.source), grammar.whitespace)


def nested(inner: Grammar, outer: str, **others: Grammar) -> Grammar:
    """`outer` is in Lark. It has `@inner` where that goes, and each of the others by its name."""
    grammars = [{"lark_grammar": outer}]
    for name, grammar in {"inner": inner, **others}.items():
        first, *rest = json.loads(_serialized(grammar))["grammars"]
        if grammar.kind == "llguidance":  # it was nested before, so its part needs another name
            renamed = f"part{len(rest)}"
            first = {"lark_grammar": first["lark_grammar"].replace("@inner", f"@{renamed}")}
            rest[0]["name"] = renamed
        grammars += [{**first, "name": name}, *rest]
    return Grammar("llguidance", json.dumps({"grammars": grammars}), inner.field)


def _serialized(grammar: Grammar) -> str:
    if grammar.kind == "structural_tag":
        raise unsupported(grammar.field, f"A structural tag in `{grammar.field}` needs xgrammar.")
    try:
        return grammar_from(grammar.kind, source_for_guidance(grammar))
    except Exception as error:  # llguidance's GBNF reader raises plain exceptions
        raise _cannot_compile(grammar, str(error)) from error


def _cannot_compile(grammar: Grammar, reason: str) -> Exception:
    if reason.startswith("panic"):
        reason = "it is too large"
    reason = reason.partition("<state>")[0].strip()  # what follows is llguidance's own debugging
    return invalid(grammar.field, f"`{grammar.field}` cannot be compiled: {reason[:500]}")
