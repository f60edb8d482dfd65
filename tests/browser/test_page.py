"""The page at /, in headless Chromium. The echo engine repeats what is typed."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.batches import Batches, row
from tests.support.page import END, finished, say, started
from tests.support.relay import Relay
from tests.support.server import wait_for
from tests.support.usage import labels, write_past_usage

HOSTILE = """<script>document.title = "run"</script>
<img src=x onerror="document.title = 'run'">

[link](javascript:document.title='run') ![picture](http://127.0.0.1:1/seen.png)"""


def test_a_chat_shows_markdown_and_its_speed(echo, visit):
    answer = finished(
        say(visit(echo.url), f"Some **bold** 雪\n\n```py\nif a < b: pass\n```\n{END}")
    )
    expect(answer.locator("strong")).to_have_text("bold")
    expect(answer.locator("pre code")).to_have_text("if a < b: pass")
    expect(answer.locator("footer")).to_have_text(re.compile("to first token · .* tokens/s"))


def test_markup_in_a_message_and_its_answer_stays_text(echo, visit):
    page = visit(echo.url)
    answer = finished(say(page, HOSTILE + END))
    for article in (answer, page.locator("article.user")):
        for line in HOSTILE.splitlines()[:2]:
            expect(article).to_contain_text(line)
    expect(page.locator("#turns :is(script, img, [href^=javascript])")).to_have_count(0)
    assert page.title() == "Headrace"
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


@pytest.mark.parametrize("how", ["button", "key", "closing"])
def test_stopping_an_answer_stops_its_work(echo, visit, how):
    page = visit(echo.url)
    answer = say(page, "again ")
    expect(answer).to_contain_text("again")
    assert started(echo) == 1
    if how == "closing":
        page.goto("about:blank")
    else:
        page.keyboard.press("Escape") if how == "key" else page.get_by_role(
            "button", name="Stop"
        ).click()
        expect(finished(answer).locator("footer")).to_contain_text("stopped")
        expect(page.get_by_label("Message")).to_be_focused()
    wait_for(lambda: not started(echo), 20)


def test_the_key_the_system_prompt_and_earlier_turns_are_sent(launch, visit):
    server = launch("echo", "--api-key", "right").wait_until_ready()
    page = visit(server.url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill(" right ")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("rules")
    finished(say(page, f"one{END}"))
    with page.expect_request("**/v1/responses") as sent:
        expect(finished(say(page, f"two{END}")).locator(".markdown")).to_have_text("two")
    body = sent.value.post_data_json
    turns = [(turn["role"], turn["content"].rstrip(END)) for turn in body["input"]]
    assert turns == [("user", "one"), ("assistant", "one"), ("user", "two")]
    assert body["instructions"] == "rules"
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_dropped_stream_is_read_on(launch, visit):
    server = launch("echo", "--step-seconds", "0.005").wait_until_ready()
    words = " ".join(map(str, range(200)))
    with Relay(server.http.base_url.port) as relay:
        page = visit(f"http://127.0.0.1:{relay.port}")
        answer = say(page, words + END)
        expect(answer).to_contain_text("1 2 3")
        with page.expect_request(re.compile("starting_after")):
            relay.cut()
        expect(finished(answer).locator(".markdown")).to_have_text(words)


def test_the_status_view_sees_a_killed_worker_come_back_and_a_batch_run(launch, visit, tmp_path):
    (gate := tmp_path / "gate").touch()
    server = launch("echo", "--gate", str(gate)).wait_until_ready()
    page = visit(server.url)
    page.get_by_role("link", name="Status").press("Enter")
    worker = page.get_by_label("workers").locator("td")
    expect(worker).to_contain_text(["0", "ready", "0"])
    gate.unlink()
    server.worker.kill()
    expect(worker.nth(1)).not_to_have_text("ready")
    Batches(server).start([row(n) for n in range(3)])
    expect(page.get_by_label("batches")).to_contain_text("0 of 3")
    gate.touch()
    expect(worker.nth(1)).to_have_text("ready")
    expect(worker.nth(2)).to_have_text("1")
    expect(page.get_by_label("batches")).to_contain_text(re.compile("completed.*3 of 3"))


def test_the_page_works_under_a_root_path(visit, launch):
    server = launch("echo", "--root-path", "/team/llm").wait_until_ready()
    expect(finished(say(visit(f"{server.url}/team/llm"), "hi" + END))).to_contain_text("hi")


def test_the_usage_view_charts_each_key_and_shows_names_as_text(launch, visit, tmp_path):
    day_before, name = time.time() - 86_400 - 3600, "<img src=x onerror=alert(1)>"
    rows = [
        (day_before, labels("web"), (2, 3000, 500, 1000)),
        (day_before, labels(name, "bge", "embeddings"), (1, 1000, 0, 0)),
        (time.time(), labels("web"), (1, 20, 0, 5)),
    ]
    write_past_usage(tmp_path, rows)
    page = visit(launch("echo", "--state-dir", tmp_path, "--admin-key", "k").wait_until_ready().url)
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#usage")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill("k")
    page.keyboard.press("Enter")
    cells = page.locator("#usage td")
    expect(cells).to_have_text(["web", "3", "3,020", "500", "1,005", name, "1", "1,000", "0", "0"])
    heights = [float(bar.get_attribute("height")) for bar in page.locator("#usage rect").all()]
    assert heights == [0.8, 0.2, 0.005]
    page.get_by_label("Period").select_option(label="Last 24 hours")
    page.get_by_label("Grouping").select_option(label="By model")
    expect(cells).to_have_text(["echo", "1", "20", "0", "5"])
