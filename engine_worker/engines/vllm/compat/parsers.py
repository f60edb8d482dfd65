"""vLLM's tool and reasoning parsers.

Every answer goes through the streaming parser and ends with the whole-answer one, so that
streaming changes nothing in it.
"""

import functools
import json
from typing import Any

from msgspec.structs import replace
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from engine_worker.engines.vllm.compat import harmony
from engine_worker.engines.vllm.compat.argument_types import with_stated_types
from engine_worker.engines.vllm.compat.call_formats import (
    call_markers,
    call_openings,
    reasoning_markers,
    tag_for_content_or_calls,
)
from engine_worker.engines.vllm.compat.call_grammars import grammar_in, native_grammar
from engine_worker.engines.vllm.compat.checks import require
from engine_worker.engines.vllm.compat.grammars import structured_outputs
from engine_worker.engines.vllm.compat.parser_cache import cache_special_token_patterns
from engine_worker.processing.grammars.calls import content_or_calls, hermes_grammar
from engine_worker.processing.grammars.compiler import nested
from engine_worker.processing.parsing.answer import TURNED_OFF, cannot_call, with_parsed_calls
from engine_worker.processing.parsing.parser import Parsed, Parser
from engine_worker.processing.parsing.reconcile import Reconciled
from engine_worker.processing.parsing.think import prompt_tail
from engine_worker.processing.text.tokenizer import Tokenizer
from engine_worker.processing.thinking import THINK_TAGS, ReasoningFormat
from shared.errors import StartError, unsupported
from shared.outputs import CallDelta
from shared.sampling import NEUTRAL, Grammar
from shared.wire import PreparedRequest

REQUESTS_KEPT = 32


