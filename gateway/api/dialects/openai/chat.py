"""POST /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import Any

from gateway.api.core import logprobs
from gateway.api.core.body import convert, take
from gateway.api.core.builder import GenerationBuilder, check_copies
from gateway.api.core.chat.conversation import Conversation, add_chat_options, chat_prompt
from gateway.api.core.chat.tools import free_text
from gateway.api.core.context import RequestContext
from gateway.api.core.options import check_raw_fields, logprob_count
from gateway.api.core.reply import EventStream, Reply
from gateway.api.core.route import JSON_OR_EVENTS, Access, inference_route
from gateway.api.core.sampling import CountOrAll
from gateway.api.dialects.openai.encoder import ChoiceEncoder, Json
from gateway.api.dialects.openai.request import GenerationRequest, generation_for, sampling_options
from gateway.models.served_model import ServedModel
from gateway.scheduler.events import Delta, join_calls
from shared.errors import invalid, unsupported
from shared.outputs import CallDelta, Finish, Output
from shared.prompts import ChatPrompt


class ChatRequest(GenerationRequest, kw_only=True):
    logprobs: bool = False
    top_logprobs: CountOrAll = 0
    include_reasoning: bool = True
    echo: bool = False
    return_prompt_text: bool = False


@inference_route(
    "/v1/chat/completions", Access.KEY, body=(Conversation, ChatRequest), gives=JSON_OR_EVENTS
)
async def create_chat_completion(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Answer a chat."""
    served, model = context.take_model(fields, for_chat=True)
    has_functions = bool(fields.get("functions"))
    check_raw_fields(fields, served.disabled_options)
    conversation = take(fields, Conversation)
    body = convert(fields, ChatRequest)
    prompt = await chat_prompt(conversation, served, model)
    check_copies(
        "messages", sum(len(image.data) for image in prompt.images), body.best_of or body.n
    )
    request_id = f"chatcmpl-{body.request_id or context.request_id}"
    options = _options(body, prompt, served, model)
    builder = GenerationBuilder(context, served, model, request_id, body, [prompt])
    generation = generation_for(builder, body, options)
    encoder = ChatEncoder(generation, body, served.config.requests, request_id, model)
    encoder.has_functions = has_functions
    encoder.custom_tools = {tool.custom.name for tool in conversation.tools if tool.custom}
    last = prompt.messages[-1]
    encoder.role = served.config.chat.response_role if prompt.add_generation_prompt else last.role
    if body.echo and last.role == encoder.role:
        encoder.echo = "\n".join(part for part in last.content if isinstance(part, str))
        check_copies("echo", len(encoder.echo), body.n)
    if body.stream:
        return EventStream(generation, encoder, context.keep_alive_seconds)
    return Reply(generation, encoder)


def _options(
    body: ChatRequest, prompt: ChatPrompt, served: ServedModel, model: str
) -> dict[str, Any]:
    options = sampling_options(body, engine := served.dispatcher.require_engine())
    if body.return_prompt_text:
        options["echo"] = True
    if options.get("max_tokens") == 0:
        field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        raise invalid(field, f"A chat's `{field}` must be at least 1.")
    if body.logprobs:
        options["logprobs"] = logprob_count("top_logprobs", body.top_logprobs, engine)
    elif body.top_logprobs:
        raise invalid("top_logprobs", "`top_logprobs` needs `logprobs: true`.")
    if body.use_beam_search and prompt.tools and prompt.tools.mode != "none":
        raise unsupported("tools", "`tools` cannot be used with `use_beam_search`.")
    add_chat_options(options, prompt, served, model)
    return options


class ChatEncoder(ChoiceEncoder):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    role = "assistant"
    echo = ""  # the message that the answer continues
    has_functions = False  # the request has the old `functions`, and wants a `function_call`
    custom_tools: Collection[str] = ()
    _body: ChatRequest

    def chunks(self, deltas: list[Delta]) -> bytes:
        """The role waits for the first token, as load tools take the first chunk for that."""
        if self._tokens_sent or self._generation.is_buffered:
            return super().chunks(deltas)
        return self._roles() + super().chunks(deltas)

    def _roles(self) -> bytes:
        choice = {
            "delta": {"role": self.role, "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return b"".join(
            self.event(
                [{"index": index, **choice}], self._about_prompt() | self.running_usage(index)
            )
            for index in range(self._generation.choice_count)
        )

    def content(self, index: int, output: Output, is_first: bool) -> Json:
        text = self.echo + output.text if is_first else output.text
        if self._body.stream and not self._generation.is_buffered:
            message: Json = {"content": text} if text else {}
        else:
            message = {"role": self.role, "content": text or (None if output.calls else "")}
        if output.reasoning and self._body.include_reasoning:
            message["reasoning"] = output.reasoning
        content: Json = {"delta" if self._body.stream else "message": message}
        if calls := self._held_to_the_end(index, output) if self.custom_tools else output.calls:
            entries = [self._call(call) for call in join_calls(calls)]
            if self.has_functions:
                message["function_call"] = entries[0]["function"]
            else:
                message["tool_calls"] = entries
        if self._body.logprobs:
            content["logprobs"] = logprobs.for_chat(output.logprobs or [], self._token_name)
        return content

    def beside_choices(self, first: Output) -> Json:
        has_opening = self._body.stream and not self._generation.is_buffered
        beside = {} if has_opening else self._about_prompt()
        if (count := self._body.prompt_logprobs) is not None:
            beside["prompt_logprobs"] = logprobs.for_prompt(first.prompt_logprobs or [], count)
        return beside

    def finish_reason(self, finish: Finish) -> str:
        is_old_call = self.has_functions and finish.reason == "tool_calls"
        return "function_call" if is_old_call else finish.reason

    def _about_prompt(self) -> Json:
        prepared, about = self._generation.prepared_for(0), dict[str, Any]()
        if self._body.return_token_ids:
            about["prompt_token_ids"] = prepared.prompt_ids
        if self._body.return_prompt_text:
            about["prompt_text"] = prepared.echo
        return about

    def _held_to_the_end(self, index: int, output: Output) -> list[CallDelta]:
        """A custom tool's text is known only when its JSON is whole, and calls keep their order."""
        self._held_calls[index] += output.calls or ()
        return self._held_calls.pop(index) if output.finish else []

    @cached_property
    def _held_calls(self) -> defaultdict[int, list[CallDelta]]:
        return defaultdict(list)

    def _call(self, call: CallDelta) -> Json:
        entry: Json = {"index": call.index} if self._body.stream else {}
        if call.id is None:
            return entry | {"function": {"arguments": call.arguments}}
        if call.name in self.custom_tools:
            custom = {"name": call.name, "input": free_text(call.arguments)}
            return entry | {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return entry | {"id": call.id, "type": "function", "function": function}
