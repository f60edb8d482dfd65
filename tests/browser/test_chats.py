"""What a user does with a chat in the page."""

import pytest
from playwright.sync_api import expect

from tests.support.page import END, finished, press, say, started, texts
from tests.support.pictures import png
from tests.support.server import wait_for


def sent(page, action):
    with page.expect_request("**/v1/responses") as request:
        action()
    return request.value.post_data_json


def test_settings_are_sent_as_people_type_them(echo, visit):
    page = visit(echo.url)
    press(page, "Settings")
    page.get_by_label("Temperature").fill("warm")
    say(page, "abc ")
    expect(page.locator("#problem")).to_contain_text("such as 0.7")
    page.get_by_label("Temperature").fill("0,5")
    expect(page.locator("#problem")).to_be_hidden()
    page.get_by_label("Longest answer").fill(" 5")
    page.get_by_label("Thinking").select_option("Off")
    body = sent(page, lambda: press(page, "Send"))
    assert (body["temperature"], body["reasoning"]) == (0.5, {"effort": "none"})
    expect(finished(page.locator(".assistant"))).to_contain_text("5 tokens · cut off")


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and 2**3**4",
        "src/*/a/*.py has __init__",
        r"\(x\) and \[y\] in C:\*.txt &amp; so on",
        "[1]: https://example.org/paper",
        "[notes](docs/notes.md) ![chart](chart.png)",
        "| a | b |\n|---|---|\n| `x|y` | lost |",
    ],
)
def test_nothing_that_the_model_wrote_is_lost_in_the_drawing(echo, visit, text):
    expect(finished(say(visit(echo.url), text + END)).locator(".markdown")).to_contain_text(text)


def test_an_answer_is_drawn_and_can_be_copied_and_seen_raw(echo, visit):
    page, text = visit(echo.url), "7. *a* **b**\n9. 是**c**的\n\n| h |\n|---|\n| d |"
    answer = finished(say(page, text + END))
    expect(answer.locator("em, strong, td")).to_have_text(["a", "b", "c", "d"])
    expect(answer.locator("li").last).to_have_attribute("value", "9")
    press(answer, "Copy")
    expect(answer).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == text
    press(answer, "Raw")
    assert answer.locator("pre").text_content() == text


def test_a_past_message_is_edited_and_an_answer_is_tried_again(echo, visit):
    page = visit(echo.url)
    for word in ("one", "two", "three"):
        finished(say(page, word + END))
    press(page.locator(".user").nth(1), "Edit")
    page.get_by_label("Your earlier text").fill("other" + END)
    page.keyboard.press("Enter")
    wait_for(lambda: texts(page) == ["one", "one", "other", "other"])
    body = sent(page, lambda: press(finished(page.locator(".assistant").last), "Retry"))
    assert [turn["content"].rstrip(END) for turn in body["input"]] == ["one", "one", "other"]


def test_an_edit_outlasts_a_refusal_and_a_reload_and_a_retry_asks_before_it_replaces(echo, visit):
    page = visit(echo.url)
    for word in ("one", "two"):
        finished(say(page, word + END))
    press(page.locator(".assistant").first, "Retry")  # with no listener, a dialog is dismissed
    press(page, "Settings")
    page.get_by_label("Temperature").fill("7")
    press(page.locator(".user").first, "Edit")
    page.keyboard.type(" more")
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("from 0 to 2")
    for _ in range(2):
        expect(page.get_by_label("Your earlier text")).to_have_value(f"one{END} more")
        assert texts(page) == ["one", "two", "two"]
        page.reload()


def test_an_answer_goes_on_while_another_chat_is_open(echo, visit):
    page = visit(echo.url)
    answer = say(page, "endless")
    expect(page.locator("#chat-list .title")).to_have_count(1)
    say(page, "too soon")
    expect(page.locator("#problem")).to_contain_text("still being written")
    press(page, "New chat")
    finished(say(page, "other" + END))
    press(page.locator("#chat-list"), "endless")
    expect(answer).to_have_attribute("aria-busy", "true")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete endless").click()
    wait_for(lambda: not started(echo))
    expect(page.locator("#chat-list .title")).to_have_count(1)


