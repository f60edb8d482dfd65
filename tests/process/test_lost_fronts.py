"""A front that is killed or hangs, and a server that is killed."""

import itertools
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.asking import COMPLETIONS, ask, ask_whole
from tests.support.batches import Batches, assert_each_is_answered_once, row
from tests.support.dialects import RESPONSES, openai_client
from tests.support.generate import held
from tests.support.reloading import bearer, keys, kill_front, pids, reload
from tests.support.retries import events, text_of
from tests.support.server import is_gone, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}
SECRET = "a secret of the client's"


@pytest.fixture
def simulated(launch):
    return lambda *flags, **options: launch(
        "m", "--step-seconds", "0.004", *flags, engine=SIMULATED, **options
    ).wait_until_ready()


def kill_all(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    server.process.kill()
    wait_for(lambda: all(map(is_gone, family)))


def files_with(text, folder):
    return [f.name for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_another_front_serves_from_the_same_engine_and_a_plain_stream_fails(launch, fault):
    server = launch("echo", "--front-stall-timeout", "3").wait_until_ready()
    front, replicas = pids(server)
    with server.stream(COMPLETIONS, ENDLESS) as plain:
        server.front.send_signal(fault)
        with server.send_raw(COMPLETIONS, {"prompt": "a"}) as waiting:
            assert waiting.recv(12) == b"HTTP/1.1 200"
        with pytest.raises(httpx.TransportError):
            list(plain)
    assert (pids(server)[0] != front, pids(server)[1]) == (True, replicas)
    assert ask(server, max_tokens=5).only.text == "Hello"
    assert server.http.get("/status").json()["models"][0]["replicas"][0]["running"] == 0


def test_it_gets_the_config_that_was_last_loaded(launch, tmp_path):
    (config := tmp_path / "a.toml").write_text(keys(admin="first"))
    server = launch("echo", "--config", config).wait_until_ready()
    config.write_text(keys(admin="second"))
    assert server.http.post("/admin/reload", headers=bearer("first")).is_success
    wait_for(lambda: len(server.fronts) == 1)
    config.write_text("half an edit")
    kill_front(server)
    statuses = [
        server.http.get("/status", headers=bearer(k)).status_code for k in ("first", "second")
    ]
    assert statuses == [401, 200]


def test_requests_wait_for_a_worker_that_was_restarting(launch, tmp_path):
    (gate := tmp_path / "gate").touch()
    server = launch("echo", "--gate", gate).wait_until_ready()
    gate.unlink()
    server.worker.kill()
    kill_front(server)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask_whole, server, max_tokens=5)
        assert server.http.get("/health").status_code == 503
        gate.touch()
    assert answer.result().only.text == "Hello"


@pytest.mark.parametrize("flags", [[], ["--records-in-memory"]], ids=["on disk", "in memory"])
def test_a_stream_with_a_key_goes_on_through_several_kills(simulated, flags):
    server, body, pairs = simulated(*flags), {"prompt": "abc", "max_tokens": 600, "n": 2}, []
    for _ in range(3):
        pairs += events(server, "key", body, last=pairs and pairs[-1][0], count=40)
        kill_front(server)
    pairs += events(server, "key", body, last=pairs[-1][0])
    chunks = [json.loads(data) for _, data in pairs[:-1]]
    for index in (0, 1):
        own = [c["choices"][0]["text"] for c in chunks if c["choices"][0]["index"] == index]
        assert "".join(own) == answer_to("abc", 600)
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    assert events(server, "key", body) == pairs


def test_an_old_front_that_dies_leaves_its_records_to_the_new(simulated):
    server, body = simulated(), {"prompt": "abc", "max_tokens": 4000}
    first, old = events(server, "key", body, count=3), server.front
    reload(server)
    second = events(server, "key", body, last=first[-1][0], count=3)
    old.kill()
    wait_for(lambda: is_gone(old))
    assert text_of(first + second + events(server, "key", body, last=second[-1][0])) == answer_to(
        "abc", 4000
    )
    server.wait_for_log("Requests to take over from a front that has gone: 1")


def test_responses_in_the_background_go_on_and_one_in_the_foreground_has_failed(simulated):
    server, body = simulated(), {"input": "abc", "max_output_tokens": 500, "background": True}
    polled = f"{RESPONSES}/{server.http.post(RESPONSES, json=body).json()['id']}"
    with server.named_events(RESPONSES, body) as stream:
        first = list(itertools.islice(stream, 9))
    with server.named_events(RESPONSES, {**body, "background": False}) as stream:
        foreground = f"{RESPONSES}/{next(stream)['response']['id']}"
        kill_front(server)
    path, after = f"{RESPONSES}/{first[0]['response']['id']}", {"stream": True, "starting_after": 8}
    with server.named_events(path, params=after) as stream:
        whole = first + list(stream)
    assert [event["sequence_number"] for event in whole] == list(range(len(whole)))
    assert "".join(event.get("delta", "") for event in whole) == answer_to("abc", 500)
    assert server.http.get(path).json() == whole[-1]["response"]
    wait_for(lambda: server.http.get(polled).json()["status"] != "in_progress")
    assert (
        server.http.get(polled).json()["output"][0]["content"]
        == whole[-1]["response"]["output"][0]["content"]
    )
    assert server.http.get(foreground).json()["error"]["type"] == "shutting_down"


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "k"}])
def test_the_sdks_own_retries_get_an_answer(launch, headers):
    server = launch("echo").wait_until_ready()
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client,
        ThreadPoolExecutor() as threads,
    ):
        answer = threads.submit(
            client.chat.completions.create,
            model="echo",
            messages=[{"role": "user", "content": "ab"}],
            max_tokens=1500,
            extra_headers=headers,
        )
        wait_for(lambda: held(server))
        kill_front(server)
        assert answer.result().choices[0].message.content == "ab" * 750