class Parsers:
    def __init__(
        self,
        tool_parser: str | None,
        reasoning_parser: str | None,
        *,
        hf_tokenizer: Any,
        tokenizer: Tokenizer,
        model_config: Any,
        can_nest_grammars: bool,
    ) -> None:
        self.names = tool_parser, reasoning_parser
        self.why_no_calls = TURNED_OFF
        self._tokenizer = tokenizer
        self._hf_tokenizer = hf_tokenizer
        self._model_config = model_config
        self._is_harmony = harmony.is_harmony(model_config)
        self._can_nest_grammars = can_nest_grammars
        self._parses_calls = tool_parser is not None
        self._parses_reasoning = reasoning_parser is not None
        cache_special_token_patterns()
        try:
            self._parser_class = ParserManager.get_parser(
                tool_parser_name=tool_parser,
                reasoning_parser_name=reasoning_parser,
                enable_auto_tools=self._parses_calls,
                model_name=model_config.model,
                is_harmony=self._is_harmony,
                tokenizer=hf_tokenizer,
            )
        except TypeError as error:
            raise StartError(str(error)) from error
        if self._parser_class:
            require(self._parser_class, "parse", "parse_delta", "set_prompt_token_ids")
            self._markers = call_markers(self._parser_class(hf_tokenizer))

    def for_answer(self, prepared: PreparedRequest) -> "Parsers":
        """After a prompt that is past the reasoning, some parsers still take the answer for it."""
        if not (prepared.parsing and self._parses_reasoning) or self._is_harmony:
            return self
        tail = prompt_tail(prepared.prompt_ids, self._tokenizer)
        is_closed = self._closing and tail.endswith(self._closing)
        return self._without_reasoning if is_closed or prepared.parsing.is_past_reasoning else self

    @functools.cached_property
    def _closing(self) -> str | None:
        form = self.reasoning_format(PreparedRequest([], NEUTRAL, 0))
        return form.closings[0] if form else None

    @functools.cached_property
    def _without_reasoning(self) -> "Parsers":
        parsers = Parsers(
            self.names[0],
            None,
            hf_tokenizer=self._hf_tokenizer,
            tokenizer=self._tokenizer,
            model_config=self._model_config,
            can_nest_grammars=self._can_nest_grammars,
        )
        parsers.why_no_calls = self.why_no_calls
        return parsers

    def adjust(self, prepared: PreparedRequest) -> PreparedRequest:
        """A parser may need special tokens kept, and may hold calls to a grammar."""
        if prepared.optional_tools and not self._parses_calls:
            raise cannot_call(self.why_no_calls)
        if grammar := self._grammar_of_calls(prepared):
            prepared = with_parsed_calls(prepared, grammar)
        if not (request := self._request(prepared)):
            return prepared
        grammar = grammar or self._grammar_of_content(prepared, request)
        request = self._new_parser(prepared, request).adjust_request(request)
        if prepared.optional_tools and not grammar:
            grammar = grammar_in(request, "tools")
        skips = request.skip_special_tokens
        return replace(
            prepared,
            sampling=replace(prepared.sampling, skip_special_tokens=skips, grammar=grammar),
        )

    def reasoning_format(self, prepared: PreparedRequest) -> ReasoningFormat | None:
        if prepared.sampling.grammar and not (prepared.parsing and self._parses_reasoning):
            return None  # the grammar holds from the first token
        if self._is_harmony:
            return harmony.REASONING
        if not self._parses_reasoning:
            return THINK_TAGS
        request = self._request(prepared) or _checked(None, None, '{"thinking": true}')
        return reasoning_markers(self._new_parser(prepared, request).reasoning_parser)

    def parser(self, prepared: PreparedRequest) -> Parser | None:
        if not (request := self._request(prepared)):
            return None
        stream: Parser = _Stream(self._new_parser(prepared, request), request, prepared.prompt_ids)
        if self._is_harmony:  # its two ways of parsing read the same tokens with the same code
            return harmony.HarmonyStream(stream, prepared.sampling)
        parse_whole = functools.partial(self._parse_whole, prepared, request)
        without_calls = functools.partial(parse_whole, finds_calls=False)
        names = {tool.function.name for tool in request.tools or ()}
        return Reconciled(stream, parse_whole, without_calls, names, self._markers)

    def say_where_grammar_starts(self, prepared: PreparedRequest, checked: Any) -> None:
        """With a reasoning parser, the core applies a grammar only after the reasoning."""
        checked.reasoning_ended = True
        grammar, request = prepared.sampling.grammar, self._request(prepared)
        if not (grammar and request and self._parses_reasoning):
            return
        if (grammar.field, grammar.kind) == ("tools", "grammar"):
            return  # Mistral's parser writes a grammar of the whole answer
        if grammar.kind == "structural_tag" or not self._may_skip_reasoning(prepared, request):
            parser = self._new_parser(prepared, request)
            checked.reasoning_ended = parser.is_reasoning_end(prepared.prompt_ids)
            checked.reasoning_parser_kwargs = {"chat_template_kwargs": request.chat_template_kwargs}

    def _grammar_of_calls(self, prepared: PreparedRequest) -> Grammar | None:
        """In the model's own format: for a forced call, and beside a tool that has a grammar."""
        tools = prepared.callable_tools
        if not (tools and self._parses_calls and (tools.is_forced or tools.input_patterns)):
            return None
        if self._is_harmony and self._can_nest_grammars and tools.is_forced:
            return harmony.forced_call(tools)
        request = self._request(with_parsed_calls(prepared, None))
        parser = self._new_parser(prepared, request)
        content = None if tools.is_forced else prepared.sampling.grammar
        can_nest = self._can_nest(content) if content else self._can_nest_grammars
        if can_nest and parser.tool_parser.structural_tag_model == "hermes":
            grammar = hermes_grammar(tools, content, self._tokenizer)
            return self._after_any_reasoning(grammar, prepared, request)
        native = None if content else native_grammar(parser, tools)
        is_tag = native and native.kind == "structural_tag"
        if is_tag and tools.is_forced and self._may_skip_reasoning(prepared, request):
            return None  # a tag would wait for an end of reasoning that need not come
        return native

    def _grammar_of_content(self, prepared: PreparedRequest, request: Any) -> Grammar | None:
        if not (grammar := prepared.sampling.grammar):
            return None
        if self._is_harmony:
            return self._in_final_message(grammar, prepared)
        if prepared.optional_tools:
            grammar = self._or_calls(grammar, prepared, request)
        return self._after_any_reasoning(grammar, prepared, request)

    def _can_nest(self, grammar: Grammar) -> bool:
        return self._can_nest_grammars and grammar.kind != "structural_tag"

    def _or_calls(self, content: Grammar, prepared: PreparedRequest, request: Any) -> Grammar:
        """A format for the content must leave the model a way to call its tools."""
        assert prepared.optional_tools
        tool_parser = self._new_parser(prepared, request).tool_parser
        can_nest = self._can_nest(content)
        needs_tag = prepared.optional_tools.has_strict or not can_nest
        if needs_tag and (tag := tag_for_content_or_calls(content, tool_parser, request)):
            return tag
        names = [tool.function.name for tool in request.tools]
        if can_nest and (openings := call_openings(tool_parser, self._markers, names)):
            return content_or_calls(content, openings, self._tokenizer)
        raise unsupported(
            content.field,
            f"With this model's tool parser, `{content.field}` would leave no way to call `tools`. "
            'Leave one of them out, or set `tool_choice` to "none" or "required".',
        )

    def _may_skip_reasoning(self, prepared: PreparedRequest, request: Any) -> bool:
        """The core would then wait for ever for the reasoning to end, and apply no grammar."""
        if not self._parses_reasoning:
            return False
        parser = self._new_parser(prepared, request)
        if parser.is_reasoning_end(prepared.prompt_ids):
            return False
        [*_, token] = self._hf_tokenizer.encode("a", add_special_tokens=False)
        return bool(_Stream(parser, request, prepared.prompt_ids).push("a", token, True).content)

    def _after_any_reasoning(
        self, grammar: Grammar, prepared: PreparedRequest, request: Any
    ) -> Grammar:
        """Where the markers are not tokens of their own, the model answers with no reasoning."""
        if not (self._can_nest(grammar) and self._may_skip_reasoning(prepared, request)):
            return grammar
        parser = self._new_parser(prepared, request)
        vocabulary, reasoner = self._hf_tokenizer.get_vocab(), parser.reasoning_parser
        start, end = map(vocabulary.get, (reasoner.reasoning_start_str, reasoner.reasoning_end_str))
        if start is None or end is None:
            return grammar
        return nested(grammar, f"start: (<[{start}]> /(.|\\n)*/ <[{end}]>)? @inner")

    def _in_final_message(self, grammar: Grammar, prepared: PreparedRequest) -> Grammar | None:
        if self._can_nest_grammars:
            return harmony.in_final_message(grammar, prepared.optional_tools)
        request = ChatCompletionRequest(messages=[], structured_outputs=structured_outputs(grammar))
        request = self._new_parser(prepared, request).adjust_request(request)
        return grammar_in(request, grammar.field)

    def _parse_whole(
        self,
        prepared: PreparedRequest,
        request: Any,
        text: str,
        tokens: list[int],
        finds_calls: bool = True,
    ) -> Parsed:
        reasoning, content, calls = self._new_parser(prepared, request).parse(
            text,
            request,
            enable_auto_tools=finds_calls and self._parses_calls,
            model_output_token_ids=tokens,
        )
        deltas = [CallDelta(n, c.arguments, c.id, c.name) for n, c in enumerate(calls or ())]
        return Parsed(content or "", reasoning or "", deltas)

    def _request(self, prepared: PreparedRequest) -> Any:
        """None where there is nothing to parse."""
        # The parser sees a call that is forced as bare JSON as plain content.
        tools = prepared.parsed_tools
        if prepared.parsing is None or not (self._parses_reasoning or tools):
            return None
        sampling, definitions = prepared.sampling, tools.definitions if tools else None
        checked = _checked(sampling.cache_salt, definitions, prepared.parsing.template_kwargs)
        return checked.model_copy(update={"skip_special_tokens": sampling.skip_special_tokens})

    def _new_parser(self, prepared: PreparedRequest, request: Any) -> Any:
        parser = self._parser_class(
            self._hf_tokenizer,
            request.tools,
            chat_template_kwargs=request.chat_template_kwargs or {},
            model_config=self._model_config,
        )
        parser.set_prompt_token_ids(prepared.prompt_ids)
        return parser


