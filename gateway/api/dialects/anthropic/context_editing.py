"""`context_management`: clears old tool results and old thinking before the prompt is made."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gateway.api.core.sampling import Count
from gateway.api.dialects.anthropic.prompt import ContentBlock, InputMessage

CLEARED = "[This result was cleared to save room.]"
# Anthropic's default trigger would never be reached in a smaller context.
TRIGGER_TOKENS, TRIGGER_PART_OF_CONTEXT = 100_000, 0.75
KEPT_TOOL_USES, KEPT_THINKING_TURNS = 3, 1

Messages = list[InputMessage]
CountTokens = Callable[[Messages], Awaitable[int]]


class Amount(Struct):
    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: Count = 0


class Edit(Struct):
    """One of another type is passed over."""

    type: str
    trigger: Amount | None = None
    keep: Amount | Literal["all"] | None = None
    clear_at_least: Amount | None = None
    exclude_tools: list[str] | None = None
    clear_tool_inputs: bool | list[str] | None = None


class ContextManagement(Struct):
    edits: Annotated[list[Edit], Meta(max_length=8)] = []


class ContextEditing(Struct):
    context_management: ContextManagement = field(default_factory=ContextManagement)


async def apply_edits(
    edits: list[Edit], messages: Messages, count: CountTokens, context_tokens: int
) -> tuple[Messages, list[dict[str, Any]]]:
    """The messages that are left, and the API's report of each edit that changed them."""
    applied = []
    for edit in edits:
        if edit.type.startswith("clear_tool_uses_"):
            unit, (edited, cleared) = "tool_uses", _without_old_results(edit, messages)
        elif edit.type.startswith("clear_thinking_"):
            unit, (edited, cleared) = "thinking_turns", _without_old_thinking(edit, messages)
        else:
            continue
        if not cleared:
            continue
        tokens = await count(messages)
        if unit == "tool_uses" and not _is_triggered(edit, messages, tokens, context_tokens):
            continue
        saved = max(0, tokens - await count(edited))
        if not edit.clear_at_least or saved >= edit.clear_at_least.value:
            messages = edited
            report = {f"cleared_{unit}": cleared, "cleared_input_tokens": saved}
            applied.append({"type": edit.type, **report})
    return messages, applied


def _is_triggered(edit: Edit, messages: Messages, tokens: int, context_tokens: int) -> bool:
    if edit.trigger is None:
        return tokens > min(TRIGGER_TOKENS, TRIGGER_PART_OF_CONTEXT * context_tokens)
    reached = len(_tool_uses(messages)) if edit.trigger.type == "tool_uses" else tokens
    return reached > edit.trigger.value


def _without_old_results(edit: Edit, messages: Messages) -> tuple[Messages, int]:
    excluded = set(edit.exclude_tools or ())
    uses = [use for use in _tool_uses(messages) if use.name not in excluded]
    old = _all_but_kept(uses, edit, KEPT_TOOL_USES)
    listed = edit.clear_tool_inputs
    names = set(listed) if isinstance(listed, list) else {use.name for use in old if listed}
    ids = {use.id for use in old}

    def cleared(block: ContentBlock) -> ContentBlock:
        if block.type == "tool_result" and block.tool_use_id in ids:
            # A reference makes a deferred tool callable, which it must stay.
            parts = block.content if isinstance(block.content, list) else []
            references = [part for part in parts if part.type == "tool_reference"]
            return replace(block, content=[ContentBlock("text", CLEARED), *references])
        is_cleared_use = block.type == "tool_use" and block.id in ids and block.name in names
        return replace(block, input={}) if is_cleared_use else block

    return [InputMessage(m.role, list(map(cleared, _blocks(m)))) for m in messages], len(old)


def _without_old_thinking(edit: Edit, messages: Messages) -> tuple[Messages, int]:
    places = [n for n, m in enumerate(messages) if any(b.type == "thinking" for b in _blocks(m))]
    edited, old = list(messages), _all_but_kept(places, edit, KEPT_THINKING_TURNS)
    for place in old:
        blocks = [block for block in _blocks(messages[place]) if block.type != "thinking"]
        edited[place] = InputMessage(messages[place].role, blocks)
    return edited, len(old)


def _all_but_kept(items: list[Any], edit: Edit, default: int) -> list[Any]:
    if isinstance(edit.keep, str) or (edit.keep and edit.keep.type == "all"):
        return []
    return items[: max(0, len(items) - (edit.keep.value if edit.keep else default))]


def _tool_uses(messages: Messages) -> list[ContentBlock]:
    return [block for message in messages for block in _blocks(message) if block.type == "tool_use"]


def _blocks(message: InputMessage) -> list[ContentBlock]:
    content = message.content
    return [ContentBlock("text", content)] if isinstance(content, str) else content
