"""A chat in the plain form that templates and vLLM's renderer take."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from shared.prompts import ChatPrompt, Image, Message, PastCall


def plain_message(message: Message, image_part: Callable[[Image], Any]) -> dict[str, Any]:
    """Its content is a list of parts, and a call's arguments are an object."""
    plain: dict[str, Any] = {
        "role": message.role,
        "content": [
            {"type": "text", "text": part} if isinstance(part, str) else image_part(part)
            for part in message.content
        ],
    }
    if message.name is not None:
        plain["name"] = message.name
    if message.reasoning is not None:  # templates look for it under either name
        plain["reasoning"] = plain["reasoning_content"] = message.reasoning
    if message.tool_calls:
        plain["tool_calls"] = [_plain_call(call) for call in message.tool_calls]
    if message.tool_call_id is not None:
        plain["tool_call_id"] = message.tool_call_id
    return plain


def template_variables(chat: ChatPrompt) -> dict[str, Any]:
    return {
        **json.loads(chat.template_kwargs),
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message,
        "tools": json.loads(chat.tools.definitions) if chat.tools else None,
        "tokenize": False,
    }


def _plain_call(call: PastCall) -> dict[str, Any]:
    # Arguments that were cut off must not end a conversation, and templates need an object.
    try:
        arguments = msgspec.json.decode(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        arguments = None
    function = {"name": call.name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": call.id, "type": "function", "function": function}