def test_a_batch_goes_on(simulated):
    server, rows = simulated(), [row(number, 50) for number in range(1500)]
    batches = Batches(server)
    batch = batches.completed(batches.start(rows), 1)
    kill_front(server)
    assert_each_is_answered_once(rows, batches.lines(batches.end(batch).output_file_id))


@pytest.mark.parametrize(
    "stop",
    [kill_all, lambda server: server.process.terminate() or server.process.wait(20)],
    ids=["killed", "stopped"],
)
def test_stored_responses_outlast_the_server(simulated, tmp_path, stop):
    server = simulated("--state-dir", tmp_path)
    with openai_client(server) as client:
        first = client.responses.create(model="m", input="one", max_output_tokens=5)
        going = client.responses.create(
            model="m", input="abc", max_output_tokens=500, background=True
        )
        wait_for(lambda: client.responses.retrieve(going.id).output_text)
    stop(server)
    with openai_client(simulated("--state-dir", tmp_path)) as client:
        responses = client.responses
        assert responses.retrieve(first.id) == first
        second = responses.create(
            model="m", input="two", max_output_tokens=5, previous_response_id=first.id
        )
        assert second.output_text == answer_to(f"one\n{first.output_text}\ntwo", 5)
        wait_for(lambda: responses.retrieve(going.id).status != "in_progress")
        assert responses.retrieve(going.id).output_text == answer_to("abc", 500)


def test_an_answer_is_not_continued_by_another_model(simulated, tmp_path):
    server, body = simulated("--state-dir", tmp_path), {"input": "abc", "background": True}
    path = f"{RESPONSES}/{server.http.post(RESPONSES, json=body).json()['id']}"
    wait_for(lambda: server.http.get(path).json()["output"])
    kill_all(server)
    server = simulated("--state-dir", tmp_path, "--max-num-seqs", "3")
    wait_for(lambda: server.http.get(path).json()["status"] != "in_progress")
    assert server.http.get(path).json()["error"]["type"] == "weights_changed"


@pytest.mark.parametrize("in_memory", [False, True])
def test_no_text_is_on_disk_after_a_delete_or_with_the_flag(launch, tmp_path, in_memory):
    flags = ["--state-dir", tmp_path, *["--records-in-memory"] * in_memory]
    server = launch("echo", *flags).wait_until_ready()
    body, headers = {"input": SECRET, "max_output_tokens": 50}, {"Idempotency-Key": "k"}
    path = f"{RESPONSES}/{server.http.post(RESPONSES, json=body, headers=headers).json()['id']}"
    assert bool(files_with(SECRET, tmp_path)) != in_memory
    assert server.http.delete(path).is_success
    assert not files_with(SECRET, tmp_path)


def test_servers_with_default_settings_run_side_by_side(launch, tmp_path):
    options = {"state_dir": None, "env": {"XDG_STATE_HOME": str(tmp_path)}}
    first, second = (launch(name, **options).wait_until_ready() for name in ("a", "b"))
    assert ["are kept in memory" in server.log for server in (first, second)] == [False, True]
    body, headers = {"input": "x", "max_output_tokens": 1}, {"Idempotency-Key": "k"}
    ids = [s.http.post(RESPONSES, json=body, headers=headers).json()["id"] for s in (first, second)]
    reload(second)
    assert [second.http.get(f"{RESPONSES}/{one}").status_code for one in ids] == [404, 200]
    kill_all(first)
    later = launch("c", **options).wait_until_ready()
    assert later.http.post(RESPONSES, json=body, headers=headers).json()["model"] == "c"
