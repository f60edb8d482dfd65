"""A prompt as a Jinja template over a table's columns. A cell is only ever a value in it."""

from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.cli.batch.tables.table import as_text
from shared.errors import StartError

ALL_COLUMNS = "columns"  # for names that are not identifiers


def _shown(value: Any) -> Any:
    return as_text(value) if isinstance(value, list | dict | bool | bytes | float | None) else value


_environment = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_shown)
_environment.globals = {}  # or one would stand in for a missing column of its name
_environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "default": str}


class PromptTemplate:
    def __init__(self, flag: str, text: str) -> None:
        try:
            tree, self._template = _environment.parse(text), _environment.from_string(text)
        except TemplateSyntaxError as error:
            raise StartError(
                f"{flag} is not a valid template, on its line {error.lineno}: {error.message}. A "
                'column is {{ text }}, or {{ columns["Ticket text"] }} if its name has a space.'
            ) from None
        names = meta.find_undeclared_variables(tree)
        self.uses_columns = bool(names)
        self.columns = (names - {ALL_COLUMNS}) | {
            item.arg.value
            for item in tree.find_all(nodes.Getitem)
            if isinstance(item.node, nodes.Name)
            and item.node.name == ALL_COLUMNS
            and isinstance(item.arg, nodes.Const)
            and isinstance(item.arg.value, str)
        }

    def render(self, row: dict[str, Any]) -> str:
        """It may raise anything, as the template is a program."""
        # An empty cell is the same in every format, whether its file has null or no text there.
        cells = {name: "" if cell is None else cell for name, cell in row.items()}
        return self._template.render(cells | {ALL_COLUMNS: cells})
