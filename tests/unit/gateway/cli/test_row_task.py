"""From a row to its request, and from an answer to its cells."""

from enum import Enum

import pydantic
import pytest

from gateway.cli.batch.answer_schema import AnswerSchema
from gateway.cli.batch.options import TableOptions, Target
from gateway.cli.batch.results import RowError
from gateway.cli.batch.row_task import Answer, ChatTask
from shared.errors import StartError


def prompt_for(template, **row):
    task = ChatTask(TableOptions(prompt=template), {})
    return task.body(row, {name: row[name] for name in task.wanted})["messages"][0]["content"]


def test_a_cell_is_a_value_and_never_a_template():
    assert prompt_for("<{{ text }}>", text="{{ 7 * 7 }} & {% raw") == "<{{ 7 * 7 }} & {% raw>"
    assert prompt_for("{{ a }} {{ b.c }}", a=["é", None], b={"c": None}) == '["é",null] '


def test_columns_are_found_by_name_by_subscript_and_in_a_loop():
    task = ChatTask(TableOptions(prompt="{{ range }} {{ columns['€'] }}", system="{{ b }}"), {})
    assert task.wanted == {"range", "€", "b"}
    loop = "{% for name, cell in columns.items() %}{{ name }}={{ cell }};{% endfor %}"
    assert prompt_for(loop, a=1, b="") == "a=1;b=;"


@pytest.mark.parametrize(
    ("template", "text", "code"),
    [
        ("{{ text.__class__.__mro__ }}", "a", "template_error"),
        ("{{ text.titel }}", {"title": "a"}, "template_error"),
        ("Classify: {{ text }}", " ", "empty_input"),
    ],
)
def test_a_row_that_gives_no_prompt_fails(template, text, code):
    with pytest.raises(RowError) as caught:
        prompt_for(template, text=text)
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("template", "cause"), [("Classify {text}", "uses no column"), ("{{ a b }}", "not a valid")]
)
def test_a_template_that_cannot_be_meant_is_refused(template, cause):
    with pytest.raises(StartError, match=cause):
        ChatTask(TableOptions(prompt=template), {})


class Kind(Enum):
    BUG = "bug"


class Label(pydantic.BaseModel):
    kind: Kind
    score: float = pydantic.Field(le=1)
    count: int | None = None
    tags: list[Kind] = []
    parent: "Label | None" = None


@pytest.mark.parametrize("wrap", [dict, lambda s: {"json_schema": {"name": "a", "schema": s}}])
def test_a_schema_from_pydantic_gives_typed_columns(wrap):
    schema = AnswerSchema(wrap(Label.model_json_schema()))
    types = ["string", "number", "integer", "string[]", "json"]
    assert schema.columns == list(zip(Label.model_fields, types, strict=True))
    cells = schema.cells('{"kind": "bug", "score": 1, "count": 2.0}')
    assert repr(cells) == "['bug', 1.0, 2, None, None]"


@pytest.mark.parametrize(
    ("answer", "code", "cause"),
    [
        (Answer('{"kind": "bug", "score": 1}', is_cut_off=True), "cut_off", "--max-tokens"),
        (Answer('{"kind": "bug", "score": 2}'), "schema_mismatch", r"\$.score: 2 is greater"),
        (Answer("Sorry"), "schema_mismatch", "not valid JSON"),
        (Answer(f'{{"kind": "bug", "score": 1, "count": {2**63}}}'), "schema_mismatch", "64 bits"),
    ],
)
def test_an_answer_that_does_not_fit_fails_its_row(answer, code, cause):
    task = ChatTask(TableOptions(prompt="{{ a }}", schema=Label.model_json_schema()), {})
    with pytest.raises(RowError, match=cause) as caught:
        task.cells(answer)
    assert caught.value.code == code


def test_a_schema_that_is_no_object_fills_one_column_and_none_is_fetched():
    schema = AnswerSchema({"enum": ["yes", "no"]})
    assert (schema.columns, schema.cells('"no"')) == ([("output", "string")], ["no"])
    with pytest.raises(RowError, match="not in it"):
        AnswerSchema({"$ref": "http://127.0.0.1:1/a.json"}).cells("1")


def test_the_model_is_asked_for_each_property_and_no_others_unless_the_schema_says_otherwise():
    loose = {"properties": {"a": {}, "b": {}}}
    closed = {"type": "object", "required": ["a", "b"], "additionalProperties": False}
    assert AnswerSchema(loose).schema == loose | closed
    assert AnswerSchema(loose | {"required": []}).schema["required"] == []


@pytest.mark.parametrize(
    "schema",
    [
        {"label": "string"},
        {"type": "text"},
        {"properties": {"label": {"enums": ["a"]}}},
        {"properties": {"label": {}}, "required": ["lable"]},
    ],
)
def test_an_example_or_a_wrong_schema_is_refused(schema):
    with pytest.raises(StartError, match="--schema"):
        AnswerSchema(schema)


def test_a_retry_keeps_what_it_is_not_given_anew():
    earlier = TableOptions(prompt="a", body={"max_tokens": 1, "seed": 2}, limit=3)
    merged = TableOptions(prompt="b", body={"max_tokens": 9}).over(earlier)
    assert merged == TableOptions(prompt="b", body={"max_tokens": 9, "seed": 2}, limit=3)
    own, remote = Target(None, "m", ["--a"]), Target("http://a", "m")
    assert Target(serve_flags=["--b"]).over(own) == Target(None, "m", ["--a", "--b"])
    assert [Target().over(own), Target().over(remote), Target("http://a").over(own)] == [
        own,
        remote,
        remote,
    ]
