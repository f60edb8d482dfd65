"""Hermes-style tool calls: JSON between <tool_call> tags."""

import json

from engine_worker.processing.parsing.calls import CallReader
from engine_worker.processing.parsing.parser import Parsed, split_before

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class HermesCalls:
    def __init__(self) -> None:
        self._reader = CallReader()
        self._read_on = self._read_content
        self._after_call = False

    def push(self, text: str, last: bool, parsed: Parsed) -> None:
        self._reader.unread += text
        while self._read_on(last, parsed):
            pass

    # Each of these reads what it can, and says whether another should go on.

    def _read_content(self, last: bool, parsed: Parsed) -> bool:
        content, rest = split_before(OPEN, self._reader.unread, last)
        if self._after_call:  # the line break between two calls is not content
            content = content.lstrip()
            self._after_call = not content
        parsed.content += content
        self._reader.unread = rest.removeprefix(OPEN)
        if rest.startswith(OPEN):
            self._read_on = self._read_head
        return rest.startswith(OPEN)

    def _read_head(self, last: bool, parsed: Parsed) -> bool:
        reader = self._reader
        if call := reader.begin_call():
            parsed.calls.append(call)
            self._read_on = self._read_arguments
            return True
        body, close, rest = reader.unread.partition(CLOSE)
        if OPEN in body and _is_json(first := body.partition(OPEN)[0]):  # its end tag is missing
            body, close, rest = first, "", reader.unread.removeprefix(first)
        elif not close and not last:
            return False
        call = reader.whole_call(body)
        if call:
            parsed.calls.append(call)
        else:  # it only looked like a call, so the client gets the text
            parsed.content += OPEN + body + close
        reader.unread, self._after_call, self._read_on = rest, bool(call), self._read_content
        return True

    def _read_arguments(self, last: bool, parsed: Parsed) -> bool:
        if self._reader.unread:
            parsed.calls.append(self._reader.read_arguments())
        if not self._reader.in_arguments:
            self._read_on = self._read_ending
        return not self._reader.in_arguments

    def _read_ending(self, last: bool, parsed: Parsed) -> bool:
        """The call's closing brace and its end tag are dropped. Either may be missing."""
        rest = self._reader.unread.lstrip().lstrip("}").lstrip()
        if CLOSE.startswith(rest) and rest != CLOSE and not last:
            return False
        self._reader.unread = "" if CLOSE.startswith(rest) else rest.removeprefix(CLOSE)
        self._after_call, self._read_on = True, self._read_content
        return True


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
