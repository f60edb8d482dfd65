"""What is asked about each row of a table, and which cells its answer becomes."""

from typing import Any

import msgspec
from msgspec import Struct

from gateway.cli.batch.answer_schema import AnswerSchema
from gateway.cli.batch.options import TableOptions
from gateway.cli.batch.results import Body, RowError
from gateway.cli.batch.tables.table import Cells, Column, as_text
from gateway.cli.batch.template import PromptTemplate
from gateway.config.schema import DEFAULT_MODEL
from shared.errors import StartError

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Answer(Struct, array_like=True):
    output: str | list[float]
    is_cut_off: bool = False


class _Embedding(Struct):
    embedding: list[float]


class ChatTask:
    endpoint, default_model = "/v1/chat/completions", DEFAULT_MODEL

    def __init__(self, options: TableOptions, body: dict[str, Any]) -> None:
        texts = {"system": ("--system", options.system), "user": ("--prompt", options.prompt)}
        self._templates = {
            role: PromptTemplate(flag, text) for role, (flag, text) in texts.items() if text
        }
        self.wanted = frozenset(name for t in self._templates.values() for name in t.columns)
        self._uses_whole_row = any(t.uses_whole_row for t in self._templates.values())
        if not (self.wanted or self._uses_whole_row):
            raise StartError(
                "--prompt uses no column, so every row would be asked the same. Write a "
                "column's name in double braces, as in 'Classify: {{ text }}', "
                "or give a file as @NAME."
            )
        self._schema = None if options.schema is None else AnswerSchema(options.schema)
        self.columns = self._schema.columns if self._schema else [Column("output", "string")]
        self._body = body
        if self._schema:
            described = {"name": "answer", "schema": self._schema.schema}
            self._body = body | {
                "response_format": {"type": "json_schema", "json_schema": described}
            }

    def body(self, row: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
        if not self._uses_whole_row:
            _require_text(named)
        try:
            texts = {
                role: template.render(row, named) for role, template in self._templates.items()
            }
        except Exception as error:
            raise RowError("template_error", f"The prompt cannot be made: {error}") from None
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        return self._body | {"messages": messages}

    def answer(self, body: Body) -> Answer:
        message = body.choices[0].message
        return Answer((message and message.content) or "", body.is_cut_off)

    def cells(self, answer: Answer) -> Cells:
        assert isinstance(answer.output, str)
        if answer.is_cut_off and (self._schema or self._body.get("structured_outputs")):
            raise RowError(
                "cut_off",
                "The answer was cut off before its end. Raise --max-tokens, unless the model's "
                "context is full.",
            )
        return self._schema.cells(answer.output) if self._schema else [answer.output]


class EmbeddingTask:
    endpoint, default_model = "/v1/embeddings", DEFAULT_EMBEDDER
    columns = [Column("output", "vector")]

    def __init__(self, column: str, body: dict[str, Any]) -> None:
        self.wanted, self._column, self._body = frozenset([column]), column, body

    def body(self, row: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
        _require_text(named)
        return self._body | {"input": as_text(named[self._column])}

    def answer(self, body: Body) -> Answer:
        return Answer(msgspec.json.decode(body.data, type=list[_Embedding])[0].embedding)

    def cells(self, answer: Answer) -> Cells:
        return [answer.output]


def _require_text(named: dict[str, Any]) -> None:
    """A model would answer all the same, and its answer would look like any other."""
    if not any(as_text(cell).strip() for cell in named.values()):
        raise RowError("empty_input", f"The row has nothing in {' or '.join(map(repr, named))}.")
