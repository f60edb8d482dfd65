"""Reads tool calls that are written as JSON: `{"name": ..., "arguments": {...}}`."""

import json
import re
import secrets

from shared.outputs import CallDelta

# Everything before the arguments' opening brace.
_HEAD = re.compile(
    r'[\s\[\],}]*\{\s*"name"\s*:\s*("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")'
    r'\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)

_ARGUMENTS = ("arguments", "parameters", "args")


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def new_call(index: int, name: str, arguments: str = "") -> CallDelta:
    return CallDelta(index, arguments, new_call_id(), name)


class CallReader:
    """Streams the arguments of one call after another, exactly as the model wrote them."""

    def __init__(self) -> None:
        self.count = 0
        self.unread = ""
        self._depth = 0
        self._in_string = False
        self._escaped = False

    @property
    def in_arguments(self) -> bool:
        return self._depth > 0

    def begin_call(self) -> CallDelta | None:
        """If `unread` starts with the head of a call, take that and the opening brace."""
        if not (head := _HEAD.match(self.unread)):
            return None
        self.unread = self.unread[head.end() + 1 :]
        self._depth = 1
        self.count += 1
        return new_call(self.count - 1, _text(json.loads(head[1])), "{")

    def read_arguments(self) -> CallDelta:
        end = 0
        while self._depth and end < len(self.unread):
            self._scan(self.unread[end])
            end += 1
        arguments, self.unread = self.unread[:end], self.unread[end:]
        return CallDelta(self.count - 1, arguments)

    def whole_call(self, text: str) -> CallDelta | None:
        """For a call in another form than the usual, which cannot be streamed."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return None
        # Models put the arguments under other names too, or beside the tool's.
        rest = {key: call[key] for key in call if key not in ("name", "type", "id")}
        named = [key for key in _ARGUMENTS if key in rest]
        if named and len(rest) > 1:
            return None  # as a call, part of it would be lost
        arguments = rest[named[0]] if named else rest
        arguments = {} if arguments is None else arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        self.count += 1
        return new_call(self.count - 1, _text(call["name"]), _text(arguments))

    def _scan(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped = char == "\\"
            self._in_string = char != '"'
        elif char == '"':
            self._in_string = True
        elif char in "{}":
            self._depth += 1 if char == "{" else -1


def _text(decoded: str) -> str:
    """JSON can spell half of a surrogate pair, which no message could carry."""
    return decoded.encode(errors="replace").decode()
