"""Clients that stop reading or leave, and HTTP/2."""

import json
import socket
import time

import h11
import pytest

from tests.support.asking import COMPLETIONS, ask
from tests.support.h2_client import H2Client
from tests.support.reloading import in_front
from tests.support.server import Server, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000, "stream": True}
# About 1 MB, at once.
LARGE = {"prompt": "x" * 8000, "max_tokens": 0, "echo": True, "n": 128}
CUT_OFF = "Cutting off a client"


@pytest.fixture
def strict():
    flags = ["--send-timeout", "1", "--max-num-seqs", "128", "--shutdown-timeout", "1000"]
    with Server("echo", *flags) as server:
        yield server.wait_until_ready()
        # The server stops only when no handler is left waiting.
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


def tcp_sockets(server):
    return len(server.front.net_connections("tcp")) - 1


def text_of(body):
    events = [line[6:] for line in body.splitlines() if line]
    assert events[-1] == b"[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events[:-1])


@pytest.mark.parametrize("headers", ["", "Idempotency-Key: k\r\n"], ids=["plain", "keyed"])
@pytest.mark.parametrize("body", [{**ENDLESS, "n": 8}, LARGE], ids=["streamed", "whole"])
def test_a_client_that_reads_nothing_is_cut_off_and_delays_no_other(strict, body, headers):
    with strict.send_raw(COMPLETIONS, body, headers):
        while CUT_OFF not in strict.log:
            assert ask(strict, max_tokens=5).only.text == "Hello"
        strict.http.close()
        wait_for(lambda: tcp_sockets(strict) == 0)


def test_a_slow_but_steady_reader_gets_everything(strict):
    with strict.send_raw(COMPLETIONS, LARGE, "Connection: close\r\n") as connection:
        reply = b""
        while piece := connection.recv(2**16, socket.MSG_WAITALL):
            reply += piece
            time.sleep(0.15)
    assert len(json.loads(reply.partition(b"\r\n\r\n")[2])["choices"]) == 128


@pytest.mark.parametrize("body", [{"prompt": "a"}, ENDLESS], ids=["after", "during"])
def test_the_socket_of_a_client_that_left_is_closed(strict, body):
    with strict.send_raw(COMPLETIONS, body) as connection:
        connection.recv(10_000)
        time.sleep(0.2)
    wait_for(lambda: tcp_sockets(strict) == 0, 20)


def test_h2_a_reply_before_the_body_has_come_harms_no_other_stream(strict):
    with H2Client(strict) as client:
        bystander = client.post(COMPLETIONS, {**ENDLESS, "max_tokens": 3000})
        early = client.begin("POST", "/nowhere")
        assert client.answer(early)[0] == 404
        for _ in range(20):
            client.send(early, b"late" * 100)
        assert text_of(client.answer(bystander)[1]) == "abc" * 1000


def test_h2_a_stream_outlasts_more_than_a_thousand_others(strict):
    with H2Client(strict) as client:
        stream = client.post(COMPLETIONS, ENDLESS)
        assert {client.answer(client.begin("GET", "/live"))[0] for _ in range(1100)} == {200}
        size = len(client.bodies[stream])
        client.read_until(lambda: len(client.bodies[stream]) > size + 1000)


def test_h2_a_shut_window_holds_the_sender_back(launch):
    with H2Client(launch("echo").wait_until_ready()) as client:
        stream = client.post(COMPLETIONS, {**ENDLESS, "max_tokens": 3000})
        client.starved.add(stream)
        client.answer(client.post(COMPLETIONS, {"prompt": "a", "max_tokens": 3100}))
        client.feed(stream)
        body = client.answer(stream)[1]
    assert text_of(body) == "abc" * 1000
    # An event for each token would be 600 kB. Those that had to wait came as one.
    assert len(body) < 150_000


@pytest.mark.parametrize("body", [ENDLESS, {**LARGE, "n": 9}], ids=["mid-stream", "last send"])
def test_h2_a_stream_that_takes_nothing_is_reset_alone(strict, body):
    with H2Client(strict) as client:
        client.starved.add(stream := client.post(COMPLETIONS, body))
        client.read_until(lambda: stream in client.reset)
        assert client.answer(client.post(COMPLETIONS, {"prompt": "a"}))[0] == 200
        assert stream not in client.ended


@pytest.mark.parametrize("how", ["reset", "close"])
def test_h2_a_blocked_sender_is_released_when_its_client_leaves(launch, how):
    flags = ["--send-timeout", "1000", "--shutdown-timeout", "1000"]
    server = launch("echo", *flags).wait_until_ready()
    with H2Client(server) as client:
        client.starved.add(stream := client.post(COMPLETIONS, LARGE))
        client.read_until(lambda: len(client.bodies[stream]) == 2**16 - 1)
        client.cancel(stream) if how == "reset" else client.socket.close()
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_stream_reaches_an_http_1_0_client_without_chunks(strict):
    body = json.dumps({**ENDLESS, "max_tokens": 9})
    with strict.connect() as connection:
        head = f"POST {COMPLETIONS} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        reply = b"".join(iter(lambda: connection.recv(2**16), b""))
    assert text_of(reply.partition(b"\r\n\r\n")[2]) == "abc" * 3


