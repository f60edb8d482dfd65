"""What each format's own server stored must open whole."""

import contextlib
import shutil
import sqlite3

import pytest

from gateway.storage.schema import MIGRATIONS
from tests.support.batches import Batches, assert_each_is_answered_once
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
