"""The front's handling of requests, on the echo engine."""

import http.client
import json

import pytest

from gateway import VERSION
from gateway.api.core.body import MAX_BODY_BYTES
from tests.support.asking import CHAT, HELLO, ask, refusal
from tests.support.server import wait_for


def test_probes(echo):
    assert echo.http.get("/live").json() == {"status": "ok"}
    replicas = [{"state": "ready", "restarts": 0}]
    assert echo.http.get("/health").json() == {"status": "ok", "replicas": replicas}
    assert echo.http.get("/version").json() == {"version": VERSION}
    assert echo.http.head("/health").status_code == 200


def test_an_unknown_field_is_logged_once_as_text(echo):
    ask(echo, max_tokens=1, **{"my\nfield": 1})
    assert wait_for(lambda: echo.log.count(r"'my\nfield'")) == 1


def test_a_large_body_is_refused_before_it_is_sent(echo):
    with echo.connect() as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {10**12}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_reads_only_after_sending_sees_its_413(echo, chunked):
    pieces = [b" " * 2**20] * (MAX_BODY_BYTES // 2**20 + 8)
    connection = http.client.HTTPConnection(echo.http.base_url.host, echo.http.base_url.port)
    connection.request("POST", CHAT, iter(pieces) if chunked else b"".join(pieces))
    response = connection.getresponse()
    assert response.status == 413
    assert str(MAX_BODY_BYTES) in json.load(response)["error"]["message"]
    connection.close()


def test_unfinished_uploads_leave_no_connection_open(launch):
    server = launch("echo").wait_until_ready()
    front = server.front
    before = len(front.net_connections())
    for path, length in [(CHAT, 10**12), (CHAT, 2**24), ("/nowhere", 2**24)]:
        with server.connect() as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
            connection.sendall(head.encode() + b" " * 2**23)
    wait_for(lambda: len(front.net_connections()) <= before)
    assert "Traceback" not in server.log


def test_a_prompt_limit_a_role_and_no_prompt_in_the_log(launch):
    server = launch(
        "echo", "--max-prompt-tokens", "5", "--response-role", "guide"
    ).wait_until_ready()
    reply = server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 9}).json()
    assert reply["choices"][0]["message"] == {"role": "guide", "content": "HelloHell"}
    error = refusal(server, prompt="Secret")
    assert error["code"] == "prompt_too_long"
    assert "5 tokens, but `prompt` has 6" in error["message"]
    assert "Secret" not in server.log
    assert "default min_p=0.1 is not used" in server.log
