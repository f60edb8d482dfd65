"""The body of POST /v1/responses."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.api.openai.conversation import MAX_PARTS
from gateway.api.openai.request import Metadata, Phrase
from gateway.api.openai.structured import JsonSchema, ResponseFormat
from gateway.api.responses.items import Item
from gateway.api.responses.tools import ResponseTool, ResponseToolChoice
from gateway.api.turn.order import TurnRequest
from shared.errors import unsupported

# Each with the values that ask for nothing.
NOT_BUILT: dict[str, tuple[Any, ...]] = {
    "conversation": (),
    "prompt": (),
    "context_management": ([],),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
}
_LOGPROBS = "message.output_text.logprobs"


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: Phrase | None = None


class ResponseRequest(TurnRequest, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_PARTS)] = []
    instructions: str | None = None
    previous_response_id: Phrase | None = None
    tools: list[ResponseTool] = []
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    store: bool = True
    background: bool = False
    metadata: Metadata = {}
    include: list[str] = []
    chat_template_kwargs: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        if form := self.text.format:
            self.response_format = ResponseFormat(form.type, JsonSchema(form.schema, form.strict))
        if _LOGPROBS in self.include:
            message = f"`include` has {_LOGPROBS}. For logprobs, use /v1/chat/completions."
            raise unsupported("include", message)

    @property
    def is_read_as_it_grows(self) -> bool:
        return self.stream or self.background