def test_chats_the_system_prompt_and_the_draft_outlast_a_reload_until_deleted(echo, visit):
    page = visit(echo.url)
    press(page, "Settings")
    page.get_by_label("System prompt").fill("rules")
    finished(say(page, "first" + END))
    press(page, "New chat")
    expect(say(page, "endless ")).to_contain_text("endless" * 2)
    page.locator("#message").fill("half a thought")
    titles = page.locator("#chat-list .title")
    expect(titles).to_have_count(2)
    page.reload()
    expect(page.locator(".assistant")).to_contain_text("endless" * 2)
    expect(page.locator("#message")).to_have_value("half a thought")
    expect(page.locator("#system")).to_have_value("rules")

    other = visit(echo.url)
    for tab in (page, other):
        tab.locator("#chat-list .title").last.click()
        expect(tab.locator(".assistant")).to_contain_text("first")
    finished(say(other, "second" + END))
    expect(page.locator(".assistant")).to_have_count(2)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete first").click()
    expect(other.locator("article")).to_have_count(0)
    page.reload()
    expect(titles).to_have_text(["endless"])


def test_an_image_is_attached_and_kept(echo, visit):
    page = visit(echo.url)
    expect(page.get_by_role("button", name="Image")).to_be_visible()
    files = page.locator("#image-files")
    files.set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no image"})
    expect(page.locator("#problem")).to_contain_text("cannot read a.png")
    files.set_input_files({"name": "b.png", "mimeType": "image/png", "buffer": png("red")})
    expect(page.get_by_alt_text("Image 1")).to_be_visible()
    page.route("**/v1/responses", lambda route: route.fulfill(status=400, json={}))
    image, text = sent(page, lambda: say(page, "What is it?"))["input"][0]["content"]
    assert (image["image_url"][:23], text["text"]) == ("data:image/jpeg;base64,", "What is it?")
    expect(page.locator("#attachments img")).to_have_count(1)


def test_what_is_too_long_says_what_to_do_in_view_and_loses_nothing(launch, visit):
    page = visit(
        launch("sim", "--max-model-len", "200", engine="bench.simulated:SimulatedEngine")
        .wait_until_ready()
        .url
    )
    problem, message = page.locator("#problem"), page.locator("#message")
    say(page, pasted := "word " * 9000 + "end")
    expect(problem).to_contain_text("This message is too long for the model. Shorten it")
    expect(problem).to_be_in_viewport(ratio=1)
    expect(message).to_have_value(pasted)
    finished(say(page, "fill the context"))
    expect(problem).to_be_hidden()
    say(page, "more")
    expect(problem).to_contain_text("The chat is too long for the model")
    press(problem, "Leave out the oldest messages")
    expect(page.locator(".assistant[aria-busy=false]")).to_have_count(2)


def test_a_double_click_and_a_visit_to_status_leave_the_answer_running_and_followed(echo, visit):
    page = visit(echo.url)
    page.locator("#message").fill("line\n\nx")
    page.get_by_role("button", name="Send").dblclick()
    answer, log = page.locator(".assistant"), page.locator("#turns")
    expect(answer.locator("p").nth(40)).to_be_attached()
    page.get_by_role("link", name="Status").click()
    expect(page.locator("#status-view")).to_be_visible()
    page.keyboard.press("Escape")
    expect(answer.locator("p").nth(answer.locator("p").count() + 40)).to_be_attached()
    page.get_by_role("link", name="Chat").click()
    expect(answer.locator("footer")).to_be_in_viewport()
    assert (answer.get_attribute("aria-busy"), started(echo)) == ("true", 1)
    log.evaluate("e => { e.scrollTop = 0; e.dispatchEvent(new Event('scroll')) }")
    expect(answer.locator("p").nth(answer.locator("p").count() + 40)).to_be_attached()
    assert log.evaluate("e => e.scrollTop") == 0


def test_every_view_works_by_keyboard_on_a_phone_and_in_the_dark(echo, visit, assert_usable):
    page = visit(echo.url)
    page.set_viewport_size({"width": 320, "height": 640})

    def reach(name):
        focused = "(document.activeElement.ariaLabel ?? document.activeElement.textContent)"
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate(focused) == name:
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab does not reach {name}")

    finished(say(page, f"{'w' * 200} [a](https://a.example)\n\n```\n{'w' * 200}\n```\n{END}"))
    for name in ("Retry", "Raw", "Settings", "Chats", "Edit"):
        reach(name)
        finished(page.locator(".assistant"))
    expect(page.get_by_label("Your earlier text")).to_be_focused()
    assert_usable(page)
    for view, content in (("Status", "#models td"), ("Usage", "#usage td")):
        reach(view)
        expect(page.locator(content).first).to_be_visible()
        assert_usable(page)
