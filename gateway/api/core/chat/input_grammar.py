"""A custom tool's grammar as one regex, which a schema can hold its `input` to.

The model writes that input as a JSON string, whose escapes a Lark grammar knows nothing of.
"""

import json
import re

from shared.errors import invalid

MAX_PATTERN_CHARS = 32_768

_INT = "[0-9]+"
_FLOAT = rf"(?:{_INT}\.[0-9]*|\.{_INT})(?:[eE][+-]?{_INT})?|{_INT}[eE][+-]?{_INT}"
_COMMON = {
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": _INT, "SIGNED_INT": f"[+-]?{_INT}"},
    **{"FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})", "NUMBER": f"{_FLOAT}|{_INT}"},
    **{"SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})", "DECIMAL": rf"{_INT}\.[0-9]*|\.{_INT}"},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+"},
    **{"CNAME": "[A-Za-z_][A-Za-z0-9_]*", "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"'},
    **{"WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+"},
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
}
_TOKEN = re.compile(
    r"""(?P<skipped>\s+|(?://|\#)[^\n]*|->[ \t]*[a-z_]\w*)
    |(?P<head>(?<![^\n \t])[?!]?(?P<defined>\w+)(?:\.-?\d+)?[ \t]*:|%ignore\b)
    |(?P<imported>%import[ \t]+common(?:\.\w+|[ \t]*\([\w, \t]*\)))
    |(?P<range>"(?P<low>\w)"[ \t]*\.\.[ \t]*"(?P<high>\w)")
    |(?P<literal>(?P<quoted>"(?:[^"\\\n]|\\.)*")(?P<any_case>i?))
    |(?P<regex>/(?P<body>(?:[^/\\\n]|\\.)+)/(?P<flags>[is]*))
    |(?P<count>~[ \t]*(?P<least>\d+)(?:\.\.(?P<most>\d+))?)
    |(?P<name>\w+)
    |(?P<operator>[()\[\]|?*+]|\{\d*,?\d*\})
    |(?P<unknown>.)""",
    re.VERBOSE,
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}
_IGNORED = "%ignore"


def pattern_of(syntax: str | None, definition: str) -> str | None:
    """None for a grammar that is recursive, too large, or beyond the Lark that is read here."""
    if syntax not in ("regex", "lark"):
        raise invalid("tools", 'In `tools`, the `syntax` of a grammar must be "lark" or "regex".')
    if len(definition) > MAX_PATTERN_CHARS:
        return None
    try:
        regex = _Lark(definition).regex() if syntax == "lark" else _without_anchors(definition)
    except (ValueError, LookupError, RecursionError):
        return None
    return f"^(?:{regex})$"


class _Lark:
    """An expression of Lark's is one of a regex, but for its words."""

    def __init__(self, source: str) -> None:
        self._bodies: dict[str, list[re.Match[str] | str]] = {}
        self._regexes: dict[str, str | None] = {}  # None while it is being made
        self._room = 8 * MAX_PATTERN_CHARS  # for all rules' regexes together
        body: list[re.Match[str] | str] = []
        for token in _TOKEN.finditer(source):
            if token.lastgroup == "head":
                body = self._bodies.setdefault(token["defined"] or _IGNORED, [])
                body += ["|"] if body else []
            elif token.lastgroup == "imported":
                self._regexes |= {n: _COMMON[n] for n in re.findall(r"\b[A-Z_]+\b", token[0])}
            elif token.lastgroup == "unknown":
                raise ValueError(token[0])
            elif token.lastgroup != "skipped":
                body.append(token)

    def regex(self) -> str:
        regex = self._gap() + f"(?:{self._regex_of('start')})"
        if len(regex) > MAX_PATTERN_CHARS:
            raise ValueError("too large")
        return regex

    def _gap(self) -> str:
        return f"(?:{self._regex_of(_IGNORED)})*" if _IGNORED in self._bodies else ""

    def _regex_of(self, name: str) -> str:
        if name not in self._regexes:
            if name not in self._bodies:
                raise invalid("tools", f"A grammar in `tools` does not define {name[:80]!r}.")
            self._regexes[name] = None
            gap = self._gap() if _is_rule(name) else ""
            self._regexes[name] = "".join(self._part(token, gap) for token in self._bodies[name])
        if (regex := self._regexes[name]) is None:
            raise ValueError("recursive")
        return regex

    def _part(self, token: re.Match[str] | str, gap: str) -> str:
        if isinstance(token, str):
            return token
        match token.lastgroup:
            case "operator":
                return _BRACKETS.get(token[0], token[0].replace("{,", "{0,"))
            case "count":
                return f"{{{token['least']},{token['most'] or token['least']}}}"
            case "name":
                regex, gap = self._regex_of(token[0]), "" if _is_rule(token[0]) else gap
            case "range":
                regex = f"[{token['low']}-{token['high']}]"
            case "literal":
                regex = _with_flags(_escaped(json.loads(token["quoted"])), token["any_case"])
            case _:
                regex = _with_flags(token["body"], token["flags"])
        self._room -= len(regex) + len(gap)
        if self._room < 0:
            raise ValueError("too large")
        return f"(?:(?:{regex}){gap})" if gap else f"(?:{regex})"


def _is_rule(name: str) -> bool:
    """Ignored text may follow a rule's terminals, but not stand inside one."""
    return name.islower() and name != _IGNORED


def _escaped(text: str) -> str:
    text.encode()  # half of a surrogate pair could be sent to no worker
    marked = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
    return re.sub(r"[\x00-\x1f]", lambda found: f"\\x{ord(found[0]):02x}", marked)


def _with_flags(regex: str, flags: str) -> str:
    return f"(?{flags}:{regex})" if flags else regex


def _without_anchors(regex: str) -> str:
    return re.sub(r"(?<!\\)\$\Z", "", regex.removeprefix("^"))
