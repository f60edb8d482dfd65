"""vLLM's tool and reasoning parsers.

Whole answers go through the streaming parser too, so that the two modes cannot differ.
"""

import json
from typing import Any

from msgspec.structs import replace
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.tool_parsers import ToolParserManager

from engine_worker.parsing.calls import new_call
from engine_worker.parsing.parser import Parsed, Parser
from shared.errors import StartError, unsupported
from shared.outputs import CallDelta
from shared.sampling import Grammar
from shared.settings import ParserSettings
from shared.wire import Plan


class Parsers:
    def __init__(self, settings: ParserSettings, tokenizer: Any, config: Any) -> None:
        self._tokenizer = tokenizer
        self._model_config = config.model_config
        self._parses_calls = settings.tool_call_parser is not None
        reasoning_parser = config.structured_outputs_config.reasoning_parser
        self._parses_reasoning = bool(reasoning_parser)
        if settings.tool_parser_plugin:
            ToolParserManager.import_tool_parser(settings.tool_parser_plugin)
        try:
            self._parser_class = ParserManager.get_parser(
                tool_parser_name=settings.tool_call_parser,
                reasoning_parser_name=reasoning_parser,
                enable_auto_tools=self._parses_calls,
                model_name=self._model_config.model,
                tokenizer=tokenizer,
            )
        except TypeError as error:
            raise StartError(str(error)) from error

    def adjust(self, plan: Plan) -> Plan:
        """A parser may need special tokens kept, and may hold strict tools to a grammar."""
        if plan.optional_tools and not self._parses_calls:
            raise unsupported(
                "tool_choice",
                '`tool_choice` "auto", the default with `tools`, needs a server started with '
                '--enable-auto-tool-choice and --tool-call-parser. "required" and a named tool '
                "work without them.",
            )
        if not (made := self._make(plan)):
            return plan
        parser, request = made
        request = parser.adjust_request(request)
        sampling = replace(plan.sampling, skip_special_tokens=request.skip_special_tokens)
        if request.structured_outputs and not sampling.grammar:
            sampling = replace(sampling, grammar=_grammar(request.structured_outputs))
        return replace(plan, sampling=sampling)

    def parser(self, plan: Plan) -> Parser | None:
        made = self._make(plan)
        return made and _StreamingParser(*made, plan.prompt_ids)

    def say_where_grammar_starts(self, plan: Plan, core_request: Any) -> None:
        """With a reasoning parser, the core applies a grammar only after the reasoning."""
        core_request.reasoning_ended = True
        if self._parses_reasoning and (made := self._make(plan)):
            parser, request = made
            core_request.reasoning_ended = parser.is_reasoning_end(plan.prompt_ids)
            core_request.reasoning_parser_kwargs = {
                "chat_template_kwargs": request.chat_template_kwargs
            }

    def _make(self, plan: Plan) -> tuple[Any, Any] | None:
        parsing = plan.parsing
        if parsing is None or not (self._parses_reasoning or plan.optional_tools):
            return None
        # A forced call is the worker's own business, so the parser sees it as plain content.
        tools = plan.optional_tools
        variables = json.loads(parsing.template_kwargs)
        request = ChatCompletionRequest(
            messages=[],
            tools=json.loads(tools.definitions) if tools else None,
            tool_choice="auto" if tools else "none",
            chat_template_kwargs=variables,
            skip_special_tokens=plan.sampling.skip_special_tokens,
        )
        parser = self._parser_class(
            self._tokenizer,
            request.tools,
            chat_template_kwargs=variables,
            model_config=self._model_config,
        )
        return parser, request


class _StreamingParser:
    def __init__(self, parser: Any, request: Any, prompt_ids: list[int]) -> None:
        self._parser = parser
        self._request = request
        self._prompt_ids = prompt_ids
        self._begun: set[int] = set()

    def push(self, text: str, token: int, last: bool) -> Parsed:
        delta = self._parser.parse_delta(
            text, [token], self._request, prompt_token_ids=self._prompt_ids, finished=last
        )
        if delta is None:
            return Parsed()
        calls = [self._call(call) for call in delta.tool_calls or () if call.function]
        return Parsed(delta.content or "", delta.reasoning or "", calls)

    def _call(self, call: Any) -> CallDelta:
        arguments = call.function.arguments or ""
        if call.index in self._begun:
            return CallDelta(call.index, arguments)
        self._begun.add(call.index)
        first = new_call(call.index, call.function.name or "", arguments)
        first.id = call.id or first.id  # some templates take back only their own kind of id
        return first


def _grammar(params: Any) -> Grammar | None:
    for kind in ("structural_tag", "json", "grammar", "regex"):
        if source := getattr(params, kind):
            return Grammar(kind, source if isinstance(source, str) else json.dumps(source), "tools")
    return None
