"""Takes the fields that OpenAI and vLLM have since renamed, and that clients still send."""

from typing import Any

from shared.errors import invalid

_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_OLD_NAMES = frozenset({*_GUIDED, "normalize", "functions", "function_call"})


def rename_old_fields(fields: dict[str, Any]) -> None:
    for name in sorted(fields.keys() & _OLD_NAMES):
        value = fields.pop(name)
        if name in _GUIDED:
            _put(fields, name, "structured_outputs", {_GUIDED[name]: value})
        elif name == "normalize":
            _put(fields, name, "use_activation", value)
        elif name == "function_call":
            if value != "none" or "tools" not in fields:
                choice = {"function": value} if isinstance(value, dict) else value
                _put(fields, name, "tool_choice", choice)
        elif not isinstance(value, list):
            raise invalid(name, f"`{name}` must be a list.")
        elif value:
            _put(fields, name, "tools", [{"function": function} for function in value])
            fields["parallel_tool_calls"] = False  # the reply has room for one call


def _put(fields: dict[str, Any], old: str, new: str, value: Any) -> None:
    if fields.get(new) not in (None, []):
        raise invalid(old, f"`{old}` is the old form of `{new}`, and one of them is enough.")
    fields[new] = value
