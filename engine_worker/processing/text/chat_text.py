"""Finds and rewrites every string of a chat that its client chose."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from shared.prompts import ChatPrompt, Message, PastCall

Rewrite = Callable[[str], str]


def texts_of(chat: ChatPrompt, trusted_variables: dict[str, Any]) -> set[str]:
    """All but the content of the assistant's messages."""
    texts = set()
    for message in chat.messages:
        if message.role != "assistant":
            texts.update([part for part in message.content if isinstance(part, str)])
        if not message.role.isidentifier():
            texts.add(message.role)
        texts.update(filter(None, (message.name, message.reasoning, message.tool_call_id)))
        for call in message.tool_calls:
            texts.update((call.id, call.name), _strings(_decoded(call.arguments)))
    if chat.tools:
        for tool in _decoded(chat.tools.definitions):
            texts.update(_strings(list(tool["function"].values())))
    if chat.template_kwargs != "{}":
        texts.update(_strings(list(_text_variables(chat, trusted_variables).values())))
    return texts


def answers_of(chat: ChatPrompt) -> list[str]:
    answers = [message for message in chat.messages if message.role == "assistant"]
    return [part for message in answers for part in message.content if isinstance(part, str)]


def rewritten(
    chat: ChatPrompt, trusted_variables: dict[str, Any], text: Rewrite, answer: Rewrite
) -> ChatPrompt:
    """`text` is for what `texts_of` gives, and `answer` for what `answers_of` does."""
    variables = _decoded(chat.template_kwargs)
    for name, value in _text_variables(chat, trusted_variables).items():
        variables[name] = _mapped(value, text)
    if tools := chat.tools:
        definitions = _decoded(tools.definitions)
        for tool in definitions:
            tool["function"] = {name: _mapped(v, text) for name, v in tool["function"].items()}
        tools = replace(tools, definitions=_encoded(definitions))
    messages = [_message(message, text, answer) for message in chat.messages]
    return replace(chat, messages=messages, tools=tools, template_kwargs=_encoded(variables))


def _message(message: Message, text: Rewrite, answer: Rewrite) -> Message:
    content = answer if message.role == "assistant" else text
    return Message(
        message.role if message.role.isidentifier() else text(message.role),
        [content(part) if isinstance(part, str) else part for part in message.content],
        _mapped(message.name, text),
        _mapped(message.reasoning, text),
        [
            PastCall(text(c.id), text(c.name), _encoded(_mapped(_decoded(c.arguments), text)))
            for c in message.tool_calls
        ],
        _mapped(message.tool_call_id, text),
    )


def _text_variables(chat: ChatPrompt, trusted: dict[str, Any]) -> dict[str, Any]:
    """A single word is a setting, such as "high", by which a template may choose its tokens."""
    return {
        name: value
        for name, value in _decoded(chat.template_kwargs).items()
        if value != trusted.get(name) and not (isinstance(value, str) and value.isidentifier())
    }


def _decoded(source: str) -> Any:
    """Arguments that are not JSON reach no template."""
    try:
        return msgspec.json.decode(source)
    except (msgspec.DecodeError, RecursionError):
        return {}


def _encoded(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _strings(value: Any) -> Iterator[str]:
    unseen = [value]
    while unseen:
        if isinstance(item := unseen.pop(), str):
            yield item
        elif isinstance(item, dict):
            yield from item
            unseen += item.values()
        elif isinstance(item, list):
            unseen += item


def _mapped(value: Any, text: Rewrite) -> Any:
    if isinstance(value, dict):
        return {text(key): _mapped(item, text) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, text) for item in value]
    return text(value) if isinstance(value, str) else value
