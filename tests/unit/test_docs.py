"""The docs, against the code that they describe."""

import re

import pytest

from gateway.config.options import options_of
from gateway.config.reference import with_tables
from gateway.config.schema import ModelConfig, ServerConfig, WorkerConfig
from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_is_what_the_schema_gives():
    page = (ROOT / "docs/configuration.md").read_text()
    assert page == with_tables(page), "run `python -m gateway.config.reference`"


@pytest.mark.parametrize("config", [ServerConfig, ModelConfig, WorkerConfig])
def test_each_default_reads_back_as_it_is_shown(config):
    for option in options_of(config).values():
        if option.default_text:
            assert option.value_of([option.default_text]) == option.default, option.name
        else:
            assert not option.default, option.name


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
