"""Stored keys and usage, through restarts, reloads and lost fronts."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from bench.servers import SIMULATED
from tests.support.asking import COMPLETIONS
from tests.support.batches import Batches, row
from tests.support.readings import reading
from tests.support.reloading import bearer, failed_reload, keys, kill_front, reload, run_headrace
from tests.support.retries import events
from tests.support.server import wait_for
from tests.support.usage import add_key, become_admin, complete, requests_by, results, used

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


@pytest.fixture
def start(launch, tmp_path):
    return lambda *flags, **options: launch("echo", "--state-dir", tmp_path, *flags, **options)


def stop(server):
    server.process.terminate()
    assert server.process.wait(30) == 0


def test_keys_budgets_and_usage_outlast_a_restart_and_no_secret_is_kept(start, tmp_path):
    first = start("--log-format", "json").wait_until_ready()
    admin, gone = become_admin(first), add_key(first, "gone")
    old = add_key(first, "team", tokens_per_day=15)
    new = first.http.post("/admin/keys/team/rotate", json={"grace_seconds": 600}).json()["key"]
    first.http.delete("/admin/keys/gone")
    assert [complete(first, old, prompt="hush").status_code for _ in range(2)] == [200, 200]
    stop(first)

    second = start().wait_until_ready()
    assert [complete(second, s).status_code for s in (old, new, gone, "any")] == [
        429,
        429,
        401,
        401,
    ]
    assert used(second, headers=bearer(admin)) == (2, 8, 0, 14)
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for text in (admin, old, new, gone, "hush"):
        assert text.encode() not in kept + first.log.encode()

    lines = list(map(json.loads, first.log.splitlines()))
    assert [(e["key"], e["action"], e["target"]) for e in lines if "action" in e] == [
        *(("anonymous", "add key", "ops"), ("ops", "add key", "gone"), ("ops", "add key", "team")),
        *(("ops", "rotate key", "team"), ("ops", "revoke key", "gone")),
    ]
    counts = [(e["model"], e["input_tokens"], e["output_tokens"]) for e in lines if "model" in e]
    assert counts == [("echo", 4, 7)] * 2


def test_a_stored_keys_secret_in_the_servers_environment_is_no_second_key(start, tmp_path):
    def add(name, folder=tmp_path):
        return run_headrace("keys", "add", name, "--admin", "--state-dir", folder).stdout.strip()

    admin, revoked, foreign = add("ops"), add("gone"), add("ops", tmp_path / "other")
    run_headrace("keys", "revoke", "gone", "--state-dir", tmp_path, check=True)
    for secret, status, names in ((revoked, 401, ["ops"]), (foreign, 200, ["key-1", "ops"])):
        server = start(env={"HEADRACE_ADMIN_KEY": admin, "HEADRACE_API_KEY": secret})
        assert complete(server.wait_until_ready(), secret).status_code == status
        listed = server.http.get("/admin/keys", headers=bearer(admin)).json()["data"]
        assert [key["name"] for key in listed] == names
        stop(server)


def test_a_secret_that_is_given_for_a_name_is_neither_stored_nor_logged(start):
    server = start().wait_until_ready()
    secret = become_admin(server)
    replies = [
        server.http.delete(f"/admin/keys/{secret}"),
        server.http.post("/admin/keys", json={"name": secret}),
    ]
    assert all("That is a key's secret" in reply.text for reply in replies)
    assert server.http.post("/admin/keys/sk-of-the-config/rotate").status_code == 404
    stop(server)
    assert server.log.count("/admin/keys/...") == 2
    assert secret not in server.log
    assert "sk-of-the-config" not in server.log


def test_the_default_folder_takes_a_first_key_only_from_the_command(launch, tmp_path):
    environment, folder = {"XDG_STATE_HOME": str(tmp_path)}, tmp_path / "headrace"
    server = launch("echo", state_dir=None, env=environment).wait_until_ready()
    assert f"need no API key, as there is none in the config or in {folder}" in server.log
    assert "--state-dir" in server.http.post("/admin/keys", json={"name": "a", "admin": True}).text
    added = run_headrace("keys", "add", "ops", "--admin", "--state-dir", folder)
    assert f"{folder} had no keys before" in added.stderr
    wait_for(lambda: complete(server, "any").status_code == 401)
    server.http.headers.update(bearer(added.stdout.strip()))
    assert complete(server, add_key(server, "team")).status_code == 200


def test_a_second_server_on_the_default_folder_counts_in_memory(launch, tmp_path):
    options = {"state_dir": None, "env": {"XDG_STATE_HOME": str(tmp_path)}}
    first, second = (launch("echo", **options).wait_until_ready() for _ in range(2))
    assert complete(second, "any").status_code == 200
    assert (used(first), used(second)) == ((0, 0, 0, 0), (1, 3, 0, 7))
    assert ["Usage and budgets are kept in memory" in s.log for s in (first, second)] == [
        False,
        True,
    ]


def test_a_folder_that_has_had_keys_never_gives_an_open_server(start, tmp_path):
    for command in (["add", "ops", "--admin"], ["revoke", "ops"]):
        run_headrace("keys", *command, "--state-dir", tmp_path, check=True)
    for _ in ("the last key went", "the database went"):
        server = start().wait_until_ready()
        assert server.http.post("/admin/keys", json={"name": "a", "admin": True}).status_code == 401
        assert complete(server, "any").status_code == 401
        assert "Nobody can use this server" in server.log
        stop(server)
        (database := tmp_path / "api-keys/keys.sqlite").unlink()
    database.write_bytes(b"damaged" * 1000)
    assert f"the API keys in {database.parent} cannot be read" in start().fatal_error()


def test_a_name_in_both_the_file_and_the_folder_is_refused(start, tmp_path):
    (path := tmp_path / "a.toml").write_text(keys(admin="sk-admin"))
    server = start("--config", path).wait_until_ready()
    server.http.headers.update(bearer("sk-admin"))
    stored = add_key(server, "team")
    path.write_text(keys(admin="sk-admin", team="sk-team"))
    dry_run = run_headrace("serve", "--dry-run", "--config", path, "--state-dir", tmp_path)
    for message in (failed_reload(server), start("--config", path).fatal_error(), dry_run.stderr):
        assert all(str(part) in message for part in ("'team'", path, tmp_path / "api-keys"))

    # The command cannot know the file's names. That must not stop a server that is running.
    twin = run_headrace("keys", "add", "admin", "--state-dir", tmp_path, check=True).stdout.strip()
    server.wait_for_log("A stored key is not in use")
    kill_front(server)
    statuses = [complete(server, secret).status_code for secret in ("sk-admin", stored, twin)]
    assert statuses == [200, 200, 401]

    run_headrace("keys", "revoke", "admin", "--state-dir", tmp_path, check=True)
    path.write_text("")
    reload(server)  # the file's last key may go, as the server stays closed
    assert [complete(server, s).status_code for s in ("sk-admin", stored)] == [401, 200]


def test_a_revocation_and_a_budget_reach_across_a_reload(start):
    server = start().wait_until_ready()
    become_admin(server)
    doomed, thrifty = add_key(server, "doomed"), add_key(server, "thrifty")
    body = ENDLESS | {"stream": True}
    with (
        server.http.stream("POST", COMPLETIONS, json=body, headers=bearer(doomed)) as first,
        server.http.stream("POST", COMPLETIONS, json=body, headers=bearer(thrifty)),
    ):
        reload(server)
        spent = server.http.get("/admin/keys/thrifty").json()["tokens_this_month"]
        server.http.patch("/admin/keys/thrifty", json={"tokens_per_month": spent + 1})
        wait_for(lambda: not reading(server, "headrace_key_budget_tokens_left"))
        server.http.delete("/admin/keys/doomed").raise_for_status()
        assert b"has been revoked" in first.read()[-300:]
        assert reading(server, "headrace_key_open_requests", key="thrifty") == 1


def test_batches_of_a_key_that_was_revoked_in_a_stopped_server_are_cancelled(start, tmp_path):
    first = start().wait_until_ready()
    admin = become_admin(first)
    batch = Batches(first, add_key(first, "team")).start([row(1, 900_000)])
    stop(first)
    run_headrace("keys", "revoke", "team", "--state-dir", tmp_path, check=True)
    second = start().wait_until_ready()
    second.wait_for_log(f"{batch.id} is cancelled")
    assert used(second, headers=bearer(admin)) == (0, 0, 0, 0)


def test_rows_that_reloads_interrupt_are_counted_once(start):
    server = start("--step-seconds", "0.01", "--max-num-seqs", "8").wait_until_ready()
    batches = Batches(server)
    batch = batches.start([row(n, 30, prompt="abc") for n in range(200)])
    for count in (8, 60):
        batches.completed(batch, count)
        reload(server)
    assert batches.end(batch).usage.output_tokens == 6000
    wait_for(lambda: len(server.fronts) == 1)
    assert used(server) == (200, 600, 0, 6000)


def test_a_killed_front_loses_under_a_second_and_what_resumes_is_not_counted_twice(launch):
    server = launch("demo", "--step-seconds", "0.01", engine=SIMULATED).wait_until_ready()
    long = {"prompt": "abc", "max_tokens": 600}
    arrivals = []

    def whole():
        with contextlib.suppress(httpx.TransportError):
            return server.http.post(COMPLETIONS, json=long, headers={"idempotency-key": "whole"})

    with ThreadPoolExecutor() as clients:
        clients.submit(whole)
        last, _ = events(server, "stream", long, count=1)[0]
        with server.stream(COMPLETIONS, long | {"service_tier": "flex"}) as chunks:
            while len(arrivals) < 250:
                arrivals += [time.monotonic()] * len(next(chunks)["choices"][0]["text"])
            kill_front(server)
    assert events(server, "stream", long, last)[-1][1] == "[DONE]"
    assert whole().json()["usage"]["completion_tokens"] == 600

    assert requests_by(server, "service_tier") == {"default": 2, "flex": 1}
    tokens = {
        r["service_tier"]: r["output_tokens"] for r in results(server, group_by="service_tier")
    }
    assert sum(at < arrivals[-1] - 1 for at in arrivals) <= tokens["flex"] < 600
    assert 1100 <= tokens["default"] <= 1200
