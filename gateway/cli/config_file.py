"""Reads --config. Its keys are the flags' names, as in vLLM's YAML, and `profiles`."""

import json
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gateway.profiles import Profile
from shared.errors import StartError


@dataclass
class Config:
    model: str | None = None
    flags: list[str] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)


def read_config(name: str) -> Config:
    entries = _with_underscores(_load(Path(name).expanduser()))
    config = Config()
    if (model := entries.pop("model", None)) is not None:
        config.model = str(model)
    config.profiles = _profiles(name, entries.pop("profiles", None) or [])
    for key, value in entries.items():
        config.flags += _flag(key.replace("_", "-"), value)
    return config


def _load(path: Path) -> dict[Any, Any]:
    import yaml  # the front starts quicker without it

    readers = {".toml": tomllib.loads, ".yaml": yaml.safe_load, ".yml": yaml.safe_load}
    if (read := readers.get(path.suffix.lower())) is None:
        raise StartError(f"--config {path} must be a .toml, .yaml or .yml file")
    try:
        entries = read(path.read_text("utf-8-sig")) or {}  # type: ignore[operator]
    except UnicodeDecodeError:
        raise StartError(f"--config {path} must be saved as UTF-8") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartError(f"cannot read --config {path}: {error}") from error
    if not isinstance(entries, dict):
        raise StartError(f"--config {path} must map the names of flags to their values")
    return entries


def _with_underscores(entries: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lstrip("-").replace("-", "_"): value for key, value in entries.items()}


def _profiles(name: str, listed: Any) -> list[Profile]:
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise StartError(f"in {name}, `profiles` must be a list; in TOML, write [[profiles]]")
    entries = [_with_underscores(entry) for entry in listed]
    for entry in entries:
        for key in ("match", "stop"):
            if isinstance(entry.get(key), str):
                entry[key] = [entry[key]]
    try:
        return msgspec.convert(entries, list[Profile])
    except msgspec.ValidationError as error:
        raise StartError(f"in {name}: {str(error).replace('`$', '`profiles')}") from None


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
