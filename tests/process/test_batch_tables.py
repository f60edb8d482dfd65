"""`headrace batch` on a table."""

import csv
import json
import shutil
import signal

import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.batch_command import OWN, QUICK, Command
from tests.support.server import ROOT, wait_for
from tests.support.smollm import MODEL

ASK = ("--prompt", "Say: {{ text }}", "--max-tokens", "8")
LABELS = ["billing", "bug"]
SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": LABELS}, "urgent": {"type": "boolean"}},
}


def save(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def load(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.fixture
def command(tmp_path):
    command = Command(tmp_path, "in.csv", "out.csv")
    save(command.input, [["id", "text"], ["007", "short"], ["008", "long " * 20], ["009", ""]])
    return command


@pytest.mark.parametrize("is_remote", [False, True], ids=["own", "remote"])
def test_a_portable_model_labels_tickets_through_ctrl_c_and_a_retry(command, launch, is_remote):
    tickets = [[f"{n:03}", f"Order {n} was charged twice, and the app crashes."] for n in range(12)]
    save(command.input, [["id", "text"], *tickets])
    (command.folder / "label.json").write_text(json.dumps(SCHEMA))
    target = ("--engine", "portable", "--max-num-seqs", "2")
    if is_remote:
        target = ("--url", launch(MODEL, *target[2:], engine="portable").wait_until_ready().url)
    flags = ("--prompt", "Classify this ticket: {{ text }}", "--schema", "label.json", *target)
    flags += ("--max-tokens", "5")
    if is_remote:
        process = command.start(*flags)
        assert "Started" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert command.finish(process) == 130
    else:
        assert command.interrupt(signal.SIGINT, *flags) == 130

    assert command.run(*flags) == 1
    assert "Carrying on" in command.said
    assert "0 of 12 rows completed and 12 failed" in command.said
    assert all(row[2:4] == ["", ""] and "cut_off" in row[4] for row in load(command.output)[1:])

    assert command.run("--retry-failed", "--max-tokens", "60") == 0
    header, *rows = load(command.output)
    assert (header, [row[:2] for row in rows]) == (
        ["id", "text", "label", "urgent", "error"],
        tickets,
    )
    assert all(row[2] in LABELS and row[3] in ("true", "false") and not row[4] for row in rows)
    assert not list(command.folder.glob("*.headrace"))


def test_a_portable_embedder_makes_vectors(command):
    files = ("in.csv", "-o", "out.parquet")
    assert command.run("--embed", "text", "--limit", "2", "--engine", "portable", files=files) == 0
    table = pq.read_table(command.folder / "out.parquet")
    assert table["id"].to_pylist() == ["007", "008"]
    vectors = np.array(table["output"].to_pylist())
    assert vectors.shape == (2, 384)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)


def test_a_retry_runs_only_failed_rows_which_may_have_been_mended(command):
    assert command.run(*ASK, *OWN, "--max-model-len", "50") == 1
    assert "1 × empty_input, first on line 4" in command.said
    assert "cut off at the token limit: 1." in command.said
    first = load(command.output)
    assert first[1] == ["007", "short", answer_to("Say: short", 8), ""]
    assert [row[3].partition(":")[0] for row in first[2:]] == [
        "context_length_exceeded",
        "empty_input",
    ]
    assert (command.run(*ASK, *OWN), "--retry-failed" in command.said) == (2, True)

    save(command.input, [["id", "text"], ["007", "other"], *(row[:2] for row in first[2:])])
    assert command.run("--retry-failed") == 2
    assert "line 2 of in.csv has changed" in command.said
    save(command.input, [row[:2] for row in first[:3]])
    assert (command.run("--retry-failed"), "fewer rows" in command.said) == (2, True)
    save(command.input, [*(row[:2] for row in first[:3]), ["009", "mended"]])
    assert command.run("--retry-failed", "--schema", json.dumps(SCHEMA)) == 2
    assert ("does not fit the new options" in command.said, load(command.output)) == (True, first)
    save(command.output, edited := [*first, ["a day's work"]])
    assert (command.run("--retry-failed"), load(command.output)) == (2, edited)

    new = ("--prompt", "New: {{ text }}", "--max-model-len", "200", "--overwrite")
    assert command.run("--retry-failed", *new) == 0
    answers = [first[1][2], answer_to(f"New: {first[2][1]}", 8), answer_to("New: mended", 8)]
    assert [row[2:] for row in load(command.output)[1:]] == [[answer, ""] for answer in answers]
    assert (command.run("--retry-failed"), "nothing to retry" in command.said) == (2, True)


def test_an_interrupted_run_carries_on_only_with_the_same_options(command):
    save(command.input, [["text"], *([f"row {n}"] for n in range(1500))])
    flags = ("--prompt", "{{ text }}", "--max-tokens", "100", *OWN)
    command.interrupt(signal.SIGKILL, *flags)
    assert command.run(*flags, "--temperature", "0") == 2
    assert "other input or options" in command.said
    assert command.run(*flags) == 0
    assert load(command.output)[1:] == [
        [f"row {n}", answer_to(f"row {n}", 100), ""] for n in range(1500)
    ]


def test_the_flags_reach_a_server_and_no_column_is_overwritten(command, launch):
    server = launch("sim", *QUICK, "--enable-log-requests", engine=SIMULATED).wait_until_ready()
    save(command.input, [["Output", "error", "Ticket text"], ["a", "b", "c"]])
    (command.folder / "ask.txt").write_bytes(b"\xef\xbb\xbfOne\r\n{{ ticket_text }}\r\n")
    flags = ["--prompt", "@ask.txt", "--system", "Be {{ error }}.", "--body", '{"seed": 77}']
    flags += ["--max-tokens", "3", "--url", server.url, "--model"]
    files = ("in.csv", "-o", "out.xlsx")
    assert (command.run(*flags, "other", files=files), "model_not_found" in command.said) == (
        1,
        True,
    )
    assert command.run("--retry-failed", "--model", "sim", files=files) == 0
    assert list(openpyxl.load_workbook(command.folder / "out.xlsx").active.values) == [
        ("Output", "error", "Ticket text", "output_2", "error_2"),
        ("a", "b", "c", answer_to("Be b.\nOne\nc", 3), None),
    ]
    server.wait_for_log('"seed": 77')
    wait_for(lambda: not server.http.get("/v1/files").json()["data"])


def test_a_run_that_was_kept_in_format_1_can_be_retried(tmp_path):
    shutil.copytree(ROOT / "tests/stored/answers-1", tmp_path, dirs_exist_ok=True)
    command = Command(tmp_path, "in.csv", "out.csv")
    kept = load(command.output)[1]
    assert command.run("--retry-failed", "--max-model-len", "200", "--max-tokens", "3") == 0
    assert load(command.output)[1:] == [
        kept,
        ["008", "long " * 20, answer_to("Say: " + "long " * 20, 3), ""],
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--prompt", "{{ txet }}"), "Its columns are 'id', 'text'. Did you mean 'text'?"),
        (("--prompt", "{{ text.titel }}"), "no row can be run. On line 2"),
        (("--prompt", "@none.txt"), "cannot read none.txt"),
        ((), "If this is a table, give --prompt"),
        (("--max-tokens", "3"), "a table needs --prompt or --embed"),
        ((*ASK, "--embed", "text"), "--embed cannot go with --prompt"),
        ((*ASK, "--body", '{"n": 2}'), "--body cannot set `n`"),
        ((*ASK, "--schema", "in.csv"), "not a JSON object"),
        ((*ASK, "--encoding", "ansii"), "is not known"),
        ((*ASK, "--temperature", "0,7"), "such as 0.7"),
        ((*ASK, "-o", "out.docx"), "must end in one of"),
        (("--embed", "text", "-o", "out.xlsx"), "cannot hold vectors"),
    ],
)
def test_a_mistake_is_found_before_a_model_loads(command, flags, cause):
    assert command.run(*flags) == 2
    assert (cause in command.said, "Loading" in command.said) == (True, False)
    assert [path.name for path in command.folder.iterdir()] == ["in.csv"]
