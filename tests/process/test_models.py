"""Several models behind one port."""

import signal

import pytest

from tests.support.asking import COMPLETIONS, ask, refusal
from tests.support.readings import reading
from tests.support.server import ECHO, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


@pytest.fixture
def pair(launch, tmp_path):
    """Starts `good`, and `other` with the given lines."""

    def start(lines):
        models = f'[[models]]\nmodel = "good"\n[[models]]\nmodel = "other"\n{lines}'
        (tmp_path / "a.toml").write_text(f'engine = "{ECHO}"\n{models}')
        server = launch("--config", str(tmp_path / "a.toml"), engine="").wait_until_ready()
        wait_for(lambda: health(server, "good") == 200)
        return server

    return start


def health(server, model):
    return server.http.get("/health", params={"model": model}).status_code


def test_each_has_its_own_engine_rules_and_queue(pair):
    server = pair(
        'engine = "bench.simulated:SimulatedEngine"\nmax-num-seqs = 1\nmax-num-queued-reqs = 0'
    )
    wait_for(lambda: health(server, "other") == 200)
    assert ask(server, model="other", max_tokens=5).only.text != "Hello"
    with server.stream(COMPLETIONS, {**ENDLESS, "max_tokens": 30_000, "model": "other"}):
        assert refusal(server, 429, model="other")["code"] == "queue_full"
        assert ask(server, max_tokens=5).only.text == "Hello"
    assert (health(server, "third"), refusal(server, 404, model="third")["param"]) == (404, "model")


def test_one_that_is_still_loading_holds_up_no_other(pair, tmp_path):
    server = pair(f'gate = "{tmp_path}/open"')
    assert server.http.get("/health").json()["status"] == "degraded"
    assert refusal(server, 503, model="other")["code"] == "model_loading"
    assert ask(server, model="good", max_tokens=5).only.text == "Hello"


def test_one_that_cannot_start_is_named_and_can_be_started_later(pair, tmp_path):
    (broken := tmp_path / "broken").touch()
    server = pair(f'fail-if = "{broken}"')
    wait_for(lambda: "of 'other' has given up" in server.log)
    assert refusal(server, 503, model="other")["code"] == "engine_lost"
    broken.unlink()
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: health(server, "other") == 200)
    assert ask(server, model="other", max_tokens=5).only.text == "Hello"


def test_a_poison_request_restarts_only_its_own_model(pair):
    server = pair("")
    wait_for(lambda: health(server, "other") == 200)
    assert refusal(server, 422, model="other", prompt="fault in step")["code"] == "poison_request"
    assert reading(server, "headrace_restarts_total", model_name="good") == 0
    assert reading(server, "headrace_resumes_total", model_name="other") == 2


def test_the_server_ends_when_no_model_is_left(launch, tmp_path):
    (tmp_path / "a.toml").write_text('models = [{model = "a", typo = 1}, {model = "b", slip = 2}]')
    fatal_error = launch("--config", str(tmp_path / "a.toml")).fatal_error()
    assert "--typo" in fatal_error
    assert "--slip" in fatal_error
