"""The load harness's report."""

import subprocess
import sys

from playwright.sync_api import expect

from tests.support.server import ROOT


def test_it_says_what_was_tested_and_reads_on_a_phone_and_in_the_dark(
    echo, browser, assert_usable, tmp_path
):
    flags = ["--url", echo.url, "--requests=4", "--max-first-token=60s", "--max-tokens=5-9"]
    command = [sys.executable, "-m", "bench", "load", *flags, "--html", tmp_path / "a.html"]
    subprocess.run(command, cwd=ROOT, check=True)
    page = browser.new_page()
    page.goto((tmp_path / "a.html").as_uri())
    for fact in (echo.url, "4 requests, streamed", "5 to 9 tokens", "first token within 60.0 s"):
        expect(page.locator("dl")).to_contain_text(fact)
    assert_usable(page)

    page.set_viewport_size({"width": 320, "height": 640})
    label = page.locator("svg text").first
    assert label.bounding_box()["height"] >= 11
    ink = page.locator("body").evaluate("e => getComputedStyle(e).color")
    expect(label).to_have_css("fill", ink)
