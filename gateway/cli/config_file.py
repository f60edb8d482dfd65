"""Reads --config. Its keys are the flags' names, as in vLLM's YAML, and three kinds of list."""

import json
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gateway.paths import from_home
from gateway.profiles import Profile
from gateway.settings import KeySettings
from shared.errors import StartError

T = TypeVar("T")


@dataclass
class Section:
    """The top of the file, or one of its `models`."""

    model: str | None = None
    flags: list[str] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)


@dataclass
class Config:
    top: Section = field(default_factory=Section)
    models: list[Section] = field(default_factory=list)
    keys: list[KeySettings] = field(default_factory=list)


def read_config(name: str, server_flags: set[str]) -> Config:
    entries = _with_underscores(_load(from_home(name)))
    try:
        keys = _convert("keys", _tables("keys", entries.pop("keys", None)), KeySettings)
        tables = _tables("models", entries.pop("models", None))
        models = [_model(f"models[{n}]", table, server_flags) for n, table in enumerate(tables)]
        return Config(_section("", entries), models, keys)
    except StartError as error:
        raise StartError(f"in {name}: {error}") from None


def _load(path: Path) -> dict[Any, Any]:
    import yaml  # the front starts quicker without it

    readers = {".toml": tomllib.loads, ".yaml": yaml.safe_load, ".yml": yaml.safe_load}
    if (read := readers.get(path.suffix.lower())) is None:
        raise StartError(f"--config {path} must be a .toml, .yaml or .yml file")
    try:
        entries = read(path.read_text("utf-8-sig")) or {}  # type: ignore[operator]
    except UnicodeDecodeError:
        raise StartError(f"--config {path} must be saved as UTF-8") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"'[^']{3,}'", "…", str(error.problem))
        raise StartError(f"cannot read --config {path}: {problem} (at line {line})") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartError(f"cannot read --config {path}: {error}") from error
    if not isinstance(entries, dict):
        raise StartError(f"--config {path} must map the names of flags to their values")
    return entries


def _model(where: str, entries: dict[str, Any], server_flags: set[str]) -> Section:
    for key in entries:
        if (flag := key.replace("_", "-")) in {*server_flags, "keys", "models"}:
            raise StartError(f"`{where}.{flag}` is for the whole server: put it at the file's top")
    if not entries.get("model"):
        raise StartError(f"`{where}.model` is missing")
    return _section(f"{where}.", entries)


def _section(where: str, entries: dict[str, Any]) -> Section:
    model = entries.pop("model", None)
    profiles = _tables(f"{where}profiles", entries.pop("profiles", None))
    return Section(
        None if model is None else str(model),
        [word for key, value in entries.items() for word in _flag(key.replace("_", "-"), value)],
        _convert(f"{where}profiles", profiles, Profile),
    )


def _with_underscores(entries: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lstrip("-").replace("-", "_"): value for key, value in entries.items()}


def _tables(where: str, listed: Any) -> list[dict[str, Any]]:
    listed = listed or []
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        header = re.sub(r"\[\d+\]", "", where)
        raise StartError(f"`{where}` must be a list of tables; in TOML, write [[{header}]]")
    return [_with_underscores(entry) for entry in listed]


def _convert(where: str, tables: list[dict[str, Any]], kind: type[T]) -> list[T]:
    for table in tables:
        for key in ("match", "stop", "models"):
            if isinstance(table.get(key), str):
                table[key] = [table[key]]
    try:
        return msgspec.convert(tables, list[kind], strict=False)  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        raise StartError(str(error).replace("`$", f"`{where}")) from None


def _flag(name: str, value: Any) -> list[str]:
    if value is None or value == []:
        return []
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(_word, value)]
    return [f"--{name}={_word(value)}"]


def _word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)
