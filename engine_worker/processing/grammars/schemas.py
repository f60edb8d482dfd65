"""Brings a JSON schema into a form that llguidance can enforce.

Any schema loses what asks for nothing, such as the bounds of a machine's integer. One that is not
strict also loses each keyword that cannot be enforced.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any, TypeGuard
from urllib.parse import unquote

from llguidance import LLMatcher
from msgspec.structs import replace

from shared.errors import invalid
from shared.sampling import Grammar

# llguidance writes a symbol for each item that an array counts, and has 65,000.
MAX_COUNTED_ITEMS = 20_000
BEYOND_ANY_ANSWER = 1_000_000  # items or characters
LARGEST_INTEGER = 2**63 - 1024  # llguidance reads a bound as a double, and then as an int64
LARGEST_NUMBER, SMALLEST_NUMBER = 1e18, 1e-30

Schema = dict[str, Any]

_HAVE_A_SCHEMA = ("items", "prefixItems", "additionalItems", "additionalProperties")
_HAVE_SCHEMAS = ("allOf", "anyOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# Where two keywords contradict each other, the one that comes first here stays.
_FIRST = ("type", "properties", "required", "items", "enum", "const")
_NOT_A_REGEX = re.compile("unclosed|unopened")


@functools.lru_cache(32)
def enforceable(grammar: Grammar) -> Grammar:
    if grammar.kind != "json":
        return grammar
    schema = _Simplifier(grammar).simplified(json.loads(grammar.source))
    if grammar.loose_parts and _fault(schema):
        loosener = _Loosener(schema, grammar.field)
        for name in grammar.loose_parts:
            if name:
                schema["$defs"][name] = loosener.loosened_part(name)
            else:
                schema = loosener.loosened_whole()
    return replace(grammar, source=json.dumps(schema))


def for_llguidance(schema: Schema, whitespace: str | None = None) -> str:
    """The options go inside the schema, so that they reach vLLM's copy of llguidance too."""
    # One line, as free white space lets a model fill its whole budget with it.
    layout = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    options = {"whitespace_pattern": whitespace} if whitespace else layout
    return json.dumps({**schema, "x-guidance": {**options, "coerce_one_of": True}})


def _fault(schema: Schema) -> str:
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(for_llguidance(schema)))


def _with_children(node: Schema, change: Callable[[Any], Any]) -> Schema:
    changed = dict(node)
    for keyword in node.keys() & {*_HAVE_A_SCHEMA, *_HAVE_SCHEMAS}:
        value = node[keyword]
        changed[keyword] = list(map(change, value)) if isinstance(value, list) else change(value)
    for keyword in node.keys() & _NAME_SCHEMAS:
        if isinstance(node[keyword], dict):
            changed[keyword] = {name: change(child) for name, child in node[keyword].items()}
    return changed


class _Simplifier:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._items_left: float = MAX_COUNTED_ITEMS

    def simplified(self, schema: Schema) -> Schema:
        loose = self._grammar.loose_parts
        if not loose or "" in loose:
            return self._node(schema, is_strict=not loose) or {"not": {}}
        parts = schema.pop("$defs")
        # The strict parts come first, to have the items that can be counted.
        names = sorted(parts, key=lambda name: name in loose)
        return schema | {"$defs": {n: self._node(parts[n], n not in loose) for n in names}}

    def _node(self, given: Any, is_strict: bool) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):  # zod's way to say that a value is absent
            return False
        node = _with_children(given, lambda child: self._node(child, is_strict))
        if node.get("propertyNames") == {"type": "string"}:
            del node["propertyNames"]
        for keyword in node.keys() & {"maxItems", "maxLength", "maxProperties"}:
            if _is_number(node[keyword]) and node[keyword] >= BEYOND_ANY_ANSWER:
                del node[keyword]
        for keyword in node.keys() & {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}:
            if _is_number(node[keyword]):
                _narrow(node, keyword)
        self._count_items(node, is_strict)
        if self._grammar.closes_objects and "properties" in node:
            node.setdefault("additionalProperties", False)
        return node or {"title": "anything"}

    def _count_items(self, node: Schema, is_strict: bool) -> None:
        for keyword in ("minItems", "maxItems"):
            if not _is_number(count := node.get(keyword)):
                continue
            if count <= self._items_left:
                self._items_left -= count
            elif is_strict:
                field = self._grammar.field
                raise invalid(
                    field,
                    f"In `{field}`, `{keyword}` of {count} cannot be enforced: the bounds of a "
                    f"strict schema's arrays may come to {MAX_COUNTED_ITEMS} in all.",
                )
            else:
                del node[keyword]


def _is_number(value: Any) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _narrow(node: Schema, keyword: str) -> None:
    """To the nearest bound that llguidance can write, and that allows nothing new."""
    bound, is_lower = node[keyword], keyword.endswith("inimum")
    types = node.get("type") if isinstance(node.get("type"), list) else [node.get("type")]
    largest = LARGEST_INTEGER if "integer" in types else LARGEST_NUMBER  # type: ignore[operator]
    inward = 1 if is_lower else -1
    if bound * inward <= -largest:
        del node[keyword]
        node["minimum" if is_lower else "maximum"] = -inward * largest
    elif 0 < bound * inward < SMALLEST_NUMBER:
        node[keyword] = inward * SMALLEST_NUMBER


class _Loosener:
    def __init__(self, root: Schema, field: str) -> None:
        self._root = root
        self._field = field
        self._faults = functools.cache(lambda text: _fault(json.loads(text)))

    def loosened_whole(self) -> Schema:
        loosened: Schema = self._node(self._root)
        return _only_type(self._root) if _fault(loosened) else loosened

    def loosened_part(self, name: str) -> Schema:
        def compiles(part: Schema) -> bool:
            return not _fault({"$ref": f"#/$defs/{name}", "$defs": {name: part}})

        if compiles(part := self._root["$defs"][name]) or compiles(part := self._node(part)):
            return dict(part)
        return _only_type(part)

    def _node(self, given: Any) -> Any:
        """Each keyword is tried with those that are kept, and with any value for its children."""
        if not isinstance(given, dict):
            return given if isinstance(given, bool) else {}
        node, shallow = _with_children(given, self._node), _with_children(given, lambda _: {})
        if "$ref" in node and not self._resolves(shallow.pop("$ref")):
            self._refuse_unless_tools(f"its `$ref` {str(node.pop('$ref'))[:200]!r} leads nowhere")
        if not self._faults(json.dumps(shallow)):
            return node
        kept: Schema = {}
        for keyword in sorted(shallow, key=lambda keyword: keyword not in _FIRST):
            if not (fault := self._faults(json.dumps(kept | {keyword: shallow[keyword]}))):
                kept[keyword] = shallow[keyword]
                continue
            del node[keyword]
            if keyword == "pattern" and _NOT_A_REGEX.search(fault.rpartition("error:")[2]):
                self._refuse_unless_tools(f"its `pattern` {given[keyword][:200]!r} is no regex")
        return node

    def _resolves(self, reference: Any) -> bool:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return False
        target: Any = self._root
        for step in reference.split("/")[1:]:
            step = unquote(step).replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, ValueError, TypeError):
                return False
        return True

    def _refuse_unless_tools(self, mistake: str) -> None:
        """A client has written its own format, but only passes on the tools of others."""
        if self._field != "tools":
            raise invalid(self._field, f"`{self._field}` cannot be compiled: {mistake}.")


def _only_type(schema: Schema) -> Schema:
    typed = {"type": schema.get("type")}
    return {} if _fault(typed) else typed
