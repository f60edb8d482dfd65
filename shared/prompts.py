"""A prompt as the client gave it, before a worker turns it into token ids."""

from msgspec import Struct


class Message(Struct, omit_defaults=True):
    role: str
    content: str
    name: str | None = None


class ChatPrompt(Struct, tag="chat"):
    messages: list[Message]


class TextPrompt(Struct, tag="text"):
    text: str


class TokenPrompt(Struct, tag="tokens"):
    ids: list[int]


Prompt = ChatPrompt | TextPrompt | TokenPrompt
