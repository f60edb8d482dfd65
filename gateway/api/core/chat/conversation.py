"""The fields that make a chat's prompt. /tokenize takes them too."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.api.core.body import document
from gateway.api.core.chat.attachments import left_out, load_images, text_of_file
from gateway.api.core.chat.tools import Choice, Tools, tool_use
from gateway.config.schema import ChatConfig
from gateway.models.served_model import ServedModel
from shared.calls import forcing_grammar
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
_UNREADABLE = {"file": "file", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}


class ImageUrl(Struct):
    url: str


class FileContent(Struct):
    filename: str | None = None
    file_data: str | None = None


class ContentPart(Struct):
    type: str = ""  # vLLM's clients may leave it out
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    name: str | None = None  # of a tool that is referred to
    file: FileContent | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class CalledCustomTool(Struct):
    name: str
    input: str


class ToolCall(Struct):
    function: CalledFunction | None = None
    id: str | None = None
    custom: CalledCustomTool | None = None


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


async def chat_prompt(
    body: Conversation, served: ServedModel, model: str, field: str = "messages"
) -> ChatPrompt:
    """`field` is where the client's request has the messages."""
    config, engine = served.config.chat, served.dispatcher.require_engine()
    if body.chat_template and not config.trust_request_chat_template:
        message = "`chat_template` needs a server started with --trust-request-chat-template."
        raise unsupported("chat_template", message)
    profile = served.config.profiles.for_name(model)
    template = body.chat_template or profile.chat_template or config.chat_template
    if not template and "chat" not in engine.tasks:
        raise unsupported(
            field,
            f"This model has no chat template for `{field}`. Send plain text, as to "
            "/v1/completions, or start the server with --chat-template.",
        )
    if body.continue_final_message and body.add_generation_prompt:
        message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
        raise invalid("continue_final_message", message)
    tools = tool_use(body.tools, body.tool_choice, body.parallel_tool_calls)
    if tools and tools.mode == "none" and config.exclude_tools_when_tool_choice_none:
        tools = None
    if sum(len(_parts(message)) for message in body.messages) > MAX_PARTS:
        raise invalid(field, f"`{field}` may have at most {MAX_PARTS} parts in all.")
    for result in body.messages:
        if result.role in ("tool", "function") and isinstance(result.content, list):
            result.content = [_in_result(part, served.takes_images) for part in result.content]
    urls = [_url(part) for message in body.messages for part in _parts(message) if _is_image(part)]
    if urls and not served.takes_images:
        message = f"This model on the {engine.engine} engine takes no images in `{field}`."
        raise unsupported(field, message)
    images = iter(await load_images(urls, config.allowed_media_domains, field) if urls else ())
    return ChatPrompt(
        [_message(message, images, field) for message in body.messages],
        tools,
        template,
        _variables(body, config),
        add_generation_prompt=body.add_generation_prompt is not False
        and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
        field=field,
    )


def _variables(body: Conversation, config: ChatConfig) -> str:
    field = "chat_template_kwargs"
    if reserved := _RESERVED_VARIABLES & body.chat_template_kwargs.keys():
        raise invalid(field, f"`{field}` may not set {min(reserved)!r}.")
    variables = dict(config.default_chat_template_kwargs)
    if body.documents is not None:
        variables["documents"] = body.documents
    if effort := body.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables |= body.chat_template_kwargs
    return document(field, variables) if variables else "{}"


def _message(message: ChatMessage, images: Iterator[Image], field: str) -> Message:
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
        [_past_call(call, field) for call in calls],
        message.tool_call_id,
    )


def _parts(message: ChatMessage) -> list[ContentPart | str]:
    if isinstance(message.content, list):
        return message.content or [""]
    return [message.content or message.refusal or ""]


def _is_image(part: ContentPart | str) -> bool:
    if isinstance(part, str):
        return False
    return part.type in ("image_url", "input_image") or not (part.type or part.image_url is None)


def _in_result(part: ContentPart | str, takes_images: bool) -> ContentPart | str:
    if _is_image(part):
        return part if takes_images else left_out("image")
    if isinstance(part, ContentPart) and part.type in _UNREADABLE and _readable(part) is None:
        return left_out(_UNREADABLE[part.type])
    return part


def _url(part: Any) -> str:
    if part.image_url is None:
        raise invalid("messages", "An image part in `messages` has no `image_url`.")
    return str(getattr(part.image_url, "url", part.image_url))


def _text(part: ContentPart | str) -> str:
    if isinstance(part, str):
        return part
    if (text := _readable(part)) is not None:
        return text
    if part.type == "file":
        raise unsupported("messages", "A file in `messages` must be UTF-8 text, as `file_data`.")
    if part.type in ("", "text", "input_text", "output_text", "refusal", "thinking"):
        raise invalid("messages", f"A {part.type or 'text'} part in `messages` has no text.")
    raise unsupported("messages", f"{part.type[:80]!r} parts in `messages` are not supported.")


def _readable(part: ContentPart) -> str | None:
    match part.type:
        case "" | "text" | "input_text" | "output_text":
            return part.text
        case "refusal":
            return part.refusal
        case "thinking":
            return part.thinking
        case "tool_reference" if part.name:
            return f"The tool {part.name} can now be called."
        case "file" if part.file:
            return text_of_file(part.file.filename, part.file.file_data)
    return None


def _past_call(call: ToolCall, field: str) -> PastCall:
    function = call.function
    if call.custom:
        function = CalledFunction(call.custom.name, {"input": call.custom.input})
    if function is None:
        raise invalid("messages", "A tool call in `messages` has no `function`.")
    arguments = function.arguments or ""
    if isinstance(arguments, dict):
        arguments = document(field, arguments)
    return PastCall(call.id or "", function.name, arguments)


def add_chat_options(
    options: dict[str, Any], prompt: ChatPrompt, served: ServedModel, model: str
) -> None:
    """Those that follow from the model's profile and the chat's tools."""
    if stops := served.config.profiles.for_name(model).stop:
        options["stop"] = [*options.get("stop", ()), *stops]
    # A forced call has no content, so a format for the content has nothing to hold.
    if prompt.tools and (grammar := forcing_grammar(prompt.tools)):
        options["grammar"] = grammar
