"""The docs, against the code that they describe."""

import argparse
import re
from itertools import chain

import pytest

from gateway.cli.flags import SERVER_FLAGS, build_parser
from gateway.cli.worker import build_worker_parser
from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def declared(section):
    parser = build_worker_parser()
    if section != "Worker":
        parser = build_parser()._subparsers._group_actions[0].choices["serve"]
    return {
        flag: action
        for action in parser._actions
        for flag in action.option_strings
        if action.help != argparse.SUPPRESS
        and not re.match("-h|--help|--no-", flag)
        and (section == "Worker" or (flag[2:] in SERVER_FLAGS) == (section == "Server"))
    }


def documented(section):
    text = (
        (ROOT / "docs/configuration.md").read_text().split(f"## {section}\n")[1].split("\n## ")[0]
    )
    rows = [line.split("|")[1:3] for line in text.splitlines() if line.startswith("| `")]
    return {flag: default.strip(" `") for flags, default in rows for flag in flags.split("`")[1::2]}


@pytest.mark.parametrize("section", ["Server", "Model", "Worker"])
def test_the_reference_has_every_flag_with_its_default(section):
    flags, listed = declared(section), documented(section)
    assert set(listed) == set(flags)
    for flag, action in flags.items():
        read, default = action.type or str, action.default
        if not listed[flag]:
            assert not default, flag
        elif action.nargs in ("+", "*"):
            assert read(listed[flag]) == [*chain(*default)], flag
        else:
            assert read(listed[flag]) == (read(default) if isinstance(default, str) else default)


def test_links_lead_somewhere():
    link = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
    links = [(page, *found) for page in PAGES for found in link.findall(page.read_text())]
    assert len(links) > len(PAGES)
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), (page.name, name)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
