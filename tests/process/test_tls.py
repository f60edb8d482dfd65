"""TLS, with real certificates."""

import json
import socket
import ssl
import time

import httpx
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.support.asking import COMPLETIONS, ask
from tests.support.readings import load
from tests.support.reloading import in_front
from tests.support.server import wait_for

OLD, NEW, CLIENTS = trustme.CA(), trustme.CA(), trustme.CA()


def trusting(authority, own=None):
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    if own:
        own.issue_cert("client").configure_cert(context)
    return context


def pems(authority):
    issued = authority.create_child_ca().issue_cert("127.0.0.1")
    return b"".join(pem.bytes() for pem in issued.cert_chain_pems), issued.private_key_pem.bytes()


@pytest.fixture
def files(tmp_path):
    paths = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "ca.pem"
    for path, data in zip(paths, (*pems(OLD), CLIENTS.cert_pem.bytes()), strict=True):
        path.write_bytes(data)
    return paths


@pytest.fixture
def secure(launch, files):
    def start(*flags, **client):
        server = launch("echo", "--ssl-certfile", files[0], "--ssl-keyfile", files[1], *flags)
        server.http.close()
        server.http = httpx.Client(verify=trusting(OLD), trust_env=False, timeout=60, **client)
        return server.wait_until_ready()

    return start


def is_served(server, context):
    try:
        return httpx.get(f"{server.url}/live", verify=context, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
def test_the_client_chooses_its_version_of_http(secure, version):
    server = secure(http2=version == "HTTP/2")
    assert (server.url[:6], server.http.get("/health").http_version) == ("https:", version)
    assert ask(server, max_tokens=50).only.text == "Hello" * 10
    with server.stream(COMPLETIONS, {"prompt": "abc", "max_tokens": 900_000}) as events:
        next(events)
    server.http.close()
    with server.connect() as plain:
        plain.sendall(b"GET /live HTTP/1.1\r\n\r\n")
        assert b"200" not in plain.recv(100)
    server.http = httpx.Client(base_url=server.url, verify=trusting(OLD), trust_env=False)
    wait_for(lambda: load(server) == (0, 0))
    assert "Traceback" not in server.log


def test_a_replaced_certificate_is_taken_up_whole_and_drops_no_stream(secure, files):
    server, (chain, key) = secure("--enable-ssl-refresh"), pems(NEW)
    with server.stream(COMPLETIONS, {"prompt": "abcd", "max_tokens": 900_000}) as events:
        next(events)
        halves = [(files[0], chain), (files[0], chain[:-200]), (files[1], key)]
        for count, (path, data) in enumerate(halves, 1):
            path.write_bytes(data)
            wait_for(lambda count=count: server.log.count("old certificate stays") == count)
            assert is_served(server, trusting(OLD))
        files[0].write_bytes(chain)
        wait_for(lambda: is_served(server, trusting(NEW)))
        assert not is_served(server, trusting(OLD))
        with httpx.Client(base_url=server.url, verify=trusting(NEW), trust_env=False) as fresh:
            made = fresh.get("/status").json()["models"][0]["generated_tokens"]
        text = ""  # it must go past all that was made before the change
        while len(text) < made + 100:
            text += next(events)["choices"][0]["text"]
        assert text in "abcd" * len(text)


@pytest.mark.parametrize("mode", ["1", "2"])
def test_client_certificates(secure, files, mode):
    server = secure("--ssl-ca-certs", files[2], "--ssl-cert-reqs", mode, "--enable-ssl-refresh")
    served = [is_served(server, trusting(OLD, own)) for own in (CLIENTS, NEW, None)]
    assert served == [True, False, mode == "1"]
    files[2].write_bytes(NEW.cert_pem.bytes())
    wait_for(lambda: is_served(server, trusting(OLD, NEW)))
    assert not is_served(server, trusting(OLD, CLIENTS))
    assert "Traceback" not in server.log


def test_a_client_that_reads_nothing_is_cut_off_through_tls(secure):
    server = secure("--send-timeout", "1")
    body = b'{"prompt": "%b", "echo": true, "max_tokens": 1}' % (b"a" * 900_000)
    with socket.socket() as plain:
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        plain.connect(("127.0.0.1", server.http.base_url.port))
        with trusting(OLD).wrap_socket(plain, server_hostname="127.0.0.1") as client:
            head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
            client.sendall(head % len(body) + body)
            wait_for(lambda: "Cutting off a client" in server.log)


def test_a_file_that_cannot_serve_ends_the_start_with_its_name(launch, files):
    cert, key, _ = files

    def fatal_error(*flags):
        return launch("echo", "--ssl-certfile", cert, *flags).fatal_error()

    assert "cannot read --ssl-keyfile missing" in fatal_error("--ssl-keyfile", "missing")
    assert "--ssl-ca-certs" in fatal_error("--ssl-keyfile", key, "--ssl-ca-certs", key)
    locked = serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"secret"),
    )
    for data, cause in ((locked, "has a password"), (pems(NEW)[1], "not a matching pair")):
        key.write_bytes(data)
        assert cause in fatal_error("--ssl-keyfile", key)


def test_a_slow_reader_gets_all_of_a_reply_on_a_connection_that_closes(launch, files):
    """uvloop would wait 30 s for the connection's end. That is made half a second here."""
    hasty = (
        "import uvloop.loop as l\n"
        "class Hasty(l.SSLProtocol):\n"
        "    def __init__(self, *a, **k):\n"
        "        super().__init__(*a, **{'ssl_shutdown_timeout': 0.5, **k})\n"
        "l.SSLProtocol = Hasty"
    )
    flags = ["--ssl-certfile", files[0], "--ssl-keyfile", files[1]]
    server = launch("echo", *flags, **in_front(hasty, files[0].parent)).wait_until_ready()
    body = json.dumps({"prompt": "x" * 900_000, "echo": True, "n": 4, "max_tokens": 1}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    with trusting(OLD).wrap_socket(server.connect(), server_hostname="127.0.0.1") as connection:
        connection.sendall(head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        reply = bytearray()
        while piece := connection.recv(16_384):
            reply += piece
            time.sleep(0.015)
    assert len(json.loads(reply.partition(b"\r\n\r\n")[2])["choices"]) == 4
