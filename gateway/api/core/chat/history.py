"""Joins the pieces of a conversation into messages that any chat template takes."""

from typing import Any

from gateway.api.core.chat.attachments import left_out
from gateway.api.core.chat.conversation import (
    MAX_MESSAGES,
    CalledFunction,
    ChatMessage,
    ContentPart,
    ToolCall,
)
from shared.errors import invalid

# Text, or an image.
Parts = list[ContentPart | str]


def image(url: str) -> ContentPart:
    return ContentPart("image_url", image_url=url)


class History:
    """Many templates want one system message, first, and then roles that alternate."""

    def __init__(self, takes_images: bool, field: str) -> None:
        self._field = field
        self._takes_images = takes_images
        self._instructions: list[str] = []
        self._messages: list[ChatMessage] = []
        self._result_images: Parts = []
        self._thoughts: dict[int, list[str]] = {}  # by the place of their message

    def instruct(self, parts: Parts) -> None:
        """Later instructions stay in place as the user's, which also keeps the cached prefix."""
        if self._messages or not all(isinstance(part, str) for part in parts):
            self.say("user", parts)
        else:
            self._instructions += [part for part in parts if isinstance(part, str) and part]

    def say(self, role: str, parts: Parts) -> None:
        if parts:
            content = self._open(role).content
            assert isinstance(content, list)
            content += parts

    def reason(self, text: str) -> None:
        if text:
            self._open("assistant")
            self._thoughts.setdefault(len(self._messages) - 1, []).append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        message = self._open("assistant")
        message.tool_calls = message.tool_calls or []
        message.tool_calls.append(ToolCall(CalledFunction(name, arguments), call_id))

    def result(self, call_id: str, parts: Parts) -> None:
        """Templates look for images in the user's messages, so those follow the results."""
        if not self._takes_images:
            parts = [part if isinstance(part, str) else left_out("image") for part in parts]
        texts: Parts = [part for part in parts if isinstance(part, str)]
        self._messages.append(ChatMessage("tool", texts, tool_call_id=call_id))
        self._result_images += [part for part in parts if not isinstance(part, str)]

    def messages(self) -> list[ChatMessage]:
        self._show_result_images()
        if not self._messages and not self._instructions:
            raise invalid(self._field, f"`{self._field}` has nothing to answer.")
        if len(self._messages) >= MAX_MESSAGES:
            message = f"`{self._field}` must come to fewer than {MAX_MESSAGES} turns."
            raise invalid(self._field, message)
        for place, thoughts in self._thoughts.items():
            self._messages[place].reasoning = "\n".join(thoughts)
        if not self._instructions:
            return self._messages
        return [ChatMessage("system", "\n\n".join(self._instructions)), *self._messages]

    def _open(self, role: str) -> ChatMessage:
        self._show_result_images()
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(ChatMessage(role, []))
        return self._messages[-1]

    def _show_result_images(self) -> None:
        if self._result_images:
            self._messages.append(ChatMessage("user", self._result_images))
            self._result_images = []
