"""A call's arguments as a tool's `input`, which the API allows to be only an object."""

import re
from typing import Any

import msgspec
from msgspec.json import encode

_SPACE = r"[ \t\r\n]*+"
_CHARACTERS = (
    r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)
_SCALAR = r"(?:true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)"
_TEXT = re.compile(rf'{_CHARACTERS}(?P<end>")?')
# A closing bracket, or all that leads up to the start of the next value.
_NEXT = re.compile(
    rf'{_SPACE}(?:(?P<end>[\]}}])|(?P<comma>,)?{_SPACE}(?:(?P<key>"{_CHARACTERS}"){_SPACE}:{_SPACE})?'
    rf'(?:(?P<start>[{{\["])|{_SCALAR}(?=[ \t\r\n,\]}}])))'
)
_ENDS = {"{": "}", "[": "]", '"': '"'}
_INVALID = "INVALID_JSON"
MAX_DEPTH = 64


def as_object(arguments: str) -> dict[str, Any]:
    """Other text is wrapped, so that the tool can say what is wrong."""
    members = _members(arguments or "{}")
    return {_INVALID: arguments} if members is None else members


class InputStream:
    """Clients parse the pieces as they come, and fail on bad JSON.

    So it sends only text that can still be made into an object, whatever the model writes next.
    """

    def __init__(self) -> None:
        self._unsent = ""
        self._sent = 0
        self._ends: list[str] = []  # of all that is open
        self._is_first = True  # no value has been sent in the innermost bracket
        self._keys: list[str] = []  # of the outermost object, as JSON

    def push(self, piece: str) -> str:
        text, place = self._unsent + piece, 0
        while (end := self._read(text, place)) > place:
            place = end
        self._unsent, self._sent = text[place:], self._sent + place
        return text[:place]

    def close(self, arguments: str) -> str:
        """The rest. If the whole is no object, each member that was sent is given again as null."""
        if not self._sent:
            return encode(as_object(arguments)).decode()
        if _members(arguments) is not None:
            return arguments[self._sent :]
        members = [f"{key}:null" for key in self._keys]
        members.append(f'"{_INVALID}":{encode(arguments).decode()}')
        return "".join(self._ends[:0:-1]) + "," + ",".join(members) + "}"

    def _read(self, text: str, place: int) -> int:
        ends = self._ends
        if ends and ends[-1] == '"':
            found = _TEXT.match(text, place)
            assert found
            if found["end"]:
                ends.pop()
            return found.end()
        if not ends:  # the brace waits for a first member
            start = len(text) - len(text.lstrip(" \t\r\n"))
            ends += ["}"] if text[start : start + 1] == "{" else []
            if ends and (end := self._read(text, start + 1)) > start + 1:
                return end
            ends.clear()
        elif (found := _NEXT.match(text, place)) and self._take(found):
            return found.end()
        return place

    def _take(self, found: re.Match[str]) -> bool:
        ends = self._ends
        if found["end"]:
            if len(ends) == 1 or found["end"] != ends[-1]:
                return False  # the last brace waits, as more may follow it
            ends.pop()
            self._is_first = False
            return True
        is_in_place = bool(found["comma"]) != self._is_first
        if not is_in_place or bool(found["key"]) != (ends[-1] == "}") or len(ends) > MAX_DEPTH:
            return False
        self._keys += [found["key"]] if len(ends) == 1 else []
        self._is_first = found["start"] in ("{", "[")
        ends += [_ENDS[found["start"]]] if found["start"] else []
        return True


def _members(arguments: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return None
