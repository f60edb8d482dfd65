"""/admin/keys."""

import time

import openai
import pytest

from tests.support.asking import COMPLETIONS, HELLO
from tests.support.batches import Batches, row
from tests.support.dialects import MESSAGES, RESPONSES, openai_client
from tests.support.readings import reading, samples
from tests.support.reloading import bearer
from tests.support.server import wait_for
from tests.support.usage import add_key, become_admin, complete, requests_by, used

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


@pytest.fixture
def server(launch):
    become_admin(running := launch("echo"))
    return running


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def rotate(server, name, **body):
    return server.http.post(f"/admin/keys/{name}/rotate", json=body or None).json()["key"]


def test_the_first_key_must_be_an_admins_and_closes_the_server(launch):
    server = launch("echo")
    for settings in ({}, {"admin": True, "expires_at": int(time.time()) + 60}):
        refused = server.http.post("/admin/keys", json={"name": "a", **settings})
        assert "first key must be an admin" in error_of(refused, 409)["message"]
    assert server.http.get("/v1/models").status_code == 200
    proxied = {"host": "llm.example"}
    assert server.http.get("/v1/models", headers=proxied).status_code == 403

    secret = add_key(server, "ops", admin=True)
    assert [server.http.get(path).status_code for path in ("/v1/models", "/admin/keys")] == [
        401
    ] * 2
    assert server.http.get("/admin/keys", headers=bearer(secret) | proxied).status_code == 200


def test_the_last_lasting_admin_key_stays(server):
    add_key(server, "visitor", admin=True, expires_at=int(time.time()) + 60)
    for method, body in [
        ("DELETE", None),
        ("PATCH", {"admin": False}),
        ("PATCH", {"expires_at": int(time.time()) + 60}),
    ]:
        refused = server.http.request(method, "/admin/keys/ops", json=body)
        assert "only admin key" in error_of(refused, 409)["message"]
    second = add_key(server, "second", admin=True)
    assert server.http.delete("/admin/keys/ops").json()["deleted"]
    assert server.http.get("/admin/keys", headers=bearer(second)).status_code == 200


def test_keys_of_the_config_are_listed_and_cannot_be_changed(launch, tmp_path):
    (path := tmp_path / "a.yaml").write_text("keys: [{name: web, key: sk-web, tokens-per-day: 9}]")
    server = launch("echo", "--config", path, "--admin-key", "sk-admin")
    server.http.headers.update(bearer("sk-admin"))
    secret = add_key(server, "team", **{"class": "bulk"}, weight=2)
    listing = server.http.get("/admin/keys")
    assert [(k["name"], k["source"], k["tokens_per_day"]) for k in listing.json()["data"]] == [
        *(("admin-1", "config", None), ("team", "stored", None), ("web", "config", 9)),
    ]
    assert not any(text in listing.text for text in (secret, "sk-", "hash"))
    for method, path in [("PATCH", "/web"), ("DELETE", "/web"), ("POST", "/web/rotate")]:
        assert (
            "only there"
            in error_of(server.http.request(method, f"/admin/keys{path}"), 409)["message"]
        )
    assert error_of(server.http.post("/admin/keys", json={"name": "web"}), 409)
    assert error_of(server.http.post("/admin/keys", json={"name": " team "}), 409)
    assert error_of(server.http.delete("/admin/keys/nobody"), 404)
    assert error_of(server.http.get("/admin/keys", headers=bearer(secret)), 403)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"name": None}, "name"),
        *(({"name": name}, "name") for name in ("", "a/b", "a\nb", "..", "key-1", "anonymous", 5)),
        ({"name": "x" * 129}, "name"),
        ({"tokens-per-day": 5}, "tokens-per-day"),
        ({"tokens_per_day": 0}, "tokens_per_day"),
        ({"key": "sk-mine"}, "key"),
        ({"models": ["other"]}, "models"),
        ({"expires_at": 5}, "expires_at"),
        ({"class": "flex"}, "class"),
        ({"admin": True, "metrics_only": True}, None),
    ],
)
def test_a_wrong_field_is_named_and_nothing_is_stored(echo, fields, param):
    reply = echo.http.post("/admin/keys", json={"name": "a", "admin": True, **fields})
    assert error_of(reply, 400)["param"] == param
    assert "sk-mine" not in reply.text
    assert echo.http.get("/admin/keys").json()["data"] == []


