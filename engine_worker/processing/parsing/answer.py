"""Applies a chat's `tool_choice` on top of what the engine's parser finds."""

from msgspec.structs import replace

from engine_worker.processing.parsing.calls import CallReader, new_call
from engine_worker.processing.parsing.parser import Parsed, Parser
from shared.errors import RequestError, unsupported
from shared.outputs import CallDelta, Finish, Output
from shared.prompts import ToolUse
from shared.sampling import Grammar
from shared.settings import NO_PARSER
from shared.wire import PreparedRequest

TURNED_OFF = f"the server was started with --tool-call-parser {NO_PARSER}"


def answer_parser(prepared: PreparedRequest, parser: Parser | None) -> "AnswerParser | None":
    tools = prepared.callable_tools
    return AnswerParser(parser, tools, bool(prepared.parsed_tools)) if parser or tools else None


def with_parsed_calls(prepared: PreparedRequest, grammar: Grammar | None) -> PreparedRequest:
    """Under a grammar for calls in the model's own format, which the engine's parser reads."""
    assert prepared.parsing
    parsing = replace(prepared.parsing, has_native_calls=True)
    return replace(prepared, parsing=parsing, sampling=replace(prepared.sampling, grammar=grammar))


def cannot_call(reason: str) -> RequestError:
    return unsupported(
        "tool_choice",
        f'This model cannot take `tool_choice` "auto", the default with `tools`, because {reason}. '
        '"required" and a named tool work with any model.',
    )


class AnswerParser:
    """Unless the parser finds it, a forced call is the content: arguments, or a list of calls."""

    def __init__(self, parser: Parser | None, tools: ToolUse | None, finds_calls: bool) -> None:
        self._finds_calls = finds_calls
        self._parser = parser
        self._tools = tools
        self._reader = CallReader()
        self._has_called = False
        self._tokens = 0

    def read(self, text: str, token: int, output: Output) -> None:
        last = output.finish is not None
        parsed = self._parser.push(text, token, last) if self._parser else Parsed(text)
        self._tokens += 1
        if parsed.reasoning:
            output.reasoning += parsed.reasoning
            output.reasoning_tokens = self._tokens
        if (tools := self._tools) is None:
            output.text += parsed.content
            return
        if self._finds_calls:
            output.text += "" if tools.is_forced else parsed.content
            calls = [call for call in parsed.calls if tools.parallel or call.index == 0]
        elif tools.name:
            calls = self._named(tools.name, parsed.content)
        else:
            calls = self._listed(parsed.content)
        if calls:
            self._has_called = True
            output.calls = [*(output.calls or ()), *calls]
        # As in OpenAI's API, a call to a named tool finishes with a plain stop.
        if self._has_called and not tools.name and output.finish and output.finish.reason == "stop":
            output.finish = Finish("tool_calls", output.finish.stop_reason)

    def _named(self, name: str, content: str) -> list[CallDelta]:
        if not content:
            return []
        return [CallDelta(0, content) if self._has_called else new_call(0, name, content)]

    def _listed(self, content: str) -> list[CallDelta]:
        reader, calls = self._reader, []
        reader.unread += content
        while reader.unread:
            call = reader.read_arguments() if reader.in_arguments else reader.begin_call()
            if call is None:
                break
            calls.append(call)
        return calls
