"""One key that takes all it can leaves another what that one needs."""

import contextlib
import json
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import openai
import pytest

from tests.support.asking import CHAT, COMPLETIONS, HELLO
from tests.support.batches import Batches, row
from tests.support.readings import load
from tests.support.server import wait_for

RESPONSES = "/v1/responses"
KEYS = """\
[[keys]]
name = "heavy"
key = "heavy"
[[keys]]
name = "light"
key = "light"
[[keys]]
name = "single"
key = "single"
max-concurrent-requests = 1
[[keys]]
name = "admin"
key = "admin"
admin = true
"""
MB = 2**20


def by(key, **headers):
    return {"authorization": f"Bearer {key}", **headers}


@pytest.fixture
def shared(launch, tmp_path):
    def start(*flags, **options):
        (tmp_path / "keys.toml").write_text(KEYS)
        server = launch("echo", "--config", tmp_path / "keys.toml", *flags, **options)
        server.http.headers.update(by("light"))
        server.http.timeout = 60
        return server.wait_until_ready()

    return start


def says_hi(server):
    reply = server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 5})
    assert reply.status_code == 200, reply.text
    return True


def turn(server, key, size=1, headers=(), **fields):
    body = {"input": "x" * size, "max_output_tokens": 1, **fields}
    return server.http.post(RESPONSES, json=body, headers=by(key, **dict(headers)))


def stall_a_body(server, key, size):
    """None if the server has hung up on it."""
    connection = server.connect()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nX-Api-Key: {key}\r\nContent-Length: {size}\r\n\r\n"
    with contextlib.suppress(ConnectionError):
        connection.sendall(head.encode() + b" " * (size - 1))
    return connection


def fill_storage(server, key, size):
    files = []
    while size > 100:
        try:
            files.append(Batches(server, key).upload(b"x" * size).id)
        except (openai.InternalServerError, openai.APIConnectionError):
            size //= 2
    return files


@pytest.mark.parametrize(("requests", "prompts"), [(1, 1024), (450, 1)], ids=["one", "burst"])
def test_long_prompts_leave_room_in_the_queue(shared, requests, prompts):
    """The engine's tokens are bytes, so the prompts have four times as many as they seem to."""
    server = shared("--max-num-seqs", "2", "--max-num-queued-tokens", "1m")
    body = {"prompt": ["1;" * 1500] * prompts, "max_tokens": 900_000}
    with contextlib.ExitStack() as stack:
        for _ in range(requests):
            stack.enter_context(server.send_raw(COMPLETIONS, body, "X-Api-Key: heavy\r\n"))
        queue = lambda: server.http.get("/status").json()["models"][0]["interactive"]  # noqa: E731
        wait_for(lambda: queue()["queued_tokens"] > 800_000)
        assert all(says_hi(server) for _ in range(16))
        more = {"prompt": "1;" * 50_000}
        assert server.http.post(COMPLETIONS, json=more, headers=by("heavy")).status_code == 429


def test_the_heavy_key_loses_its_own_stored_answers(shared):
    server = shared("--max-idempotency-bytes", "2M")
    kept = turn(server, "light", headers={"idempotency-key": "a"}).json()["id"]
    heavy = [turn(server, "heavy", 100_000).json()["id"] for _ in range(30)]
    assert server.http.get(f"{RESPONSES}/{kept}").status_code == 200
    assert turn(server, "light", headers={"idempotency-key": "a"}).json()["id"] == kept
    found = [server.http.get(f"{RESPONSES}/{id}", headers=by("heavy")).is_success for id in heavy]
    assert (found[0], found[-1], found) == (False, True, sorted(found))
    # A lighter key that needs more than is free takes it from the heavy one.
    assert turn(server, "light", 700_000).status_code == 200
    assert server.http.get(f"{RESPONSES}/{kept}").status_code == 200


def test_unread_answers_refuse_their_own_key_alone_and_are_never_dropped(shared):
    server = shared("--max-idempotency-bytes", "2M")
    sizes = [100_000] * 25 + [1] * 30
    replies = [turn(server, "heavy", size, background=True) for size in sizes]
    assert replies[-1].status_code == 429
    assert [turn(server, "light", 20_000).status_code for _ in range(20)] == [200] * 20
    first = server.http.get(f"{RESPONSES}/{replies[0].json()['id']}", headers=by("heavy"))
    assert first.status_code == 200


