"""Reads --config. Its keys are the flags' names, as in vLLM's YAML, and three kinds of list."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from gateway.config.flags import Layer
from gateway.config.options import Option, options_of
from gateway.config.profiles import Profile
from gateway.config.schema import ALIASES, KeyConfig, ModelConfig, ServerConfig
from gateway.config.spelling import mistyped
from gateway.config.syntax import load, parsed, setting_name
from gateway.config.vllm_flags import without_vllm_front_flags
from shared.errors import StartError

T = TypeVar("T")

_SECRETS = ("api-key", "admin-key")
_VARIABLE = re.compile(r"\$\{.+\}|\$[A-Z][A-Z_]+|os\.environ/\w+")
# To pass over an empty one of these would leave the server more open than its file looks.
_GUARDS = (*_SECRETS, "keys", "ssl-certfile", "ssl-ca-certs", "ssl-cert-reqs")


class ConfigFile(NamedTuple):
    top: Layer
    models: list[Layer]
    keys: list[KeyConfig]


def read_file(path: Path) -> ConfigFile:
    loaded = load(path)
    try:
        entries = _by_name("", loaded)
        if "config" in entries:
            raise StartError("`config` cannot name another file")
        if "key" in entries:  # or its secrets would go to the engine, and the server be open
            raise StartError("there is no setting `key`: write [[keys]], or `api-key`")
        _refuse_unfilled("", {name: entries[name] for name in _GUARDS if name in entries})
        keys = _tables("keys", entries.pop("keys", None))
        for place, key in enumerate(keys):
            _refuse_unfilled(f"keys[{place}].", key)
            for name in key.keys() & options_of(ServerConfig, ModelConfig):
                raise StartError(
                    f"`{name}` is in `keys[{place}]`, and is no setting of a key: "
                    "in TOML, put it above the first [[table]]"
                )
        tables = _tables("models", entries.pop("models", None))
        models = [model_layer(f"models[{place}].", table) for place, table in enumerate(tables)]
        return ConfigFile(_layer("", entries), models, _convert("keys", keys, KeyConfig))
    except StartError as error:
        raise StartError(f"in {path}: {error}") from None


def model_layer(where: str, entries: dict[str, Any]) -> Layer:
    entries = _by_name(where, entries)
    for name in entries.keys() & {*options_of(ServerConfig), *ALIASES, "keys", "models"}:
        raise StartError(f"`{where}{name}` is for the whole server: put it at the file's top")
    if parsed(entries.get("model")) in (None, ""):
        raise StartError(f"`{where}model` is missing")
    return _layer(where, entries)


def _layer(where: str, entries: dict[str, Any]) -> Layer:
    layer, options = Layer(), options_of(ServerConfig, ModelConfig)
    for name, value in entries.items():
        if name.startswith("no-") and parsed(value) is True:
            name, value = name.removeprefix("no-"), False
        given, option = parsed(value), options.get(ALIASES.get(name, name))
        texts = list(map(_word, value if isinstance(value, list) else [value]))
        is_list = isinstance(value, list)
        if is_list and name not in _SECRETS and any(text.startswith("--") for text in texts):
            raise StartError(f"`{where}{name}` lists a flag, where it needs values")
        if name == "profiles":
            layer.values[name] = _convert(where + name, _tables(where + name, value), Profile)
        elif not option and (meant := mistyped(name, [*options, *ALIASES, "keys", "models"])):
            raise StartError(f"there is no setting `{where}{name}`. Did you mean `{meant}`?")
        elif given in (None, []):
            # An empty list replaces the default, or what the top of the file gives each model.
            if option and option.read and option.read.nargs == "*" and not value:
                layer.values[option.name] = []
        elif option:
            layer.values[option.name] = _value(where, option, given, texts)
        elif isinstance(given, bool):
            layer.engine_flags.append(f"--{name}" if given else f"--no-{name}")
        else:
            layer.engine_flags += [f"--{name}", *texts] if is_list else [f"--{name}={texts[0]}"]
    layer.engine_flags = without_vllm_front_flags(layer.engine_flags)
    return layer


def _value(where: str, option: Option, given: Any, texts: list[str]) -> Any:
    if option.read is None:
        if not isinstance(given, bool):
            raise StartError(f"`{where}{option.name}` must be true or false")
        return given
    try:
        return option.value_of(texts)
    except ValueError as error:
        raise StartError(f"`{where}{option.name}`: {error}") from None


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


def _word(value: Any) -> str:
    return json.dumps(parsed(value), default=str) if isinstance(value, dict | list) else str(value)
