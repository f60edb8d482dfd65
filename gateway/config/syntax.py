"""Parses a TOML or YAML file, and keeps each value as it was typed."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import yaml

from gateway.config.sources import read_source
from shared.errors import StartError

_TEXT_SETTINGS = ("api-key", "admin-key", "key", "name", "model", "models", "served-model-name")


class Scalar(str):
    """Text that the format would read as something else, as YAML reads 0123 as 83."""

    value: Any

    @classmethod
    def of(cls, text: str, value: Any) -> Self:
        scalar = cls(text)
        scalar.value = value
        return scalar


def parsed(value: Any) -> Any:
    """With the format's own reading of every `Scalar` in it."""
    if isinstance(value, dict):
        return {str(key): parsed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(parsed, value))
    return value.value if isinstance(value, Scalar) else value


def setting_name(key: object) -> str:
    return str(key).lstrip("-").replace("_", "-")


def load(path: Path) -> dict[Any, Any]:
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise StartError(f"--config {path} must be a .toml, .yaml or .yml file")
    try:
        entries = read(read_source(path)) or {}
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


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        is_converted = isinstance(node, yaml.ScalarNode) and not isinstance(value, str)
        return Scalar.of(node.value, value) if is_converted else value

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Of two entries with one name, PyYAML would drop the first in silence."""
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if (name := setting_name(key.value)) in lines:
                problem = f"`{name}` is set on line {lines[name]}, and again"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[name] = key.start_mark.line + 1
        return node


def _read_toml(text: str) -> dict[str, Any]:
    entries = tomllib.loads(text, parse_float=lambda typed: Scalar.of(typed, float(typed)))
    _refuse_respelled(entries, set(re.findall(r"[+-]?\w+", text)))
    return entries


def _refuse_respelled(value: Any, words: set[str], name: str = "") -> None:
    """tomllib does not tell how an integer was written, so a key 1_000 would become 1000."""
    if isinstance(value, dict):
        for key, item in value.items():
            _refuse_respelled(item, words, setting_name(key))
    elif isinstance(value, list):
        for item in value:
            _refuse_respelled(item, words, name)
    elif name in _TEXT_SETTINGS and type(value) is int and str(value) not in words:
        raise ValueError(f"`{name}` is text, and needs quotes")


_READERS: dict[str, Callable[[str], Any]] = {
    ".toml": _read_toml,
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _Loader)),
}
