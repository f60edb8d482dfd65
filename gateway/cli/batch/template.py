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
                'column is {{ ticket_text }}, or {{ columns["Price (€)"] }} if its name has signs.'
            ) from None
        names = meta.find_undeclared_variables(tree)
        picked = [
            item.arg.value
            for item in tree.find_all(nodes.Getitem)
            if _is_all_columns(item.node)
            and isinstance(item.arg, nodes.Const)
            and isinstance(item.arg.value, str)
        ]
        self.columns = (names - {ALL_COLUMNS}) | set(picked)
        self.uses_whole_row = sum(map(_is_all_columns, tree.find_all(nodes.Name))) > len(picked)

    def render(self, row: dict[str, Any], named: dict[str, Any]) -> str:
        """`named` has the cells of its `columns`. It may raise anything, as it is a program."""
        return self._template.render(named | {ALL_COLUMNS: _Columns(row, named)})


class _Columns(dict[str, Any]):
    """A loop gives each column once, and a subscript also takes a loose name."""

    def __init__(self, row: dict[str, Any], named: dict[str, Any]) -> None:
        super().__init__(row)
        self._named = named

    def __missing__(self, name: str) -> Any:
        return self._named[name]


def _is_all_columns(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == ALL_COLUMNS
