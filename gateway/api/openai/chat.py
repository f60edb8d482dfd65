"""POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.requests import Request

from gateway.api.body import convert, read_fields
from gateway.api.openai.encoder import ChoiceEncoder
from gateway.api.openai.request import GenerationRequest, refuse_unbuilt
from gateway.api.reply import Reply
from gateway.api.service import Service
from shared.errors import invalid, unsupported
from shared.prompts import ChatPrompt, Message


class ContentPart(Struct):
    type: str
    text: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]


class ChatEncoder(ChoiceEncoder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def chunk_choice(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self.chunk(index, role) for index in range(self._generation.size))


async def create_chat_completion(service: Service, request: Request) -> Reply:
    fields = await read_fields(request)
    refuse_unbuilt(fields, logprobs=(False,))
    body = convert(fields, ChatRequest)
    model = service.resolve(body.model)
    if "chat" not in service.dispatcher.require_engine().tasks:
        raise unsupported("messages", "This model has no chat template. Use /v1/completions.")
    generation = body.generation(service, [ChatPrompt([_message(m) for m in body.messages])])
    return Reply(
        generation, ChatEncoder(generation, model, body.include_usage), streamed=body.stream
    )


def _message(message: ChatMessage) -> Message:
    if message.tool_calls:
        raise unsupported("messages", "`tool_calls` in `messages` are not supported.")
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid("messages", f"A {message.role} message in `messages` has no `content`.")
    if isinstance(content, list):
        content = "\n".join(map(_text, content))
    return Message(message.role, content or "", message.name)


def _text(part: ContentPart) -> str:
    if part.type != "text":
        raise unsupported("messages", f"{part.type[:80]!r} parts in `messages` are not supported.")
    if part.text is None:
        raise invalid("messages", "A text part in `messages` has no `text`.")
    return part.text
