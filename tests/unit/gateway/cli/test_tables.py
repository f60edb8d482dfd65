"""Tables as people save them, and as they open them again."""

import codecs
import csv
import datetime
import json
import zipfile
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gateway.cli.batch.tables import workbook
from gateway.cli.batch.tables.formats import input_format, output_format
from gateway.cli.batch.tables.table import Column, Source, unique_names
from shared.errors import StartError

CSV = 'id,text\n007,"Café, ""now""\nplease"\n008,plain\n'
ROWS = [["007", 'Café, "now"\nplease'], ["008", "plain"]]
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "<r><f>1+1</f></r>", "{=1}"]


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", wanted=("text",), **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return input_format(path).read(Source(path, frozenset(wanted), **options))

    return read


@pytest.fixture
def write(tmp_path):
    def write(table, name, added=(), values=None):
        path, rows = tmp_path / name, cells_of(table)
        rows = zip(rows, values or [[]] * len(rows), strict=True)
        output_format(path).write(path, path.suffix, table, list(added), rows)
        return path

    return write


@pytest.fixture
def book(tmp_path):
    def book(hidden=(), **sheets):
        made = openpyxl.Workbook()
        made.remove(made.active)
        for name, rows in sheets.items():
            sheet = made.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
        made.save(tmp_path / "in.xlsx")

    return book


def cells_of(table):
    return [cells for _, cells in table.rows()]


def csv_rows(path, **options):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        codecs.BOM_UTF8 + CSV.replace("id", '"id"').encode(),
        'id,text\r\n007,"Café, ""now""\nplease"\r\n008,plain',
        'id,text\r007,"Café, ""now""\nplease"\r008,plain\r',
        'sep=;\nid;text\n007;"Café, ""now""\nplease"\n008;plain\n',
        'id\ttext\n007\t"Café, ""now""\nplease"\n008\tplain\n',
        'id|text\n007|"Café, ""now""\nplease"\n008|plain\n',
        'id, "text"\n007, "Café, ""now""\nplease"\n008, plain\n',
        f"Tickets,\nExported,2026-01-01\n,\n{CSV},\n\n",
        '\n,id ,\xa0text,\n,007,"Café, ""now""\nplease",\n , , ,\n,008,plain,\n',
        CSV.replace("008", "\ufeffid,text\n008"),
    ],
)
def test_a_csv_file_as_it_is_saved_reads_as_a_clean_one(read, content):
    table = read(content)
    assert (table.columns, table.wanted, cells_of(table)) == (["id", "text"], {"text": 1}, ROWS)


def test_what_is_left_out_above_the_header_is_said(read):
    assert read(f"\n{CSV}").notes == []
    assert "line 3" in read(f"Tickets\n\n{CSV}").notes[0]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_asked_for_and_then_read(read, encoding):
    with pytest.raises(StartError, match="--encoding"):
        read(CSV.encode(encoding))
    assert cells_of(read(CSV.encode(encoding), encoding=encoding)) == ROWS


def test_one_column_may_hold_commas_and_a_databases_tsv_may_hold_quotes(read):
    assert cells_of(read("text\nlate, again\n")) == [["late, again"]]
    assert cells_of(read('id\ttext\n1\t"Hi" she said\n', "in.tsv")) == [["1", '"Hi" she said']]
    assert cells_of(read('id\ttext\n1\t"a\n2\t5"\n', "in.tsv")) == [["1", '"a'], ["2", '5"']]


def test_every_column_with_cells_is_kept_under_a_name_of_its_own(read):
    table = read(",text,note,Note\n0,a,b\n")
    assert table.columns == ["column_1", "text", "note", "Note_2"]
    assert cells_of(table) == [["0", "a", "b", ""]]
    assert unique_names(["error", "a", "error_2"], ["Error"]) == ["error_3", "a", "error_2"]


def test_a_name_is_found_whatever_its_case_and_spaces_unless_one_is_exact(read):
    assert read("ID,Ticket text\n1,a\n", wanted=["ticket_text"]).wanted == {"ticket_text": 1}
    assert read("Text,text\n1,a\n").wanted == {"text": 1}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "Title\nid,txet\n1,a\n2,b\n", "columns are 'id', 'txet'. Did you mean 'txet'"),
        ("in.csv", "id,channel\n1,email\n2,text\n3,phone\n", "columns are 'id', 'channel'"),
        ("in.csv", "channel\nemail\ntext\n", "columns are 'channel'"),
        ("in.csv", "text,text\na,b\n", "more than one column named 'text'"),
        ("in.csv", "id,text\n1,a\n2,late, again\n", "line 3 .* has 3 cells, and its header has 2"),
        ("in.csv", 'id,text\n1,"a\n2,b\n', "line 2 .* must end with one"),
        ("in.csv", "", "has no rows"),
        ("in.jsonl", '{"text": 1}\n{"text": \n', "line 2 .* not one whole JSON object"),
        ("in.jsonl", '[{"text": 1}]', "no array"),
        ("in.jsonl", '{"text": "\\ud83d"}', "lone surrogate"),
        ("in.xlsx", CSV, "cannot be read as a workbook"),
        ("in.parquet", CSV, "cannot be read as Parquet"),
        ("in.pdf", CSV, "must end in one of .csv"),
    ],
)
def test_what_cannot_be_read_says_why(read, name, content, cause):
    with pytest.raises(StartError, match=cause):
        read(content, name)