def test_a_change_holds_at_once_and_null_lifts_a_limit(server):
    secret = add_key(server, "team", weight=3, requests_per_minute=2)
    assert [complete(server, secret).status_code for _ in range(3)] == [200, 200, 429]
    changed = server.http.patch("/admin/keys/team", json={"requests_per_minute": 3}).json()
    assert (changed["weight"], changed["requests_per_minute"]) == (3, 3)
    assert [complete(server, secret).status_code for _ in range(2)] == [200, 429]
    server.http.patch("/admin/keys/team", json={"requests_per_minute": None, "class": "bulk"})
    assert complete(server, secret).status_code == 200
    assert requests_by(server, "service_tier") == {"default": 3, "flex": 1}
    assert error_of(server.http.patch("/admin/keys/team", json={"name": "other"}), 400)


def test_the_old_secret_works_during_its_grace_and_the_key_keeps_what_it_has(server):
    first = add_key(server, "team")
    file = Batches(server, first).upload([row(1)])
    second = rotate(server, "team", grace_seconds=600)
    assert [complete(server, secret).status_code for secret in (first, second)] == [200, 200]
    assert server.http.get("/admin/keys/team").json()["old_key_expires_at"] > time.time() + 500
    third = rotate(server, "team")
    assert [complete(server, s).status_code for s in (first, second, third)] == [401, 401, 200]
    assert "rotated" in complete(server, second).text
    assert Batches(server, third).sdk.files.retrieve(file.id).id == file.id


def test_an_expired_key_is_refused_and_its_batch_waits_until_it_is_extended(server):
    secret = add_key(server, "team", expires_at=int(time.time()) + 3)
    batch = Batches(server, secret).start([row(n, 500) for n in range(2000)])
    wait_for(lambda: complete(server, secret).status_code == 401)
    assert "expired at" in complete(server, secret).text
    wait_for(lambda: not reading(server, "headrace_key_open_requests", key="team"))
    assert reading(server, "headrace_batches_waiting", key="team") == 1
    server.http.patch("/admin/keys/team", json={"expires_at": None})
    wait_for(lambda: reading(server, "headrace_key_open_requests", key="team"))
    now = Batches(server, secret).sdk.batches.retrieve(batch.id)
    assert (now.status, now.errors, now.request_counts.failed) == ("in_progress", None, 0)


def test_revoking_ends_all_of_a_keys_work_and_no_other(server):
    doomed, other = add_key(server, "team"), add_key(server, "other")
    batches = Batches(server, doomed)
    batch = batches.start([row(n, 900_000) for n in range(3)])
    background = {"input": "abc", "max_output_tokens": 900_000, "background": True}
    server.http.post(RESPONSES, json=background, headers=bearer(doomed)).raise_for_status()
    whole = server.send_raw(COMPLETIONS, ENDLESS, f"x-api-key: {doomed}\r\n")
    with openai_client(server, doomed) as first, openai_client(server, other) as second, whole:
        streams = [
            c.chat.completions.create(model="echo", messages=HELLO, stream=True)
            for c in (first, second)
        ]
        wait_for(lambda: reading(server, "headrace_key_open_requests") == 7)
        assert all(next(streams[0]).choices for _ in range(5))
        server.http.delete("/admin/keys/team").raise_for_status()
        with pytest.raises(openai.APIError, match="revoked"):
            list(streams[0])
        assert whole.recv(100).startswith(b"HTTP/1.1 401")
        assert reading(server, "headrace_key_open_requests") == 1
        assert all(next(streams[1]).choices for _ in range(5))
    assert complete(server, doomed).status_code == 401
    wait_for(lambda: not server.http.get("/status").json()["batches"])
    assert server.http.post(f"/v1/batches/{batch.id}/cancel").json()["status"] == "cancelled"
    assert requests_by(server, "api_key_id")["team"] == 3


