"""What each format's own server stored must open whole."""

import contextlib
import shutil
import sqlite3

import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from gateway.storage.record_schema import RECORD_MIGRATIONS
from gateway.storage.schema import MIGRATIONS
from tests.support.batches import Batches, assert_each_is_answered_once
from tests.support.dialects import openai_client
from tests.support.retries import events, text_of
from tests.support.server import ROOT


@pytest.mark.parametrize("number", range(1, len(MIGRATIONS) + 1))
def test_an_ended_batch_is_read_and_an_unfinished_one_carries_on(launch, tmp_path, number):
    store = shutil.copytree(ROOT / f"tests/stored/format-{number}", tmp_path / "batches")
    with contextlib.closing(sqlite3.connect(store / "store.sqlite")) as database:
        database.executescript((store / "store.sql").read_text())
    stored = {file.name: file.read_bytes() for file in (store / "files").iterdir()}
    flags = ["--state-dir", tmp_path, "--step-seconds", "0"]
    server = launch("demo", *flags, engine="bench.simulated:SimulatedEngine")
    batches = Batches(server.wait_until_ready())

    found = {batch.metadata["name"]: batches.end(batch) for batch in batches.sdk.batches.list()}
    counts = {n: (b.request_counts.completed, b.request_counts.failed) for n, b in found.items()}
    assert counts == {"ended": (2, 1), "unfinished": (9, 0)}
    rows = batches.lines(found["unfinished"].input_file_id)
    assert_each_is_answered_once(rows, batches.lines(found["unfinished"].output_file_id))
    for name, content in stored.items():
        assert batches.sdk.files.content(name).content.startswith(content)


@pytest.mark.parametrize("number", range(1, len(RECORD_MIGRATIONS) + 1))
def test_records_are_read_continued_and_resumed(launch, tmp_path, number):
    """The sample's first response was deleted, and its last two requests were under way."""
    (tmp_path / "records").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "records/records.sqlite")) as database:
        database.executescript((ROOT / f"tests/stored/records-{number}.sql").read_text())
        query = "SELECT 'resp_' || id FROM records WHERE kept_until ORDER BY rowid"
        second, background = (one for (one,) in database.execute(query))
    flags = ["--state-dir", tmp_path, "--step-seconds", "0.01"]
    server = launch("demo", *flags, engine=SIMULATED).wait_until_ready()

    with openai_client(server) as client:
        history = f"one\n{answer_to('one', 3)}\ntwo"
        assert client.responses.retrieve(second).output_text == answer_to(history, 3)
        third = client.responses.create(
            model="demo", input="three", max_output_tokens=3, previous_response_id=second
        )
        assert third.output_text == answer_to(f"{history}\n{answer_to(history, 3)}\nthree", 3)
        *_, last = client.responses.retrieve(background, stream=True)
        assert last.response.output_text == answer_to("four", 200)
    for key, length in (("ended", 3), ("running", 200)):
        pairs = events(server, key, {"prompt": "five", "max_tokens": length})
        assert (text_of(pairs), f"cmpl-{key}" in pairs[0][1]) == (answer_to("five", length), True)
