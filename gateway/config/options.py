"""The schema's fields as options, each with its flag, its help and the reader of its text."""

import ast
import functools
import inspect
import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

from msgspec.structs import fields

from gateway.config import schema, values
from gateway.config.schema import Section
from gateway.config.values import Read
from shared.settings import SIZE_UNITS


class Option(NamedTuple):
    name: str  # as a key of the config file; its flag has two dashes before it
    read: Read | None  # none for a switch
    default: Any
    section: type[Section]

    @property
    def flags(self) -> list[str]:
        aliases = [alias for alias, name in schema.ALIASES.items() if name == self.name]
        return [f"--{name}" for name in (self.name, *aliases)]

    @property
    def meaning(self) -> str:
        return _docstrings()[self.section.__name__][self.name]

    @property
    def default_text(self) -> str:
        """As one would type it. It is empty where the default is nothing."""
        if self.default and self.read and self.read.from_text is values.size:
            units = [unit for unit, size in SIZE_UNITS.items() if self.default % size == 0]
            unit = max(units, key=SIZE_UNITS.__getitem__)
            return f"{self.default // SIZE_UNITS[unit]}{unit}"
        return ",".join(self.default) if isinstance(self.default, list) else str(self.default or "")

    def value_of(self, texts: list[str]) -> Any:
        assert self.read
        if self.read.nargs:
            return [item for text in texts for item in self.read.from_text(text)]
        if len(texts) != 1:
            raise ValueError("takes one value, and not a list")
        return self.read.from_text(texts[0])


@functools.cache
def options_of(*configs: type) -> dict[str, Option]:
    """By name, in the schema's order."""
    options = {}
    for section in itertools.chain(*(_sections(config).values() for config in configs)):
        for field in fields(section):
            read = getattr(field.type, "__metadata__", [None])[0]
            if get_origin(field.type) is Literal:
                choices = get_args(field.type)
                read = Read(partial(values.choice, choices), "|".join(choices))
            name = field.name.replace("_", "-")
            options[name] = Option(name, read, getattr(section(), field.name), section)
    return options


def fill_sections(config: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `config` that are sections, with the values given by options' names."""
    by_field = {name.replace("-", "_"): value for name, value in given.items()}
    return {
        name: section(**{f: by_field[f] for f in section.__struct_fields__ if f in by_field})
        for name, section in _sections(config).items()
    }


def _sections(config: type) -> dict[str, type[Section]]:
    kinds = config.__annotations__.items()
    return {name: kind for name, kind in kinds if Section in getattr(kind, "__mro__", ())}


@functools.cache
def _docstrings() -> dict[str, dict[str, str]]:
    """Python does not keep a field's docstring, so it is read from the source."""
    by_class: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(schema)).body:
        if isinstance(node, ast.ClassDef):
            by_class[node.name] = own = dict(by_class.get(ast.unparse(node.bases[0]), {}))
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        own[name.replace("_", "-")] = " ".join(text.split())
    return by_class