def test_a_name_that_is_used_again_inherits_nothing(server):
    old = add_key(server, "team", tokens_per_day=5)
    file = Batches(server, old).upload([row(1)])
    stored = server.http.post(
        RESPONSES, json={"input": "abc", "max_output_tokens": 7}, headers=bearer(old)
    ).json()
    server.http.delete("/admin/keys/team")
    new = add_key(server, "team", tokens_per_day=5)
    for path in (f"/v1/files/{file.id}", f"{RESPONSES}/{stored['id']}"):
        assert server.http.get(path, headers=bearer(new)).status_code == 404
    assert used(server, headers=bearer(new)) == (0, 0, 0, 0)
    assert (complete(server, new).status_code, complete(server, old).status_code) == (200, 401)
    assert requests_by(server, "api_key_id") == {"team": 2}


def test_a_key_that_is_added_gets_its_share_of_a_full_queue(launch):
    server = launch("echo", "--max-num-seqs", "2", "--max-num-queued-reqs", "20")
    admin = become_admin(server)
    team = add_key(server, "team")
    with server.stream(COMPLETIONS, ENDLESS | {"n": 18}):
        assert complete(server, admin, n=3).status_code == 429
        assert complete(server, team).status_code == 200


def test_a_scrapers_key_reads_every_keys_metrics_and_nothing_else(server):
    scraper, name = add_key(server, "prometheus", metrics_only=True), 'a "b" \\n é'
    complete(server, add_key(server, name, tokens_per_month=25))
    found = samples(server, headers=bearer(scraper))
    left = [(s.labels, s.value) for s in found if s.name == "headrace_key_budget_tokens_left"]
    assert left == [({"key": name}, 15)]
    assert complete(server, scraper).status_code == 403
    for path in ("/status", "/v1/models", "/v1/organization/usage/completions", "/admin/keys"):
        assert server.http.get(path, headers=bearer(scraper)).status_code == 403


def test_past_its_budget_a_key_is_told_when_it_resets_and_no_answer_is_cut(server):
    secret = add_key(server, "team", tokens_per_day=15)
    assert complete(server, secret).status_code == 200
    assert complete(server, secret, max_tokens=50).json()["usage"]["completion_tokens"] == 50
    error = error_of(refused := complete(server, secret), 429)
    assert (error["type"], error["code"]) == ("insufficient_quota",) * 2
    reset = time.time() + int(refused.headers["retry-after"])
    assert time.strftime("resets at %Y-%m-%dT00:00:00Z", time.gmtime(reset)) in error["message"]
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=secret) as retrying,
        pytest.raises(openai.RateLimitError),
    ):
        retrying.chat.completions.create(model="echo", messages=HELLO)
    chat = {"messages": HELLO, "max_tokens": 1}
    assert server.http.post(MESSAGES, json=chat, headers=bearer(secret)).status_code == 429
    assert reading(server, "headrace_key_refusals_total", key="team") == 3
    assert server.http.get("/admin/keys/team").json()["tokens_today"] == 63
    assert used(server) == (2, 6, 0, 57)


def test_a_batch_waits_at_the_budget_and_goes_on_when_it_is_raised(server):
    batches = Batches(server, add_key(server, "team", tokens_per_month=100))
    batch = batches.start([row(n, prompt="abc", max_tokens=7) for n in range(500)])
    waiting = batches.until(batch, lambda now: now.errors)
    assert (waiting.errors.data[0].code, waiting.request_counts.completed) == (
        *("insufficient_quota", 10),
    )
    assert reading(server, "headrace_batch_rows_left", key="team") == 490
    server.http.patch("/admin/keys/team", json={"tokens_per_month": None})
    assert batches.end(batch).request_counts.completed == 500
    assert used(server, batch=True) == (500, 1500, 0, 3500)
    assert reading(server, "headrace_batch_rows_completed_total", key="team") == 500
