"""A prompt as the client gave it, before a worker turns it into token ids.

Free-form JSON travels as text, because msgpack cannot hold every JSON number.
"""

from typing import Literal

from msgspec import Struct


class Image(Struct):
    data: bytes  # the file, as it was sent or fetched


class Audio(Struct):
    """Embeddings that a client made of some audio: one row for each frame."""

    data: bytes  # float32
    width: int


class PastCall(Struct):
    id: str
    name: str
    arguments: str


class Message(Struct, omit_defaults=True):
    role: str
    content: list[str | Image]
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] = []
    tool_call_id: str | None = None


class ToolUse(Struct, frozen=True, omit_defaults=True):
    """The tools that a chat offers, and how its answer is read for calls."""

    definitions: str  # OpenAI's list of tools
    mode: Literal["none", "auto", "required", "named"]
    name: str | None = None  # in the named mode
    parallel: bool = True
    has_strict: bool = False  # or a tool has a pattern
    # Each custom tool's name, with its grammar as a regex.
    input_patterns: tuple[tuple[str, str], ...] = ()

    @property
    def is_forced(self) -> bool:
        return self.mode in ("required", "named")


class ChatPrompt(Struct, tag="chat", omit_defaults=True):
    messages: list[Message]
    tools: ToolUse | None = None
    template: str | None = None  # in place of the model's own
    template_kwargs: str = "{}"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # a template writes its own
    field: str = "messages"  # where the request has it, for error messages

    @property
    def size(self) -> int:
        """About how many characters its prompt will have, without any images."""
        size = len(self.template_kwargs) + (len(self.tools.definitions) if self.tools else 0)
        for message in self.messages:
            size += 10 + len(message.reasoning or "")
            for call in message.tool_calls:
                size += 10 + len(call.arguments)
            for part in message.content:
                size += 1 + len(part) if isinstance(part, str) else 0
        return size

    @property
    def images(self) -> list[Image]:
        return [part for m in self.messages for part in m.content if isinstance(part, Image)]


class TextPrompt(Struct, tag="text", omit_defaults=True):
    text: str
    add_special_tokens: bool = True
    images: list[Image] = []  # the text has their markers


class TokenPrompt(Struct, tag="tokens", omit_defaults=True):
    ids: list[int]
    audio: Audio | None = None  # the ids have its marker
    add_special_tokens: bool | None = None  # for a pooling model, if the client has said


class Passages(Struct, tag="passages"):
    """What is scored: a query, a document, or both as a pair."""

    texts: list[str]
    limits: list[int]  # the most tokens to keep of each, or 0 for all
    side: Literal["query", "document"] | None = None  # of a text that is embedded alone


Prompt = ChatPrompt | TextPrompt | TokenPrompt | Passages
