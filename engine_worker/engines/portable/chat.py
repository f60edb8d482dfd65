"""Renders a chat with a Jinja template, as vLLM would."""

import functools
import re
from typing import Any, NoReturn

from engine_worker.processing.conversation import plain_message, template_variables
from shared.errors import ErrorCode, RequestError, invalid
from shared.prompts import ChatPrompt, Image


class ChatRenderer:
    def __init__(self, tokenizer: Any, content_format: str) -> None:
        self._tokenizer = tokenizer
        self._content_format = content_format
        self._takes_strings = functools.lru_cache(64)(self._probe_for_strings)

    def render(self, chat: ChatPrompt, salt: object = None) -> str:
        messages = [plain_message(message, _refuse_image) for message in chat.messages]
        variables = template_variables(chat)
        try:
            template = chat.template or self._tokenizer.get_chat_template(None, variables["tools"])
            if not re.search("""['"]developer['"]""", template):
                messages = _without_developer(messages)
            if self._takes_strings(template):
                for message in messages:
                    message["content"] = _text(message)
            return self._apply(template, messages, **variables)
        except Exception as error:  # a template is a program, and the messages are its input
            text = f"The chat template refused `{chat.field}`: {error}"
            raise invalid(chat.field, text) from error

    def _probe_for_strings(self, template: str) -> bool:
        """A template that loops over a content's parts finds none in a string."""
        if self._content_format != "auto":
            return self._content_format == "string"
        message = {"role": "user", "content": "a probe"}
        try:
            return message["content"] in self._apply(template, [message], tokenize=False)
        except Exception:  # it may want other roles or variables; most templates take strings
            return True

    def _apply(self, template: str, messages: list[dict[str, Any]], **variables: Any) -> str:
        return str(
            self._tokenizer.apply_chat_template(messages, chat_template=template, **variables)
        )


def _without_developer(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """All instructions become one system message at the start, which any template allows."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    roles = ("system", "developer")
    text = "\n\n".join(filter(None, (_text(m) for m in messages if m["role"] in roles)))
    system = {"role": "system", "content": [{"type": "text", "text": text}]}
    return [system, *(message for message in messages if message["role"] not in roles)]


def _text(message: dict[str, Any]) -> str:
    return "\n".join(part["text"] for part in message["content"])


def _refuse_image(image: Image) -> NoReturn:
    raise RequestError(ErrorCode.UNSUPPORTED_OPTION, "The portable engine takes no images.")
