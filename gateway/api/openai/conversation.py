"""The fields that make a chat's prompt. /tokenize takes them too."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.api.body import document
from gateway.api.images import load_images
from gateway.api.openai.tools import Choice, Tools, tool_use
from gateway.api.service import Service
from gateway.settings import ChatSettings
from shared.errors import invalid, unsupported
from shared.prompts import ChatPrompt, Image, Message, PastCall

MAX_MESSAGES = 20_000
MAX_PARTS = 50_000

# As variables, these would steer the code that runs the template, or replace the template.
_RESERVED_VARIABLES = frozenset(
    {"chat_template", "conversation", "conversations", "messages", "tools", "tokenize", "tokenizer"}
    | {"return_dict", "return_tensors", "return_assistant_tokens_mask", "model_config", "self"}
    | {"add_generation_prompt", "continue_final_message"}  # these are fields of the request
)


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    # Beside OpenAI's roles, some templates have their own.
    role: Annotated[str, Meta(min_length=1, max_length=64)]
    content: str | list[ContentPart | str] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


class Conversation(Struct, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Tools = []
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: Annotated[str, Meta(max_length=200_000)] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None


async def chat_prompt(body: Conversation, service: Service, model: str) -> ChatPrompt:
    settings, engine = service.settings.chat, service.dispatcher.require_engine()
    if body.chat_template and not settings.trust_request_template:
        message = "`chat_template` needs a server started with --trust-request-chat-template."
        raise unsupported("chat_template", message)
    profile = settings.profiles.for_name(model)
    template = body.chat_template or profile.chat_template or settings.template
    if not template and "chat" not in engine.tasks:
        raise unsupported(
            "messages",
            "This model has no chat template for `messages`. Send plain text, as to "
            "/v1/completions, or start the server with --chat-template.",
        )
    if body.continue_final_message and body.add_generation_prompt:
        message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
        raise invalid("continue_final_message", message)
    tools = tool_use(body.tools, body.tool_choice, body.parallel_tool_calls)
    if tools and tools.mode == "none" and settings.exclude_tools_when_tool_choice_none:
        tools = None
    if sum(len(_parts(message)) for message in body.messages) > MAX_PARTS:
        raise invalid("messages", f"`messages` may have at most {MAX_PARTS} parts in all.")
    urls = [_url(part) for message in body.messages for part in _parts(message) if _is_image(part)]
    if urls and "images" not in engine.options:
        message = f"This model on the {engine.engine} engine takes no `image_url` in `messages`."
        raise unsupported("messages", message)
    images = iter(await load_images(urls, settings.media_domains) if urls else ())
    return ChatPrompt(
        [_message(message, images) for message in body.messages],
        tools,
        template,
        _variables(body, settings),
        add_generation_prompt=body.add_generation_prompt is not False
        and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
    )


def _variables(body: Conversation, settings: ChatSettings) -> str:
    field = "chat_template_kwargs"
    if reserved := _RESERVED_VARIABLES & body.chat_template_kwargs.keys():
        raise invalid(field, f"`{field}` may not set {min(reserved)!r}.")
    variables = dict(settings.template_kwargs)
    if body.documents is not None:
        variables["documents"] = body.documents
    if effort := body.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables |= body.chat_template_kwargs
    return document(field, variables) if variables else "{}"


def _message(message: ChatMessage, images: Iterator[Image]) -> Message:
    if message.content is None and message.role in ("system", "developer", "user"):
        raise invalid("messages", f"A {message.role} message in `messages` has no `content`.")
    calls = message.tool_calls or (
        [ToolCall(message.function_call)] if message.function_call else []
    )
    return Message(
        "tool" if message.role == "function" else message.role,
        [next(images) if _is_image(part) else _text(part) for part in _parts(message)],
        message.name,
        message.reasoning or message.reasoning_content,
        [PastCall(call.id or "", call.function.name, _arguments(call.function)) for call in calls],
        message.tool_call_id,
    )


def _parts(message: ChatMessage) -> list[ContentPart | str]:
    if isinstance(message.content, list):
        return message.content or [""]
    return [message.content or message.refusal or ""]


def _is_image(part: ContentPart | str) -> bool:
    return isinstance(part, ContentPart) and part.type == "image_url"


def _url(part: Any) -> str:
    if part.image_url is None:
        raise invalid("messages", "An image part in `messages` has no `image_url`.")
    return str(getattr(part.image_url, "url", part.image_url))


def _text(part: ContentPart | str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise unsupported("messages", f"{part.type[:80]!r} parts in `messages` are not supported.")
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise invalid("messages", f"A {part.type} part in `messages` has no text.")
    return text


def _arguments(function: CalledFunction) -> str:
    if isinstance(function.arguments, dict):
        return document("messages", function.arguments)
    return function.arguments or ""
