import itertools
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Each page must end with no script error, no breach of its policy, and no outside request."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    troubles = []

    def open_page(url):
        page = context.new_page()
        page.on("pageerror", troubles.append)
        page.on("console", lambda m: "Content Security" in m.text and troubles.append(m.text))
        page.on("request", lambda r: r.url.startswith((url, "data:")) or troubles.append(r.url))
        page.goto(url)
        return page

    yield open_page
    context.close()
    assert troubles == []


@pytest.fixture
def assert_usable(agents):
    """At 320 px and at 1,280 px, light and dark: nothing is cut off, and axe-core is content."""
    axe = (agents.parent / "node_modules/axe-core/axe.min.js").read_text()
    too_wide = """() => [...document.querySelectorAll("html, main, #turns, table, section")]
        .filter((e) => e.scrollWidth > e.clientWidth + 1 && !e.closest(".markdown, #usage"))
        .map((e) => e.id || e.tagName)"""

    def check(page):
        page.evaluate(axe)
        for width, scheme in itertools.product((320, 1280), ("light", "dark")):
            page.set_viewport_size({"width": width, "height": 640})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(too_wide) == [], width
            found = page.evaluate("axe.run()")["violations"]
            serious = [v for v in found if v["impact"] in ("serious", "critical")]
            assert [(v["id"], v["nodes"][0]["html"]) for v in serious] == [], (width, scheme)

    return check