class _Stream:
    def __init__(self, parser: Any, request: Any, prompt_ids: list[int]) -> None:
        self._parser = parser
        self._request = request
        self._prompt_ids = prompt_ids

    def push(self, text: str, token: int, last: bool) -> Parsed:
        delta = self._parser.parse_delta(
            text, [token], self._request, prompt_token_ids=self._prompt_ids, finished=last
        )
        if delta is None:
            return Parsed()
        # The parser's own id is kept, as some templates take back no other kind.
        calls = [
            CallDelta(call.index, call.function.arguments or "", call.id, call.function.name)
            for call in delta.tool_calls or ()
            if call.function
        ]
        return Parsed(delta.content or "", delta.reasoning or "", calls)


@functools.lru_cache(REQUESTS_KEPT)
def _checked(cache_salt: str | None, tools: str | None, template_kwargs: str) -> Any:
    """An agent sends the same tools at each turn. The salt keeps one key's apart from another's."""
    listed = json.loads(tools) if tools else None
    for function in (tool["function"] for tool in listed or ()):
        if function.get("parameters"):
            function["parameters"] = with_stated_types(function["parameters"])
    return ChatCompletionRequest(
        messages=[],
        tools=listed,
        tool_choice="auto" if tools else "none",
        chat_template_kwargs=json.loads(template_kwargs),
    )
