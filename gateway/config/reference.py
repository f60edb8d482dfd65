"""Writes the tables of docs/configuration.md: `python -m gateway.config.reference`."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from gateway.config.options import options_of
from gateway.config.schema import ModelConfig, ServerConfig, WorkerConfig


def with_tables(page: str) -> str:
    for config in (ServerConfig, ModelConfig, WorkerConfig):
        start, end = f"<!-- {config.__name__} -->", f"<!-- end of {config.__name__} -->"
        before, _, after = re.split(f"{start}(.*){end}", page, flags=re.DOTALL)
        page = "\n".join([before + start, *_tables(config), "", end + after])
    return page


def _tables(config: type) -> Iterator[str]:
    for section, options in itertools.groupby(options_of(config).values(), lambda o: o.section):
        yield f"\n### {section.__doc__}\n\n| Flag | Default | Meaning |\n|---|---|---|"
        for option in options:
            value = f" {option.read.metavar}".replace("|", "\\|") if option.read else ""
            flags = ", ".join(f"`{flag}{value}`" for flag in option.flags)
            default = f"`{option.default_text}`" if option.default_text else ""
            yield f"| {flags} | {default} | {option.meaning} |"


if __name__ == "__main__":
    path = Path("docs/configuration.md")
    path.write_text(with_tables(path.read_text()))
