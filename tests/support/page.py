"""Chats in the page at /. The echo engine repeats what is typed, until it comes to `END`."""

from playwright.sync_api import expect

END = "\0"


def say(page, text):
    expect(page.locator("#model option")).not_to_have_count(0)
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")
    return page.locator("article.assistant").last


def finished(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def started(server):
    return server.http.get("/status").json()["models"][0]["interactive"]["started"]


def press(where, name):
    where.get_by_role("button", name=name, exact=True).click()


def texts(page):
    return [text.rstrip(END) for text in page.locator(".bubble, .markdown").all_text_contents()]