def test_records_have_the_keys_of_all(read):
    table = read('\ufeff{"text": "a\u2028b"}\r\n\n{"n": [1], "text": null}', "in.jsonl")
    assert table.columns == ["text", "n"]
    assert list(table.rows()) == [(1, ["a\u2028b", None]), (3, [None, [1]])]


def test_a_workbook_is_read_from_the_first_visible_sheet_with_the_columns(read, book):
    day = datetime.date(2026, 3, 1)
    rows = [[], [None, "Tickets"], [None, "id", "n", "day", "text"], [None, "007", 7, day, "#N/A"]]
    book(hidden=["Old"], Notes=[["Read me"]], Empty=[], Old=[["text"], ["old"]], Data=rows)
    table = read(None, "in.xlsx")
    assert list(table.rows()) == [(4, ["007", 7, day, "#N/A"])]
    assert "'Data'" in table.notes[0]
    assert cells_of(read(None, "in.xlsx", sheet="old")) == [["old"]]
    with pytest.raises(StartError, match="which has 'Notes', 'Empty', 'Old', 'Data'"):
        read(None, "in.xlsx", sheet="Other")


def test_a_cell_that_is_merged_down_fills_its_rows(read, tmp_path):
    made = openpyxl.Workbook()
    for row in ([], [None, "Title"], [None, "text", "n"], *([None, t, 1] for t in "abc")):
        made.active.append(row)
    for cells in ("B2:C2", "B4:B5", "A8:A9"):
        made.active.merge_cells(cells)
    made.save(tmp_path / "in.xlsx")
    assert cells_of(read(None, "in.xlsx")) == [["a", 1], ["a", 1], ["c", 1]]


def test_a_csv_file_keeps_its_cells_and_its_form_and_an_answer_is_never_a_formula(read, write):
    answers = [*FORMULAS[:5], "-5", -5, "a - b"]
    table = read("\ufeffphone;text\n" + "+44 20;=A1\n" * len(answers))
    path = write(table, "out.csv", [Column("=x", "json")], [[answer] for answer in answers])
    assert path.read_bytes().startswith(codecs.BOM_UTF8)
    header, *rows = csv_rows(path, delimiter=";")
    assert (header, rows[0][:2]) == (["phone", "text", "'=x"], ["+44 20", "=A1"])
    assert [row[2] for row in rows] == [*(f"'{f}" for f in FORMULAS[:5]), "-5", "-5", "a - b"]


def test_text_from_another_format_does_not_become_a_formula_in_csv(read, write):
    assert csv_rows(write(read('{"text": "=1+1"}', "in.jsonl"), "out.csv"))[1] == ["'=1+1"]


def test_a_workbook_has_text_as_text_and_other_values_by_their_types(read, write):
    values = [*FORMULAS, "http://a.example", "007", 7, 0.5, True, datetime.datetime(2026, 3, 1, 9)]
    table = read("text\n" + "=A1\n" * (len(values) + 1))
    path = write(table, "out.xlsx", [Column("output", "json")], [[v] for v in [*values, 2**60]])
    rows = list(openpyxl.load_workbook(path).active.values)[1:]
    assert rows == [("=A1", value) for value in [*values, str(2**60)]]
    with zipfile.ZipFile(path) as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")


def test_a_cell_that_a_workbook_would_cut_is_refused(read):
    table = read("text\nshort\n" + "🦩" * 20_000)
    with pytest.raises(StartError, match=r"line 3 .* 32,767 characters"):
        workbook.require_fit(table, [])


def test_parquet_keeps_its_types_and_gets_typed_columns(read, write, tmp_path):
    source = pa.table(
        {
            "text": pa.array(["a", None] * 400).dictionary_encode(),
            "at": pa.array([1, 2] * 400, pa.timestamp("ns")),
            "price": pa.array([Decimal("1.10"), None] * 400),
        }
    )
    pq.write_table(source, tmp_path / "in.parquet", row_group_size=300)
    table = read(None, "in.parquet")
    added = [Column("n", "integer"), Column("tags", "string[]"), Column("more", "json")]
    values = [[number, ["x"], {"a": "b"}] for number in range(800)]
    written = pq.read_table(write(table, "out.parquet", added, values))
    assert written.select(source.column_names) == pq.read_table(tmp_path / "in.parquet")
    last = written.select(["n", "tags", "more"]).to_pylist()[-1]
    assert last == {"n": 799, "tags": ["x"], "more": '{"a":"b"}'}
    assert csv_rows(write(table, "out.csv"))[1] == ["a", "1970-01-01 00:00:00.000000001", "1.10"]


def test_a_sheets_long_numbers_and_midnights_keep_their_types(read, write, book):
    times = [datetime.datetime(2026, 3, 1), datetime.datetime(2026, 3, 1, 9)]
    book(Data=[["text", "at"], [1234567890123456, times[0]], [5, times[1]]])
    written = pq.read_table(write(read(None, "in.xlsx"), "out.parquet"))
    assert written.schema.field("text").type == pa.int64()
    assert written.to_pydict() == {"text": [1234567890123456, 5], "at": times}


def test_records_become_parquet_with_no_value_changed(read, write):
    records = [
        {"text": "007", "id": 2**60 + 1, "x": 1, "mixed": 2**60 + 1, "list": [1]},
        {"text": None, "id": 1, "x": 0.5, "mixed": 0.5, "list": None},
    ]
    table = read("\n".join(map(json.dumps, records)), "in.jsonl")
    assert pq.read_table(write(table, "out.parquet")).to_pylist() == [
        records[0] | {"mixed": str(2**60 + 1), "list": "[1]"},
        records[1] | {"mixed": "0.5"},
    ]
