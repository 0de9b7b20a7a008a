"""The manual's links lead somewhere, and its variables exist."""

import re

import pytest

from proxy.settings import describe
from tests.support.process import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "tests/bench/README.md"], ids=lambda page: str(page.relative_to(ROOT))
)


def without_code_blocks(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", without_code_blocks(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    prose = re.sub(r"`[^`]*`", "", without_code_blocks(page))
    targets = re.findall(r'(?:\]\(|\b(?:src|srcset|href)=")([^)"\s]+)', prose)
    return [target for target in targets if "://" not in target]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@every_page
def test_links_and_anchors_resolve(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


@every_page
def test_each_variable_that_is_named_is_a_setting(page):
    named = set(re.findall(r"TAILRACE_[A-Z_]+", page.read_text()))
    assert named - {setting.name for setting in describe({})} == set()


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links(PAGES[0])}
    assert set(PAGES[1:]) - linked == set()
