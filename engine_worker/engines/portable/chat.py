"""Renders a chat with the tokenizer's template."""

import re
from typing import Any

import jinja2
import msgspec

from shared.errors import invalid
from shared.prompts import ChatPrompt


class ChatRenderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._knows_developer = bool(
            re.search("""['"]developer['"]""", str(tokenizer.chat_template))
        )

    def render(self, chat: ChatPrompt) -> str:
        messages = msgspec.to_builtins(chat.messages)
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise invalid("messages", f"The chat template refused `messages`: {error}") from error
        return text
