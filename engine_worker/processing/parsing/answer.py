"""Applies a chat's `tool_choice` on top of what the engine's parser finds."""

from engine_worker.processing.parsing.calls import CallReader, new_call
from engine_worker.processing.parsing.parser import Parsed, Parser
from shared.outputs import CallDelta, Finish, Output
from shared.prompts import ToolUse
from shared.wire import PreparedRequest


def answer_parser(prepared: PreparedRequest, parser: Parser | None) -> "AnswerParser | None":
    tools = prepared.parsing.tools if prepared.parsing else None
    if tools and tools.mode == "none":
        tools = None
    return AnswerParser(parser, tools) if parser or tools else None


class AnswerParser:
    """A forced call is made by a grammar: the content is its arguments, or a list of calls."""

    def __init__(self, parser: Parser | None, tools: ToolUse | None) -> None:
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
        if tools.mode == "auto":
            output.text += parsed.content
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
