"""The body of POST /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from gateway.api.core.chat.conversation import MAX_PARTS
from gateway.api.core.chat.turn import TurnRequest
from gateway.api.core.sampling import Count, Metadata, Phrase
from gateway.api.core.structured import JsonSchema, ResponseFormat
from gateway.api.dialects.responses.items import Item, ReasoningOptions, TextOptions
from gateway.api.dialects.responses.tools import ResponseTool, ResponseToolChoice, ToolChanges
from shared.errors import invalid

# Each with the values that ask for nothing.
NOT_BUILT: dict[str, tuple[Any, ...]] = {
    "conversation": (),
    "prompt": (),
    "context_management": ([],),
    "previous_input_messages": ([],),
    "enable_response_messages": (False,),
}
_LOGPROBS = "message.output_text.logprobs"


class ResponseRequest(TurnRequest, kw_only=True):
    own_names: ClassVar = {
        "logprobs": "top_logprobs",
        "messages": "input",
        "response_format": "text.format",
        "max_tokens": "max_output_tokens",
    }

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
    client_metadata: Any = None  # Codex's, which changes no answer
    include: list[str] = []
    top_logprobs: Count = 0
    include_reasoning: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        self._take_format()

    def take_changes(self, items: list[Item]) -> None:
        """Items of the conversation can add tools, and change the request's own settings."""
        known = list(self.tools)
        for item in items:
            if isinstance(item.tools, ToolChanges):
                self.tools = item.tools.applied(self.tools, known)
                known += self.tools
            else:
                self.tools = self.tools + item.tools if item.tools else self.tools
            if len(known) + len(self.tools) > MAX_PARTS:
                raise invalid("input", "`input` changes `tools` too often.")
            if isinstance(item.reasoning, ReasoningOptions) and item.reasoning.effort:
                self.reasoning = item.reasoning
            if isinstance(item.text, TextOptions) and item.text.format:
                self.text = item.text
        self._take_format()

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.top_logprobs or _LOGPROBS in self.include:
            options["logprobs"] = self.top_logprobs
        if self.truncation == "auto":
            options["drops_old_turns"] = True
        return options

    def _take_format(self) -> None:
        if form := self.text.format:
            self.response_format = ResponseFormat(form.type, JsonSchema(form.schema, form.strict))
