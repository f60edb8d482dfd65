"""The page says what is going on, through real kills and restarts."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.asking import ask
from tests.support.page import END, finished, press, say, started
from tests.support.server import wait_for

WORDS = " ".join(map(str, range(200)))


@pytest.fixture
def gate(tmp_path):
    (path := tmp_path / "gate").touch()
    return path


def activity(page):
    return page.locator("#activity")


def test_a_message_waits_while_the_model_loads(launch, visit, gate):
    gate.unlink()
    page = visit(launch("echo", "--gate", gate).wait_until_listening().url)
    expect(activity(page)).to_contain_text("The model is loading: reading the weights")
    answer = say(page, "hello" + END)
    expect(activity(page)).to_contain_text("Your message will be answered after that")
    gate.touch()
    expect(finished(answer)).to_contain_text("hello")
    expect(activity(page)).to_be_empty()


@pytest.mark.parametrize("how", ["kill", "suspend"])
def test_an_answer_goes_on_after_its_worker_and_the_page_says_so(launch, visit, gate, how):
    flags = ("--gate", gate, "--step-seconds", "0.005", "--stall-timeout", "6")
    server = launch("echo", *flags).wait_until_ready()
    page = visit(server.url)
    answer = say(page, WORDS + END)
    expect(answer).to_contain_text("1 2 3")
    gate.unlink()
    getattr(server.worker, how)()
    if how == "suspend":
        expect(activity(page)).to_contain_text(re.compile("not responding|has paused"))
    expect(activity(page)).to_contain_text(re.compile("is restarting.*will go on from where"))
    expect(activity(page)).to_be_in_viewport()
    gate.touch()
    expect(finished(answer).locator(".markdown")).to_have_text(WORDS)
    expect(activity(page)).to_be_empty()


def test_stop_works_at_once_before_a_frozen_worker_has_accepted_the_message(launch, visit):
    server = launch("echo").wait_until_ready()
    page = visit(server.url)
    server.worker.suspend()
    say(page, "endless")
    wait_for(lambda: started(server))
    press(page, "Stop")
    assert page.locator("#send").is_visible()
    assert page.locator("#message").input_value() == "endless"
    wait_for(lambda: not started(server), 10)
    server.worker.resume()


def test_a_wait_in_the_queue_is_said(launch, visit):
    server = launch("echo", "--max-num-seqs", "1").wait_until_ready()
    page = visit(server.url)
    with server.stream("/v1/completions", {"prompt": "a", "max_tokens": 900_000}) as events:
        next(events)
        answer = say(page, "hello" + END)
        expect(activity(page)).to_have_text("Waiting in the queue.")
    expect(finished(answer)).to_contain_text("hello")


def test_an_answer_goes_on_after_its_front_is_killed(launch, visit):
    server = launch("echo", "--step-seconds", "0.005").wait_until_ready()
    answer = say(visit(server.url), WORDS + END)
    expect(answer).to_contain_text("1 2 3")
    server.front.kill()
    expect(finished(answer).locator(".markdown")).to_have_text(WORDS)


def test_another_server_takes_the_place_of_one_that_died_in_mid_answer(launch, visit):
    server = launch("first").wait_until_ready()
    page = visit(server.url)
    answer = say(page, "endless ")
    expect(answer).to_contain_text("endless")
    server.process.kill()
    expect(activity(page)).to_contain_text("will go on when the server is back")
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    launch("second", port=server.http.base_url.port).wait_until_ready()
    expect(finished(answer)).to_contain_text("no longer has this answer. Press Retry")
    expect(page.locator("#model option")).to_have_text(["second"])
    expect(page.locator("#notice")).to_be_hidden()
    expect(finished(say(page, "hello" + END)).locator(".markdown")).to_have_text("hello")


def test_a_portable_embedder_is_not_offered_for_chat_and_its_requests_count(
    launch, visit, tmp_path
):
    embedder = "sentence-transformers/all-MiniLM-L6-v2"
    (config := tmp_path / "a.yaml").write_text(
        f"models: [{{model: {embedder}, engine: portable}},"
        " {model: sim, engine: 'bench.simulated:SimulatedEngine'}]"
    )
    server = launch("--config", config, engine=None).wait_until_listening()
    server.wait_for_log("Headrace is ready")
    page = visit(server.url)
    expect(page.locator("#model option")).to_have_text(["sim"])
    expect(page.get_by_role("button", name="Image")).to_be_hidden()

    def shows(title, form, action):
        figure = page.locator("#charts figure", has_text=title).locator("strong")
        wait_for(lambda: action() and re.fullmatch(form, figure.text_content()))

    shows("Requests", r"[1-9].*", lambda: server.http.post("/v1/embeddings", json={"input": "a"}))
    shows("cached", r"9\d%", lambda: ask(server, model="sim", prompt="a" * 999, max_tokens=1))


def test_status_is_never_stale_without_saying_so(launch, visit):
    server = launch("echo", "--stall-timeout", "30").wait_until_ready()
    page = visit(server.url)
    say(page, "endless ")
    page.get_by_role("link", name="Status").click()
    gaps = page.locator("#charts figure", has_text="Between tokens").locator("strong")
    expect(gaps).to_contain_text("ms")
    server.worker.suspend()
    expect(gaps).to_have_text("\N{EN DASH}")
    expect(page.get_by_label("workers")).to_contain_text("stalled")
    server.worker.resume()
    server.process.kill()
    expect(page.locator("#stale")).to_contain_text("These figures are from")
    expect(page.locator("#models .badge")).to_have_text(["unknown", "unknown"])
    expect(page.locator("#charts strong")).to_have_text(["\N{EN DASH}"] * 5)
