"""Grammars for an answer whose calls are in the model's own format."""

import json
from collections.abc import Iterable

from engine_worker.processing.grammars.compiler import nested
from engine_worker.processing.grammars.schemas import enforceable
from engine_worker.processing.parsing import hermes, think
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.calls import call_grammar
from shared.prompts import ToolUse
from shared.sampling import Grammar

_ANY_TEXT = r"/(.|\n)*/"
_SPACE = r"/[ \n]{1,4}/"


def hermes_grammar(tools: ToolUse, content: Grammar | None, tokenizer: Tokenizer) -> Grammar:
    """Calls that keep to their schemas.

    Unless they are forced, any text may stand beside them, or in their place the `content`.
    """
    opening, closing = (_literal(tag, tokenizer) for tag in (hermes.OPEN, hermes.CLOSE))
    call = enforceable(call_grammar(tools))
    rules = [f"call: {_SPACE}? @call {_SPACE}? {closing}"]
    if tools.is_forced:
        more = f" ({_SPACE}? {opening} call)*" if tools.parallel and not tools.name else ""
        rules.append(f"start: {_SPACE}? {opening} call{more}")
        return nested(call, "\n".join(rules).replace("@call", "@inner"))
    if content:
        rules.append(f"start: @inner | {opening} call ({_SPACE}? {opening} call)*")
        return nested(content, "\n".join(rules), call=call)
    # The parser reads text, so a tag counts however the model spells it.
    openings = ["spelled", *([f"TEXT {opening}"] if opening.startswith("<[") else [])]
    others = [f"TEXT {_literal(tag, tokenizer)}" for tag in (think.OPEN, think.CLOSE)]
    parts = [f"{start} call" for start in openings] + [o for o in others if "<[" in o]
    rules += [
        f"start: ({' | '.join(parts)})* TEXT",
        f"spelled[lazy]: TEXT {json.dumps(hermes.OPEN)}",
        f"TEXT: {_ANY_TEXT}",
    ]
    return nested(call, "\n".join(rules).replace("@call", "@inner"))


def content_or_calls(content: Grammar, openings: Iterable[str], tokenizer: Tokenizer) -> Grammar:
    """After one of the `openings` of a call, the model is free."""
    starts = " | ".join(_literal(opening, tokenizer) for opening in sorted(openings))
    rules = f"start: @inner | {_SPACE}? ({starts}) rest\n{rest_rule(tokenizer)}"
    return nested(content, rules)


def rest_rule(tokenizer: Tokenizer) -> str:
    """`rest` is anything at all. No pattern of text matches a special token."""
    ids = ",".join(map(str, _special_ids(tokenizer, tokenizer.control_tokens.ids.values())))
    ids = ids or ",".join(map(str, sorted(tokenizer.special_ids)))
    return f"rest: REST (<[{ids}]> REST)*\nREST: {_ANY_TEXT}"


def _special_ids(tokenizer: Tokenizer, ids: Iterable[int]) -> list[int]:
    assert tokenizer.grammar_tokenizer
    return sorted(filter(tokenizer.grammar_tokenizer.is_special_token, ids))


def _literal(text: str, tokenizer: Tokenizer) -> str:
    """In Lark, with each special token by its id."""
    if text in tokenizer.special_tokens:
        return f"<[{tokenizer.special_tokens[text]}]>"
    words = []
    for place, part in enumerate(tokenizer.control_tokens.pattern.split(text)):
        special = place % 2 and _special_ids(tokenizer, [tokenizer.control_tokens.ids[part]])
        words += [f"<{special}>" if special else json.dumps(part, ensure_ascii=False)] * bool(part)
    return " ".join(words)
