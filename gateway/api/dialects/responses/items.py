"""The items of `input`, and the conversation that they make."""

from typing import Any, Literal

from msgspec import Struct

from gateway.api.core.chat.attachments import left_out, text_of_file
from gateway.api.core.chat.conversation import ChatMessage
from gateway.api.core.chat.history import History, Parts, image
from gateway.api.core.sampling import Phrase
from gateway.api.dialects.responses.tools import ResponseTool, ToolChanges, flat_name
from shared.errors import invalid, unsupported

_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
# What tools that are never offered here did, in a conversation that began on another server.
_RECORD_ENDINGS = (
    "_call",
    "_output",
    "_list_tools",
    "_approval_request",
    "_approval_response",
    "program",
    "reasoning_deadline",
)
_UNREADABLE = {"input_file": "file", "input_audio": "audio", "input_image": "image"}


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: Phrase | None = None


class ItemPart(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    filename: str | None = None
    file_data: str | None = None


class Item(Struct, omit_defaults=True):
    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[ItemPart] | dict[str, Any] | None = None
    tools: list[ResponseTool] | ToolChanges | None = None
    reasoning: ReasoningOptions | str | None = None
    text: TextOptions | str | None = None
    current_time: str | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is self.role is None and bool(self.id))


def without_hosted_fields(item: Any) -> Any:
    """Those of hosted tools' items have shapes of their own, and are never read."""
    kind = item.get("type") if isinstance(item, dict) else None
    if kind == "tool_search_output":  # the tools that it found can be called from then on
        return {"type": "additional_tools", "tools": item.get("tools")}
    return {"type": kind} if isinstance(kind, str) and _is_hosted(kind) else item


def _is_hosted(kind: str) -> bool:
    return kind.endswith(_RECORD_ENDINGS) and not kind.startswith(("function_", "custom_tool_"))


def messages_of(
    instructions: str | None, items: list[Item], takes_images: bool
) -> list[ChatMessage]:
    history = History(takes_images, "input")
    history.instruct(_parts(instructions))
    for item in items:
        match kind := item.type or "message":
            case "message" if item.role in ("system", "developer"):
                history.instruct(_parts(_needed(item, "content")))
            case "message":
                history.say(_needed(item, "role"), _parts(_needed(item, "content")))
            case "reasoning":
                texts = _parts(item.content or item.summary)
                history.reason("\n".join(text for text in texts if isinstance(text, str)))
            case "function_call":
                history.call(_needed(item, "call_id"), _name(item), item.arguments or "")
            case "custom_tool_call":
                history.call(_needed(item, "call_id"), _name(item), {"input": item.input or ""})
            case "function_call_output" | "custom_tool_call_output":
                history.result(_needed(item, "call_id"), _parts(_needed(item, "output"), True))
            case "current_time_reminder":
                history.instruct([f"The time is now {_needed(item, 'current_time')}."])
            case "additional_tools" | "configuration_update":
                pass  # these change the request
            case _ if not _is_hosted(kind):
                raise unsupported("input", f"{kind[:80]!r} items in `input` are not supported.")
    return history.messages()


def _parts(content: str | list[ItemPart] | dict[str, Any] | None, is_result: bool = False) -> Parts:
    if isinstance(content, dict):
        raise invalid("input", "A tool's output in `input` must be text or a list of parts.")
    if not isinstance(content, list):
        return [content] if content else []
    parts: Parts = []
    for part in content:
        if text := text_of_file(part.filename, part.file_data):
            parts.append(text)
        elif is_result and part.type in _UNREADABLE and not part.image_url:
            parts.append(left_out(_UNREADABLE[part.type]))
        elif part.type == "input_file":
            raise unsupported("input", "A file in `input` must be UTF-8 text, as `file_data`.")
        elif part.type == "input_image":
            parts.append(image(_needed(part, "image_url")))
        elif part.type in (*_TEXTS, "refusal"):
            parts.append(_needed(part, "refusal" if part.type == "refusal" else "text"))
        else:
            raise unsupported("input", f"{part.type[:80]!r} parts in `input` are not supported.")
    return parts


def _name(call: Item) -> str:
    return flat_name(call.namespace, _needed(call, "name"))


def _needed(holder: Item | ItemPart, name: str) -> Any:
    if (value := getattr(holder, name)) is None:
        raise invalid("input", f"In `input`, one {holder.type or 'message'} has no `{name}`.")
    return value
