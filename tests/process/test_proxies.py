"""Root paths, forwarded addresses and Unix sockets."""

import re
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.support.asking import ask
from tests.support.server import Server, wait_for


@pytest.fixture(scope="module")
def behind():
    flags = ["--root-path", "/team/llm", "--api-key", "k", "--admin-networks", "192.0.2.0/24"]
    with Server("echo", *flags, "--forwarded-allow-ips", "127.0.0.1,10.0.0.0/8") as server:
        yield server.wait_until_ready()


@pytest.mark.parametrize("prefix", ["", "/team/llm"])
def test_routes_answer_and_are_guarded_with_and_without_the_prefix(behind, prefix):
    def status(path, **headers):
        return behind.http.get(prefix + path, headers=headers).status_code

    assert [status(path) for path in ("/", "/page/main.js", "/health")] == [200] * 3
    assert (status("/v1/models"), status("/v1/models", authorization="Bearer k")) == (401, 200)
    assert (
        behind.http.post(f"{prefix}/admin/restart", headers={"x-api-key": "k"}).status_code == 403
    )
    assert behind.http.post(f"{prefix}/v1/messages").json()["type"] == "error"


def test_the_prefix_alone_leads_to_the_page(behind):
    assert behind.http.get("/team/llm").headers["location"] == "/team/llm/"
    assert behind.http.get("/team/llmhealth", headers={"x-api-key": "k"}).status_code == 404
    assert f"ready at {behind.url}/team/llm/v1" in behind.log


def test_a_prefix_that_hides_a_route_is_refused(launch):
    assert "would hide the route /v1/" in launch("echo", "--root-path", "/v1").fatal_error()


@pytest.mark.parametrize(
    ("peer", "listed", "client", "status"),
    [
        ("127.0.0.1", "192.0.2.7", "192.0.2.7", 200),
        ("127.0.0.1", "192.0.2.7:4711, 10.1.1.1", "192.0.2.7", 200),
        ("127.0.0.1", "192.0.2.7, [2001:db8::1]:80", "2001:db8::1", 401),
        ("127.0.0.1", "192.0.2.7, unknown", "127.0.0.1", 401),
        ("127.0.0.2", "192.0.2.7", "127.0.0.2", 401),
    ],
)
def test_only_named_proxies_say_who_the_client_is(behind, peer, listed, client, status):
    with httpx.Client(transport=httpx.HTTPTransport(local_address=peer), timeout=60) as http:
        reply = http.post(f"{behind.url}/admin/restart", headers={"x-forwarded-for": listed})
    assert reply.status_code == status
    line = behind.wait_for_log(rf"INFO \[{reply.headers['x-request-id']}\] (\S+) \S+ POST ")
    assert line[1] == client


def test_a_unix_socket_serves_and_is_cleaned_up(launch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path = Path(folder, "socket")
        killed = launch("echo", "--uds", path)
        killed.wait_for_log("is ready at")
        assert "Address already in use" in launch("echo", "--uds", path).fatal_error()
        killed.process.kill()
        killed.process.wait()

        server = launch("echo", "--uds", path)
        curl = server.wait_for_log(re.compile(r"^ *(curl .*)$", re.MULTILINE))[1]
        assert b'"chat.completion"' in subprocess.check_output(curl, shell=True)
        server.http.close()
        server.http = httpx.Client(
            transport=httpx.HTTPTransport(uds=str(path)), base_url="http://a"
        )
        assert ask(server, max_tokens=5).only.text == "Hello"
        assert server.http.post("/admin/restart").status_code == 200
        server.process.terminate()
        wait_for(lambda: not path.exists())

        path.write_text("not a socket")
        assert "cannot listen on --uds" in launch("echo", "--uds", path).fatal_error()
        assert path.read_text() == "not a socket"


@pytest.mark.own_network
@pytest.mark.needs("ip", "unshare")
def test_an_open_port_without_a_key_gets_a_warning(launch):
    flags = [[], ["--host", "0.0.0.0"], ["--host", "0.0.0.0", "--api-key", "k"]]
    logs = [launch("echo", *each).wait_until_ready().log for each in flags]
    assert ["Anyone who can reach" in log for log in logs] == [False, True, False]
