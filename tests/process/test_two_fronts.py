"""While an old front drains beside the new one."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme

from tests.support.asking import COMPLETIONS, ask_whole, refusal
from tests.support.batches import Batches, jsonl, row
from tests.support.dialects import RESPONSES
from tests.support.generate import ENDLESS_IDS, generate, held
from tests.support.h2_client import H2Client
from tests.support.readings import reading
from tests.support.reloading import bearer, keys, reload, run_headrace
from tests.support.retries import events, text_of
from tests.support.server import is_gone, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


def reload_aside(server):
    """It leaves the test's own connections alone."""
    assert run_headrace("reload", "--pid", server.process.pid).returncode == 0


@pytest.mark.parametrize("http2", [False, True])
def test_a_revoked_key_gets_nothing_new_on_its_open_connection(launch, tmp_path, http2):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (config := tmp_path / "a.toml").write_text(keys(admin="root", guest="old"))
    server = launch(
        "echo", "--config", config, "--ssl-certfile", tmp_path / "pem"
    ).wait_until_ready()
    options = {"base_url": server.url, "verify": trust, "http2": http2, "trust_env": False}
    with (
        httpx.Client(
            **options, headers=bearer("old"), limits=httpx.Limits(keepalive_expiry=60)
        ) as http,
        http.stream("POST", COMPLETIONS, json={**ENDLESS, "stream": True}) as stream,
    ):
        before = http.get("/v1/models")
        config.write_text(keys(admin="root"))
        reload_aside(server)
        after = http.post(COMPLETIONS, json={"prompt": "a"})
        assert after.extensions["network_stream"] is before.extensions["network_stream"]
        assert (before.status_code, after.status_code) == (200, 401)
        assert http.post(COMPLETIONS, json={"prompt": "a"}, headers=bearer("root")).is_success
        assert "choices" in next(stream.iter_lines())


def test_a_request_whose_body_comes_after_the_reload_is_a_new_one(launch, tmp_path):
    (config := tmp_path / "a.toml").write_text(keys(kept="1", revoked="2"))
    server = launch("echo", "--config", config).wait_until_ready()
    body = json.dumps({"prompt": "a"}).encode()
    with server.connect() as kept, server.connect() as revoked:
        for key, connection in enumerate((kept, revoked), 1):
            head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n"
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[:3])
        config.write_text(keys(kept="1"))
        reload_aside(server)
        for connection, status in ((kept, b"200"), (revoked, b"401")):
            connection.sendall(body[3:])
            assert connection.recv(12).endswith(status)


def test_a_forwarded_stream_ends_with_its_client_and_the_old_front_with_its_last(launch):
    server = launch("echo").wait_until_ready()
    old = server.front
    with H2Client(server) as client:
        first = client.post(COMPLETIONS, {**ENDLESS, "stream": True})
        client.read_until(lambda: client.bodies[first])
        reload_aside(server)
        second = client.post(COMPLETIONS, {**ENDLESS, "stream": True})
        client.read_until(lambda: client.bodies[second])
        assert (held(server), reading(server, "vllm:num_requests_running")) == (1, 2)
        client.cancel(second)
        wait_for(lambda: not held(server))
    wait_for(lambda: is_gone(old))


def test_limits_and_counters_are_handed_over(launch, tmp_path):
    limits = f"{keys(one='1')}max-concurrent-requests = 1\n{keys(few='2')}requests-per-minute = 1\n"
    (config := tmp_path / "a.toml").write_text(keys(admin="root") + limits)
    server = launch("echo", "--config", config).wait_until_ready()

    def status_for(key):
        body = {"prompt": "a", "max_tokens": 7}
        return server.http.post(COMPLETIONS, json=body, headers=bearer(key)).status_code

    server.http.headers.update(bearer("root"))
    assert status_for("2") == 200
    endless = {**ENDLESS, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=endless, headers=bearer("1")) as stream:
        reload(server)
        reload(server)
        assert (status_for("1"), status_for("2")) == (429, 429)
        so_far = reading(server, "headrace_key_generation_tokens_total", key="one")
        wait_for(lambda: reading(server, "vllm:generation_tokens_total") > so_far + 100)
        assert stream.is_success
    wait_for(lambda: status_for("1") == 200)
    wait_for(lambda: len(server.fronts) == 1)
    by_keys = reading(server, "headrace_key_generation_tokens_total")
    assert reading(server, "vllm:generation_tokens_total") == by_keys > so_far
    assert reading(server, "headrace_key_generation_tokens_total", key="few") == 7
    assert reading(server, "vllm:time_to_first_token_seconds_count") == 3


def test_a_retry_a_cancel_and_an_abort_find_requests_in_the_old_front(launch):
    server = launch("echo").wait_until_ready()
    long, body = {"prompt": "ab", "max_tokens": 6000}, {"input": "ab", "background": True}
    first = events(server, "key", long, count=3)
    path = f"{RESPONSES}/{server.http.post(RESPONSES, json=body).json()['id']}"
    with ThreadPoolExecutor() as threads:
        traced = threads.submit(generate, server, **ENDLESS_IDS, trace_id=7)
        wait_for(lambda: held(server) == 3)
        reload(server)
        assert server.http.post("/abort", json={"trace_id": 7}).json()["aborted"] == 1
        assert traced.result(30)["finish_reason"] == ["abort"]
    assert server.http.get(path).json()["output"][0]["content"][0]["text"].startswith("abab")
    assert server.http.post(f"{path}/cancel").json()["status"] == "cancelled"
    assert text_of(first + events(server, "key", long, last=first[-1][0])) == "ab" * 3000
    assert reading(server, "headrace_key_requests_total") == 3


def test_an_upload_that_spans_a_reload_is_kept(launch):
    server = launch("echo").wait_until_ready()
    rows = jsonl([row(1), row(2)])

    def form():
        yield b'--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--x\r\n'
        yield b'Content-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + rows[:50]
        reload_aside(server)
        yield rows[50:] + b"\r\n--x--\r\n"

    headers = {"content-type": "multipart/form-data; boundary=x"}
    file = server.http.post("/v1/files", content=form(), headers=headers).json()
    batches = Batches(server)
    assert batches.end(batches.create(file["id"])).request_counts.completed == 2


def test_a_poison_request_in_the_new_front_takes_no_stream_of_the_old(launch):
    server = launch("echo").wait_until_ready()
    with ThreadPoolExecutor() as threads:
        innocent = threads.submit(ask_whole, server, prompt="ab", max_tokens=6000)
        wait_for(lambda: held(server))
        reload(server)
        assert refusal(server, 422, prompt="fault in step")["code"] == "poison_request"
    assert innocent.result().only.text == "ab" * 3000


def test_sigterm_lets_both_fronts_finish(launch):
    server = launch("echo", "--shutdown-timeout", "100").wait_until_ready()
    long = {"prompt": "ab", "max_tokens": 4000}
    with server.stream(COMPLETIONS, long) as old:
        reload(server)
        with server.stream(COMPLETIONS, long) as new:
            server.process.terminate()
            assert [list(stream)[-1] for stream in (old, new)] == ["[DONE]"] * 2
    assert server.process.wait(20) == 0
