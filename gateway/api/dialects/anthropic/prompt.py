"""The fields that make a message's prompt, as a chat's. /count_tokens takes them too."""

import base64
import contextlib
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.api.core.chat.attachments import left_out, text_of_file
from gateway.api.core.chat.conversation import MAX_MESSAGES, Conversation
from gateway.api.core.chat.history import History, Parts, image
from gateway.api.core.chat.tools import MAX_TOOLS, Choice, Function, Tool, ToolChoice, ToolName
from gateway.api.core.sampling import Count
from shared.errors import ErrorCode, RequestError, invalid, unsupported

# When thinking is not shown, its block's signature carries it to the next turn.
SIGNATURE_START = "headrace:"

# Claude Code's first line differs between conversations, and would spoil the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_RECORD_ENDINGS = ("redacted_thinking", "_tool_use", "_tool_result", "_tool_listing", "fallback")


class Source(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None


class ClientTool(Struct):
    """One without a schema is Anthropic's own, which no other model knows."""

    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolReference(Struct):
    name: str | None = None
    definition: ClientTool | None = None


class ContentBlock(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    title: str | None = None
    context: str | None = None
    source: Source | str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | dict[str, Any] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: ToolReference | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ToolPolicy(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str = "disabled"
    display: str | None = None
    budget_tokens: Count | None = None

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesPrompt(Struct, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[ContentBlock] = ""
    tools: Annotated[list[ClientTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolPolicy = field(default_factory=ToolPolicy)
    thinking: Thinking = field(default_factory=Thinking)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = {}


def conversation_of(prompt: MessagesPrompt, takes_images: bool) -> Conversation:
    reader = _BlockReader(prompt.tools, takes_images)
    reader.read("system", prompt.system)
    for message in prompt.messages:
        reader.read(message.role, message.content)
    messages = reader.history.messages()
    last, policy, thinks = messages[-1], prompt.tool_choice, prompt.thinking.is_on
    return Conversation(
        messages=messages,
        tools=[
            Tool(function=Function(tool.name, tool.description, tool.input_schema, tool.strict))
            for tool in reader.tools.values()
            if tool.name and tool.input_schema is not None
            if tool.name not in reader.hidden_tools or tool.name == policy.name
        ],
        tool_choice=_choice(policy),
        parallel_tool_calls=not policy.disable_parallel_tool_use,
        continue_final_message=prompt.messages[-1].role == last.role == "assistant"
        and bool(last.content)
        and not last.tool_calls,
        reasoning_effort=prompt.output_config.effort if thinks else None,
        chat_template_kwargs={"enable_thinking": thinks, **prompt.chat_template_kwargs},
    )


def _choice(policy: ToolPolicy) -> Choice:
    if policy.type == "tool":
        return ToolChoice(function=Function(policy.name) if policy.name else None)
    return "required" if policy.type == "any" else policy.type


class _BlockReader:
    def __init__(self, tools: list[ClientTool], takes_images: bool) -> None:
        self.history = History(takes_images, "messages")
        self.tools = {tool.name: tool for tool in tools}
        # A deferred tool is offered once the conversation has asked for it.
        self.hidden_tools = {tool.name for tool in tools if tool.defer_loading}

    def read(self, role: str, content: str | list[ContentBlock]) -> None:
        history = self.history
        for block in [ContentBlock("text", content)] if isinstance(content, str) else content:
            if block.type == "tool_use":
                history.call(_needed(block, "id"), _needed(block, "name"), block.input or {})
            elif block.type == "tool_result":
                label: Parts = ["The tool failed."] if block.is_error else []
                history.result(_needed(block, "tool_use_id"), label + self._result(block.content))
            elif block.type == "thinking":
                history.reason(block.thinking or _thinking_in(block.signature or ""))
            elif role != "system":
                history.say(role, self._parts_of(block) if block.text != "" else [])
            elif block.type != "text":
                history.instruct(self._parts_of(block))
            elif text := _BILLING_LINE.sub("", _needed(block, "text")):
                history.instruct([text])

    def _result(self, content: str | list[ContentBlock] | dict[str, Any] | None) -> Parts:
        if not isinstance(content, list):
            return self._parts(content)
        parts: Parts = []
        for block in content:
            try:
                parts += self._parts_of(block)
            except RequestError as error:
                if error.failure.code != ErrorCode.UNSUPPORTED_OPTION:
                    raise
                parts.append(left_out(block.type[:80]))
        return parts

    def _parts(self, content: str | list[ContentBlock] | dict[str, Any] | None) -> Parts:
        if isinstance(content, dict):
            raise invalid("messages", "A `content` in `messages` must be text or a list of blocks.")
        if isinstance(content, list):
            return [part for block in content for part in self._parts_of(block)]
        return [content] if content else []

    def _leaves(self, content: str | list[ContentBlock] | dict[str, Any] | None) -> Parts:
        if isinstance(content, list) and any(b.type not in ("text", "image") for b in content):
            message = "A document or search result in `messages` can hold only text and images."
            raise invalid("messages", message)
        return self._parts(content)

    def _parts_of(self, block: ContentBlock) -> Parts:
        match block.type, block.source:
            case "text", _:
                return [_needed(block, "text")]
            case "image", Source(type="base64", data=str(data)):
                return [image(f"data:;base64,{data}")]
            case "image", Source(type="url", url=str(url)):
                return [image(url)]
            case "document", Source(type="text" | "content") as source:
                about = self._parts(block.title) + self._parts(block.context)
                return about + self._leaves(source.data or source.content)
            case "document", Source(type="base64") as source if text := text_of_file(
                block.title, source.data
            ):
                return [*self._parts(block.context), text]
            case "compaction", _:
                return self._parts(block.content)
            case "search_result", str(source):
                return [f"{block.title or ''} ({source})", *self._leaves(block.content)]
            case "tool_reference", _:
                self.hidden_tools.discard(name := _needed(block, "tool_name"))
                return [f"The tool {name} can now be called."]
            case "tool_addition", _:
                if tool := _needed(block, "tool").definition:
                    self.tools[tool.name] = tool
                self.hidden_tools.discard((tool or _needed(block, "tool")).name)
                return []
            case "tool_removal", _:
                self.hidden_tools.add(_needed(block, "tool").name)
                return []
        # What happened on Anthropic's servers, in a conversation that began there.
        if block.type.endswith(_RECORD_ENDINGS):
            return []
        what = f"{block.type[:80]!r} blocks"
        if isinstance(block.source, Source):
            what += f" with a {block.source.type[:80]!r} source"
        raise unsupported("messages", f"{what} in `messages` are not supported.")


def signature_for(thinking: str) -> str:
    return SIGNATURE_START + base64.b64encode(thinking.encode()).decode()


def _thinking_in(signature: str) -> str:
    if signature.startswith(SIGNATURE_START):
        with contextlib.suppress(ValueError):
            return base64.b64decode(signature.removeprefix(SIGNATURE_START)).decode()
    return ""


def _needed(block: ContentBlock, name: str) -> Any:
    if (value := getattr(block, name)) is None:
        raise invalid("messages", f"A {block.type} block in `messages` has no `{name}`.")
    return value
