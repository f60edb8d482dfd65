"""Tells whether a worker that started now would run the same code on the same files."""

import contextlib
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gateway.supervisor.weights import WEIGHTS, stamp_weights

# Tokenizers, templates, settings and a model's own code lie beside its weights.
_MODEL_FILES = WEIGHTS | {".json", ".jinja", ".model", ".tiktoken", ".py"}


class Sources(NamedTuple):
    model_files: str
    code: str


def stamp_sources(engine: dict[str, Any]) -> Sources:
    code = stamp_code(engine["engine"], engine["parsers"]["tool_parser_plugin"])
    return Sources(stamp_weights(engine, _MODEL_FILES), code)


def stamp_code(engine: str, plugin: str | None = None) -> str:
    """Code counts by its content, as an install gives every file a new time."""
    digest = hashlib.sha256(repr(_installed_packages()).encode())
    for file in _code_files(engine, plugin):
        with contextlib.suppress(OSError):
            digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()


def _code_files(engine: str, plugin: str | None) -> Iterator[Path]:
    own_engine = engine.rpartition(":")[0]
    for module in filter(None, ("engine_worker", "shared", own_engine)):
        top, *rest = module.split(".")  # finding more than its top package would import that
        if (spec := importlib.util.find_spec(top)) is None:
            continue
        for root in spec.submodule_search_locations or filter(None, [spec.origin]):
            path = Path(root, *rest)
            yield from sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
    if plugin:
        yield Path(plugin)


def _installed_packages() -> list[str]:
    """With their versions. Headrace's own says nothing of which part of it has changed."""
    names = {path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")}
    return sorted(name for name in names if not name.startswith("headrace-"))
