"""Reading and checking a batch's input."""

import codecs
import gzip
import json

import pytest

from gateway.batches import input as rows_module
from gateway.batches.input import MAX_PROBLEMS, count_rows, read_lines, validate
from gateway.storage.schema import Place
from tests.support.batches import jsonl, row

# Python's `splitlines` would break the first of these twice.
ROWS = [row("a", prompt="one\u2028two\x85three"), row("é")]
CLEAN = jsonl(ROWS)


@pytest.fixture
def check(tmp_path):
    def check(content):
        (path := tmp_path / "in.jsonl").write_bytes(content)
        found = []
        problems = validate(
            path, 1000, lambda _, r: found.append((r.custom_id, json.loads(bytes(r.body))))
        )
        assert problems or count_rows(path) == len(found)
        return problems or found

    return check


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n \t\r\n" + CLEAN.replace(b"\n", b" \n\n  ") + b"\n",
        CLEAN.rstrip(),
        b"".join(codecs.BOM_UTF8 + jsonl([one]) for one in ROWS),
        CLEAN.replace(b'"POST"', b'"post"').replace(b", ", b",\r"),
    ],
)
def test_files_as_people_save_them(check, content):
    assert check(content) == [(one["custom_id"], one["body"]) for one in ROWS]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(ROWS).encode(), "JSON array"),
        (json.dumps(ROWS, indent=2).encode(), "JSON array"),
        (json.dumps(ROWS[0], indent=2).encode(), "indented JSON"),
        (b"custom_id,prompt\na,hello\n", "CSV"),
        *((CLEAN.decode().encode(f"utf-16{order}"), "UTF-16") for order in ("", "-le", "-be")),
        (gzip.compress(CLEAN, mtime=0), "compressed"),
    ],
)
def test_another_kind_of_file_gets_one_message_that_says_what_is_wanted(check, content, cause):
    [problem] = check(content)
    assert cause in problem.message
    assert "JSON Lines in UTF-8" in problem.message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"custom_id": "b", "body": {"prompt": "x"}', "not valid JSON"),
        (b'{"custom_id": "b", "body": {}} {}', "not valid JSON"),
        (b'{"custom_id": "b", "body": {"a": ' + b"[" * 100_000, "not valid JSON"),
        (b'{"custom_id": "b", "body": {"prompt": "caf\xe9"}}', "not UTF-8"),
        (b'{"body": {}}', "missing required field `custom_id`"),
        (b'{"custom_id": 7, "body": {}}', "Expected `str`, got `int` - at `custom_id`"),
        (b'{"custom_id": "b", "body": "{}"}', "`body` must be a JSON object"),
        (b'{"custom_id": "b", "method": "GET", "body": {}}', "`method`"),
        (b'{"custom_id": "\\u00e9", "body": {}}', "also on line 3"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named_by_its_number_in_an_editor(check, line, cause):
    [problem] = check(b"\n" + CLEAN + b"\r\n" + line + b"\n" + jsonl([row("z")]))
    assert (problem.line, cause in problem.message) == (5, True), problem


def test_limits(check, monkeypatch):
    assert [problem.code for problem in check(b"\n\r\n")] == ["empty_file"]
    assert len(check(b"{}\n" * 500)) == MAX_PROBLEMS
    monkeypatch.setattr(rows_module, "MAX_ROW_BYTES", 200)
    problems = check(jsonl([row("long", prompt="x" * 1000)]) + CLEAN + b"{}")
    assert [(p.line, p.code) for p in problems] == [(1, "row_too_large"), (4, "invalid_request")]


def test_reading_can_go_on_from_any_line(tmp_path):
    (path := tmp_path / "in").write_bytes(codecs.BOM_UTF8 + b"a\r\n\n b\n\nc")
    lines = list(read_lines(path, Place()))
    assert [(line.place.line, line.text) for line in lines] == [(1, b"a"), (3, b"b"), (5, b"c")]
    for number, line in enumerate(lines):
        assert list(read_lines(path, line.place)) == lines[number:]
        assert list(read_lines(path, line.end)) == lines[number + 1 :]
