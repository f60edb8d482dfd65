"""What each format's own server stored must open whole."""

import contextlib
import shutil
import sqlite3
from copy import deepcopy

import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from gateway.keys.schema import KEY_MIGRATIONS
from gateway.storage.record_schema import RECORD_MIGRATIONS
from gateway.storage.schema import MIGRATIONS
from gateway.usage.table import USAGE_MIGRATIONS, open_usage, read_totals
from tests.support.batches import Batches, assert_each_is_answered_once
from tests.support.dialects import openai_client
from tests.support.on_demand import until_states
from tests.support.reloading import bearer
from tests.support.retries import events, text_of
from tests.support.server import ROOT
from tests.support.usage import FIELDS, complete, results

# Those of the keys in the samples. "équipe" was rotated, and "gone" was revoked.
SECRETS = {
    "ops": "hr-d59200285faf12a38f899aa293dc49905bd2cecfc5a82fbce14d79ae",
    "équipe": "hr-d592002801139605657176b402357fb4eeaf62b70e804269a6799265",
    "équipe, before": "hr-d5920028c031a0adf7d17c1a07ae22011cd5188482d72cff19fdf9a8",
    "scraper": "hr-d59200286198a8832e50965d43dbe413f38ae9ea29208922393a48f3",
    "gone": "hr-d59200285df42173db6b6ec527b47e634e3f24d439bc4925fa911d3a",
}
USED_AT = 1_798_596_000


def restore(sample, path):
    path.parent.mkdir()
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript((ROOT / "tests/stored" / sample).read_text(encoding="utf-8"))
    return path


@pytest.mark.parametrize("number", range(1, len(MIGRATIONS) + 1))
def test_an_ended_batch_is_read_and_an_unfinished_one_carries_on(launch, tmp_path, number):
    store = shutil.copytree(ROOT / f"tests/stored/format-{number}", tmp_path / "batches")
    with contextlib.closing(sqlite3.connect(store / "store.sqlite")) as database:
        database.executescript((store / "store.sql").read_text())
    stored = {file.name: file.read_bytes() for file in store.glob("files/file-1*")}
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
    path = restore(f"records-{number}.sql", tmp_path / "records/records.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database:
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


@pytest.mark.parametrize("number", range(1, len(KEY_MIGRATIONS) + 1))
def test_keys_keep_their_secrets_and_settings(launch, tmp_path, number):
    restore(f"keys-{number}.sql", tmp_path / "api-keys/keys.sqlite")
    server = launch("demo", "--state-dir", tmp_path).wait_until_ready()

    statuses = {name: complete(server, secret).status_code for name, secret in SECRETS.items()}
    assert statuses == {
        "ops": 200,
        "équipe": 200,
        "équipe, before": 401,
        "scraper": 403,
        "gone": 401,
    }
    key = server.http.get("/admin/keys/équipe", headers=bearer(SECRETS["ops"])).json()
    assert key == key | {
        "class": "bulk",
        "weight": 2.5,
        "models": ["demo"],
        "max_concurrent_requests": 8,
        "requests_per_minute": 600,
        "tokens_per_minute": 90_000,
        "tokens_per_day": 5_000_000,
        "tokens_per_month": 100_000_000,
        "created_at": 1_798_597_012,
        "expires_at": 4_102_444_800,
    }


@pytest.mark.parametrize("number", range(1, len(USAGE_MIGRATIONS) + 1))
def test_usage_is_reported_and_is_there_for_budgets(launch, tmp_path, number):
    restore("keys-1.sql", tmp_path / "api-keys/keys.sqlite")
    path = restore(f"usage-{number}.sql", tmp_path / "usage/usage.sqlite")
    with contextlib.closing(open_usage(path)) as database:
        assert sorted(read_totals(database, USED_AT).values()) == [18, 18, 47, 47, 94, 94]
    server = launch("demo", "--state-dir", tmp_path, "--usage-days", "36500").wait_until_ready()

    def report(name):
        by = ["api_key_id", "model", "service_tier", "batch"]
        found = results(server, headers=bearer(SECRETS[name]), start_time=USED_AT, group_by=by)
        return sorted(tuple(result[field] for field in (*by, *FIELDS)) for result in found)

    assert report("ops") == [
        ("gone", "demo", "default", False, 1, 40, 0, 7),
        ("ops", "demo", "flex", True, 2, 10, 0, 8),
        team := ("équipe", "demo", "flex", False, 2, 80, 32, 14),
    ]
    assert report("équipe") == [team]


def test_an_added_portable_model_and_its_adapter_are_served(launch, tmp_path, smollm_reference):
    """The folder that the adapter came from has gone, so only the stored copy is left."""
    import peft

    from tests.support.adapters import answered_by

    shutil.copytree(ROOT / "tests/stored/models-1", tmp_path / "models")
    [copy] = (tmp_path / "models/adapters").iterdir()
    tuned = peft.PeftModel.from_pretrained(deepcopy(smollm_reference), copy)
    server = launch("echo", "--state-dir", tmp_path).wait_until_ready()
    until_states(server, echo="loaded", added="loaded")
    assert server.http.get("/v1/models/added").json()["max_model_len"] == 512
    models = {"added": smollm_reference, "tuned": tuned}
    assert [answered_by(server, models, name) for name in models] == [["added"], ["tuned"]]
