"""Reads --config. Its keys are the flags' names, as in vLLM's YAML, and three kinds of list."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from gateway.cli.config_syntax import load, parsed, setting_name
from gateway.cli.flags import SERVER_FLAGS, flags_with_values
from gateway.paths import from_home
from gateway.profiles import Profile
from gateway.settings import KeySettings
from shared.errors import StartError

T = TypeVar("T")

_SECRETS = ("api-key", "admin-key")
_VARIABLE = re.compile(r"\$\{.+\}|\$[A-Z][A-Z_]+|os\.environ/\w+")
# To pass over an empty one of these would leave the server more open than its file looks.
_GUARDS = (*_SECRETS, "keys", "ssl-certfile", "ssl-ca-certs", "ssl-cert-reqs")


@dataclass
class Section:
    """The top of the file, or one of its `models`."""

    model: str | None = None
    flags: list[str] = field(default_factory=list)
    profiles: list[Profile] | None = None


@dataclass
class Config:
    top: Section = field(default_factory=Section)
    models: list[Section] = field(default_factory=list)
    keys: list[KeySettings] = field(default_factory=list)


def read_config(name: str) -> Config:
    loaded = load(from_home(name))
    try:
        entries = _by_name("", loaded)
        if "config" in entries:
            raise StartError("`config` cannot name another file")
        _refuse_unfilled("", {name: entries[name] for name in _GUARDS if name in entries})
        keys = _tables("keys", entries.pop("keys", None))
        for place, key in enumerate(keys):
            _refuse_unfilled(f"keys[{place}].", key)
        tables = _tables("models", entries.pop("models", None))
        models = [_model(f"models[{place}]", table) for place, table in enumerate(tables)]
        return Config(_section("", entries), models, _convert("keys", keys, KeySettings))
    except StartError as error:
        raise StartError(f"in {name}: {error}") from None


def _refuse_unfilled(where: str, entries: dict[str, Any]) -> None:
    for name, value in entries.items():
        items = given if isinstance(given := parsed(value), list) else [given]
        if given in ([], {}, "") or None in items:
            hint = " In YAML, a value that begins with # needs quotes." * (None in items)
            raise StartError(
                f"`{where}{name}` is empty. Give it a value, or take it out to do without.{hint}"
            )
        # Anyone could guess such a key.
        if name in (*_SECRETS, "key") and any(_VARIABLE.fullmatch(str(item)) for item in items):
            raise StartError(
                f"`{where}{name}` names a variable, and the file is not expanded. Use "
                "HEADRACE_API_KEY, or `key-env` in `keys`."
            )


def _model(where: str, entries: dict[str, Any]) -> Section:
    for name in entries.keys() & {*SERVER_FLAGS, "keys", "models"}:
        raise StartError(f"`{where}.{name}` is for the whole server: put it at the file's top")
    if parsed(entries.get("model")) in (None, ""):
        raise StartError(f"`{where}.model` is missing")
    return _section(f"{where}.", entries)


def _section(where: str, entries: dict[str, Any]) -> Section:
    model, section = entries.pop("model", None), Section()
    if parsed(model) is not None:
        section.model = str(model)
    if "profiles" in entries:
        where += "profiles"
        section.profiles = _convert(where, _tables(where, entries.pop("profiles")), Profile)
    section.flags = [word for name, value in entries.items() for word in _flag(name, value)]
    return section


def _by_name(where: str, entries: dict[Any, Any]) -> dict[str, Any]:
    named = {}
    for key, value in entries.items():
        if (name := setting_name(key)) in named:
            raise StartError(f"`{where}{name}` is set twice")
        named[name] = value
    return named


def _tables(where: str, listed: Any) -> list[dict[str, Any]]:
    listed = [] if parsed(listed) is None else listed
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        header = re.sub(r"\[\d+\]", "", where)
        raise StartError(f"`{where}` must be a list of tables; in TOML, write [[{header}]]")
    return [_by_name(f"{where}[{place}].", entry) for place, entry in enumerate(listed)]


def _convert(where: str, tables: list[dict[str, Any]], kind: type[T]) -> list[T]:
    fields = [{n.replace("-", "_"): _field(n, value) for n, value in t.items()} for t in tables]
    try:
        return msgspec.convert(fields, list[kind], strict=False)  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        raise StartError(str(error).replace("`$", f"`{where}")) from None


def _field(name: str, value: Any) -> Any:
    if parsed(value) is None or isinstance(value, dict):
        return parsed(value)
    if name in ("match", "stop", "models"):
        return list(map(_word, value if isinstance(value, list) else [value]))
    return _word(value) if name in ("name", "key", "key-env") else parsed(value)


def _flag(name: str, value: Any) -> list[str]:
    given, takes_value = parsed(value), name in flags_with_values()
    if given is None or given == []:
        # An empty list replaces the default, or what the top of the file gives each model.
        is_empty_list = flags_with_values().get(name) == "*" and (given == [] or not value)
        return [f"--{name}"] if is_empty_list else []
    if isinstance(given, bool) and not takes_value:
        return [f"--{name}" if given else f"--no-{name}"]
    if not isinstance(value, list):
        return [f"--{name}={_word(value)}"]
    if name in _SECRETS:  # a key loses the space again, and may so begin with a dash
        return [f"--{name}", *(f" {_word(item)}" for item in value)]
    if any(_word(item).startswith("--") for item in value):
        raise StartError(f"`{name}` lists a flag, where it needs values")
    return [f"--{name}", *map(_word, value)]


def _word(value: Any) -> str:
    return json.dumps(parsed(value), default=str) if isinstance(value, dict | list) else str(value)
