"""Finds out how a model writes calls and reasoning, by giving its template a sample of each."""

import contextlib
import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from engine_worker.processing.parsing import hermes, think
from engine_worker.processing.parsing.parser import Parser
from engine_worker.processing.text.output_processor import OutputProcessor
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.prompts import ChatPrompt, Message, PastCall, ToolUse
from shared.sampling import NEUTRAL
from shared.settings import EngineSettings
from shared.wire import Parsing, PreparedRequest

THOUGHT, TEXT = "Zebras first", "Quite mild"
_NAME, _ARGUMENTS = "get_forecast", {"city": "Old Town", "days": 3}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How far ahead"},
    },
    "required": list(_ARGUMENTS),
}
_FUNCTION = {"name": _NAME, "description": "Tells the weather", "parameters": _PARAMETERS}
_TOOLS = ToolUse(json.dumps([{"type": "function", "function": _FUNCTION}]), "auto")
_QUESTION = Message("user", ["How is the weather?"])
# Mistral's templates take only the first form, and Kimi's write the second in place of the name.
_CALL_IDS = "a1b2c3d4e", f"functions.{_NAME}:0"
# A template that prints a call whole has its keys in vLLM's order, but no model writes them so.
_ARGUMENTS_FIRST = re.compile(r'\{("arguments": \{.*\}), ("name": "\w+")\}')
_ASKS_FOR_HERMES = re.compile(hermes.OPEN + r'\s*\{"name"')


class Answer(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[tuple[str, Any], ...] = ()


CALLS = ((_NAME, _ARGUMENTS),)


class Samples:
    """A template that refuses a sample is taken to write nothing for it."""

    def __init__(
        self,
        render: Callable[[ChatPrompt], str | list[int]],
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        settings: EngineSettings,
    ) -> None:
        self.tokenizer = tokenizer
        self._render = render
        self._eos_token_ids = eos_token_ids
        self._template = settings.parsers.chat_template
        self._variables = json.loads(settings.prompts.template_kwargs)

    def request(self, thinks: bool | None = None, has_tools: bool = False) -> PreparedRequest:
        """A question, with thinking turned on or off, or as the model has it by default."""
        switch = {} if thinks is None else {"enable_thinking": thinks, "thinking": thinks}
        variables, tools = json.dumps(self._variables | switch), _TOOLS if has_tools else None
        ids = self._ids(ChatPrompt([_QUESTION], tools, self._template, variables))
        return PreparedRequest(ids, NEUTRAL, 0, Parsing(tools, variables))

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._prompt_with_tools

    @cached_property
    def _prompt_with_tools(self) -> str:
        return self.text(self.request(has_tools=True).prompt_ids)

    @cached_property
    def call_ids(self) -> list[int]:
        """An answer that is one call. It starts where it differs from an answer that is text."""
        spoken = self._turn(Message("assistant", [TEXT])) if self.shows_tools else []
        for call_id in _CALL_IDS if spoken else ():
            called = self._turn(_calling(call_id))
            pairs = enumerate(zip(spoken, called, strict=False))
            ids = called[next((place for place, (a, b) in pairs if a != b), len(called)) :]
            end = next((n for n, token in enumerate(ids) if token in self._eos_token_ids), None)
            # Some templates write a block of reasoning before a call, though it has none.
            text = self.text(ids[:end]).rpartition(think.CLOSE)[2]
            if _NAME in text:
                return self.tokenizer.encode(_ARGUMENTS_FIRST.sub(r"{\2, \1}", text), False)
        # Some write no earlier calls, but tell the model how to write one.
        if spoken and _ASKS_FOR_HERMES.search(self._prompt_with_tools):
            call = json.dumps({"name": _NAME, "arguments": _ARGUMENTS})
            return self.tokenizer.encode(f"{hermes.OPEN}\n{call}\n{hermes.CLOSE}", False)
        return []

    @cached_property
    def after_thought(self) -> str:
        """What follows the reasoning of an earlier answer, if the template writes that."""
        for message in (_calling(_CALL_IDS[0]), Message("assistant", [TEXT])):
            message.reasoning = THOUGHT
            if after := self.text(self._turn(message)).partition(THOUGHT)[2]:
                return after
        return ""

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode_with_special(ids)

    def read(self, request: PreparedRequest, parser: Parser, answer_ids: list[int]) -> Answer:
        """What a client would get, token by token."""
        processor = OutputProcessor(request, self.tokenizer, self._eos_token_ids)
        ids = [*answer_ids, *sorted(self._eos_token_ids)[:1]]
        parts = [parser.push(processor.push(t), t, n == len(ids)) for n, t in enumerate(ids, 1)]
        deltas = [delta for part in parts for delta in part.calls]
        calls = (
            (head.name, json.loads("".join(d.arguments for d in deltas if d.index == head.index)))
            for head in deltas
            if head.name
        )
        reasoning = "".join(part.reasoning for part in parts)
        content = "".join(part.content for part in parts)
        return Answer(reasoning.strip(), content.strip(), tuple(calls))

    def _turn(self, answer: Message) -> list[int]:
        """Some templates write no calls that lack their results."""
        results = [Message("tool", ["Fine"], c.name, tool_call_id=c.id) for c in answer.tool_calls]
        variables = json.dumps(self._variables)
        for rest in ([], results or [_QUESTION]):
            chat = ChatPrompt([_QUESTION, answer, *rest], _TOOLS, self._template, variables, False)
            if ids := self._ids(chat):
                return ids
        return []

    def _ids(self, chat: ChatPrompt) -> list[int]:
        with contextlib.suppress(Exception):  # a template is a program
            text = self._render(chat)
            return self.tokenizer.encode(text, False) if isinstance(text, str) else text
        return []


def _calling(call_id: str) -> Message:
    return Message("assistant", [""], tool_calls=[PastCall(call_id, _NAME, json.dumps(_ARGUMENTS))])
