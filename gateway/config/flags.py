"""Reads a command line, with a parser that is made from the schema."""

import argparse
import itertools
import re
from dataclasses import dataclass, field
from typing import Any, NoReturn

from gateway.config.engine_flags import take_model
from gateway.config.options import Option
from gateway.config.spelling import mistyped
from gateway.config.vllm_flags import without_vllm_front_flags
from shared.errors import StartError


@dataclass
class Layer:
    """What one source says: the command line, the top of the file, or one of its `models`."""

    values: dict[str, Any] = field(default_factory=dict)  # by the option's name
    engine_flags: list[str] = field(default_factory=list)

    def under(self, other: "Layer") -> "Layer":
        """Of a flag that an engine is given twice, the last counts."""
        return Layer(self.values | other.values, self.engine_flags + other.engine_flags)


class CommandParser(argparse.ArgumentParser):
    def __init__(self, prog: str, **texts: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, formatter_class=formatter, allow_abbrev=False, **texts)

    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message} (see `{self.prog} --help`)")


def read_flags(parser: CommandParser, options: dict[str, Option], words: list[str]) -> Layer:
    for section, members in itertools.groupby(options.values(), lambda option: option.section):
        group = parser.add_argument_group(section.__doc__)
        for option in members:
            default = f" Default: {option.default_text}" if option.default_text else ""
            how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if read := option.read:
                how = {"metavar": read.metavar, "nargs": read.nargs}
            meaning = option.meaning.replace("`", "") + default
            group.add_argument(*option.flags, dest=option.name, help=meaning, **how)
    given, rest = parser.parse_known_args(list(map(with_dashes, words)))
    layer = Layer({}, without_vllm_front_flags(rest))
    for name, typed in vars(given).items():
        try:
            if isinstance(typed, bool):
                layer.values[name] = typed
            elif typed is not None:
                texts = typed if isinstance(typed, list) else [typed]
                layer.values[name] = options[name].value_of(texts)
        except ValueError as error:
            parser.error(f"argument --{name}: {error}")
    # MODEL is not declared, or argparse would take the value of an engine's flag for it.
    if named := take_model(layer.engine_flags):
        if model := layer.values.get("model"):
            raise StartError(f"two models are named: {model!r} and {named!r}")
        layer.values["model"] = named
    known = [flag[2:] for option in options.values() for flag in option.flags]
    for word in layer.engine_flags:
        flag = word.partition("=")[0]
        if flag.startswith("--") and (meant := mistyped(flag, known)):
            raise StartError(f"there is no flag {flag}. Did you mean --{meant}?")
    return layer


def by_flag(words: list[str]) -> dict[str, list[str]]:
    """The values of each of an engine's flags, by its name. The last of a name counts."""
    return {name: values for name, values, _ in split_flags(words)}


def split_flags(words: list[str]) -> list[tuple[str, list[str], list[str]]]:
    """Each flag's name, its values, and all of its words."""
    flags: list[tuple[str, list[str], list[str]]] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word) or not flags:
            name, equals, value = word.lstrip("-").partition("=")
            flags.append((name, [value] if equals else [], []))
        else:
            flags[-1][1].append(word)
        flags[-1][2].append(word)
    return flags


def with_dashes(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len, and scripts rely on that."""
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)
