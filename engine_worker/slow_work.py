"""Tells which commands may take longer than a few milliseconds."""

from shared.prompts import Passages, Prompt, TextPrompt, TokenPrompt
from shared.wire import Ask, Detokenize, Prepare, Run

LONG_PROMPT_CHARS = 32_000
LONG_PROMPT_TOKENS = 8_000


def is_slow(command: Prepare | Run | Ask) -> bool:
    if isinstance(command, Run):
        plan = command.plan
        long_replay = len(command.delivered_ids) > LONG_PROMPT_TOKENS // 10
        return bool(plan.media or plan.sampling.grammar or long_replay)
    if isinstance(command, Prepare):
        tools = getattr(command.prompt, "tools", None)
        needs_grammar = command.sampling.grammar or (tools and tools.has_strict)
        return bool(needs_grammar) or _is_large(command.prompt)
    if isinstance(command.question, Detokenize):
        return len(command.question.ids) > LONG_PROMPT_TOKENS
    return _is_large(command.question.prompt)


def _is_large(prompt: Prompt) -> bool:
    if isinstance(prompt, TextPrompt):
        return bool(prompt.images) or len(prompt.text) > LONG_PROMPT_CHARS
    if isinstance(prompt, TokenPrompt):
        return bool(prompt.audio) or len(prompt.ids) > LONG_PROMPT_TOKENS
    if isinstance(prompt, Passages):
        return sum(map(len, prompt.texts)) > LONG_PROMPT_CHARS
    return prompt.size > LONG_PROMPT_CHARS or bool(prompt.images)