def test_uploads_stop_no_other_keys_batch_and_an_admin_can_free_room(shared):
    server = shared("--max-storage-bytes", "1M")
    light = Batches(server, "light")
    rows = light.upload([row(number) for number in range(50)])
    files = fill_storage(server, "heavy", 400_000)
    batch = light.create(rows.id)
    assert light.until(batch, lambda now: now.errors or now.completed_at).status == "completed"
    everything = {"all_keys": "true"}
    assert server.http.get("/v1/files", params=everything).status_code == 403
    listed = server.http.get("/v1/files", params=everything, headers=by("admin")).json()["data"]
    assert {file["id"] for file in listed if file["key"] == "heavy"} == set(files)
    path = f"/v1/files/{files[0]}"
    assert server.http.get(f"{path}/content", headers=by("admin")).status_code == 404
    assert server.http.delete(path).status_code == 404
    assert server.http.delete(path, headers=by("admin")).status_code == 200
    assert Batches(server, "heavy").upload(b"x" * 300_000).bytes == 300_000


def test_stalled_bodies_count_against_their_key_and_time_out(shared):
    server = shared("--send-timeout", "3")
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(stall_a_body(server, "single", MB)) for _ in range(3)]
        for connection in stalled:
            connection.settimeout(20)
        assert sorted(c.recv(12)[-3:] for c in stalled) == [b"408", b"429", b"429"]
    body = {"prompt": "x" * 200_000, "max_tokens": 1}
    assert server.http.post(COMPLETIONS, json=body, headers=by("single")).status_code == 200


def test_a_body_counts_until_its_request_has_ended(shared):
    server = shared("--max-request-bytes", "1M")
    endless = {"prompt": "x" * 500_000, "max_tokens": 400_000}
    body = endless | {"max_tokens": 1}
    brief = partial(server.http.post, COMPLETIONS, json=body, headers=by("heavy"))
    with server.send_raw(COMPLETIONS, endless, "X-Api-Key: heavy\r\n"):
        wait_for(lambda: load(server) == (1, 0))
        assert "--max-request-bytes" in brief().json()["error"]["message"]
        assert says_hi(server)
    wait_for(lambda: brief().is_success)
    assert server.http.post(COMPLETIONS, json={"prompt": "x" * MB}).status_code == 413


def test_all_at_once_at_the_default_limits_and_under_a_cap_on_memory(shared):
    """Only the disk has lower limits. test_structured.py has slow grammars on the real engines."""
    disk = "--max-storage-bytes=64M", "--max-idempotency-bytes=32M"
    # However slow the machine, no unread answer expires before they have filled the store.
    server = shared(*disk, "--idempotency-timeout=3600", "--max-num-seqs=8")
    front = server.front
    front.rlimit(resource.RLIMIT_DATA, (1800 * MB,) * 2)
    light, stops = Batches(server, "light"), threading.Event()
    kept = turn(server, "light", headers={"idempotency-key": "a"}).json()["id"]
    rows = light.upload([row(number) for number in range(100)])

    def keep_storing(background):
        """Answers that have been read make way, so only the others are sure to be refused."""
        while not stops.is_set():
            with contextlib.suppress(httpx.TransportError):
                reply = turn(server, "heavy", 900_000, background=background)
                if background and reply.status_code == 429:
                    stops.set()

    with ThreadPoolExecutor(4) as threads, contextlib.ExitStack() as stack:
        stack.callback(stops.set)
        storing = threads.submit(keep_storing, True), threads.submit(keep_storing, False)
        fill_storage(server, "heavy", 16 * MB)
        [thread.result(300) for thread in storing]
        long = {"prompt": ["1;" * 6000] * 1024, "max_tokens": 900_000}
        slow = {"prompt": "slow grammar", "max_tokens": 900_000, "n": 4}
        for body in (slow, long):
            stack.enter_context(server.send_raw(COMPLETIONS, body, "X-Api-Key: heavy\r\n"))
        wait_for(lambda: load(server)[1] > 1000)
        for _ in range(40):
            stack.enter_context(stall_a_body(server, "heavy", 30 * MB))

        assert all(says_hi(server) for _ in range(16))
        assert turn(server, "light", 10_000).status_code == 200
        assert turn(server, "light", headers={"idempotency-key": "a"}).json()["id"] == kept
        assert server.http.get(f"{RESPONSES}/{kept}").status_code == 200
        assert light.end(light.create(rows.id)).request_counts.completed == 100
        print(json.dumps({"front's MiB": front.memory_info().rss // MB}))
        assert front.memory_info().rss < 1200 * MB
    assert "Traceback" not in server.log