def test_an_idle_connection_is_closed_and_a_busy_one_is_not(launch, tmp_path):
    start = "from gateway.http.config import HttpConfig; HttpConfig.keep_alive_timeout = 1"
    server = launch("echo", **in_front(start, tmp_path)).wait_until_ready()
    with (
        server.connect() as silent,
        server.send_raw(COMPLETIONS, {**ENDLESS, "max_tokens": 3000}) as busy,
    ):
        assert b"[DONE]" in b"".join(iter(lambda: busy.recv(2**16), b""))
        assert silent.recv(1) == b""


def raw_post(body, *headers):
    body = json.dumps(body)
    lines = [f"POST {COMPLETIONS} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, *headers, "", body]).encode()


def replies_until_closed(connection):
    """Read by a strict parser, which raises on any byte out of place."""
    parser = h11.Connection(h11.CLIENT)
    parser.receive_data(b"".join(iter(lambda: connection.recv(2**16), b"")))
    while parser.trailing_data[0]:
        parser.send(h11.Request(method="GET", target="/", headers=[("host", "localhost")]))
        parser.send(h11.EndOfMessage())
        head, *pieces = iter(parser.next_event, h11.EndOfMessage())
        yield head.status_code, dict(head.headers), b"".join(piece.data for piece in pieces)
        if parser.their_state is h11.DONE:
            parser.start_next_cycle()


def test_pipelined_requests_of_every_kind_are_answered_in_order(echo):
    whole, stream = {"prompt": "ab", "max_tokens": 4}, {**ENDLESS, "max_tokens": 6}
    requests = [
        raw_post(whole, "X-Request-Id: first"),
        raw_post(stream),
        raw_post({}),
        b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n",
        raw_post(whole, "Connection: Upgrade", "Upgrade: h2c"),
        raw_post(stream, "Connection: close"),
    ]
    with echo.connect() as connection:
        connection.sendall(b"".join(requests))
        statuses, headers, bodies = zip(*replies_until_closed(connection), strict=True)
    assert statuses == (200, 200, 400, 200, 200, 200)
    assert [json.loads(bodies[n])["choices"][0]["text"] for n in (0, 4)] == ["abab"] * 2
    assert text_of(bodies[1]) == text_of(bodies[5]) == "abcabc"
    assert headers[0][b"x-request-id"] == b"first"
    assert all(b"date" in own for own in headers)
    assert [own.get(b"connection") for own in headers] == [None] * 5 + [b"close"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_with_connection_close_is_answered_and_closed(echo, stream):
    with echo.connect() as connection:
        body = {"prompt": "ab", "max_tokens": 4, "stream": stream}
        connection.sendall(raw_post(body, "Connection: close"))
        [(status, headers, _)] = replies_until_closed(connection)
    assert (status, headers[b"connection"]) == (200, b"close")


@pytest.mark.xdist_group("idle")  # so that it waits beside other tests
def test_a_connection_is_still_open_after_90_idle_seconds(echo):
    with echo.connect() as connection:
        for seconds in (0, 90):
            time.sleep(seconds)
            connection.sendall(b"HEAD /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")


GET = b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n"
CHUNKED = (
    f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n".encode()
)


@pytest.mark.parametrize(
    "broken",
    [
        b"nonsense\r\n\r\n",
        b"GET /live HTTP/1.1\r\n\r\n",
        b"GET /live HTTP/1.1\r\nHost: localhost\r\nHost: other\r\n\r\n",
        CHUNKED + b"Content-Length: 5\r\n\r\n0\r\n\r\n",
        CHUNKED + b"\r\nnot a size\r\n",
    ],
)
@pytest.mark.parametrize("before", [0, 2])
def test_a_broken_request_gets_a_400_after_the_replies_that_are_owed(echo, broken, before):
    with echo.connect() as connection:
        connection.sendall(GET * before + broken + GET)
        assert [reply[0] for reply in replies_until_closed(connection)] == [200] * before + [400]


@pytest.mark.parametrize(
    ("size", "end", "status"),
    [(60_000, b"\r\n\r\n", 200), (65_600, b"\r\n\r\n", 431), (65_600, b"", 431)],
)
def test_the_limit_on_a_head(echo, size, end, status):
    head = GET[:-2] + b"Connection: close\r\nX-Long: " + b"a" * size + end
    with echo.connect() as connection:
        connection.sendall(head[:30_000])
        time.sleep(0.05)
        connection.sendall(head[30_000:])
        reply = connection.recv(1000)
    assert (int(reply.split()[1]), b"more than 65536 bytes" in reply) == (status, status == 431)


@pytest.mark.parametrize("offer", [b"", b"Connection: Upgrade\r\nUpgrade: h2c\r\n"])
def test_a_body_in_chunks_that_comes_byte_by_byte_after_100_continue(echo, offer):
    body = json.dumps({"prompt": "ab", "max_tokens": 4}).encode()
    with echo.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(CHUNKED + offer + b"Expect: 100-continue\r\nConnection: close\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 \r\n\r\n"
        for byte in b"%x\r\n%b\r\n0\r\nIdempotency-Key: a trailer\r\n\r\n" % (len(body), body):
            connection.send(bytes([byte]))
        [(status, _, reply)] = replies_until_closed(connection)
    assert (status, json.loads(reply)["choices"][0]["text"]) == (200, "abab")


def test_a_connection_goes_on_after_a_reply_that_did_not_need_the_body(echo):
    with echo.connect() as connection:
        connection.sendall(
            b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\n"
        )
        assert connection.recv(100, socket.MSG_PEEK).startswith(b"HTTP/1.1 404")
        connection.sendall(b"late" + raw_post({"prompt": "a"}, "Connection: close"))
        assert [reply[0] for reply in replies_until_closed(connection)] == [404, 200]
